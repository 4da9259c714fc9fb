// out = x @ weights, widening the weights in registers and accumulating in float32.
// Each output is summed in the order of `inner`, so a row's result does not depend on its batch.

constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kPrefetchBytes = 1024;

TARGET void TransposeInputs(const Matmul& problem, int64_t tile, const float* __restrict x) {
  const int64_t rows = problem.RowsOf(tile), inner = problem.inner;
  float* __restrict to = problem.Prepared<float, 1>(tile);
  if (rows == 1) return void(std::copy_n(x, inner, to));
  constexpr int64_t kBlock = 256;  // So that the scattered writes stay in the cache.
  for (int64_t block = 0; block < inner; block += kBlock) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = block; k < std::min(inner, block + kBlock); ++k) {
        to[k * rows + row] = x[row * inner + k];
      }
    }
  }
}

// Two vectors of neighbouring columns.
template <typename Weight>
INLINE void LoadPair(const Weight* from, Floats& first, Floats& second) {
  first = Load(from);
  second = Load(from + kLanes);
}

// For bfloat16 a shift and a mask are cheaper, and give the even and the odd columns.
INLINE void LoadPair(const BFloat16* from, Floats& even, Floats& odd) {
  const Words pairs = Read<Words>(from);
  even = (Floats)(pairs << 16);
  odd = (Floats)(pairs & 0xffff0000u);
}

template <typename Weight>
INLINE void StorePair(float* to, Floats a, Floats b) {
  constexpr bool kIsSplit = std::is_same_v<Weight, BFloat16>;
  Store(to, kIsSplit ? Interleave<0>(a, b, EachLane{}) : a);
  Store(to + kLanes, kIsSplit ? Interleave<kLanes / 2>(a, b, EachLane{}) : b);
}

// One tile's rows against `Panels` panels.
template <typename Weight, int Rows, int Panels>
TARGET void MultiplyTile(const Matmul& problem, int64_t tile, int64_t panel) {
  constexpr int kRowBytes = kPanel * sizeof(Weight);
  constexpr int kSteps = std::max(1, std::min(2, kLineBytes / kRowBytes));
  const int64_t columns = problem.columns, depth = problem.inner / kStreams;
  const int64_t row = problem.FirstRow(tile), stream_size = depth * columns;
  const float* __restrict x = problem.Prepared<float, 1>(tile);
  const Weight* __restrict weights =
      static_cast<const Weight*>(problem.weights) + panel * depth * kPanel;

  // A lone tile fetches just ahead of itself. Several each fetch a share of the next panel, so
  // that memory is busy during them all. The offset counts in 256ths of a byte.
  const bool is_alone = problem.tiles == 1;
  const int64_t advance = 256 * kSteps * kRowBytes / problem.tiles;
  const char* const next =
      reinterpret_cast<const char*>(weights) + (is_alone ? kPrefetchBytes : depth * kRowBytes);
  int64_t offset = tile * (depth / kSteps) * advance;

  Floats sums[Rows][Panels][kPanelVectors] = {};
  for (const Weight* end = weights + depth * kPanel; weights < end; offset += advance) {
    UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      UNROLL for (int p = 0; p < Panels; ++p) {
        const char* line =
            next + (offset >> 8) + (stream * stream_size + p * depth * kPanel) * sizeof(Weight);
        UNROLL for (int at = 0; at < kRowBytes; at += kLineBytes) __builtin_prefetch(line + at);
      }
    }
    UNROLL for (int step = 0; step < kSteps; ++step, weights += kPanel) {
      UNROLL for (int stream = 0; stream < kStreams; ++stream, x += Rows) {
        UNROLL for (int p = 0; p < Panels; ++p) {
          const Weight* from = weights + stream * stream_size + p * depth * kPanel;
          Floats widened[kPanelVectors];
          UNROLL for (int v = 0; v < kPanelVectors; v += 2) {
            LoadPair(from + v * kLanes, widened[v], widened[v + 1]);
            Pin(widened[v]), Pin(widened[v + 1]);
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            Floats input = Splat(x[r]);
            Pin(input);
            UNROLL for (int v = 0; v < kPanelVectors; ++v) {
              sums[r][p][v] += input * widened[v];
              Pin(sums[r][p][v]);
            }
          }
        }
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* out = problem.Out(row + r) + panel * kPanel;
    UNROLL for (int p = 0; p < Panels; ++p) {
      UNROLL for (int v = 0; v < kPanelVectors; v += 2) {
        StorePair<Weight>(out + p * kPanel + v * kLanes, sums[r][p][v], sums[r][p][v + 1]);
      }
    }
  }
}

// Few rows take two panels at once, to have enough independent sums to hide FMA latency.
template <typename Weight, int Rows = kTileRows>
TARGET void MultiplyPanels(const Matmul& problem, int64_t tile, int64_t panel, int64_t end) {
  if constexpr (Rows > 1) {
    if (problem.RowsOf(tile) < Rows) {
      return MultiplyPanels<Weight, Rows - 1>(problem, tile, panel, end);
    }
  }
  if constexpr (Rows <= 2) {
    for (; panel + 2 <= end; panel += 2) MultiplyTile<Weight, Rows, 2>(problem, tile, panel);
  }
  for (; panel < end; ++panel) MultiplyTile<Weight, Rows, 1>(problem, tile, panel);
}

// All rows against the panels in [panel, end).
template <typename Weight>
TARGET void Multiply(const Matmul& problem, int64_t panel, int64_t end) {
  if (problem.tiles == 1) return MultiplyPanels<Weight>(problem, 0, panel, end);
  for (; panel < end; ++panel) {  // One at a time stays in the cache for all the tiles.
    for (int64_t tile = 0; tile < problem.tiles; ++tile) {
      MultiplyPanels<Weight>(problem, tile, panel, panel + 1);
    }
  }
}
