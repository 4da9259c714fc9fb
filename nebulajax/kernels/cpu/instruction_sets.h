// Compiles the kernels once for each instruction set. A tile's sums, one row of a panel and one
// input must fit the vector registers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "problems.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// SSE2 on x86-64, and NEON, with twice the registers, on Arm.
namespace baseline {
#define TARGET
#define LANES 4
#ifdef __aarch64__
constexpr int kPanelVectors = 4, kTileRows = 5;
#else
constexpr int kPanelVectors = 2, kTileRows = 4;
#endif
#include "kernels.inc"
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define HAS_X86_CONVERSIONS
constexpr int kPanelVectors = 2, kTileRows = 6;
#include "kernels.inc"
}  // namespace avx2

namespace avx512 {
#ifdef EMULATE_AVX512  // For tests on other processors: the compiler splits the vectors.
#define TARGET
#else
#define TARGET __attribute__((target("avx512f,avx2,fma,f16c")))
#define HAS_X86_CONVERSIONS
#endif
#define LANES 16
constexpr int kPanelVectors = 2, kTileRows = 12;
#include "kernels.inc"
}  // namespace avx512
#endif

// Those that this processor runs, fastest first.
inline std::vector<InstructionSet> SupportedInstructionSets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) sets.push_back(avx512::kInstructionSet);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(avx2::kInstructionSet);
  }
#endif
  sets.push_back(baseline::kInstructionSet);
  return sets;
}
