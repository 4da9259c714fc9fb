// Shares out each kernel's work among the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "problems.h"
#include "threads.h"

constexpr int kInnerMultiple = 2 * kStreams;  // The matmul's loop takes two steps at a time.

// Rearranges a [columns, inner] matrix as `Matmul::weights`.
template <typename Bits>
void Pack(Threads& threads, const Bits* matrix, Bits* packed, int64_t columns, int64_t inner,
          int panel) {
  const int64_t depth = inner / kStreams;
  threads.Run(columns / panel, [&](int64_t index) {
    for (int64_t k = 0; k < inner; ++k) {
      Bits* to = packed + k % kStreams * depth * columns + (index * depth + k / kStreams) * panel;
      const Bits* from = matrix + index * panel * inner + k;
      for (int lane = 0; lane < panel; ++lane) to[lane] = from[lane * inner];
    }
  });
}

// `x` is [rows, inner], and the rest is as in `Matmul`.
inline void RunMatmul(Threads& threads, const InstructionSet& set, Multiplier multiply,
                      const float* x, const void* weights, float* out, int64_t rows, int64_t inner,
                      int64_t columns) {
  Matmul problem{x, weights, out, rows, inner, columns, (rows - 1) / set.tile_rows + 1};
  if (rows > 1) {
    static thread_local std::vector<float> storage;
    storage.resize(std::max<size_t>(storage.size(), rows * inner));
    float* const tiled = storage.data();
    problem.x = tiled;
    threads.Run(problem.tiles, [&](int64_t tile) {
      const int64_t first = problem.FirstRow(tile), count = problem.FirstRow(tile + 1) - first;
      constexpr int64_t kBlock = 256;  // So that the scattered writes stay in the cache.
      for (int64_t block = 0; block < inner; block += kBlock) {
        for (int64_t row = 0; row < count; ++row) {
          for (int64_t k = block; k < std::min(inner, block + kBlock); ++k) {
            tiled[first * inner + k * count + row] = x[(first + row) * inner + k];
          }
        }
      }
    });
  }
  // Tasks shrink as they go: long ones keep memory streaming, and short ones even out the end.
  const int64_t panels = columns / set.panel;
  std::vector<int64_t> firsts = {0};
  while (firsts.back() < panels) {
    const int64_t share = (panels - firsts.back()) / (2 * threads.count());
    firsts.push_back(std::min(panels, firsts.back() + std::max<int64_t>(2, share / 2 * 2)));
  }
  threads.Run(firsts.size() - 1,
              [&](int64_t task) { multiply(problem, firsts[task], firsts[task + 1]); });
}

inline void RunAttention(Threads& threads, Attender attend, const Attention& problem,
                         const std::vector<QueryTile>& tiles) {
  const bool divides = problem.kv_heads % threads.count() == 0;
  const int64_t parts = std::min<int64_t>(problem.kv_heads, threads.count() * (divides ? 1 : 2));
  threads.Run(tiles.size() * parts, [&](int64_t task) {
    const int64_t part = task % parts;
    attend(problem, tiles[task / parts], part * problem.kv_heads / parts,
           (part + 1) * problem.kv_heads / parts);
  });
}

// Brings every cache line in and does nothing else: the floor that kernels are measured against.
template <int Streams>
uint32_t ReadOnly(Threads& threads, const char* memory, int64_t mebibytes) {
  constexpr int64_t kTaskBytes = 1 << 20, kLength = kTaskBytes / Streams, kAhead = 1024;
  std::atomic<uint32_t> all{0};
  threads.Run(mebibytes, [&](int64_t task) {
    uint32_t seen = 0;
    for (int64_t at = 0; at < kLength; at += kLineBytes) {
      for (int stream = 0; stream < Streams; ++stream) {
        const char* line = memory + task * kTaskBytes + stream * kLength + at;
        __builtin_prefetch(line + kAhead);
        seen ^= *line;
      }
    }
    all ^= seen;
  });
  return all;
}
