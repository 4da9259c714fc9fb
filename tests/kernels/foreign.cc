// Checks the instruction set that SET names against loops in double precision. It needs no XLA,
// so it can be cross-compiled and run under an emulator. It prints the largest error.

#include <cstdio>
#include <random>

#include "instruction_sets.h"
#include "parallel.h"

const InstructionSet& set = SET::kInstructionSet;
Threads& threads = *new Threads(2);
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

template <typename Element>
std::vector<double> Fill(std::vector<Element>& values) {
  std::vector<double> exact;
  for (Element& value : values) exact.push_back(Draw(value));
  return exact;
}

void Compare(double error) { worst = std::isnan(error) ? INFINITY : std::max(worst, std::abs(error)); }

template <typename Weight>
void CheckMatmul(Multiplier multiply, double scale) {
  const int inner = 36, columns = 7 * set.panel;
  std::vector<Weight> matrix(columns * inner), packed(matrix.size());
  const std::vector<double> exact = Fill(matrix);
  Pack(threads, matrix.data(), packed.data(), columns, inner, set.panel);
  for (int rows = 1; rows <= 26; ++rows) {
    std::vector<float> x(rows * inner), out(rows * columns);
    Fill(x);
    RunMatmul(threads, set, multiply, x.data(), packed.data(), out.data(), rows, inner, columns);
    for (int at = 0; at < rows * columns; ++at) {
      double sum = 0;
      for (int k = 0; k < inner; ++k) {
        sum += x[at / columns * inner + k] * exact[at % columns * inner + k];
      }
      Compare((out[at] - sum) / scale);
    }
  }
}

template <typename Element>
void CheckAttention(Attender attend, int head_dim, int first, int tokens) {
  const int kv_heads = 3, group = 2, heads = kv_heads * group, pages[] = {2, 0, 3, 1};
  std::vector<Element> pool(4 * kPage * 2 * kv_heads * head_dim);
  std::vector<float> queries(tokens * heads * head_dim), out(queries.size());
  const std::vector<double> exact = Fill(pool);
  Fill(queries);
  const Attention problem{queries.data(), pool.data(), out.data(), kv_heads, group, head_dim};
  RunAttention(threads, attend, problem, {{pages, 0, first, tokens}});
  for (int query = 0; query < tokens * heads; ++query) {
    std::vector<double> sums(head_dim);
    double total = 0;
    for (int at = 0; at <= first + query / heads; ++at) {
      const int block = pages[at / kPage] * kv_heads + query % heads / group;
      const double* key = &exact[(block * 2 * kPage + at % kPage) * head_dim];
      double score = 0;
      for (int d = 0; d < head_dim; ++d) score += queries[query * head_dim + d] * key[d];
      const double weight = std::exp(score / std::sqrt(head_dim));
      for (int d = 0; d < head_dim; ++d) sums[d] += weight * key[kPage * head_dim + d];
      total += weight;
    }
    for (int d = 0; d < head_dim; ++d) Compare(out[query * head_dim + d] - sums[d] / total);
  }
}

int main() {
  CheckMatmul<BFloat16>(set.multiply_bfloat16, 1);
  CheckMatmul<Float16>(set.multiply_float16, 1);
  CheckMatmul<float>(set.multiply_float32, 1);
  CheckMatmul<int8_t>(set.multiply_int8, 128);
  for (int head_dim : {16, 64, 176}) {
    CheckAttention<float>(set.attend_float32, head_dim, 0, 20);
    CheckAttention<BFloat16>(set.attend_bfloat16, head_dim, 45, 5);
  }
  std::printf("%g\n", worst);
}
