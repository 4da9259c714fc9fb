// Shares out attention among the threads: by tiles of queries, by KV heads, and where those are too
// few, by segments of the context. None of that changes a result.
#pragma once

#include <algorithm>
#include <vector>

#include "problems.h"
#include "scratch.h"
#include "threads.h"

// Each tile rearranges the keys anew, so a large one is cheaper, while it fits the second cache.
constexpr int64_t kMostTileQueries = 192, kLeastTileQueries = 24;
constexpr int64_t kTasksAThread = 4;
constexpr int64_t kMostSegmentFloats = 16 << 20;

// Cuts long rows into tiles, as large as still leaves every thread some.
inline std::vector<QueryTile> CutIntoTiles(const Attention& problem,
                                           const std::vector<QueryTile>& rows, int64_t wanted_tasks) {
  int64_t queries = 0;
  for (const QueryTile& row : rows) queries += row.tokens * problem.group * problem.kv_heads;
  const bool is_long = std::any_of(rows.begin(), rows.end(), [&](const QueryTile& row) {
    return problem.Segments(row) * problem.kv_heads >= wanted_tasks;
  });
  // A long context is better shared by its segments, which reads each page once.
  const int64_t tile_queries =
      std::clamp(is_long ? kMostTileQueries : queries / wanted_tasks, kLeastTileQueries, kMostTileQueries);
  const int64_t most_tokens = std::max<int64_t>(tile_queries / problem.group, 1);
  std::vector<QueryTile> tiles;
  for (const QueryTile& row : rows) {
    const int64_t count = (row.tokens - 1) / most_tokens + 1;
    for (int64_t at = 0; at < count; ++at) {
      const int64_t first = at * row.tokens / count, end = (at + 1) * row.tokens / count;
      tiles.push_back({row.pages, row.first_token + first, row.first_position + first, end - first,
                       row.reach, row.row_end});
    }
  }
  return tiles;
}

// Each of `rows` has all of one request's queries.
inline void RunAttention(Threads& threads, const InstructionSet& set, Attender attend,
                         const Attention& problem, const std::vector<QueryTile>& rows) {
  const int64_t wanted_tasks = kTasksAThread * threads.count(), heads = problem.kv_heads;
  std::vector<QueryTile> tiles = CutIntoTiles(problem, rows, wanted_tasks);
  const auto cost_of = [&](const QueryTile& tile) {  // Reading a key costs about as much as 16 queries.
    return (tile.tokens * problem.group + 16) * (tile.EndKey() - problem.FirstKey(tile));
  };
  int64_t total_cost = 0;
  for (const QueryTile& tile : tiles) total_cost += cost_of(tile);

  std::vector<AttentionTask> tasks;
  std::vector<std::pair<QueryTile*, int64_t>> split;  // With where its segments will lie.
  int64_t segment_floats = 0;
  for (QueryTile& tile : tiles) {
    const int64_t parts = (cost_of(tile) * wanted_tasks - 1) / total_cost + 1;
    const int64_t first = problem.FirstSegment(tile), segments = problem.Segments(tile);
    const int64_t floats = heads * segments * problem.SoftmaxFloats(tile);
    const int64_t head_parts = std::min(parts, heads);
    const int64_t key_parts =
        segment_floats + floats > kMostSegmentFloats ? 1 : std::min((parts - 1) / heads + 1, segments);
    if (key_parts > 1) {
      split.emplace_back(&tile, segment_floats);
      segment_floats += floats;
    }
    for (int64_t h = 0; h < head_parts; ++h) {
      for (int64_t k = 0; k < key_parts; ++k) {
        tasks.push_back({&tile, h * heads / head_parts, (h + 1) * heads / head_parts,
                         first + k * segments / key_parts, first + (k + 1) * segments / key_parts});
      }
    }
  }
  static thread_local Scratch scratch;
  float* const memory = scratch.Take<float>(segment_floats);
  for (const auto& [tile, offset] : split) tile->segments = memory + offset;

  threads.Run(tasks.size(), [&](int64_t task) { attend(problem, tasks[task]); });
  threads.Run(split.size() * heads, [&](int64_t task) {
    set.join_segments(problem, *split[task / heads].first, task % heads);
  });
}
