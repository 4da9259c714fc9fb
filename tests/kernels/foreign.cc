// Checks the instruction set that SET names against loops in double precision, and on Arm each that
// it finds. It needs no XLA, so it can be cross-compiled and run under an emulator. It prints the
// sets that it found, and the largest error.

#include <cstdio>
#include <random>

#include "instruction_sets.h"
#include "parallel.h"
#include "parallel_attention.h"

#ifdef TILES
#include "emulated_tiles.h"
#endif

InstructionSet set = SET::With("given", 0);
Threads& threads = *new Threads(5);
std::mt19937 generator;
double worst = 0;

float Normal() { return std::normal_distribution<float>()(generator); }

// Each draws a value, and returns what it stands for.
double Draw(float& value) { return value = Normal(); }
double Draw(int8_t& value) { return value = static_cast<int8_t>(generator()); }

double Draw(BFloat16& value) {
  const int fraction = generator() % 128, exponent = generator() % 3, sign = generator() % 2;
  value.bits = sign << 15 | (127 - exponent) << 7 | fraction;
  return (1 - 2 * sign) * std::ldexp(1 + fraction / 128.0, -exponent);
}

double Draw(Float16& value) {
  const int fraction = generator() % 1024, exponent = generator() % 3, sign = generator() % 2;
  value.bits = sign << 15 | (15 - exponent) << 10 | fraction;
  return (1 - 2 * sign) * std::ldexp(1 + fraction / 1024.0, -exponent);
}

double Draw(Float8& value) {
  const int fraction = generator() % 8, exponent = generator() % 8, sign = generator() % 2;
  value.bits = sign << 7 | exponent << 3 | fraction;
  return (1 - 2 * sign) * std::ldexp((exponent > 0) + fraction / 8.0, std::max(exponent, 1) - 7);
}

template <typename Element>
std::vector<double> Fill(std::vector<Element>& values) {
  std::vector<double> exact;
  for (Element& value : values) exact.push_back(Draw(value));
  return exact;
}

void Compare(double error) {
  worst = std::isnan(error) ? INFINITY : std::max(worst, std::abs(error));
}

constexpr int kInner = 320;

template <typename Bits>
std::vector<Bits> Packed(const void* matrix, int columns, int inner, int panel, int streams) {
  std::vector<Bits> packed(columns * inner);
  Pack(threads, static_cast<const Bits*>(matrix), packed.data(), columns, inner, panel, streams);
  return packed;
}

// The inputs are such that rounding them to bytes or to bfloat16 changes nothing.
void CheckProduct(Format format, bool is_exact, Matmul problem, const std::vector<double>& exact) {
  for (int rows : {1, 2, 3, 4, 5, 7, 9, 12, 26, 47}) {
    std::vector<float> x(rows * kInner), out(rows * problem.columns);
    for (size_t at = 0; at < x.size(); ++at) {
      x[at] = (at % kGroup ? int(generator() % 255) - 127 : 127) / 2048.0f;
    }
    problem.x = x.data(), problem.out = out.data(), problem.rows = rows;
    RunMatmuls(threads, set, format, is_exact, {problem});
    for (size_t at = 0; at < out.size(); ++at) {
      double sum = 0;
      for (int k = 0; k < kInner; ++k) {
        sum += x[at / problem.columns * kInner + k] * exact[at % problem.columns * kInner + k];
      }
      Compare(out[at] - sum);
    }
  }
}

template <typename Weight>
void CheckMatmul(Format format) {
  const int columns = 7 * set.panel, streams = format == Format::kFloat8 ? 4 : kStreams;
  std::vector<Weight> matrix(columns * kInner);
  const std::vector<double> exact = Fill(matrix);
  const auto packed = Packed<Weight>(matrix.data(), columns, kInner, set.panel, streams);
  const auto pairs =
      Packed<uint32_t>(matrix.data(), columns, kInner * sizeof(Weight) / 4, set.lanes, 1);
  const std::vector<float> ones(columns, 1);
  const void* weights =
      format == Format::kPairs ? static_cast<const void*>(pairs.data()) : packed.data();
  const Factor scales{Format::kFloat32, ones.data(), kInner};
  CheckProduct(format, true, {nullptr, weights, nullptr, 0, kInner, columns, scales}, exact);
}

