// Asks which dot products this processor has.
#pragma once

#include "problems.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// For 512-bit vectors, or else for 256-bit ones.
inline int ProcessorDots(bool is_wide) {
  unsigned a = 0, b = 0, c = 0, d = 0, later = 0;
  __get_cpuid_count(7, 1, &later, &b, &c, &d);
  if (!is_wide) return later >> 4 & 1 ? kByteDots : 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  int dots = (c >> 11 & 1 ? kByteDots : 0) | (later >> 5 & 1 ? kPairDots : 0);
#ifdef __linux__
  // A process must ask for room to save the tiles in.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (d >> 22 & 1 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    dots |= kTileDots | (d >> 25 & 1 ? kTileByteDots : 0);
  }
#endif
  return dots;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

inline int ProcessorDots() {
  return (getauxval(AT_HWCAP) >> 20 & 1 ? kByteDots : 0) |
         (getauxval(AT_HWCAP2) >> 14 & 1 ? kPairDots : 0);
}

#elif defined(__ARM_FEATURE_DOTPROD)
inline int ProcessorDots() { return kByteDots; }
#else
inline int ProcessorDots() { return 0; }
#endif
