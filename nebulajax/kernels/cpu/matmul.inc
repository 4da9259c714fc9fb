// out = x @ weights, widening the weights in registers and accumulating in float32.
// Each output is summed in the order of `inner`, so a row's result does not depend on its batch.

constexpr int kMaxTileRows = 6;  // 12 accumulators, two weights and one input: 15 of 16 registers.
constexpr int kPrefetchBytes = 1024;

template <typename Weight>
INLINE void LoadPanelRow(const Weight* from, Floats& first, Floats& second) {
  first = Load(from);
  second = Load(from + kLanes);
}

// A shift and a mask widen sixteen bfloat16 values into the even and the odd columns.
INLINE void LoadPanelRow(const BFloat16* from, Floats& even, Floats& odd) {
  const Words pairs = Read<Words>(from);
  even = (Floats)(pairs << 16);
  odd = (Floats)(pairs & 0xffff0000u);
}

template <typename Weight>
INLINE void StorePanelRow(float* to, Floats a, Floats b) {
  if constexpr (std::is_same_v<Weight, BFloat16>) {
    Store(to, Floats{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]});
    Store(to + kLanes, Floats{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]});
  } else {
    Store(to, a);
    Store(to + kLanes, b);
  }
}

// The loops over rows and panels must unroll fully, or the accumulators leave their registers.
template <typename Weight, int Rows, int Panels>
TARGET void MultiplyTile(const Matmul& problem, int64_t row, int64_t panel) {
  const int64_t inner = problem.inner, columns = problem.columns;
  const float* __restrict x = problem.x + row * inner;
  const int64_t depth = inner / kStreams;
  const Weight* __restrict weights =
      static_cast<const Weight*>(problem.weights) + panel * depth * kPanel;
  float* __restrict out = problem.out + row * columns + panel * kPanel;
  Floats sums[Rows][Panels][2] = {};
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma GCC unroll 8
      for (int p = 0; p < Panels; ++p) {
        const Weight* panel_row = weights + stream * depth * columns + (p * depth + k) * kPanel;
        __builtin_prefetch(reinterpret_cast<const char*>(panel_row) + kPrefetchBytes);
        Floats first, second;
        LoadPanelRow(panel_row, first, second);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Floats input = Splat(x[r * inner + k * kStreams + stream]);
          sums[r][p][0] += input * first;
          sums[r][p][1] += input * second;
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int p = 0; p < Panels; ++p) {
      StorePanelRow<Weight>(out + r * columns + p * kPanel, sums[r][p][0], sums[r][p][1]);
    }
  }
}

// One row takes two panels at once, to have enough independent sums to hide FMA latency.
template <typename Weight, int Rows>
TARGET void MultiplyRows(const Matmul& problem, int64_t row, int64_t panel, int64_t end) {
  constexpr int kPanels = Rows == 1 ? 2 : 1;
  for (; panel + kPanels <= end; panel += kPanels) {
    MultiplyTile<Weight, Rows, kPanels>(problem, row, panel);
  }
  for (; panel < end; ++panel) MultiplyTile<Weight, Rows, 1>(problem, row, panel);
}

// Reads memory and does nothing else: the floor that a one-row product is measured against.
template <int Streams>
TARGET uint32_t ReadOnly(const char* memory, int64_t bytes) {
  const int64_t length = bytes / Streams;
  Words seen = {};
  for (int64_t at = 0; at < length; at += 64) {
    for (int stream = 0; stream < Streams; ++stream) {
      const char* line = memory + stream * length + at;
      __builtin_prefetch(line + kPrefetchBytes);
      seen ^= Read<Words>(line);
    }
  }
  return seen[0];
}

// All rows against the panels in [panel, end).
template <typename Weight>
TARGET void Multiply(const Matmul& problem, int64_t panel, int64_t end) {
  constexpr decltype(&MultiplyRows<Weight, 1>) kByRows[kMaxTileRows] = {
      MultiplyRows<Weight, 1>, MultiplyRows<Weight, 2>, MultiplyRows<Weight, 3>,
      MultiplyRows<Weight, 4>, MultiplyRows<Weight, 5>, MultiplyRows<Weight, 6>};
  const int64_t tiles = (problem.rows + kMaxTileRows - 1) / kMaxTileRows;
  // With several tiles, one panel at a time stays in the cache for them all.
  const int64_t stride = tiles > 1 ? 1 : end - panel;
  for (; panel < end; panel += stride) {
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = (problem.rows - row) / (tiles - tile);
      kByRows[rows - 1](problem, row, panel, panel + stride);
      row += rows;
    }
  }
}
