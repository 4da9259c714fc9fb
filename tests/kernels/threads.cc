// Runs kernels on pools of many sizes, and prints how many results differed from one thread's.

#include <cstdio>
#include <random>

#include "instruction_sets.h"
#include "parallel.h"
#include "parallel_attention.h"

const InstructionSet set = baseline::With("baseline", 0);  // Sharing out is alike for all.

std::vector<float> Normals(size_t count) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Each item must be run once, in kernels that follow each other at once or after the helpers sleep.
int CountMisses(Threads& threads) {
  int misses = 0;
  for (int items = 0; items < 600; ++items) {
    std::vector<int> runs(items);
    threads.Run(items, [&](int64_t item) { ++runs[item]; });
    misses += items - std::count(runs.begin(), runs.end(), 1);
    if (items % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return misses;
}

std::vector<float> Results(Threads& threads) {
  constexpr int kRows = 90, kInner = 320, kColumns = 37 * baseline::kPanel, kExperts = 3;
  static const std::vector<float> x = Normals(kRows * kInner), scales = Normals(kExperts * kColumns);
  static const std::vector<float> bits = Normals(kExperts * kColumns * kInner / 8);
  constexpr int kKvHeads = 2, kGroup = 3, kSize = 16, kPages = 330, kTokens = 61;
  static const std::vector<float> cache = Normals(kPages * kKvHeads * 2 * kPage * kSize);
  static const std::vector<float> queries = Normals(kTokens * kKvHeads * kGroup * kSize);

  std::vector<float> results;
  std::vector<float> product(kRows * kColumns), attended(queries.size());
  Matmul matmul{x.data(), bits.data(), product.data(), kRows, kInner, kColumns};
  matmul.scales = {Format::kFloat32, scales.data(), kInner, nullptr, kColumns * sizeof(float)};
  matmul.weight_bytes = kColumns * kInner / 2;
  std::vector<int32_t> chosen(kRows);
  for (int row = 0; row < kRows; ++row) chosen[row] = row % 9 ? row % 2 : 2;
  RunRouted(threads, set, Format::kCodes4, false, matmul, chosen.data(), 1);
  results.insert(results.end(), product.begin(), product.end());

  std::vector<int32_t> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  const Attention attention{queries.data(), cache.data(), attended.data(), kKvHeads, kGroup, kSize, 0.3};
  const std::vector<QueryTile> rows = {{pages.data(), 0, 5200, 1, 0, 5201},
                                       {pages.data(), 1, 2020, 60, 40, 2080}};
  for (const auto& batch : {rows, {rows[0]}}) {
    RunAttention(threads, set, set.attender(0, Format::kFloat32, true, kSize), attention, batch);
    results.insert(results.end(), attended.begin(), attended.end());
  }
  return results;
}

int main() {
  const std::vector<float> expected = Results(*new Threads(1));
  int differences = std::count(expected.begin(), expected.end(), 0.0f);
  for (int count : {2, 3, 8, 61}) {
    Threads& threads = *new Threads(count);
    differences += CountMisses(threads);
    for (int repeat = 0; repeat < 3; ++repeat) differences += Results(threads) != expected;
  }
  std::printf("%d\n", differences);
}
