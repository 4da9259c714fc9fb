// LoRA, for a few rows that share an adapter. Each sum has one order, whatever the other rows are.

template <typename Weight, int Rows = kAdapterRows>
TARGET void AddLowRank(const Adaptation& problem, const AdapterTile& tile) {
  if constexpr (Rows > 1) {
    if (tile.count < Rows) return AddLowRank<Weight, Rows - 1>(problem, tile);
  }
  const int64_t inner = problem.inner, rank = problem.rank, ranks = rank * problem.parts;
  static thread_local Scratch scratch;
  float* const inputs = scratch.Take<float>(Rows * (inner + ranks));
  float* const lowered = inputs + Rows * inner;
  for (int row = 0; row < Rows; ++row) {
    const float* given = problem.x + tile.rows[row] * (problem.gating ? 2 * inner : inner);
    if (problem.gating) {
      Gate(given, *problem.gating, inner, inputs + row * inner);
    } else if (problem.norm_scale) {
      Normalize(given, problem.norm_scale, problem.epsilon, inner, inputs + row * inner);
    } else {
      std::copy_n(given, inner, inputs + row * inner);
    }
  }

  constexpr int kAtOnce = 2;  // Ranks, and then vectors of outputs. The last may repeat one.
  const Weight* downs = static_cast<const Weight*>(problem.downs) + tile.place * ranks * inner;
  for (int64_t first = 0; first < ranks; first += kAtOnce) {
    Floats sums[Rows][kAtOnce] = {};
    for (int64_t k = 0; k < inner; k += kLanes) {
      UNROLL for (int r = 0; r < kAtOnce; ++r) {
        const Weight* from = downs + std::min(first + r, ranks - 1) * inner + k;
        __builtin_prefetch(from + kAtOnce * inner);
        const Floats weights = Load(from);
        UNROLL for (int row = 0; row < Rows; ++row) {
          sums[row][r] = MultiplyAdd(Load(inputs + row * inner + k), weights, sums[row][r]);
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int r = 0; r < kAtOnce; ++r) {
        lowered[row * ranks + std::min(first + r, ranks - 1)] = SumByHalves(sums[row][r]);
      }
    }
  }

  const int64_t columns = problem.columns;
  const Weight* ups = static_cast<const Weight*>(problem.ups) + tile.place * rank * columns;
  for (int64_t part = 0, column = 0; part < problem.parts; ++part) {
    for (const int64_t end = column + problem.part_sizes[part]; column < end;) {
      const int64_t at[kAtOnce] = {column, std::min(column + kLanes, end - kLanes)};
      Floats sums[Rows][kAtOnce];
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kAtOnce; ++v) {
          sums[row][v] = Load(problem.out + tile.rows[row] * columns + at[v]);
        }
      }
      for (int64_t r = 0; r < rank; ++r) {
        __builtin_prefetch(ups + r * columns + column + 8 * kLanes);
        UNROLL for (int v = 0; v < kAtOnce; ++v) {
          const Floats weights = Load(ups + r * columns + at[v]);
          UNROLL for (int row = 0; row < Rows; ++row) {
            const Floats factor = Splat(lowered[row * ranks + part * rank + r]);
            sums[row][v] = MultiplyAdd(factor, weights, sums[row][v]);
          }
        }
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kAtOnce; ++v) {
          Store(problem.out + tile.rows[row] * columns + at[v], sums[row][v]);
        }
      }
      column = at[kAtOnce - 1] + kLanes;
    }
  }
}
