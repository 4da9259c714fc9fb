// Shares out each kernel's work among the threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "problems.h"
#include "scratch.h"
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

// One tile's rows of inputs, end to end. If they must be gated, normalized or gathered first, they
// last until this thread's next call.
inline const float* InputsOfTile(const InstructionSet& set, const Matmul& problem, int64_t tile) {
  const int64_t inner = problem.inner, width = problem.gating ? 2 * inner : inner;
  const int64_t first = problem.FirstRow(tile), rows = problem.RowsOf(tile);
  if (!problem.gating && !problem.norm_scale && !problem.x_rows) return problem.x + first * inner;
  static thread_local Scratch scratch;
  float* const inputs = scratch.Take<float>(rows * inner);
  for (int64_t row = 0; row < rows; ++row) {
    const float* given = problem.x + (problem.x_rows ? problem.x_rows[first + row] : first + row) * width;
    float* const to = inputs + row * inner;
    if (problem.gating) {
      set.gate(given, *problem.gating, inner, to);
    } else if (problem.norm_scale) {
      set.normalize(given, problem.norm_scale, problem.epsilon, inner, to);
    } else {
      std::copy_n(given, inner, to);
    }
  }
  return inputs;
}

// The problems differ only in their rows and weights, as experts' do.
inline void RunMatmuls(Threads& threads, const InstructionSet& set, Format format, bool is_exact,
                       std::vector<Matmul> problems) {
  const int64_t inner = problems[0].inner;
  int64_t rows = 0;
  for (const Matmul& problem : problems) rows += problem.rows;
  static thread_local Scratch scratch;
  // The tile registers read whole tiles, and so past the last row.
  float* prepared = scratch.Take<float>(rows * inner + kMostTileRows * kLineBytes);

  struct Tile { int64_t problem, index; };
  std::vector<Tile> tiles;
  std::vector<Multiplier> multipliers;
  for (Matmul& problem : problems) {
    const Multiplier multiplier = set.multiplier(set.dots, format, is_exact, problem.rows);
    problem.prepared = prepared;
    prepared += problem.rows * inner;
    problem.tiles = (problem.rows - 1) / multiplier.tile_rows + 1;
    for (int64_t at = 0; at < problem.tiles; ++at) tiles.push_back({int64_t(multipliers.size()), at});
    multipliers.push_back(multiplier);
  }
  threads.Run(tiles.size(), [&](int64_t task) {
    const auto [number, tile] = tiles[task];
    const Matmul& problem = problems[number];
    multipliers[number].prepare(problem, tile, InputsOfTile(set, problem, tile));
  });

  // The items are pairs of panels, since kernels take two at once.
  const int64_t panels = problems[0].columns / set.panel, pairs = (panels + 1) / 2;
  threads.Share(pairs * problems.size(), [&](int64_t first, int64_t end) {
    for (int64_t number = first / pairs; number * pairs < end; ++number) {
      const int64_t first_panel = 2 * std::max<int64_t>(first - number * pairs, 0);
      const int64_t end_panel = std::min(2 * (end - number * pairs), panels);
      multipliers[number].multiply(problems[number], first_panel, end_panel);
    }
  });
}

// `whole` has the first matrix of a stack, and a row of output for each of `chosen`. A row of its
// `x` serves `repeats` of those. Only the matrices that are chosen are read.
inline void RunRouted(Threads& threads, const InstructionSet& set, Format format, bool is_exact,
                      const Matmul& whole, const int32_t* chosen, int64_t repeats) {
  std::vector<int32_t> order(whole.rows), sources(whole.rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return chosen[a] < chosen[b]; });

  std::vector<Matmul> problems;
  for (int64_t row = 0; row < whole.rows; ++row) {
    sources[row] = order[row] / repeats;
    if (row == 0 || chosen[order[row]] != chosen[order[row - 1]]) {
      Matmul& expert = problems.emplace_back(whole.InStack(chosen[order[row]]));
      expert.x_rows = &sources[row];
      expert.out_rows = &order[row];
      expert.rows = 0;
    }
    ++problems.back().rows;
  }
  RunMatmuls(threads, set, format, is_exact, std::move(problems));
}

// `places` count from 1, and a row with 0 has no adapter.
inline std::vector<AdapterTile> TilesByAdapter(const int32_t* places, int64_t rows, int64_t count) {
  std::vector<AdapterTile> tiles;
  for (int64_t place = 0; place < count; ++place) {
    for (int64_t row = 0; row < rows; ++row) {
      if (places[row] != place + 1) continue;
      if (tiles.empty() || tiles.back().place != place || tiles.back().count == kAdapterRows) {
        tiles.push_back({place, 0});
      }
      tiles.back().rows[tiles.back().count++] = row;
    }
  }
  return tiles;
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
