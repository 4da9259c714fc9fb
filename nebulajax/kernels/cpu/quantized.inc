// What the kernels for quantized matrices share: reading codes and factors, and the walk over a
// panel. Each output is summed group by group, so a row's result does not depend on its batch.

constexpr int kChunkGroups = 8;  // A chunk of a panel stays in the nearest cache for all the tiles.
constexpr int kExactRows = std::min(kTileRows, 8);
constexpr int kQuads = kGroup / 4;

// The scales that a group has.
template <int Bits>
constexpr int kParts = Bits == 6 ? 2 : 1;

// Inputs 4 * quad to 4 * quad + 3 of a strip's group, a byte each. Its words lie `stride` apart.
template <int Bits>
INLINE Words Unpack(const Words* group, int64_t stride, int quad) {
  if constexpr (Bits == 8) return Read<Words>(group + quad * stride);
  const Words low = Read<Words>(group + quad % 4 * stride) >> quad / 4 * 4 & 0x0f0f0f0fu;
  if constexpr (Bits == 4) return low;
  const Words high = Read<Words>(group + (4 + (Bits == 6 ? quad / 4 : 0)) * stride);
  const int place = Bits == 6 ? quad % 4 * 2 : quad;
  return low | ((place < 4 ? high << (4 - place) : high >> (place - 4)) &
                (Bits == 6 ? 0x30303030u : 0x10101010u));
}

// Some groups of one panel.
struct Chunk {
  int64_t first_group, groups;
  const char* codes;  // In the first stream.
  int64_t stream_bytes;
  bool has_offsets;
  Floats scales[2 * kChunkGroups][kPanelVectors], offsets[kChunkGroups][kPanelVectors];
};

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

// Widens a factor chunk by chunk. Its values lie in the order in which they are used.
template <int Parts>
struct FactorReader {
  static constexpr int kStep = kGroup / Parts, kAhead = 4 * kChunkGroups * kPanel;
  const Factor& factor;
  int64_t run, left, coarse, fine;  // A run is the steps that share a coarse value.

  FactorReader(const Factor& own, int64_t inner, int64_t panel) : factor(own) {
    run = left = own.span / kStep;
    coarse = own.coarse ? panel * (inner / own.span) * kPanel : 0;
    fine = panel * (inner / kStep) * kPanel;
  }

  INLINE void ReadChunk(int64_t groups, Floats (*to)[kPanelVectors]) {
    if (factor.fine) return ReadAs<Float16, true>(groups * Parts, to);
    switch (factor.format) {
      case Format::kFloat16: return ReadAs<Float16, false>(groups * Parts, to);
      case Format::kBFloat16: return ReadAs<BFloat16, false>(groups * Parts, to);
      default: return ReadAs<float, false>(groups * Parts, to);
    }
  }

  template <typename Coarse, bool IsFine>
  INLINE void ReadAs(int64_t steps, Floats (*__restrict to)[kPanelVectors]) {
    const Coarse* from = static_cast<const Coarse*>(factor.coarse) + coarse;
    const int8_t* bytes = IsFine ? factor.fine + fine : nullptr;
    int64_t rest = left;
    for (int64_t step = 0; step < steps; ++step) {
      __builtin_prefetch(from + kAhead);
      if (IsFine) __builtin_prefetch(bytes + step * kPanel + kAhead);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats shared = Load(from + v * kLanes);
        to[step][v] = IsFine ? shared * Load(bytes + step * kPanel + v * kLanes) : shared;
      }
      if (--rest == 0) rest = run, from += kPanel;
    }
    left = rest, fine += steps * kPanel, coarse = from - static_cast<const Coarse*>(factor.coarse);
  }
};

using RowSums = Floats[kPanelVectors];

// A `Kernel` has kBits and kStreams, and adds a chunk to a tile's sums in `Add`.
template <typename Kernel>
TARGET void MultiplyChunks(const Matmul& problem, int64_t panel, int64_t end) {
  constexpr int kGroupBytes = Kernel::kBits * sizeof(RowSums) / Kernel::kStreams;
  const int64_t groups = problem.inner / kGroup;
  struct alignas(kLineBytes) Line { char bytes[kLineBytes]; };
  static thread_local std::vector<Line> storage;
  storage.resize(std::max(storage.size(), problem.rows * sizeof(RowSums) / kLineBytes + 1));
  RowSums* const sums = reinterpret_cast<RowSums*>(storage.data());
  Chunk chunk;
  chunk.has_offsets = problem.offsets.coarse != nullptr;
  chunk.stream_bytes = problem.columns / kPanel * groups * kGroupBytes;
  FactorReader<kParts<Kernel::kBits>> scales(problem.scales, problem.inner, panel);
  FactorReader<1> offsets(problem.offsets, problem.inner, panel);
  for (; panel < end; ++panel) {
    std::memset(sums, 0, problem.rows * sizeof(RowSums));
    for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += kChunkGroups) {
      chunk.groups = std::min<int64_t>(kChunkGroups, groups - chunk.first_group);
      chunk.codes = static_cast<const char*>(problem.weights) +
                    (panel * groups + chunk.first_group) * kGroupBytes;
      scales.ReadChunk(chunk.groups, chunk.scales);
      if (chunk.has_offsets) offsets.ReadChunk(chunk.groups, chunk.offsets);
      for (int64_t tile = 0, row = 0; tile < problem.tiles; ++tile) {
        const int64_t next = problem.FirstRow(tile + 1);
        const CodeFetcher<Kernel::kStreams, kGroupBytes> fetcher(chunk, tile, problem.tiles);
        Kernel::Add(problem, chunk, fetcher, row, next - row, sums + row);
        row = next;
      }
    }
    for (int64_t row = 0; row < problem.rows; ++row) {
      std::memcpy(problem.out + row * problem.columns + panel * kPanel, sums + row,
                  sizeof(RowSums));
    }
  }
}

// Widens each weight in registers, and multiplies it in float32.
template <int Bits, bool IsFloat8 = false>
struct ExactKernel {
  static constexpr int kBits = Bits, kStreams = IsFloat8 ? 4 : Bits;

  template <int Rows = kExactRows, typename Fetcher>
  static TARGET void Add(const Matmul& problem, const Chunk& chunk, Fetcher fetcher, int64_t row,
                         int64_t rows, RowSums* out) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return Add<Rows - 1>(problem, chunk, fetcher, row, rows, out);
    }
    const float* x = static_cast<const float*>(problem.prepared) + row * problem.inner +
                     chunk.first_group * kGroup * Rows;
    const int zero = chunk.has_offsets ? 0 : 1 << (Bits - 1);
    Floats sums[Rows][kPanelVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = out[r][v];
    }
    for (int64_t group = 0; group < chunk.groups; ++group) {
      fetcher.FetchGroup();
      _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
        const Floats* scales = chunk.scales[group * kParts<Bits> + quad * kParts<Bits> / kQuads];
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
              const Words bytes = Unpack<Bits>(codes, chunk.stream_bytes / sizeof(Words), quad);
              const Ints code = (Ints)(bytes >> 8 * byte & 0xff) - zero;
              weights = __builtin_convertvector(code, Floats) * scales[v];
              if (chunk.has_offsets) weights -= chunk.offsets[group][v];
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
