// One instruction set's kernels. `instruction_sets.h` sets the macros that this ends by clearing.

#include "vector.inc"
#include "dots.inc"
#include "operands.inc"
#include "matmul.inc"
#include "codes.inc"
#include "grids.inc"
#include "quantized.inc"
#include "bytes.inc"
#include "expanded.inc"
#include "pairs.inc"
#include "rotary.inc"
#include "attention_blocks.inc"
#include "attention.inc"
#include "recurrence.inc"
#include "adapters.inc"
#include "best.inc"
#include "noise.inc"
#include "limit.inc"

#if defined(HAS_X86_CONVERSIONS) && LANES == 16
#define HAS_TILES
#include "tiles.inc"
#include "byte_tiles.inc"
#endif

// With fewer rows, unpacking the codes for each tile costs less than waiting for their expansion.
constexpr int64_t kLeastExpandedRows = 24;

template <typename Kernel, template <typename> typename Tiler = VectorTiler, typename... Reader>
Multiplier ByBytes(int64_t rows) {
  using OwnTiler = Tiler<typename Kernel::Arithmetic>;
  constexpr auto kRound = RoundInputs<Kernel::kParts, Kernel::kZero>;
  if (rows < kLeastExpandedRows) return {Kernel::kMostRows, kRound, MultiplyChunks<Kernel, Reader...>};
  return {OwnTiler::kMostRows, kRound, MultiplyExpanded<Kernel, OwnTiler, Reader...>};
}

template <typename Codes, typename... Reader>
Multiplier ForCodes(int dots, bool is_exact, int64_t rows) {
  if (is_exact) return {kExactRows, TransposeInputs, MultiplyChunks<ExactKernel<Codes>, Reader...>};
#ifdef HAS_TILES
  if (dots & kTileByteDots) return ByBytes<ByteKernel<Codes, true>, MatrixTiler, Reader...>(rows);
#endif
  if (dots & kByteDots) return ByBytes<ByteKernel<Codes, kMayHaveDots>, VectorTiler, Reader...>(rows);
  return ByBytes<ByteKernel<Codes, false>, VectorTiler, Reader...>(rows);
}

inline Multiplier ChooseMultiplier(int dots, Format weights, bool is_exact, int64_t rows) {
  switch (weights) {
    case Format::kFloat16: return {kTileRows, TransposeInputs, Multiply<Float16>};
    case Format::kBFloat16: return {kTileRows, TransposeInputs, Multiply<BFloat16>};
    case Format::kFloat8:
      return {kExactRows, TransposeInputs, MultiplyChunks<ExactKernel<Coding<8>, true>>};
    case Format::kCodes2: return ForCodes<Coding<2, 2>>(dots, is_exact, rows);
    case Format::kCodes3: return ForCodes<Coding<3, 2>>(dots, is_exact, rows);
    case Format::kCodes4: return ForCodes<Coding<4>>(dots, is_exact, rows);
    case Format::kCodes5: return ForCodes<Coding<5>>(dots, is_exact, rows);
    case Format::kCodes6: return ForCodes<Coding<6, 2>>(dots, is_exact, rows);
    case Format::kCodes8: return ForCodes<Coding<8>>(dots, is_exact, rows);
    case Format::kSmallLevels:  // They gain by being small only where sums are of 16 bits.
      if (!is_exact && !(dots & kByteDots)) return ByBytes<ByteKernel<Coding<4, 1, 5>, false>>(rows);
      [[fallthrough]];
    case Format::kLevels: return ForCodes<Coding<4, 1, 8>>(dots, is_exact, rows);
    case Format::kGrid: return ForCodes<ExpandedCodes, GridReader>(dots, is_exact, rows);
    case Format::kPairs:
#ifdef HAS_TILES
      if (dots & kTileDots) return {kMostTileRows, RoundToPairs, MultiplyPairTiles};
#endif
      return {kTileRows, RoundToPairs, MultiplyPairs};
    default: return {kTileRows, TransposeInputs, Multiply<float>};
  }
}

template <typename Arithmetic>
Attender ForCache(Format cache) {
  switch (cache) {
    case Format::kFloat16: return Attend<Arithmetic, Float16>;
    case Format::kBFloat16: return Attend<Arithmetic, BFloat16>;
    case Format::kFloat8: return Attend<Arithmetic, Float8>;
    default: return Attend<Arithmetic, float>;
  }
}

// On the processors that have tiles, a vector's dot products of pairs are no quicker than its floats.
inline Attender ChooseAttender(int dots, Format cache, bool is_exact, int64_t head_dim) {
  if constexpr (kMayHavePairDots) {
    const bool has_quick_pairs = dots & kPairDots && !(dots & kTileDots);
    if (!is_exact && has_quick_pairs && head_dim % (2 * kLanes) == 0) return ForCache<InPairs>(cache);
  }
  return ForCache<InFloats>(cache);
}

inline InstructionSet With(const char* name, int dots) {
  return {name, dots, kLanes, kPanel, ChooseMultiplier, ChooseAttender, JoinSegments, Normalize,
          Gate, Recur, FindBest, {WriteKv<float>, WriteKv<Float16>}, MultiplyAtTheLimit,
          {AddLowRank<float>, AddLowRank<BFloat16>}, AddNoise};
}

#undef TARGET
#undef LANES
#undef HAS_X86_CONVERSIONS
#undef HAS_TILES
