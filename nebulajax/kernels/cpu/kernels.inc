// One instruction set's kernels. `instruction_sets.h` sets the macros that this ends by clearing.

#include "vector.inc"
#include "dots.inc"
#include "operands.inc"
#include "matmul.inc"
#include "quantized.inc"
#include "bytes.inc"
#include "pairs.inc"
#include "rotary.inc"
#include "attention.inc"
#include "recurrence.inc"
#include "best.inc"

#if defined(HAS_X86_CONVERSIONS) && LANES == 16
#define HAS_TILES
#include "tiles.inc"
#endif

template <int Bits, bool HasByteDots, typename Kernel = ByteKernel<Bits, HasByteDots>>
constexpr Multiplier kByBytes = {kByteRows, RoundInputs<Bits, Kernel::kIsSigned>,
                                 MultiplyChunks<Kernel>};

template <int Bits>
Multiplier ForCodes(int dots, bool is_exact) {
  if (is_exact) return {kExactRows, TransposeInputs, MultiplyChunks<ExactKernel<Bits>>};
  return dots & kByteDots ? kByBytes<Bits, kMayHaveDots> : kByBytes<Bits, false>;
}

inline Multiplier ChooseMultiplier(int dots, Format weights, bool is_exact) {
  switch (weights) {
    case Format::kFloat16: return {kTileRows, TransposeInputs, Multiply<Float16>};
    case Format::kBFloat16: return {kTileRows, TransposeInputs, Multiply<BFloat16>};
    case Format::kFloat8:
      return {kExactRows, TransposeInputs, MultiplyChunks<ExactKernel<8, true>>};
    case Format::kCodes4: return ForCodes<4>(dots, is_exact);
    case Format::kCodes5: return ForCodes<5>(dots, is_exact);
    case Format::kCodes6: return ForCodes<6>(dots, is_exact);
    case Format::kCodes8: return ForCodes<8>(dots, is_exact);
    case Format::kPairs:
#ifdef HAS_TILES
      if (dots & kTileDots) return {kMostTileRows, RoundToPairs, MultiplyPairTiles};
#endif
      return {kTileRows, RoundToPairs, MultiplyPairs};
    default: return {kTileRows, TransposeInputs, Multiply<float>};
  }
}

inline Attender ChooseAttender(Format cache) {
  switch (cache) {
    case Format::kFloat16: return Attend<Float16>;
    case Format::kBFloat16: return Attend<BFloat16>;
    case Format::kFloat8: return Attend<Float8>;
    default: return Attend<float>;
  }
}

inline InstructionSet With(const char* name, int dots) {
  return {name, dots, kLanes, kPanel, ChooseMultiplier, ChooseAttender, Normalize, Gate, Recur,
          FindBest, {WriteKv<float>, WriteKv<Float16>}};
}

#undef TARGET
#undef LANES
#undef HAS_X86_CONVERSIONS
#undef HAS_TILES
