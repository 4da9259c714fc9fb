// The parts of attention to one block of keys: two small matmuls, with a softmax between.
//
// Each score and each weighted value is one running sum, in an order that depends on nothing but
// the key's position. So a query's result is the same in any tile.

constexpr int kBlockPages = kBlockKeys / kPage;
constexpr float kNoPeak = -1e30f;  // Finite, so that a query which sees no key yields no NaN.

// The two kinds of arithmetic. A word of operands holds `kValues`, which lie a vector apart.
struct InFloats {
  static constexpr int kValues = 1;
  static INLINE Words Word(const Floats* values) { return (Words)values[0]; }
  static INLINE void Add(Floats& sums, Words a, Words b) {
    sums = MultiplyAdd((Floats)a, (Floats)b, sums);
  }
};

struct InPairs {
  static constexpr int kValues = 2;
  static INLINE Words Word(const Floats* values) {
    return ((Words)values[0] + 0x8000) >> 16 | (((Words)values[1] + 0x8000) & 0xffff0000u);
  }
  static INLINE void Add(Floats& sums, Words a, Words b) { AddPairDots(sums, a, b); }
};

// The pages of one head in one block. Only the keys in [first, end) may be read.
struct Block {
  const char* pages[kBlockPages];  // As `Attention::cache` has them.
  int64_t position;                // Of the block's key 0.
  int first, end;
};

// Asks memory for a task's pages before they are used. Bursts stall the core, so `Fetch` asks for a
// few lines, and is called about every hundred cycles. It reads two pages side by side.
struct Lookahead {
  static constexpr int kPages = 2, kLines = 8;
  const char* const* next;   // In a list of the pages, which goes on past the last.
  const char* const* limit;  // It stays within the cache's reach.
  int64_t offset, page_bytes;

  INLINE void Fetch() {
    if (next >= limit) return;
    UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(next[line % kPages] + offset + line / kPages * kLineBytes);
    }
    offset += kLines / kPages * kLineBytes;
    if (offset >= page_bytes) next += kPages, offset = 0;
  }
};

// The right operand of a matmul has a strip for each vector of outputs, which runs down the sum.
// These three kinds give `At(strip, step)` as words, and say how many bytes of the cache that reads.

// Which of a head's dimensions, or of a block's keys, the first value of a step's word is.
template <typename Arithmetic>
constexpr size_t PlaceOfStep(size_t step) {
  return step / kLanes * kLanes * Arithmetic::kValues + step % kLanes;
}

// A strip is a vector of keys. Those that are not to be read give scores that are masked later.
template <typename Arithmetic, typename Element>
struct StoredKeys {
  static constexpr int kBytesRead = Arithmetic::kValues * kLanes * sizeof(Element);
  const Element* strips[kBlockKeys / kLanes];

  explicit StoredKeys(const Block& block) {
    for (int key = 0; key < kBlockKeys; key += kLanes) {
      strips[key / kLanes] = reinterpret_cast<const Element*>(block.pages[key / kPage]) + key % kPage;
    }
  }

  INLINE Words At(int64_t strip, int64_t step) const {
    const Element* keys = strips[strip] + PlaceOfStep<Arithmetic>(step) * kPage;
    Floats values[Arithmetic::kValues];
    UNROLL for (int at = 0; at < Arithmetic::kValues; ++at) values[at] = Load(keys + at * kLanes * kPage);
    return Arithmetic::Word(values);
  }
};

// A strip is a vector of dimensions. Values that are not to be read are zeros, as they may be NaN.
template <typename Arithmetic, typename Element>
struct StoredValues {
  static constexpr int kBytesRead = Arithmetic::kValues * kLanes * sizeof(Element);
  alignas(kLineBytes) static constexpr Element kZeros[kMostHeadSize] = {};
  const Element* rows[kBlockKeys];

  INLINE StoredValues(const Block& block, int64_t head_dim) {
    for (int page = 0; page < kBlockPages; ++page) {
      const Element* values = reinterpret_cast<const Element*>(block.pages[page]) + kPage * head_dim;
      UNROLL for (int key = 0; key < kPage; ++key) rows[page * kPage + key] = values + key * head_dim;
    }
    std::fill(rows, rows + block.first, kZeros);
    std::fill(rows + block.end, rows + RoundUp(block.end, Arithmetic::kValues * kLanes), kZeros);
  }

  INLINE Words At(int64_t strip, int64_t step) const {
    Floats values[Arithmetic::kValues];
    UNROLL for (int at = 0; at < Arithmetic::kValues; ++at) {
      values[at] = Load(rows[PlaceOfStep<Arithmetic>(step) + at * kLanes] + strip * kLanes);
    }
    return Arithmetic::Word(values);
  }
};

// Either of those, widened once for many queries.
struct Widened {
  static constexpr int kBytesRead = 0;
  Words* words;
  int64_t stride;

  INLINE Words& At(int64_t strip, int64_t step) const { return words[strip * stride + step]; }
};

// A part of a right operand. Its steps are in whole vectors.
struct Extent { int64_t first_strip, end_strip, first_step, end_step; };

