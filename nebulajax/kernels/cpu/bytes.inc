// Multiplies a quantized matrix by inputs that are rounded to bytes, a group at a time. Within a
// group the arithmetic is on integers.

struct RoundedGroup {
  int8_t codes[kGroup];
  float scale, total;  // `total` is the sum of the rounded inputs, which an offset multiplies.
  int32_t starts[2];   // What the codes' zero takes from each part's dot product.
};

// A group's largest magnitude becomes 127.
template <int Bits, bool IsSigned>
TARGET void RoundInputs(const Matmul& problem, int64_t tile) {
  constexpr int kVectors = kGroup / kLanes;
  const int64_t rows = problem.RowsOf(tile), groups = problem.inner / kGroup;
  const int zero = problem.offsets.coarse || IsSigned ? 0 : 1 << (Bits - 1);
  constexpr Larger larger;
  constexpr Plus add;
  for (int64_t row = 0; row < rows; ++row) {
    const float* x = problem.x + (problem.FirstRow(tile) + row) * problem.inner;
    RoundedGroup* const to = problem.Prepared<RoundedGroup, kGroup>(tile) + row;
    for (int64_t first = 0; first < groups; first += kLanes) {  // A lane for each group.
      const int count = std::min<int64_t>(kLanes, groups - first);
      Floats peaks[kLanes] = {}, halves[2][kLanes] = {};
      for (int g = 0; g < count; ++g) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Words bits = Read<Words>(x + (first + g) * kGroup + v * kLanes);
          peaks[g] = larger(peaks[g], (Floats)(bits & 0x7fffffffu));
        }
      }
      const Floats scales = FoldEach(peaks, larger) / 127.0f + 1e-30f, inverses = 1.0f / scales;
      for (int g = 0; g < count; ++g) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          // Adding it leaves the nearest integer in the low bits.
          constexpr float kRounder = 0x1.8p23f;
          Floats shifted = Load(x + (first + g) * kGroup + v * kLanes) * inverses[g] + kRounder;
          Write(to[(first + g) * rows].codes + v * kLanes, LowBytes((Words)shifted));
          halves[2 * v / kVectors][g] += shifted - kRounder;
        }
      }
      const Floats low = FoldEach(halves[0], add), high = FoldEach(halves[1], add);
      const Floats totals = (low + high) * scales;
      const Ints starts =
          __builtin_convertvector(kParts<Bits> == 2 ? low : low + high, Ints) * -zero;
      const Ints later_starts = __builtin_convertvector(high, Ints) * -zero;
      for (int g = 0; g < count; ++g) {
        RoundedGroup& group = to[(first + g) * rows];
        group.scale = scales[g], group.total = totals[g];
        group.starts[0] = starts[g], group.starts[1] = later_starts[g];
      }
    }
  }
}

INLINE Floats AddPart(Floats sum, Ints dots, const RoundedGroup& x, Floats scales,
                      const Floats* offsets) {
  sum = MultiplyAdd(__builtin_convertvector(dots, Floats), scales * x.scale, sum);
  return offsets ? MultiplyAdd(-*offsets, Splat(x.total), sum) : sum;
}

template <int Bits, bool HasByteDots>
struct ByteKernel {
  static constexpr int kBits = Bits, kStreams = Bits;
  static constexpr bool kIsSigned = Bits == 8 && HasByteDots && kDotsSignedCodes;
  static constexpr int kPartQuads = kQuads / kParts<Bits>;

  template <int Rows = kByteRows, typename Fetcher>
  static INLINE void Add(const Matmul& problem, const Chunk& chunk, Fetcher fetcher, int64_t row,
                         int64_t rows, RowSums* sums) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return Add<Rows - 1>(problem, chunk, fetcher, row, rows, sums);
    }
    const RoundedGroup* x = static_cast<const RoundedGroup*>(problem.prepared) +
                            row * (problem.inner / kGroup) + chunk.first_group * Rows;
    AddRows<Rows>(chunk, fetcher, x, sums);
  }

  template <int Rows, typename Fetcher>
  static TARGET __attribute__((noinline)) void AddRows(const Chunk& chunk, const Fetcher& first,
                                                       const RoundedGroup* x,
                                                       RowSums* __restrict sums) {
    Fetcher fetcher = first;
    const Words* codes = reinterpret_cast<const Words*>(chunk.codes);
    const int64_t stride = chunk.stream_bytes / sizeof(Words);
    for (int64_t group = 0; group < chunk.groups; ++group, x += Rows, codes += kPanelVectors) {
      fetcher.FetchGroup();
      UNROLL for (int part = 0; part < kParts<Bits>; ++part) {
        Ints dots[Rows][kPanelVectors];
        Dot(codes, stride, part, x, dots);
        const Floats* scales = chunk.scales[group * kParts<Bits> + part];
        if (Bits < 6 && chunk.has_offsets) {
          Finish(dots, x, scales, chunk.offsets[group], sums);
        } else {
          Finish(dots, x, scales, nullptr, sums);
        }
      }
    }
  }

  template <int Rows>
  static INLINE void Dot(const Words* group, int64_t stride, int part, const RoundedGroup* x,
                         Ints (&dots)[Rows][kPanelVectors]) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[r][v] = (Ints)SplatWord(x[r].starts + part);
    }
    // Without byte dots, products gather in 16 bits for as long as they cannot overflow. Whole
    // bytes would at once, so they are taken a nibble at a time.
    constexpr int kNibbles = Bits == 8 && !HasByteDots ? 2 : 1;
    constexpr int kRun = HasByteDots || Bits == 8 ? kPartQuads : kQuads >> (Bits - 4);
    UNROLL for (int nibble = 0; nibble < kNibbles; ++nibble) {
      UNROLL for (int first = part * kPartQuads; first < (part + 1) * kPartQuads; first += kRun) {
        Shorts shorts[Rows][kPanelVectors] = {};
        UNROLL for (int quad = first; quad < first + kRun; ++quad) {
          Words codes[kPanelVectors];
          Forget(group), Forget(x);
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            codes[v] = Unpack<Bits>(group + v, stride, quad) ^ (kIsSigned ? 0x80808080u : 0);
            if (kNibbles == 2) codes[v] = codes[v] >> 4 * nibble & 0x0f0f0f0fu;
            Pin(codes[v]);
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            Words inputs = SplatWord(x[r].codes + 4 * quad);
            Pin(inputs);
            UNROLL for (int v = 0; v < kPanelVectors; ++v) {
              if constexpr (HasByteDots) {
                AddByteDots(dots[r][v], codes[v], inputs);
                Pin(dots[r][v]);
              } else {
                shorts[r][v] += ShortDots(codes[v], inputs);
                Pin(shorts[r][v]);
              }
            }
          }
        }
        UNROLL for (int r = 0; r < (HasByteDots ? 0 : Rows); ++r) {
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            dots[r][v] += SumShorts(shorts[r][v], nibble ? 16 : 1);
          }
        }
      }
    }
  }

  template <int Rows>
  static INLINE void Finish(const Ints (&dots)[Rows][kPanelVectors],
                            const RoundedGroup* __restrict x, const Floats* __restrict scales,
                            const Floats* __restrict offsets, RowSums* __restrict sums) {
    Forget(sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] =
            AddPart(sums[r][v], dots[r][v], x[r], scales[v], offsets ? offsets + v : nullptr);
      }
    }
  }
};
