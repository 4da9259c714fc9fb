// Multiplies a quantized matrix by many rows. Each chunk's codes are expanded to plain bytes once,
// in the nearest cache, and then meet every row. A tile is few rows by many outputs: it repeats few
// inputs across a vector, and its sums stay in registers.

constexpr int kWideRows = 3, kWideVectors = kWidePanels * kPanelVectors;
using WideSums = Floats[kWideVectors];

template <typename Arithmetic>
struct ExpandedGroup {
  Words codes[Arithmetic::kNibbles][kQuads][kWideVectors];
  Floats scales[Arithmetic::kParts][kWideVectors], offsets[Arithmetic::kParts][kWideVectors];

  struct Source {
    const ExpandedGroup* group;
    INLINE Words At(int nibble, int quad, int vector) const { return group->codes[nibble][quad][vector]; }
  };
};

// Expands one panel's chunk, into the vectors from `first` on.
template <typename Kernel>
INLINE void Expand(const Chunk& chunk, int first, ExpandedGroup<typename Kernel::Arithmetic>* to) {
  typename Kernel::Group codes(chunk);
  for (int64_t group = 0; group < chunk.groups; ++group, ++to, codes.group += kPanelVectors) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      Words operands[Kernel::kNibbles][kQuads];
      UNROLL for (int at = 0; at < Kernel::kNibbles * kQuads; ++at) {
        operands[at / kQuads][at % kQuads] = codes.At(at / kQuads, at % kQuads, v);
      }
      UNROLL for (int at = 0; at < Kernel::kNibbles * kQuads; ++at) {
        to->codes[at / kQuads][at % kQuads][first + v] = operands[at / kQuads][at % kQuads];
      }
      UNROLL for (int part = 0; part < Kernel::kParts; ++part) {
        to->scales[part][first + v] = chunk.scales[group * Kernel::kParts + part][v];
        if (Kernel::Codes::kMayHaveOffsets && chunk.has_offsets) {
          to->offsets[part][first + v] = chunk.offsets[group * Kernel::kParts + part][v];
        }
      }
    }
  }
}

// Asks memory for the chunks that follow those of some panels. Bursts stall the core, so the lines
// are spread evenly over the tiles.
struct ChunkFetcher {
  static constexpr int kStreamLines = kChunkGroups * sizeof(RowSums) / kLineBytes;
  const char* next[kWidePanels];
  uint64_t stream_bytes, line = 0, end, lines_a_tile;

  ChunkFetcher(const Chunk& chunk, int streams, int64_t tiles)
      : stream_bytes(chunk.stream_bytes),
        end(streams * kStreamLines),
        lines_a_tile(end / tiles + 1) {}

  INLINE void FetchForTile() {
    for (const uint64_t last = std::min(line + lines_a_tile, end); line < last; ++line) {
      const int64_t offset = line / kStreamLines * stream_bytes + line % kStreamLines * kLineBytes;
      UNROLL for (const char* codes : next) __builtin_prefetch(codes + offset);
    }
  }
};

// `x` has the tile's inputs for these groups, and `next_x` those that will be wanted next.
template <typename Arithmetic, bool HasOffsets, int Rows>
TARGET __attribute__((noinline)) void AddWideTile(const ExpandedGroup<Arithmetic>* expanded,
                                                  int64_t groups, const RoundedGroup* x,
                                                  const RoundedGroup* next_x,
                                                  WideSums* __restrict out) {
  Floats sums[Rows][kWideVectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kWideVectors; ++v) sums[r][v] = out[r][v];
  }
  for (const auto* end = expanded + groups; expanded < end; ++expanded, x += Rows, next_x += Rows) {
    UNROLL for (size_t at = 0; at < Rows * sizeof *x; at += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const char*>(next_x) + at);
    }
    UNROLL for (int part = 0; part < Arithmetic::kParts; ++part) {
      Ints dots[Rows][kWideVectors] = {};
      if (!HasOffsets) Arithmetic::Start(x, part, dots);
      Arithmetic::Dot(typename ExpandedGroup<Arithmetic>::Source{expanded}, part, x, dots);
      Arithmetic::template Finish<HasOffsets>(dots, x, part, expanded->scales[part],
                                              expanded->offsets[part], sums);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kWideVectors; ++v) out[r][v] = sums[r][v];
  }
}

// A `Tiler` adds some groups to the sums of one tile's rows, for as long as one of it lives.
template <typename Arithmetic>
struct VectorTiler {
  static constexpr int kMostRows = kWideRows;

  // Tiles are nearly equal, so there are two sizes.
  template <bool HasOffsets>
  static INLINE void Add(const ExpandedGroup<Arithmetic>* expanded, int64_t groups, int64_t rows,
                         const RoundedGroup* x, const RoundedGroup* next_x, WideSums* out) {
    const auto add = rows == kWideRows ? AddWideTile<Arithmetic, HasOffsets, kWideRows>
                                       : AddWideTile<Arithmetic, HasOffsets, kWideRows - 1>;
    add(expanded, groups, x, next_x, out);
  }
};