// So that memory is asked for as fast as it is read, or as fast as it can give.
template <typename Right, int Vectors>
constexpr int kStepsAFetch =
    Right::kBytesRead ? std::clamp(Lookahead::kLines * kLineBytes / (Vectors * Right::kBytesRead), 1, kLanes)
                      : std::min(kLanes, 8);

// Widening asks memory for little, since the matmuls that follow leave time enough.
template <typename Stored>
TARGET __attribute__((noinline)) void Widen(const Stored& stored, Extent extent, Widened to,
                                            Lookahead& lookahead) {
  for (int64_t first = extent.first_step; first < extent.end_step; first += kLanes) {
    for (int64_t strip = extent.first_strip; strip < extent.end_strip; ++strip) {
      lookahead.Fetch();
      const int64_t aligned = first & -kLanes;  // The compiler can then place each step.
      UNROLL for (int step = 0; step < kLanes; ++step) to.At(strip, aligned + step) = stored.At(strip, aligned + step);
    }
  }
}

// The left operand and the product, for a few queries. Both begin at step 0 and strip 0, and both
// have room for rows past `count`, which a matmul may compute too.
struct QueryRows {
  const float* left;
  int64_t left_stride;
  float* out;
  int64_t out_stride, count;
};

template <typename Arithmetic, int Rows, int Vectors, typename Right>
INLINE void MultiplyStrips(QueryRows rows, const Right& right, Extent extent, Lookahead& lookahead) {
  constexpr int kSteps = kStepsAFetch<Right, Vectors>;
  for (int64_t& strip = extent.first_strip; strip + Vectors <= extent.end_strip; strip += Vectors) {
    Floats sums[Rows][Vectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
    }
    for (int64_t first = extent.first_step; first < extent.end_step; first += kSteps) {
      lookahead.Fetch();
      _Pragma("GCC unroll 2") for (int within = 0; within < kSteps; ++within) {
        const int64_t step = first + within;
        Words loaded[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          loaded[v] = right.At(strip + v, step);
          if (Rows > 1) Pin(loaded[v]);
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          Words repeated = SplatWord(rows.left + r * rows.left_stride + step);
          Pin(repeated);
          UNROLL for (int v = 0; v < Vectors; ++v) {
            Arithmetic::Add(sums[r][v], loaded[v], repeated);
            Pin(sums[r][v]);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* out = rows.out + r * rows.out_stride + strip * kLanes;
      UNROLL for (int v = 0; v < Vectors; ++v) Store(out + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (Vectors > 1) MultiplyStrips<Arithmetic, Rows, Vectors / 2>(rows, right, extent, lookahead);
}

// Takes the least of `Sizes` that has room for the rows. Few rows take more strips at once, to have
// enough independent sums to hide their latency.
template <typename Arithmetic, int Rows, int... Sizes, typename Right>
TARGET __attribute__((noinline)) void MultiplyRows(const QueryRows& rows, const Right& given,
                                                   const Extent& extent, Lookahead& lookahead) {
  if constexpr (sizeof...(Sizes) > 0) {
    if (rows.count > Rows) return MultiplyRows<Arithmetic, Sizes...>(rows, given, extent, lookahead);
  }
  // A small operand is copied into registers.
  const std::conditional_t<std::is_same_v<Right, Widened>, Right, const Right&> right = given;
  constexpr int kVectors = Rows == 1 ? 8 : Rows == 2 ? 4 : kWideVectors;
  MultiplyStrips<Arithmetic, Rows, kVectors>(rows, right, extent, lookahead);
}

template <int... Lane>
INLINE Ints LaneNumbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

struct Keys { int first, end; };  // Within a block.

// Turns one query's scores for `computed` into the words of its weights, in place. It sees only
// `seen` of them. Also gives the largest score, and the sum of the weights.
template <typename Arithmetic>
TARGET __attribute__((noinline)) void Weigh(float* scores, Keys computed, Keys seen, float cap,
                                            float& peak, float& total) {
  for (int key = computed.first; cap && key < computed.end; key += kLanes) {
    Store(scores + key, cap * (2 * Sigmoid(Load(scores + key) * (2 / cap)) - 1));  // tanh
  }
  if (seen.first > computed.first || seen.end < computed.end) {
    for (int key = computed.first; key < computed.end; key += kLanes) {
      const Ints keys = LaneNumbers(EachLane{}) + key;
      const Ints is_seen = (keys >= seen.first) & (keys < seen.end);
      Store(scores + key, is_seen ? Load(scores + key) : Splat(-INFINITY));
    }
  }
  Floats peaks = Splat(kNoPeak);
  for (int key = computed.first; key < computed.end; key += kLanes) {
    peaks = Load(scores + key) > peaks ? Load(scores + key) : peaks;
  }
  const float largest = Largest(peaks);
  Floats totals = {};
  for (int key = computed.first; key < computed.end; key += Arithmetic::kValues * kLanes) {
    Floats weights[Arithmetic::kValues];
    UNROLL for (int at = 0; at < Arithmetic::kValues; ++at) {
      weights[at] = Exp(Load(scores + key + at * kLanes) - largest);
      Pin(weights[at]);
      totals += weights[at];
    }
    Write(scores + key / Arithmetic::kValues, Arithmetic::Word(weights));
  }
  peak = largest;
  total = SumByHalves(totals);
}