void CheckCodes(Format format, int bits, bool has_offsets, const int8_t* levels = nullptr) {
  const int columns = 3 * set.panel, groups = kInner / kGroup;
  std::vector<uint8_t> bytes(columns * groups * 4 * bits);
  std::vector<float> scales(columns * groups), offsets(scales.size());
  for (uint8_t& byte : bytes) byte = generator();
  for (float& scale : scales) scale = Normal() / (levels ? 256 : 1 << bits);
  Fill(offsets);
  std::vector<double> exact;
  for (int at = 0; at < columns * kInner; ++at) {
    const uint8_t* own = &bytes[at / kGroup * 4 * bits];
    const int i = at % kGroup;
    int code = bits == 8  ? own[i]
               : bits < 4 ? own[i / 16 * 4 + i % 4] >> i % 16 / 4 * 2 & 3
                          : own[i % 16] >> i / 16 * 4 & 15;
    if (bits == 3) code |= (own[8 + i % 4] >> i / 4 & 1) << 2;
    if (levels) code = levels[code] + 8;
    if (bits == 5) code |= (own[16 + i % 4] >> i / 4 & 1) << 4;
    if (bits == 6) code |= (own[16 + i / 16 * 4 + i % 4] >> i % 16 / 4 * 2 & 3) << 4;
    const double scale = scales[at / kGroup];
    exact.push_back(scale * code -
                    (has_offsets ? offsets[at / kGroup] : scale * (1 << (bits - 1))));
  }
  const auto codes = Packed<uint32_t>(bytes.data(), columns, groups * bits, set.panel, bits);
  scales = Packed<float>(scales.data(), columns, groups, set.panel, 1);
  offsets = Packed<float>(offsets.data(), columns, groups, set.panel, 1);
  Matmul problem{nullptr, codes.data(), nullptr, 0, kInner, columns};
  problem.scales = {Format::kFloat32, scales.data(), kGroup};
  problem.levels = levels;
  if (has_offsets) problem.offsets = {Format::kFloat32, offsets.data(), kGroup};
  for (bool is_exact : {true, false}) CheckProduct(format, is_exact, problem, exact);
}

// A block of 64 inputs has a byte for each octet's index, and then one for its signs. Each half of a
// group takes its scale from the low bits of its first index.
void CheckGrid() {
  const int columns = 3 * set.panel, blocks = kInner / 64;
  std::vector<uint8_t> bytes(columns * blocks * 16);
  std::vector<int8_t> table(2 * 256 * 4);
  std::vector<Float16> scales(columns * blocks);
  for (uint8_t& byte : bytes) byte = generator();
  for (int8_t& point : table) point = 1 + generator() % 60;
  const std::vector<double> exact_scales = Fill(scales);
  Octet fields[8] = {};
  for (uint32_t at = 0; at < 8; ++at) {
    fields[at] = {{{{8 * at, 8}}, {{8 * at, 8}}}, {64 + 8 * at, 8}, {at / 2 * 16, 2}};
  }
  std::vector<double> exact;
  for (int at = 0; at < columns * kInner; ++at) {
    const uint8_t* block = &bytes[at / 64 * 16];
    const int octet = at % 64 / 8, place = at % 8;
    const int point = table[(place / 4 * 256 + block[octet]) * 4 + place % 4];
    const int sign = block[8 + octet] >> place & 1 ? -1 : 1;
    exact.push_back(exact_scales[at / 64] / 512 * (2 * (block[octet / 2 * 2] & 3) + 1) * sign * point);
  }
  const auto codes = Packed<uint32_t>(bytes.data(), columns, blocks * 4, set.panel, 1);
  scales = Packed<Float16>(scales.data(), columns, blocks, set.panel, 1);
  Matmul problem{nullptr, codes.data(), nullptr, 0, kInner, columns};
  problem.scales = {Format::kFloat16, scales.data(), 64};
  problem.grid = {reinterpret_cast<const uint32_t*>(table.data()), fields, 256, 8, 4, 1 / 512.0f};
  for (bool is_exact : {true, false}) CheckProduct(Format::kGrid, is_exact, problem, exact);
}

