// Expands a grid's blocks into codes of 8 bits, a chunk at a time, for the kernels of those.

using ExpandedCodes = Coding<8, 2>;

struct GridReader {
  static constexpr int kFetchedStreams = 0;  // It asks for its next blocks itself.
  const Matmul& problem;
  Words expanded[kQuads][kChunkGroups][kPanelVectors];
  Words signs[kQuads / 2][kChunkGroups][kPanelVectors];

  INLINE GridReader(const Matmul& own, int64_t, Chunk& chunk) : problem(own) {
    chunk.has_offsets = false;
    chunk.stream_bytes = sizeof expanded[0];
  }

  static INLINE Words Field(const Words* block, BitField field) {
    const Words word = Read<Words>(block + field.start / 32 * kPanelVectors);
    return word >> field.start % 32 & ((1u << field.width) - 1);
  }

  static INLINE Words Index(const Words* block, const BitField (&pieces)[3]) {
    Words index = Field(block, pieces[0]);
    if (pieces[1].width) index |= Field(block, pieces[1]) << pieces[0].width;
    if (pieces[2].width) index |= Field(block, pieces[2]) << (pieces[0].width + pieces[1].width);
    return index;
  }

  static INLINE Words Signs(const Words* block, BitField field) {
    const Words signs = Field(block, field);
    if (field.width != 7) return signs;
    const Words folded = (signs ^ signs >> 4) & 15;
    return signs | (0x6996u >> folded & 1) << 7;  // Bit n of it is the parity of n.
  }

  // Negates the bytes that the low four bits mark. None of them is 0, so nothing carries.
  static INLINE Words Negate(Words points, Words signs) {
    const Words ones = (signs & 15) * 0x00204081u & 0x01010101u;
    return (points ^ ((ones << 8) - ones)) + ones;
  }

  TARGET void ReadChunk(int64_t panel, Chunk& chunk) {
    chunk.codes = reinterpret_cast<const char*>(expanded);
    ReadFields(panel, chunk);
    const int64_t strips = chunk.groups * kPanelVectors;
    for (int quad = 0; quad < kQuads; ++quad) {
      // A processor's own gathers are no quicker than this, and on some are far slower.
      const uint32_t* __restrict table = problem.grid.table + quad % 2 * problem.grid.points;
      uint32_t* __restrict words = reinterpret_cast<uint32_t*>(expanded[quad]);
      for (int64_t strip = 0; strip < strips; ++strip, words += kLanes) {
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          uint32_t points = table[words[lane]];
          Forget(points);
          words[lane] = points;
        }
      }
    }
    for (int quad = 0; quad < kQuads; ++quad) {
      for (int64_t group = 0; group < chunk.groups; ++group) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Words& codes = expanded[quad][group][v];
          codes = Negate(codes, signs[quad / 2][group][v] >> quad % 2 * 4) ^ 0x80808080u;
        }
      }
    }
  }

  // Leaves each quad's index in `expanded`.
  INLINE void ReadFields(int64_t panel, Chunk& chunk) {
    const Grid grid = problem.grid;
    const Float16* coarse = static_cast<const Float16*>(problem.scales.coarse);
    int64_t number = (panel * problem.inner / kGroup + chunk.first_group) * 4 / grid.octets;
    int64_t in_block = 0;
    for (int64_t at = 0; at < 4 * chunk.groups; ++at) {
      const Octet octet = grid.fields[in_block];
      const Words* block = static_cast<const Words*>(problem.weights) +
                           number * grid.words * kPanelVectors;
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        __builtin_prefetch(block + (grid.words + in_block) * kPanelVectors + v);
        signs[at % 4][at / 4][v] = Signs(block + v, octet.signs);
        UNROLL for (int half = 0; half < 2; ++half) {
          expanded[at % 4 * 2 + half][at / 4][v] =
              Index(block + v, octet.indexes[half]) & uint32_t(grid.points - 1);
        }
        if (at % 2 == 0) {
          const Ints fine = (Ints)(2 * Field(block + v, octet.scale) + 1);
          chunk.scales[at / 2][v] = Load(coarse + number * kPanel + v * kLanes) * grid.unit *
                                    __builtin_convertvector(fine, Floats);
        }
      }
      if (++in_block == grid.octets) in_block = 0, ++number;
    }
  }
};
