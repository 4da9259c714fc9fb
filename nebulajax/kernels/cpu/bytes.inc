// Multiplies a quantized matrix by inputs that are rounded to bytes, a group at a time. Within a
// group the arithmetic is on integers.

struct RoundedGroup {
  int8_t codes[kGroup];
  float scale;
  float totals[2];    // The sum of each part's rounded inputs, which an offset multiplies.
  int32_t starts[2];  // What the codes' zero takes from each part's dot product.
};

// A group's largest magnitude becomes 127.
template <int Parts, int Zero>
TARGET void RoundInputs(const Matmul& problem, int64_t tile) {
  constexpr int kVectors = kGroup / kLanes;
  const int64_t rows = problem.RowsOf(tile), groups = problem.inner / kGroup;
  const int zero = problem.offsets.coarse ? 0 : Zero;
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
      UNROLL for (int part = 0; part < Parts; ++part) {
        const Floats sums = Parts == 1 ? low + high : part ? high : low;
        const Floats totals = sums * scales;
        const Ints starts = __builtin_convertvector(sums, Ints) * -zero;
        for (int g = 0; g < count; ++g) {
          RoundedGroup& group = to[(first + g) * rows];
          group.scale = scales[g];
          group.totals[part] = totals[g];
          group.starts[part] = starts[g];
        }
      }
    }
  }
}

template <typename OwnCodes, bool HasByteDots>
struct ByteKernel {
  using Codes = OwnCodes;
  static constexpr int kStreams = Codes::kBits, kParts = Codes::kParts;
  static constexpr int kValueBits = Codes::kValueBits, kPartQuads = kQuads / kParts;
  static constexpr bool kIsSigned = kValueBits == 8 && HasByteDots && kDotsSignedCodes;
  static constexpr int kZero = kIsSigned ? 0 : Codes::kZero;

  // Each count of rows is compiled apart, and these kernels are the longest.
  static constexpr int kMostRows = HasByteDots ? kByteRows : std::min(kByteRows, 5);

  template <int Rows = kMostRows, typename Fetcher>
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
    const Words levels = Codes::kHasLevels ? chunk.levels : Words{};
    for (int64_t group = 0; group < chunk.groups; ++group, x += Rows, codes += kPanelVectors) {
      fetcher.FetchGroup();
      UNROLL for (int part = 0; part < kParts; ++part) {
        Ints dots[Rows][kPanelVectors];
        Dot(codes, stride, levels, part, x, dots);
        const Floats* scales = chunk.scales[group * kParts + part];
        if (Codes::kMayHaveOffsets && chunk.has_offsets) {
          Finish(dots, x, part, scales, chunk.offsets[group * kParts + part], sums);
        } else {
          Finish(dots, x, part, scales, nullptr, sums);
        }
      }
    }
  }

  // Without byte dots, products gather in 16 bits for as long as they cannot overflow. Whole bytes
  // would at once, so they are taken a nibble at a time.
  static constexpr int kNibbles = kValueBits == 8 && !HasByteDots ? 2 : 1;
  static constexpr int kRun = HasByteDots || kValueBits <= 4 || kValueBits == 8
                                  ? kPartQuads
                                  : kQuads >> std::max(kValueBits - 4, 0);

  // Values as the dot product takes them.
  static INLINE Words Operands(Words values, int nibble) {
    if (kNibbles == 2) return values >> 4 * nibble & 0x0f0f0f0fu;
    return values ^ (kIsSigned ? 0x80808080u : 0);
  }

  template <int Rows>
  static INLINE void Dot(const Words* group, int64_t stride, Words levels, int part,
                         const RoundedGroup* x, Ints (&dots)[Rows][kPanelVectors]) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[r][v] = (Ints)SplatWord(x[r].starts + part);
    }
    UNROLL for (int nibble = 0; nibble < kNibbles; ++nibble) {
      UNROLL for (int first = part * kPartQuads; first < (part + 1) * kPartQuads; first += kRun) {
        Shorts shorts[Rows][kPanelVectors] = {};
        UNROLL for (int quad = first; quad < first + kRun; ++quad) {
          Words codes[kPanelVectors];
          Forget(group), Forget(x);
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const Words stored = Unpack<Codes::kBits>(group + v, stride, quad);
            codes[v] = Codes::kHasLevels ? LookUp(Operands(levels, nibble), stored)
                                         : Operands(stored, nibble);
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
                            const RoundedGroup* __restrict x, int part,
                            const Floats* __restrict scales, const Floats* __restrict offsets,
                            RowSums* __restrict sums) {
    Forget(sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats products = __builtin_convertvector(dots[r][v], Floats);
        const Floats sum = MultiplyAdd(products, scales[v] * x[r].scale, sums[r][v]);
        sums[r][v] = offsets ? MultiplyAdd(-offsets[v], Splat(x[r].totals[part]), sum) : sum;
      }
    }
  }
};
