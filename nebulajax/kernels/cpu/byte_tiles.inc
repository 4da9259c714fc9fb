// Quantized matrices in the tile registers. They take the integer products from the vectors, which
// still scale each group. So the results are the same to the bit.

template <typename Arithmetic>
struct MatrixTiler {
  static constexpr int kMostRows = kMostTileRows, kParts = Arithmetic::kParts;
  static constexpr Tiles::Shape kDots{kMostRows, kLineBytes}, kInputs{kMostRows, kGroup / kParts};
  static constexpr Tiles::Shape kCodes{Arithmetic::kPartQuads, kLineBytes};
  // A step is one part of a group. Its products are scaled this many steps later, when they are
  // in memory, and meanwhile two sets of registers take turns.
  static constexpr int kLagSteps = 2, kKeptSteps = 4;

  const Tiles tiles{kDots, kInputs, kCodes, kDots, kInputs, kCodes};

  template <int Dots>
  static INLINE void Multiply(const void* inputs, const Words* codes, Ints* out) {
    constexpr int kInputTile = Dots + 1, kCodeTile = Dots + 2;
    ZeroTile<Dots>();
    LoadTile<kInputTile>(inputs, sizeof(RoundedGroup));
    LoadTile<kCodeTile>(codes, kWideVectors * sizeof(Words));
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Dots), "i"(kInputTile), "i"(kCodeTile));
    StoreTile<Dots>(out);
  }

  // With fewer `rows` than a register has, the rest take what follows in `x`, and are dropped.
  template <bool HasOffsets>
  static TARGET __attribute__((noinline)) void Add(const ExpandedGroup<Arithmetic>* expanded,
                                                   int64_t groups, int64_t rows,
                                                   const RoundedGroup* x,
                                                   const RoundedGroup* next_x, WideSums* out) {
    const int64_t steps = groups * kParts;
    const char* fetched = reinterpret_cast<const char*>(next_x);
    Ints products[kKeptSteps][kMostRows];
    for (int v = 0; v < kWideVectors; ++v) {
      Floats sums[kMostRows][1];
      UNROLL for (int r = 0; r < kMostRows; ++r) sums[r][0] = r < rows ? out[r][v] : Floats{};
      for (int64_t step = 0; step < steps + kLagSteps; ++step) {
        if (step < steps) {
          const int64_t group = step / kParts, part = step % kParts;
          const int8_t* inputs = x[group * rows].codes + part * kInputs.bytes;
          const Words* codes = &expanded[group].codes[0][part * kCodes.rows][v];
          if (step % 2 == 0) Multiply<0>(inputs, codes, products[step % kKeptSteps]);
          if (step % 2 == 1) Multiply<3>(inputs, codes, products[step % kKeptSteps]);
          UNROLL for (int line = 0; line < 4 / kParts; ++line, fetched += kLineBytes) {
            __builtin_prefetch(fetched);
          }
        }
        if (step < kLagSteps) continue;
        const int64_t done = step - kLagSteps, group = done / kParts, part = done % kParts;
        UNROLL for (int r = 0; r < kMostRows; ++r) {
          const RoundedGroup* input = x + group * rows + r;
          Ints dots[1][1] = {};
          if (!HasOffsets) Arithmetic::Start(input, part, dots);
          dots[0][0] += products[done % kKeptSteps][r];
          Arithmetic::template Finish<HasOffsets>(dots, input, part, expanded[group].scales[part] + v,
                                                  expanded[group].offsets[part] + v, sums + r);
        }
      }
      UNROLL for (int r = 0; r < kMostRows; ++r) {
        if (r < rows) out[r][v] = sums[r][0];
      }
    }
  }
};

// Whether tiles gain depends on how soon a processor reads them out, so both tilers are tried on
// one made-up chunk. It takes under a millisecond.
class TilerTrial {
 public:
  TARGET TilerTrial() {
    std::minstd_rand random;
    for (RoundedGroup& group : row_) {
      for (int8_t& code : group.codes) code = random();
      group.scale = group.totals[0] = random() % 100 / 3.0f;
    }
    for (auto& group : expanded_) {
      uint8_t* const codes = reinterpret_cast<uint8_t*>(group.codes);
      std::generate_n(codes, sizeof group.codes, std::ref(random));
      for (Floats& scale : group.scales[0]) scale = Splat(random() % 100 / 7.0f);
      for (Floats& offset : group.offsets[0]) offset = Splat(random() % 100 / 7.0f);
    }
    WideSums in_vectors[kRows] = {}, in_tiles[kRows] = {};
    const auto vector_time = BestTime<VectorTiler<Arithmetic>>(in_vectors);
    are_tiles_quicker = BestTime<MatrixTiler<Arithmetic>>(in_tiles) < vector_time;
    are_results_equal = std::memcmp(in_vectors, in_tiles, sizeof in_tiles) == 0;
  }

  bool are_tiles_quicker, are_results_equal;

 private:
  using Arithmetic = ByteKernel<Coding<4>, true>::Arithmetic;
  using Clock = std::chrono::steady_clock;
  static constexpr int kRows = kWideRows * kMostTileRows, kTurns = 32;

  template <typename Tiler>
  TARGET Clock::duration BestTime(WideSums* sums) {
    constexpr int kRowsOfTile = Tiler::kMostRows;
    RoundedGroup x[kChunkGroups * kRowsOfTile];
    for (int at = 0; at < kChunkGroups * kRowsOfTile; ++at) x[at] = row_[at / kRowsOfTile];
    [[maybe_unused]] const Tiler tiler;
    auto best = Clock::duration::max();
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto began = Clock::now();
      for (int first = 0; first < kRows; first += kRowsOfTile) {
        Tiler::template Add<true>(expanded_, kChunkGroups, kRowsOfTile, x, x, sums + first);
      }
      best = std::min(best, Clock::now() - began);
    }
    return best;
  }

  RoundedGroup row_[kChunkGroups] = {};  // Every row has these inputs.
  ExpandedGroup<Arithmetic> expanded_[kChunkGroups] = {};
};