template <typename Element>
void CheckAttention(Format format, int head_dim, int first, int tokens, bool is_exact = true) {
  const int kv_heads = 3, group = 2, heads = kv_heads * group;
  std::vector<int32_t> pages((first + tokens - 1) / kPage + 1);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<Element> pool(pages.size() * kPage * 2 * kv_heads * head_dim);
  std::vector<float> queries(tokens * heads * head_dim), out(queries.size());
  const std::vector<double> exact = Fill(pool);
  Fill(queries);
  const Attention problem{queries.data(), pool.data(), out.data(), kv_heads, group, head_dim,
                          1 / std::sqrt(static_cast<float>(head_dim))};
  const Attender attend = set.attender(set.dots, format, is_exact, head_dim);
  RunAttention(threads, set, attend, problem, {{pages.data(), 0, first, tokens, 0, first + tokens}});
  for (int query = 0; query < tokens * heads; ++query) {
    std::vector<double> sums(head_dim);
    double total = 0;
    for (int at = 0; at <= first + query / heads; ++at) {
      const int block = pages[at / kPage] * kv_heads + query % heads / group;
      const double* keys = &exact[block * 2 * kPage * head_dim];
      const double* value = keys + (kPage + at % kPage) * head_dim;
      double score = 0;
      for (int d = 0; d < head_dim; ++d) score += queries[query * head_dim + d] * keys[d * kPage + at % kPage];
      const double weight = std::exp(score / std::sqrt(head_dim));
      for (int d = 0; d < head_dim; ++d) sums[d] += weight * value[d];
      total += weight;
    }
    const double allowed = is_exact ? 1 : 1000;  // It may round to bfloat16.
    for (int d = 0; d < head_dim; ++d) Compare((out[query * head_dim + d] - sums[d] / total) / allowed);
  }
}

void CheckSet() {
  CheckMatmul<BFloat16>(set.dots & kPairDots ? Format::kPairs : Format::kBFloat16);
  CheckMatmul<Float16>(Format::kFloat16);
  CheckMatmul<float>(Format::kFloat32);
  CheckMatmul<Float8>(Format::kFloat8);
  for (bool has_offsets : {false, true}) {
    CheckCodes(Format::kCodes2, 2, has_offsets);
    CheckCodes(Format::kCodes4, 4, has_offsets);
    CheckCodes(Format::kCodes5, 5, has_offsets);
  }
  const int8_t levels[] = {-127, 127, 0, 1, -1, 90, -64, 33, 7, -8, 15, -16, 100, -100, 50, 2};
  const int8_t small_levels[] = {-16, 15, 0, 1, -1, 9, -6, 3, 7, -8, 12, -12, 10, -10, 5, 2};
  CheckCodes(Format::kLevels, 4, false, levels);
  CheckCodes(Format::kSmallLevels, 4, false, small_levels);
  CheckGrid();
  CheckCodes(Format::kCodes3, 3, false);
  CheckCodes(Format::kCodes6, 6, false);
  CheckCodes(Format::kCodes8, 8, false);
  for (int head_dim : {16, 64, 176}) {
    CheckAttention<float>(Format::kFloat32, head_dim, 0, 20);
    CheckAttention<BFloat16>(Format::kBFloat16, head_dim, 45, 5);
    CheckAttention<Float16>(Format::kFloat16, head_dim, 30, 3);
    CheckAttention<Float8>(Format::kFloat8, head_dim, 17, 2);
  }
  for (int tokens : {1, 7}) CheckAttention<Float16>(Format::kFloat16, 64, 1020, tokens, false);
}

int main() {
#ifdef __aarch64__
  for (const InstructionSet& found : SupportedInstructionSets()) {
    set = found;
    CheckSet();
    std::printf("%s ", set.name);
  }
#elif defined(TILES)
  ProcessorDots(true);  // A processor that has tiles is then allowed to use them.
  emulated::CatchTileInstructions();
  set = SET::With("amx", kByteDots | kPairDots | kTileDots | kTileByteDots);
  CheckSet();
  if (!SET::TilerTrial().are_results_equal) worst = INFINITY;
#else
  CheckSet();
#endif
  std::printf("%g\n", worst);
}
