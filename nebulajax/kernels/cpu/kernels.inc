// One instruction set's kernels. `instruction_sets.h` sets the macros that this ends by clearing.

#include "vector.inc"
#include "dots.inc"
#include "operands.inc"
#include "matmul.inc"
#include "codes.inc"
#include "grids.inc"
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

template <typename Kernel, typename... Reader>
constexpr Multiplier kByBytes = {Kernel::kMostRows, RoundInputs<Kernel::kParts, Kernel::kZero>,
                                 MultiplyChunks<Kernel, Reader...>};

template <typename Codes, typename... Reader>
Multiplier ForCodes(int dots, bool is_exact) {
  if (is_exact) return {kExactRows, TransposeInputs, MultiplyChunks<ExactKernel<Codes>, Reader...>};
  if (dots & kByteDots) return kByBytes<ByteKernel<Codes, kMayHaveDots>, Reader...>;
  return kByBytes<ByteKernel<Codes, false>, Reader...>;
}

inline Multiplier ChooseMultiplier(int dots, Format weights, bool is_exact) {
  switch (weights) {
    case Format::kFloat16: return {kTileRows, TransposeInputs, Multiply<Float16>};
    case Format::kBFloat16: return {kTileRows, TransposeInputs, Multiply<BFloat16>};
    case Format::kFloat8:
      return {kExactRows, TransposeInputs, MultiplyChunks<ExactKernel<Coding<8>, true>>};
    case Format::kCodes2: return ForCodes<Coding<2, 2>>(dots, is_exact);
    case Format::kCodes3: return ForCodes<Coding<3, 2>>(dots, is_exact);
    case Format::kCodes4: return ForCodes<Coding<4>>(dots, is_exact);
    case Format::kCodes5: return ForCodes<Coding<5>>(dots, is_exact);
    case Format::kCodes6: return ForCodes<Coding<6, 2>>(dots, is_exact);
    case Format::kCodes8: return ForCodes<Coding<8>>(dots, is_exact);
    case Format::kSmallLevels:  // They gain by being small only where sums are of 16 bits.
      if (!is_exact && !(dots & kByteDots)) return kByBytes<ByteKernel<Coding<4, 1, 5>, false>>;
      [[fallthrough]];
    case Format::kLevels: return ForCodes<Coding<4, 1, 8>>(dots, is_exact);
    case Format::kGrid: return ForCodes<ExpandedCodes, GridReader>(dots, is_exact);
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
