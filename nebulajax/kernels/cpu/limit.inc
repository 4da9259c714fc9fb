// The quickest that one thread can multiply bytes: independent sums, and no memory. Benchmarks hold
// the kernels against it.

// The compiler must take it to be both used and changed.
template <typename Vector>
INLINE void Keep(Vector& value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif defined(HAS_X86_CONVERSIONS) || (defined(__x86_64__) && LANES == 4)
  asm volatile("" : "+x"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

// Returns how many multiply-adds it did.
template <bool HasByteDots>
TARGET int64_t MultiplyNothing(int64_t steps) {
  constexpr int kSums = 12;
  Ints sums[kSums] = {};
  Words codes = 0x01020304u + Words{}, inputs = 0x05060708u + Words{};
  for (int64_t step = 0; step < steps; ++step) {
    UNROLL for (Ints& sum : sums) {
      if constexpr (HasByteDots) {
        AddByteDots(sum, codes, inputs);
      } else {
        Keep(codes);
        sum = (Ints)((Shorts)sum + ShortDots(codes, inputs));
      }
      Keep(sum);
    }
  }
  return steps * kSums * sizeof(Words);
}

inline int64_t MultiplyAtTheLimit(int dots, int64_t steps) {
  return dots & kByteDots ? MultiplyNothing<kMayHaveDots>(steps) : MultiplyNothing<false>(steps);
}
