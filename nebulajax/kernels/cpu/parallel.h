// Shares out each kernel's work among the threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "problems.h"
#include "threads.h"

// Rearranges [columns, inner] as [streams, columns / panel, inner / streams, panel].
template <typename Bits>
void Pack(Threads& threads, const Bits* matrix, Bits* packed, int64_t columns, int64_t inner,
          int panel, int streams) {
  const int64_t depth = inner / streams;
  threads.Run(columns / panel, [&](int64_t index) {
    for (int stream = 0; stream < streams; ++stream) {
      Bits* to = packed + stream * depth * columns + index * depth * panel;
      const Bits* from = matrix + index * panel * inner + stream;
      for (int64_t step = 0; step < depth; ++step, to += panel, from += streams) {
        for (int lane = 0; lane < panel; ++lane) to[lane] = from[lane * inner];
      }
    }
  });
}

// The problems differ only in their rows and weights, as experts' do.
inline void RunMatmuls(Threads& threads, const InstructionSet& set, Format format, bool is_exact,
                       std::vector<Matmul> problems) {
  const Multiplier multiplier = set.multiplier(set.dots, format, is_exact);
  const int64_t inner = problems[0].inner;
  int64_t rows = 0;
  for (const Matmul& each : problems) rows += each.rows;
  struct alignas(kLineBytes) Line { char bytes[kLineBytes]; };
  static thread_local std::vector<Line> storage;
  // The tile registers read whole tiles, and so past the last row.
  const size_t lines = rows * inner * sizeof(float) / kLineBytes + kMostTileRows;
  storage.resize(std::max(storage.size(), 2 * lines));

  struct Tile { Matmul* problem; int64_t index; const float* given; float* operands; };
  std::vector<Tile> tiles;
  float* prepared = reinterpret_cast<float*>(storage.data());
  for (Matmul& problem : problems) {
    float* const operands = prepared + lines * kLineBytes / sizeof(float);
    problem.prepared = prepared, prepared += problem.rows * inner;
    problem.tiles = (problem.rows - 1) / multiplier.tile_rows + 1;
    for (int64_t at = 0; at < problem.tiles; ++at) tiles.push_back({&problem, at, problem.x, operands});
    if (problem.gating || problem.norm_scale) problem.x = operands;
  }
  threads.Run(tiles.size(), [&](int64_t task) {
    const auto [problem, tile, given, operands] = tiles[task];
    for (int64_t at = problem->FirstRow(tile) * inner; at < problem->FirstRow(tile + 1) * inner;
         at += inner) {
      if (problem->gating) set.gate(given + 2 * at, *problem->gating, inner, operands + at);
      if (problem->norm_scale)
        set.normalize(given + at, problem->norm_scale, problem->epsilon, inner, operands + at);
    }
    multiplier.prepare(*problem, tile);
  });

  // Tasks shrink as they go: long ones keep memory streaming, and short ones even out the end.
  const int64_t panels = problems[0].columns / set.panel, total = panels * problems.size();
  std::vector<int64_t> firsts = {0};
  while (firsts.back() < total) {
    const int64_t share = (total - firsts.back()) / (2 * threads.count());
    const int64_t left = panels - firsts.back() % panels;
    firsts.push_back(firsts.back() + std::min(left, std::max<int64_t>(2, share / 2 * 2)));
  }
  threads.Run(firsts.size() - 1, [&](int64_t task) {
    const int64_t first = firsts[task] % panels;
    multiplier.multiply(problems[firsts[task] / panels], first,
                        first + firsts[task + 1] - firsts[task]);
  });
}

// `whole` has the first matrix of a stack, and a row of output for each of `chosen`. A row of its
// `x` serves `repeats` of those. Only the matrices that are chosen are read.
inline void RunRouted(Threads& threads, const InstructionSet& set, Format format, bool is_exact,
                      const Matmul& whole, const int32_t* chosen, int64_t repeats) {
  const int64_t width = whole.inner << (whole.gating != nullptr), columns = whole.columns;
  std::vector<int64_t> order(whole.rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return chosen[a] < chosen[b]; });
  static thread_local std::vector<float> storage;
  storage.resize(std::max<size_t>(storage.size(), whole.rows * (width + columns)));
  float *const x = storage.data(), *const out = x + whole.rows * width;

  std::vector<Matmul> problems;
  for (int64_t row = 0; row < whole.rows; ++row) {
    std::copy_n(whole.x + order[row] / repeats * width, width, x + row * width);
    if (row == 0 || chosen[order[row]] != chosen[order[row - 1]]) {
      Matmul& own = problems.emplace_back(whole.InStack(chosen[order[row]]));
      own.x = x + row * width, own.out = out + row * columns, own.rows = 0;
    }
    ++problems.back().rows;
  }
  RunMatmuls(threads, set, format, is_exact, std::move(problems));
  for (int64_t row = 0; row < whole.rows; ++row) {
    std::copy_n(out + row * columns, columns, whole.out + order[row] * columns);
  }
}

inline void RunRecurrence(Threads& threads, const InstructionSet& set, const Recurrence& problem,
                          const std::vector<RecurrentRow>& rows) {
  threads.Run(rows.size() * problem.key_heads, [&](int64_t task) {
    set.recur(problem, rows[task / problem.key_heads], task % problem.key_heads);
  });
  const int64_t size = problem.Channels() + 2 * problem.value_heads, kept = problem.kept;
  for (const RecurrentRow& row : rows) {
    for (int64_t at = std::max(row.start, row.end - kept); at < row.end; ++at) {
      std::copy_n(problem.entries + (row.first_token + at - row.start) * size, size,
                  problem.log + (row.request * kept + at % kept) * size);
    }
  }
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