// Adds one chunk to the sums of every row. `first_rows` has each tile's, and then the count of all.
// `panels` are the ones being summed.
template <typename Tiler, bool HasOffsets, typename Arithmetic>
TARGET void AddWideTiles(const Matmul& problem, const int32_t* first_rows,
                         const ExpandedGroup<Arithmetic>* expanded, const Chunk& chunk,
                         const int64_t* panels, ChunkFetcher& fetcher, WideSums* sums) {
  const bool is_last_chunk = (chunk.first_group + chunk.groups) * kGroup == problem.inner;
  const auto rows_of = [&](int64_t tile) { return first_rows[tile + 1] - first_rows[tile]; };
  const auto inputs_of = [&](int64_t tile, int64_t group) {
    return static_cast<const RoundedGroup*>(problem.prepared) +
           first_rows[tile] * (problem.inner / kGroup) + group * rows_of(tile);
  };
  const RoundedGroup* x = inputs_of(0, chunk.first_group);
  for (int64_t tile = 0; tile < problem.tiles; ++tile) {
    const RoundedGroup* next_x = tile + 1 < problem.tiles
                                     ? inputs_of(tile + 1, chunk.first_group)
                                     : inputs_of(0, chunk.first_group + chunk.groups);
    fetcher.FetchForTile();
    Tiler::template Add<HasOffsets>(expanded, chunk.groups, rows_of(tile), x, next_x,
                                    sums + first_rows[tile]);
    x = next_x;
    // The outputs lie far apart, and are about to be written.
    for (int64_t row = first_rows[tile]; is_last_chunk && row < first_rows[tile + 1]; ++row) {
      UNROLL for (int at = 0; at < kWidePanels * kPanel; at += kLineBytes / sizeof(float)) {
        __builtin_prefetch(problem.Out(row) + panels[at / kPanel] * kPanel + at % kPanel, 1, 2);
      }
    }
  }
}

// As `MultiplyChunks` for a `ByteKernel`, with the same results. It takes the two halves of its
// panels side by side, so that each has a reader that runs straight on.
template <typename Kernel, typename Tiler,
          typename Reader = PackedReader<typename Kernel::Codes, Kernel::kStreams>>
TARGET void MultiplyExpanded(const Matmul& problem, int64_t first_panel, int64_t end_panel) {
  using Arithmetic = typename Kernel::Arithmetic;
  constexpr bool kMayHaveOffsets = Kernel::Codes::kMayHaveOffsets;
  const int64_t groups = problem.inner / kGroup;
  const int64_t steps = (end_panel - first_panel - 1) / kWidePanels + 1;
  static thread_local Scratch scratch;
  WideSums* const sums = scratch.Take<WideSums>(problem.rows);
  std::vector<int32_t> first_rows;
  for (int64_t tile = 0; tile <= problem.tiles; ++tile) first_rows.push_back(problem.FirstRow(tile));
  ExpandedGroup<Arithmetic> expanded[kChunkGroups];
  [[maybe_unused]] const Tiler tiler;
  Chunk chunk;
  // With an odd number of panels, the two sides both compute the one in the middle.
  const int64_t firsts[] = {first_panel, end_panel - steps};
  Reader readers[] = {{problem, firsts[0], chunk}, {problem, firsts[1], chunk}};

  for (int64_t step = 0; step < steps; ++step) {
    const int64_t panels[] = {firsts[0] + step, firsts[1] + step};
    std::memset(sums, 0, problem.rows * sizeof(WideSums));
    for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += kChunkGroups) {
      chunk.groups = std::min<int64_t>(kChunkGroups, groups - chunk.first_group);
      ChunkFetcher fetcher(chunk, Reader::kFetchedStreams, problem.tiles);
      for (int side = 0; side < kWidePanels; ++side) {
        readers[side].ReadChunk(panels[side], chunk);
        Expand<Kernel>(chunk, side * kPanelVectors, expanded);
        fetcher.next[side] = chunk.codes + chunk.groups * sizeof(RowSums);
      }
      const auto add = chunk.has_offsets ? AddWideTiles<Tiler, kMayHaveOffsets, Arithmetic>
                                         : AddWideTiles<Tiler, false, Arithmetic>;
      add(problem, first_rows.data(), expanded, chunk, panels, fetcher, sums);
    }
    for (int64_t row = 0; row < problem.rows; ++row) {
      UNROLL for (int side = 0; side < kWidePanels; ++side) {
        float* out = problem.Out(row) + panels[side] * kPanel;
        std::memcpy(out, sums[row] + side * kPanelVectors, sizeof(RowSums));
      }
    }
  }
}
