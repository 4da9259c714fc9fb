// The gated delta rule, a token at a time, so that a row's result does not depend on its batch.

// One token's operands for one value head.
struct DeltaStep {
  const float *query, *key, *value;
  float overlap, rate, decay;  // `overlap` is the query times the key.
};

// `size` channels of a token, convolved with those of the tokens before it. Its entry is the last.
INLINE void Convolve(const Recurrence& problem, const float* const* entries, int64_t first,
                     int64_t size, float* out) {
  for (int64_t at = first; at < first + size; at += kLanes, out += kLanes) {
    Floats sum = {};
    for (int64_t tap = 0; tap < problem.conv_width; ++tap) {
      if (!entries[tap]) continue;
      sum += Load(entries[tap] + at) * Load(problem.conv + tap * problem.Channels() + at);
    }
    Store(out, sum * Sigmoid(sum));
  }
}

INLINE float Dot(const float* a, const float* b, int64_t size) {
  Floats sums = {};
  for (int64_t at = 0; at < size; at += kLanes) sums += Load(a + at) * Load(b + at);
  return Sum(sums);
}

INLINE void ScaleTo(float length, int64_t size, float* x) {
  const float factor = length / std::sqrt(Dot(x, x, size) + 1e-6f);
  for (int64_t at = 0; at < size; at += kLanes) Store(x + at, Load(x + at) * factor);
}

// Takes one token into a matrix, in blocks of `Vectors` columns and then in smaller ones.
// `to` is null if nothing will read the result, and `out` for a token that has had its output.
template <int Vectors>
INLINE void TakeToken(const Recurrence& problem, const DeltaStep& step, int64_t column,
                      const float* from, float* to, float* out) {
  const int64_t width = problem.value_dim;
  for (; column + Vectors * kLanes <= width; column += Vectors * kLanes) {
    Floats known[Vectors] = {}, recalled[Vectors] = {}, deltas[Vectors];
    for (int64_t row = 0; row < problem.key_dim; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats held = Load(from + row * width + column + v * kLanes);
        known[v] = MultiplyAdd(Splat(step.key[row]), held, known[v]);
        recalled[v] = MultiplyAdd(Splat(step.query[row]), held, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      deltas[v] = step.rate * (Load(step.value + column + v * kLanes) - step.decay * known[v]);
      if (out) Store(out + column + v * kLanes, step.decay * recalled[v] + step.overlap * deltas[v]);
    }
    for (int64_t row = 0; to && row < problem.key_dim; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const int64_t at = row * width + column + v * kLanes;
        Store(to + at, MultiplyAdd(Splat(step.key[row]), deltas[v], step.decay * Load(from + at)));
      }
    }
  }
  if constexpr (Vectors > 1) TakeToken<Vectors / 2>(problem, step, column, from, to, out);
}

// One row, for the value heads of one key head. It reads the log, and the caller then extends it.
TARGET void Recur(const Recurrence& problem, const RecurrentRow& row, int64_t key_head) {
  const int64_t key_dim = problem.key_dim, value_dim = problem.value_dim;
  const int64_t heads = problem.value_heads, group = heads / problem.key_heads;
  const int64_t channels = problem.Channels(), entry_size = channels + 2 * heads;
  const int64_t size = key_dim * value_dim, keys = problem.key_heads * key_dim;
  const int64_t stride = 2 * key_dim + group * value_dim, tokens = row.end - row.settled;

  std::vector<const float*> entries;
  for (int64_t at = row.settled + 1 - problem.conv_width; at < row.end; ++at) {
    const float* logged = problem.log + (row.request * problem.kept + at % problem.kept) * entry_size;
    const float* given = problem.entries + (row.first_token + at - row.start) * entry_size;
    entries.push_back(at < 0 ? nullptr : at < row.start ? logged : given);
  }
  struct alignas(kLineBytes) Line { float values[kLineBytes / sizeof(float)]; };
  static thread_local std::vector<Line> storage;
  storage.resize(std::max(storage.size(), (size + tokens * stride) * sizeof(float) / kLineBytes + 1));
  float* const scratch = storage.data()->values;
  float* const operands = scratch + size;
  const float* const first = problem.matrices + (row.request * heads + key_head * group) * size;
  for (int64_t token = 0; token < tokens; ++token) {
    // Meanwhile the matrices come in, which is slow in the order in which they are used.
    for (int64_t at = token * group * size / tokens; at < (token + 1) * group * size / tokens;
         at += kLineBytes / sizeof(float)) {
      __builtin_prefetch(first + at, 1, 2);
    }
    float* own = operands + token * stride;
    Convolve(problem, &entries[token], key_head * key_dim, key_dim, own);
    Convolve(problem, &entries[token], keys + key_head * key_dim, key_dim, own + key_dim);
    Convolve(problem, &entries[token], 2 * keys + key_head * group * value_dim, group * value_dim,
             own + 2 * key_dim);
    ScaleTo(1 / std::sqrt(static_cast<float>(key_dim)), key_dim, own);
    ScaleTo(1, key_dim, own + key_dim);
  }

  for (int64_t member = 0; member < group; ++member) {
    const int64_t head = key_head * group + member;
    float* const matrix = problem.matrices + (row.request * heads + head) * size;
    if (row.settled == 0) std::fill_n(matrix, size, 0.0f);
    const float* from = matrix;
    for (int64_t token = 0, at = row.settled; token < tokens; ++token, ++at) {
      const float* own = operands + token * stride;
      const float* rates = entries[token + problem.conv_width - 1] + channels + head;
      const float forgetting = rates[heads] + problem.decay_biases[head];
      const float softplus = forgetting > 20 ? forgetting : std::log1p(std::exp(forgetting));
      const DeltaStep step{own, own + key_dim, own + 2 * key_dim + member * value_dim,
                           Dot(own, own + key_dim, key_dim), 1 / (1 + std::exp(-rates[0])),
                           std::exp(problem.decay_rates[head] * softplus)};
      float* const to = at < row.now_settled ? matrix : at + 1 < row.end ? scratch : nullptr;
      float* const out = problem.out + ((row.first_token + at - row.start) * heads + head) * value_dim;
      TakeToken<4>(problem, step, 0, from, to, at < row.start ? nullptr : out);
      from = to;
    }
  }
}
