// As `sampling/noise.py`: Threefry's bits for each token id, as Gumbel noise.

// Threefry-2x32 with 20 rounds, of the counter (0, x).
template <typename Word>
INLINE std::pair<Word, Word> Threefry(uint32_t key_a, uint32_t key_b, Word x) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key_a, key_b, key_a ^ key_b ^ 0x1bd11bda};
  Word a = Word{} + key_a, b = x + key_b;
  UNROLL for (uint32_t group = 0; group < 5; ++group) {
    UNROLL for (int round = 0; round < 4; ++round) {
      const int bits = kRotations[group % 2][round];
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[(group + 1) % 3];
    b += keys[(group + 2) % 3] + group + 1;
  }
  return {a, b};
}

// ln((1 + s) / (1 - s)), for |s| up to 0.18.
INLINE Floats LogOfRatio(Floats s) {
  Floats series = Splat(2.0f / 9);
  UNROLL for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = MultiplyAdd(series, s * s, Splat(term));
  }
  return s * series;
}

// For a positive, normal x.
INLINE Floats Log(Floats x) {
  constexpr int32_t kRootOfAHalf = 0x3f3504f3;
  const Ints twos = ((Ints)x - kRootOfAHalf) >> 23;
  const Floats rest = (Floats)((Words)x - ((Words)twos << 23));
  const Floats whole = __builtin_convertvector(twos, Floats);
  return MultiplyAdd(whole, Splat(0.693147181f), LogOfRatio((rest - 1) / (rest + 1)));
}

INLINE Floats GumbelOf(Words bits) {
  const Floats unbounded = (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-32f;
  const Floats uniform = unbounded < 1 ? unbounded : Splat(1 - 0x1p-24f);
  // Taking a small value from 1 would lose its last digits.
  return -Log(uniform < 0.25f ? LogOfRatio(uniform / (2 - uniform)) : -Log(1 - uniform));
}

INLINE Floats NoiseFor(std::pair<uint32_t, uint32_t> key, Words ids) {
  const auto [a, b] = Threefry(key.first, key.second, ids);
  return GumbelOf(a ^ b);
}

TARGET void AddNoise(const NoisyRow& row, int64_t first, int64_t end) {
  const auto key = Threefry(row.key[0], row.key[1], row.position);
  for (; first + kLanes <= end; first += kLanes) {
    const Floats noise = NoiseFor(key, Read<Words>(row.ids + first));
    Store(row.scores + first, Load(row.scores + first) + noise);
  }
  for (; first < end; ++first) row.scores[first] += NoiseFor(key, SplatWord(row.ids + first))[0];
}
