// Causal attention that reads KV pages in place, with a running softmax from page to page.

// One query's softmax so far. Its weighted values accumulate in the output itself.
struct Softmax {
  float peak = -INFINITY, total = 0;
};

// Adds the first `visible` tokens of `page`, which is [kPage, 2, head_dim], to one query.
INLINE void AttendToPage(const float* __restrict query, const float* __restrict page, int visible,
                         int64_t head_dim, Softmax& softmax, float* __restrict out) {
  const float scale = 1 / std::sqrt(static_cast<float>(head_dim));
  float scores[kPage], peak = softmax.peak;
  for (int token = 0; token < visible; ++token) {
    const float* key = page + token * 2 * head_dim;
    Floats products = {};
    for (int64_t d = 0; d < head_dim; d += kLanes) products += Load(query + d) * Load(key + d);
    scores[token] = Sum(products) * scale;
    peak = scores[token] > peak ? scores[token] : peak;
  }
  for (int token = visible; token < kPage; ++token) scores[token] = -INFINITY;

  const Floats low = Exp(Load(scores) - peak), high = Exp(Load(scores + kLanes) - peak);
  const Floats decay = Exp(Splat(softmax.peak - peak));
  float weights[kPage];
  Store(weights, low);
  Store(weights + kLanes, high);
  softmax = {peak, softmax.total * decay[0] + Sum(low + high)};

  for (int64_t d = 0; d < head_dim; d += kLanes) {
    Floats sum = Load(out + d) * decay;
    for (int token = 0; token < visible; ++token) {
      sum += Splat(weights[token]) * Load(page + (token * 2 + 1) * head_dim + d);
    }
    Store(out + d, sum);
  }
}

// One tile's queries for the KV heads in [first_head, end_head). The output starts at zero.
template <typename Element>
TARGET void Attend(const Attention& problem, const QueryTile& tile, int64_t first_head,
                   int64_t end_head) {
  const int64_t head_dim = problem.head_dim, group = problem.group;
  const int64_t heads = problem.kv_heads * group, token_size = 2 * problem.kv_heads * head_dim;
  const int64_t context = tile.first_position + tile.tokens;
  std::vector<Softmax> softmaxes(tile.tokens * heads);
  // A head's tokens lie a power of two apart in the pool, and would evict each other from L1.
  std::vector<float> page(kPage * 2 * head_dim);

  for (int64_t start = 0; start < context; start += kPage) {
    const Element* stored = static_cast<const Element*>(problem.pool) +
                            tile.pages[start / kPage] * kPage * token_size;
    for (int64_t kv_head = first_head; kv_head < end_head; ++kv_head) {
      for (int64_t token = 0; token < kPage && start + token < context; ++token) {
        const Element* from = stored + token * token_size + kv_head * 2 * head_dim;
        for (int64_t d = 0; d < 2 * head_dim; d += kLanes) {
          __builtin_prefetch(from + d + 2 * head_dim);
          Store(&page[token * 2 * head_dim + d], Load(from + d));
        }
      }
      for (int64_t token = 0; token < tile.tokens; ++token) {
        const int64_t visible = tile.first_position + token + 1 - start;
        if (visible <= 0) continue;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const int64_t at = ((tile.first_token + token) * heads + head) * head_dim;
          AttendToPage(problem.queries + at, page.data(), visible < kPage ? visible : kPage,
                       head_dim, softmaxes[token * heads + head], problem.out + at);
        }
      }
    }
  }
  for (int64_t token = 0; token < tile.tokens; ++token) {
    for (int64_t head = first_head * group; head < end_head * group; ++head) {
      float* out = problem.out + ((tile.first_token + token) * heads + head) * head_dim;
      const float total = softmaxes[token * heads + head].total;
      for (int64_t d = 0; d < head_dim; d += kLanes) Store(out + d, Load(out + d) / total);
    }
  }
}
