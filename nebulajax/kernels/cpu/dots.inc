// Dot products within each word of a vector. The newer instructions are written as assembly, so
// that one compilation serves processors with and without them.

#if defined(HAS_X86_CONVERSIONS) || defined(__aarch64__)
constexpr bool kMayHaveDots = true;
#else
constexpr bool kMayHaveDots = false;
#endif

#if (defined(HAS_X86_CONVERSIONS) && LANES == 16) || defined(__aarch64__)
constexpr bool kMayHavePairDots = true;
#else
constexpr bool kMayHavePairDots = false;
#endif

#ifdef __aarch64__
constexpr bool kDotsSignedCodes = true;
#else
constexpr bool kDotsSignedCodes = false;
#endif

// With kByteDots: four codes times four signed bytes.
INLINE void AddByteDots(Ints& sums, Words codes, Words inputs) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#elif defined(HAS_X86_CONVERSIONS)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#elif defined(__aarch64__)
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(inputs));
#endif
}

// With kPairDots: two bfloat16s times two.
INLINE void AddPairDots(Floats& sums, Words weights, Words inputs) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#elif defined(__aarch64__)
  asm(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(weights), "w"(inputs));
#endif
}

// On any processor: two codes times two signed bytes. The result must fit its 16 bits.
INLINE Shorts ShortDots(Words codes, Words inputs) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(HAS_X86_CONVERSIONS)
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
  const Shorts even = (Shorts)(inputs << 8) >> 8, odd = (Shorts)inputs >> 8;
  return ((Shorts)codes & 0xff) * even + ((Shorts)codes >> 8) * odd;
#endif
}

// The sum of each word's two shorts, times `weight`.
INLINE Ints SumShorts(Shorts shorts, int16_t weight) {
#if defined(HAS_X86_CONVERSIONS) && LANES == 16
  return (Ints)_mm512_madd_epi16((__m512i)shorts, _mm512_set1_epi16(weight));
#elif defined(HAS_X86_CONVERSIONS)
  return (Ints)_mm256_madd_epi16((__m256i)shorts, _mm256_set1_epi16(weight));
#else
  return (((Ints)((Words)shorts << 16) >> 16) + ((Ints)shorts >> 16)) * weight;
#endif
}
