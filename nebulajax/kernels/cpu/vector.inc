// Arithmetic on vectors of LANES floats.

constexpr int kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t SignedHalves __attribute__((vector_size(2 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
using EachLane = std::make_integer_sequence<int, kLanes>;

#define INLINE TARGET inline __attribute__((always_inline))
// A loop over an array of vectors must unroll fully, or the array leaves its registers.
#define UNROLL _Pragma("GCC unroll 16")

template <typename Vector>
INLINE Vector Read(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void Write(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

INLINE void Store(float* to, Floats vector) { Write(to, vector); }

// Keeps a value in its register and its turn. Without it GCC reorders a tile's FMAs, and spills.
template <typename Vector>
INLINE void Pin([[maybe_unused]] Vector& value) {
#if defined(HAS_X86_CONVERSIONS) && !defined(__clang__)
  asm volatile("" : "+v"(value));
#endif
}

// What is read through the pointer is then read afresh, and not kept in a register that is needed.
template <typename Pointer>
INLINE void Forget(Pointer& pointer) {
  asm volatile("" : "+r"(pointer));
}

INLINE Floats Splat(float x) { return x - Floats{}; }

// Fused wherever the processor can, so that no path rounds otherwise than another.
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
#elif defined(HAS_X86_CONVERSIONS)
  return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)sum);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + sum;
#endif
}

INLINE Bytes LowBytes(Words words) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Bytes)_mm512_maskz_cvtepi32_epi8(-1, (__m512i)words);
#elif defined(HAS_X86_CONVERSIONS)
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  const Words both = (Words)_mm256_permutevar8x32_epi32(gathered, _mm256_set1_epi64x(4ll << 32));
  return Read<Bytes>(&both);
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

INLINE Words SplatWord(const void* from) { return Read<uint32_t>(from) + Words{}; }

INLINE Floats Load(const float* from) { return Read<Floats>(from); }

INLINE Floats Load(const BFloat16* from) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(-1, Read<__m256i>(from)) << 16);
#elif defined(HAS_X86_CONVERSIONS)
  return (Floats)((Words)_mm256_cvtepu16_epi32(Read<__m128i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(Read<Halves>(from), Words) << 16);
#endif
}

INLINE Ints Extend(const int8_t* from) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Ints)_mm512_maskz_cvtepi8_epi32(-1, Read<__m128i>(from));
#elif defined(HAS_X86_CONVERSIONS)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(__aarch64__)
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(Read<int32_t>(from)));
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
#else
  return __builtin_convertvector(Read<Bytes>(from), Ints);
#endif
}

INLINE Floats Load(const int8_t* from) { return __builtin_convertvector(Extend(from), Floats); }

// Each byte of `indexes` is below 16, and `table` repeats its first 16 bytes.
INLINE Words LookUp(Words table, Words indexes) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indexes);
#elif defined(HAS_X86_CONVERSIONS)
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indexes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indexes);
#else
  uint8_t from[sizeof(Words)], bytes[sizeof(Words)];
  Write(from, table), Write(bytes, indexes);
  _Pragma("GCC unroll 1") for (uint8_t& byte : bytes) byte = from[byte];
  return Read<Words>(bytes);
#endif
}

INLINE Floats Load(const Float16* from) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Floats)_mm512_maskz_cvtph_ps(-1, Read<__m256i>(from));
#elif defined(HAS_X86_CONVERSIONS)
  return (Floats)_mm256_cvtph_ps(Read<__m128i>(from));
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16(Read<float16x4_t>(from));
#else
  // The exponent's bias moves from 15 to 127. Subnormals go by way of integers, since XLA's
  // threads flush subnormal floats to zero.
  const Words bits = __builtin_convertvector(Read<Halves>(from), Words);
  const Ints magnitude = (Ints)(bits & 0x7fff), is_subnormal = magnitude < 0x400;
  const Ints normal = (magnitude << 13) + (112 << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return (Floats)((Words)((subnormal & is_subnormal) | (normal & ~is_subnormal)) |
                  (bits & 0x8000) << 16);
#endif
}

// Its bits, moved into a float16's places, stand for a 256th of it, subnormals included.
INLINE Floats Load(const Float8* from) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  const Halves extended = (Halves)_mm256_cvtepi8_epi16(Read<__m128i>(from));
#elif defined(HAS_X86_CONVERSIONS)
  const Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  const Halves extended = (Halves)__builtin_convertvector(Read<Bytes>(from), SignedHalves);
#endif
  const Halves moved = extended << 7 & 0xbfff;
  return Load(reinterpret_cast<const Float16*>(&moved)) * 256.0f;
}

// Lanes from kLanes on are those of `b`.
template <int... Lanes>
INLINE Floats Shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  return __builtin_shuffle(a, b, Ints{Lanes...});
#endif
}

// Exchanges the lanes whose numbers differ in `Bit`.
template <int Bit, int... Lane>
INLINE Floats Swap(Floats v, std::integer_sequence<int, Lane...>) {
  return Shuffle<(Lane ^ Bit)...>(v, v);
}

// `b` in the lanes whose number has `Bit`, and `a` in the others.
template <int Bit, int... Lane>
INLINE Floats Blend(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return Shuffle<(Lane & Bit ? Lane + kLanes : Lane)...>(a, b);
}

template <int First, int... Lane>
INLINE Floats Interleave(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return Shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Lane i combines all the lanes of vectors[i]. That is far cheaper than folding each alone.
template <int Count = kLanes, typename Combine>
INLINE Floats FoldEach(const Floats* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    const Floats a = FoldEach<kHalf>(vectors, combine),
                 b = FoldEach<kHalf>(vectors + kHalf, combine);
    return combine(Blend<kHalf>(a, b, EachLane{}),
                   Swap<kHalf>(Blend<kHalf>(b, a, EachLane{}), EachLane{}));
  }
}

struct Plus {
  INLINE Floats operator()(Floats a, Floats b) const { return a + b; }
};

// Of magnitudes. Compared as bits, a NaN is the largest, and so is not lost.
struct Larger {
  INLINE Floats operator()(Floats a, Floats b) const { return (Ints)a > (Ints)b ? a : b; }
};

INLINE float Sum(Floats v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

template <int Bit = 1>
INLINE float SumByHalves(Floats v) {
  if constexpr (Bit == kLanes) {
    return v[0];
  } else {
    return SumByHalves<2 * Bit>(v + Swap<Bit>(v, EachLane{}));
  }
}

template <int Bit = 1>
INLINE float Largest(Floats v) {
  if constexpr (Bit == kLanes) {
    return v[0];
  } else {
    const Floats other = Swap<Bit>(v, EachLane{});
    return Largest<2 * Bit>(v > other ? v : other);
  }
}

// e^x for x <= 0, to float32 rounding. Exactly 0 below -87.
INLINE Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
  const Floats twos = MultiplyAdd(x, Splat(1.44269504f), Splat(kRounder)), whole = twos - kRounder;
  Floats rest = MultiplyAdd(whole, Splat(-0.693359375f), x);  // ln 2 in two parts.
  rest = MultiplyAdd(whole, Splat(2.12194440e-4f), rest);
  Floats series = Splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = MultiplyAdd(series, rest, Splat(term));
  }
  return x < -87.0f ? Floats{} : series * (Floats)((Words)twos << 23);
}

INLINE Floats Sigmoid(Floats x) {
  const Floats small = Exp(x < 0 ? x : -x);
  return (x < 0 ? small : Splat(1)) / (1 + small);
}
