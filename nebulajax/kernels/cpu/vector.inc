// Arithmetic on vectors of LANES floats.

constexpr int kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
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

INLINE void Store(float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }

// Keeps a value in its register and its turn. Without it GCC reorders a tile's FMAs, and spills.
INLINE void Pin([[maybe_unused]] Floats& value) {
#if defined(HAS_X86_CONVERSIONS) && !defined(__clang__)
  asm volatile("" : "+v"(value));
#endif
}

INLINE Floats Splat(float x) { return x - Floats{}; }

INLINE Floats Load(const float* from) { return Read<Floats>(from); }

INLINE Floats Load(const BFloat16* from) {
  return (Floats)(__builtin_convertvector(Read<Halves>(from), Words) << 16);
}

INLINE Floats Load(const int8_t* from) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Floats)_mm512_maskz_cvtepi32_ps(-1, _mm512_maskz_cvtepi8_epi32(-1, Read<__m128i>(from)));
#elif defined(HAS_X86_CONVERSIONS)
  return (Floats)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#elif defined(__aarch64__)
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(Read<int32_t>(from)));
  return (Floats)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
#else
  return __builtin_convertvector(__builtin_convertvector(Read<Bytes>(from), Ints), Floats);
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

// Lane i is the sum of vectors[i], for `Count` vectors. That is far cheaper than a sum of each.
template <int Count = kLanes>
INLINE Floats SumEach(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    const Floats a = SumEach<kHalf>(vectors), b = SumEach<kHalf>(vectors + kHalf);
    return Blend<kHalf>(a, b, EachLane{}) + Swap<kHalf>(Blend<kHalf>(b, a, EachLane{}), EachLane{});
  }
}

INLINE float Sum(Floats v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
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
  const auto underflows = x < -87.0f;
  x = underflows ? Floats{} : x;
  const Ints twos = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(twos, Floats);
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts.
  Floats series = Splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  return underflows ? Floats{} : series * (Floats)((twos + 127) << 23);
}
