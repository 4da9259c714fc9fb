// Compiles the kernels once for each instruction set. A tile's sums, one row of a panel and one
// input must fit the vector registers.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <type_traits>
#include <utility>
#include <vector>

#include "problems.h"
#include "processor.h"
#include "scratch.h"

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
constexpr int kPanelVectors = 4, kTileRows = 5, kByteRows = 5;
constexpr int kWidePanels = 1, kQueryRows = 6;
#else
constexpr int kPanelVectors = 2, kTileRows = 4, kByteRows = 4;
constexpr int kWidePanels = 1, kQueryRows = 4;
#endif
#include "kernels.inc"
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define HAS_X86_CONVERSIONS
constexpr int kPanelVectors = 2, kTileRows = 6, kByteRows = 5;
constexpr int kWidePanels = 1, kQueryRows = 6;
#include "kernels.inc"
}  // namespace avx2

namespace avx512 {
#ifdef EMULATE_AVX512  // For tests on other processors: the compiler splits the vectors.
#define TARGET
#else
#define TARGET __attribute__((target("avx512f,avx512bw,avx2,fma,f16c")))
#define HAS_X86_CONVERSIONS
#endif
#define LANES 16
constexpr int kPanelVectors = 2, kTileRows = 12, kByteRows = 10;
constexpr int kWidePanels = 2, kQueryRows = 6;
#include "kernels.inc"
}  // namespace avx512

// kTileByteDots, if the processor has them and gains by them.
inline int BetterTileByteDots([[maybe_unused]] int present) {
#ifndef EMULATE_AVX512
  if (present & kTileByteDots) {
    const avx512::TilerTrial trial;
    if (trial.are_results_equal && trial.are_tiles_quicker) return kTileByteDots;
  }
#endif
  return 0;
}
#endif

// Those that this processor runs, fastest first.
inline std::vector<InstructionSet> SupportedInstructionSets() {
  std::vector<InstructionSet> sets;
  const auto add = [&](int present, InstructionSet set) {
    if ((present & set.dots) == set.dots) sets.push_back(set);
  };
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) {
    const int dots = ProcessorDots(true);
    add(dots, avx512::With("amx", kByteDots | kPairDots | kTileDots | BetterTileByteDots(dots)));
    add(dots, avx512::With("avx512_bf16", kByteDots | kPairDots));
    add(dots, avx512::With("avx512_vnni", kByteDots));
    add(dots, avx512::With("avx512", 0));
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    add(ProcessorDots(false), avx2::With("avx_vnni", kByteDots));
    add(0, avx2::With("avx2", 0));
  }
#else
  add(ProcessorDots(), baseline::With("neon_bf16", kByteDots | kPairDots));
  add(ProcessorDots(), baseline::With("neon_dotprod", kByteDots));
#endif
  add(0, baseline::With("baseline", 0));
  return sets;
}
