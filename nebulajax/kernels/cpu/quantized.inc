// The walk over a quantized matrix's panels, and its exact kernel. Each output is summed group by
// group, so a row's result does not depend on its batch.

constexpr int kExactRows = std::min(kTileRows, 8);

// Fetches the next chunk's codes. Each tile takes a share, so that memory is busy during them all.
template <int Streams, int GroupBytes>
struct CodeFetcher {
  const char* next;
  int64_t stream_bytes, advance;

  CodeFetcher(const Chunk& chunk, int64_t tile, int64_t tiles)
      : stream_bytes(chunk.stream_bytes),
        advance(tiles == 1 ? GroupBytes : (GroupBytes - 1) / int(tiles) + 1) {
    next = chunk.codes + chunk.groups * (GroupBytes + tile * advance);
  }

  INLINE void FetchGroup() {
    UNROLL for (int at = 0; at < GroupBytes; at += kLineBytes) {
      if (at >= advance) break;
      UNROLL for (int stream = 0; stream < Streams; ++stream) __builtin_prefetch(next + stream * stream_bytes + at);
    }
    next += advance;
  }
};

// A `Kernel` has its `Codes` and kStreams, and adds a chunk to a tile's sums in `Add`.
template <typename Kernel, typename Reader = PackedReader<typename Kernel::Codes, Kernel::kStreams>>
TARGET void MultiplyChunks(const Matmul& problem, int64_t panel, int64_t end) {
  constexpr int kGroupBytes = Kernel::Codes::kBits * sizeof(RowSums) / Kernel::kStreams;
  const int64_t groups = problem.inner / kGroup;
  static thread_local Scratch scratch;
  RowSums* const sums = scratch.Take<RowSums>(problem.rows);
  Chunk chunk;
  Reader reader(problem, panel, chunk);
  for (; panel < end; ++panel) {
    std::memset(sums, 0, problem.rows * sizeof(RowSums));
    for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += kChunkGroups) {
      chunk.groups = std::min<int64_t>(kChunkGroups, groups - chunk.first_group);
      reader.ReadChunk(panel, chunk);
      for (int64_t tile = 0, row = 0; tile < problem.tiles; ++tile) {
        const int64_t next = problem.FirstRow(tile + 1);
        const CodeFetcher<Kernel::kStreams, kGroupBytes> fetcher(chunk, tile, problem.tiles);
        Kernel::Add(problem, chunk, fetcher, row, next - row, sums + row);
        row = next;
      }
    }
    for (int64_t row = 0; row < problem.rows; ++row) {
      std::memcpy(problem.Out(row) + panel * kPanel, sums + row, sizeof(RowSums));
    }
  }
}

// Widens each weight in registers, and multiplies it in float32.
template <typename OwnCodes, bool IsFloat8 = false>
struct ExactKernel {
  using Codes = OwnCodes;
  static constexpr int kStreams = IsFloat8 ? 4 : Codes::kBits;

  template <int Rows = kExactRows, typename Fetcher>
  static TARGET void Add(const Matmul& problem, const Chunk& chunk, Fetcher fetcher, int64_t row,
                         int64_t rows, RowSums* out) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return Add<Rows - 1>(problem, chunk, fetcher, row, rows, out);
    }
    const float* x = static_cast<const float*>(problem.prepared) + row * problem.inner +
                     chunk.first_group * kGroup * Rows;
    const int zero = chunk.has_offsets ? 0 : Codes::kZero;
    Floats sums[Rows][kPanelVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = out[r][v];
    }
    for (int64_t group = 0; group < chunk.groups; ++group) {
      fetcher.FetchGroup();
      _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
        const int64_t part = group * Codes::kParts + quad * Codes::kParts / kQuads;
        const Floats* scales = chunk.scales[part];
        _Pragma("GCC unroll 1") for (int byte = 0; byte < 4; ++byte, x += Rows) {
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            Floats weights;
            if constexpr (IsFloat8) {
              const char* codes =
                  chunk.codes + byte * chunk.stream_bytes + (group * kQuads + quad) * kPanel;
              weights = Load(reinterpret_cast<const Float8*>(codes) + v * kLanes) * scales[v];
            } else {
              const Words* codes =
                  reinterpret_cast<const Words*>(chunk.codes) + group * kPanelVectors + v;
              Words bytes = Unpack<Codes::kBits>(codes, chunk.stream_bytes / sizeof(Words), quad);
              if constexpr (Codes::kHasLevels) bytes = LookUp(chunk.levels, bytes);
              const Ints code = (Ints)(bytes >> 8 * byte & 0xff) - zero;
              weights = __builtin_convertvector(code, Floats) * scales[v];
              if (chunk.has_offsets) weights -= chunk.offsets[part][v];
            }
            UNROLL for (int r = 0; r < Rows; ++r) {
              sums[r][v] += Splat(x[r]) * weights;
              Pin(sums[r][v]);
            }
          }
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) out[r][v] = sums[r][v];
    }
  }
};
