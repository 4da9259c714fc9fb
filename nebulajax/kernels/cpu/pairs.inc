// Multiplies bfloat16 weights by inputs that are rounded to bfloat16, summing in float32.

struct alignas(kLineBytes) PairedGroup { uint32_t pairs[kGroup / 2]; };

TARGET void RoundToPairs(const Matmul& problem, int64_t tile, const float* inputs) {
  const int64_t rows = problem.RowsOf(tile);
  for (int64_t row = 0; row < rows; ++row) {
    const float* x = inputs + row * problem.inner;
    PairedGroup* to = problem.Prepared<PairedGroup, kGroup>(tile) + row;
    for (int64_t k = 0; k < problem.inner; k += kLanes) {
      const Words bits = Read<Words>(x + k);
      const Words nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
      const Words kept = (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0 + Words{} : nearest;  // NaN
      Write(to[k / kGroup * rows].pairs + k % kGroup / 2, __builtin_convertvector(kept, Halves));
    }
  }
}

template <int Rows = kTileRows>
TARGET void MultiplyPairTile(const Matmul& problem, int64_t tile, int64_t panel) {
  if constexpr (Rows > 1) {
    if (problem.RowsOf(tile) < Rows) return MultiplyPairTile<Rows - 1>(problem, tile, panel);
  }
  const int64_t depth = problem.inner / 2;
  const Words* weights = static_cast<const Words*>(problem.weights) + panel * kPanelVectors * depth;
  const PairedGroup* x = problem.Prepared<PairedGroup, kGroup>(tile);
  Floats sums[Rows][kPanelVectors] = {};
  for (const Words* end = weights + depth; weights < end; x += Rows) {
    _Pragma("GCC unroll 2") for (int pair = 0; pair < kGroup / 2; ++pair, ++weights) {
      Words loaded[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        __builtin_prefetch(reinterpret_cast<const char*>(weights + v * depth) + kPrefetchBytes);
        loaded[v] = Read<Words>(weights + v * depth);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        Words inputs = SplatWord(x[r].pairs + pair);
        Pin(inputs);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) AddPairDots(sums[r][v], loaded[v], inputs);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* out = problem.Out(problem.FirstRow(tile) + r) + panel * kPanel;
    UNROLL for (int v = 0; v < kPanelVectors; ++v) Store(out + v * kLanes, sums[r][v]);
  }
}

TARGET void MultiplyPairs(const Matmul& problem, int64_t panel, int64_t end) {
  for (; panel < end; ++panel) {
    for (int64_t tile = 0; tile < problem.tiles; ++tile) MultiplyPairTile(problem, tile, panel);
  }
}
