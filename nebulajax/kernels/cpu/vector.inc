// Eight-lane arithmetic. Included once per instruction set, with TARGET set to its attribute.

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(16)));
constexpr int kLanes = 8;

#define INLINE TARGET inline __attribute__((always_inline))

template <typename Vector>
INLINE Vector Read(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE void Store(float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }

INLINE Floats Splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }

INLINE Floats Load(const float* from) { return Read<Floats>(from); }

INLINE Floats Load(const BFloat16* from) {
  return (Floats)(__builtin_convertvector(Read<Halves>(from), Words) << 16);
}

INLINE Floats Load(const Float16* from) {
#ifdef HAS_F16C
  return (Floats)_mm256_cvtph_ps(Read<__m128i>(from));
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

INLINE float Sum(Floats v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

// e^x for x <= 0, to float32 rounding. Exactly 0 below -87.
INLINE Floats Exp(Floats x) {
  const Ints underflows = x < -87.0f;
  x = (Floats)((Ints)x & ~underflows);
  const Ints twos = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(twos, Floats);
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts.
  Floats series = Splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  return (Floats)((Ints)(series * (Floats)((twos + 127) << 23)) & ~underflows);
}
