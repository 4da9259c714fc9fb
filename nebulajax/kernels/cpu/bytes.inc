// Multiplies a quantized matrix by inputs that are rounded to bytes, a group at a time. Within a
// group the arithmetic is on integers.

struct RoundedGroup {
  int8_t codes[kGroup];
  float scale;
  float totals[2];    // Minus the sum of each part's rounded inputs. An offset multiplies it.
  int32_t starts[2];  // What the codes' zero takes from each part's dot product.
};

// A group's largest magnitude becomes 127.
template <int Parts, int Zero>
TARGET void RoundInputs(const Matmul& problem, int64_t tile, const float* inputs) {
  constexpr int kVectors = kGroup / kLanes;
  const int64_t rows = problem.RowsOf(tile), groups = problem.inner / kGroup;
  const int zero = problem.offsets.coarse ? 0 : Zero;
  constexpr Larger larger;
  constexpr Plus add;
  for (int64_t row = 0; row < rows; ++row) {
    const float* x = inputs + row * problem.inner;
    RoundedGroup* const to = problem.Prepared<RoundedGroup, kGroup>(tile) + row;
    for (int64_t first = 0; first < groups; first += kLanes) {  // A lane for each group.
      const int count = std::min<int64_t>(kLanes, groups - first);
      Floats peaks[kLanes], halves[2][kLanes];
      UNROLL for (int g = 0; g < kLanes; ++g) {
        Floats zeros = {};
        Pin(zeros);  // Or the compiler clears the arrays with a slow string instruction.
        peaks[g] = halves[0][g] = halves[1][g] = zeros;
      }
      for (int g = 0; g < count; ++g) {
        UNROLL for (int at = 0; at < kGroup; at += kLineBytes / sizeof(float)) {
          __builtin_prefetch(x + (first + kLanes + g) * kGroup + at);
        }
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
        const Floats totals = -sums * scales;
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

// The arithmetic on one group, whichever way its codes are read. Without byte dots, products gather
// in 16 bits for a `Run` of quads, which is as long as they cannot overflow. Whole bytes would
// overflow at once, so they are taken as two `Nibbles`.
template <bool HasByteDots, int Parts, int Run, int Nibbles>
struct GroupArithmetic {
  static constexpr int kParts = Parts, kNibbles = Nibbles, kPartQuads = kQuads / Parts;

  // Adds one part's products to `dots`. `codes.At(nibble, quad, vector)` gives the operands.
  template <int Rows, int Vectors, typename Source>
  static INLINE void Dot(Source codes, int part, const RoundedGroup* x, Ints (&dots)[Rows][Vectors]) {
    UNROLL for (int nibble = 0; nibble < Nibbles; ++nibble) {
      UNROLL for (int first = part * kPartQuads; first < (part + 1) * kPartQuads; first += Run) {
        Shorts shorts[Rows][Vectors] = {};
        UNROLL for (int quad = first; quad < first + Run; ++quad) {
          Words operands[Vectors];
          Forget(codes.group), Forget(x);
          UNROLL for (int v = 0; v < Vectors; ++v) {
            operands[v] = codes.At(nibble, quad, v);
            Pin(operands[v]);
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            Words inputs = SplatWord(x[r].codes + 4 * quad);
            Pin(inputs);
            UNROLL for (int v = 0; v < Vectors; ++v) {
              if constexpr (HasByteDots) {
                AddByteDots(dots[r][v], operands[v], inputs);
                Pin(dots[r][v]);
              } else {
                const Shorts products = ShortDots(operands[v], inputs);
                shorts[r][v] = quad == first ? products : shorts[r][v] + products;
                Pin(shorts[r][v]);
              }
            }
          }
        }
        UNROLL for (int r = 0; r < (HasByteDots ? 0 : Rows); ++r) {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            dots[r][v] += SumShorts(shorts[r][v], nibble ? 16 : 1);
          }
        }
      }
    }
  }

  template <int Rows, int Vectors>
  static INLINE void Start(const RoundedGroup* x, int part, Ints (&dots)[Rows][Vectors]) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = (Ints)SplatWord(x[r].starts + part);
    }
  }

  // Every kernel rounds exactly so, which is why a row's result is the same in any of them.
  template <bool HasOffsets, int Rows, int Vectors>
  static INLINE void Finish(const Ints (&dots)[Rows][Vectors], const RoundedGroup* __restrict x,
                            int part, const Floats* __restrict scales,
                            const Floats* __restrict offsets, Floats (*__restrict sums)[Vectors]) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats products = __builtin_convertvector(dots[r][v], Floats);
        Floats sum = MultiplyAdd(products, scales[v] * x[r].scale, sums[r][v]);
        if constexpr (HasOffsets) sum = MultiplyAdd(offsets[v], Splat(x[r].totals[part]), sum);
        Pin(sum);
        sums[r][v] = sum;
      }
    }
  }
};

// For few rows. It unpacks the codes in registers.
template <typename OwnCodes, bool HasByteDots>
struct ByteKernel {
  using Codes = OwnCodes;
  static constexpr int kStreams = Codes::kBits, kParts = Codes::kParts;
  static constexpr int kValueBits = Codes::kValueBits;
  static constexpr bool kIsSigned = kValueBits == 8 && HasByteDots && kDotsSignedCodes;
  static constexpr int kZero = kIsSigned ? 0 : Codes::kZero;
  static constexpr int kNibbles = kValueBits == 8 && !HasByteDots ? 2 : 1;
  static constexpr int kRun = HasByteDots || kValueBits <= 4 || kValueBits == 8
                                  ? kQuads / kParts
                                  : kQuads >> std::max(kValueBits - 4, 0);
  using Arithmetic = GroupArithmetic<HasByteDots, kParts, kRun, kNibbles>;

  // Each count of rows is compiled apart, and these kernels are the longest.
  static constexpr int kMostRows = HasByteDots ? kByteRows : std::min(kByteRows, 5);

  // One group of a chunk, as the dot products take it.
  struct Group {
    const Words* group;
    int64_t stride;
    Words levels;

    INLINE explicit Group(const Chunk& chunk)
        : group(reinterpret_cast<const Words*>(chunk.codes)),
          stride(chunk.stream_bytes / sizeof(Words)),
          levels(Codes::kHasLevels ? chunk.levels : Words{}) {}

    INLINE Words At(int nibble, int quad, int vector) const {
      const Words stored = Unpack<Codes::kBits>(group + vector, stride, quad);
      return Codes::kHasLevels ? LookUp(Operands(levels, nibble), stored) : Operands(stored, nibble);
    }

    static INLINE Words Operands(Words values, int nibble) {
      if (kNibbles == 2) return values >> 4 * nibble & 0x0f0f0f0fu;
      return values ^ (kIsSigned ? 0x80808080u : 0);
    }
  };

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
    Group codes(chunk);
    for (int64_t group = 0; group < chunk.groups; ++group, x += Rows) {
      fetcher.FetchGroup();
      UNROLL for (int part = 0; part < kParts; ++part) {
        Ints dots[Rows][kPanelVectors];
        Arithmetic::Start(x, part, dots);
        Arithmetic::Dot(codes, part, x, dots);
        const Floats* scales = chunk.scales[group * kParts + part];
        const Floats* offsets = chunk.offsets[group * kParts + part];
        Forget(sums);
        if (Codes::kMayHaveOffsets && chunk.has_offsets) {
          Arithmetic::template Finish<true>(dots, x, part, scales, offsets, sums);
        } else {
          Arithmetic::template Finish<false>(dots, x, part, scales, offsets, sums);
        }
      }
      codes.group += kPanelVectors;
    }
  }
};
