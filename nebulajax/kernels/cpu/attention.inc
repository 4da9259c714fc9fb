// Causal attention that reads KV pages in place, with a running softmax from page to page.

// One query's softmax so far. Its weighted values accumulate in the output itself.
struct Softmax {
  float peak = -INFINITY, totals[kLanes] = {};
};

// Fetches some heads' part of the next page in the order of memory, a few lines at a time.
struct Lookahead {
  const char* run = nullptr;  // One token's part.
  int64_t run_bytes = 0, token_bytes = 0, tokens = 0, at = 0, lines_a_call = 0;

  INLINE void Fetch() {
    for (int64_t wanted = lines_a_call * kLineBytes; wanted > 0 && tokens > 0;) {
      const int64_t end = at + wanted < run_bytes ? at + wanted : run_bytes;
      wanted -= end - at;
      for (; at < end; at += kLineBytes) __builtin_prefetch(run + at, 0, 2);
      if (at >= run_bytes) at = 0, run += token_bytes, --tokens;
    }
  }
};

// out = out * decay + weights @ values, in blocks of `Vectors` and then in smaller ones.
template <int Vectors>
INLINE void AddValues(const float* weights, const float* __restrict values, int visible,
                      int64_t head_dim, int64_t d, float decay, float* __restrict out) {
  for (; d + Vectors * kLanes <= head_dim; d += Vectors * kLanes) {
    Floats sums[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = Load(out + d + v * kLanes) * decay;
    for (int token = 0; token < visible; ++token) {
      const float* value = values + token * 2 * head_dim + d;
      UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += weights[token] * Load(value + v * kLanes);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) Store(out + d + v * kLanes, sums[v]);
  }
  if constexpr (Vectors > 1) {
    AddValues<Vectors / 2>(weights, values, visible, head_dim, d, decay, out);
  }
}

// Adds the first `visible` tokens of `page`, which is [kPage, 2, head_dim], to one query.
INLINE void AttendToPage(const float* __restrict query, const float* __restrict page, int visible,
                         int64_t head_dim, float scale, Softmax& softmax, Lookahead& lookahead,
                         float* __restrict out) {
  float scores[kPage];
  for (int first = 0; first < kPage; first += kLanes) {
    lookahead.Fetch();
    Floats products[kLanes] = {};
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      UNROLL for (int t = 0; t < kLanes; ++t) {
        products[t] += Load(query + d) * Load(page + (first + t) * 2 * head_dim + d);
      }
    }
    Store(scores + first, SumEach(products) * scale);
  }
  for (int token = visible; token < kPage; ++token) scores[token] = -INFINITY;

  Floats peaks = Splat(softmax.peak);
  for (int first = 0; first < kPage; first += kLanes) {
    peaks = Load(scores + first) > peaks ? Load(scores + first) : peaks;
  }
  const float peak = Largest(peaks);
  const float decay = peak > softmax.peak ? Exp(Splat(softmax.peak - peak))[0] : 1;
  Floats totals = Load(softmax.totals) * decay;
  for (int first = 0; first < kPage; first += kLanes) {
    const Floats weights = Exp(Load(scores + first) - peak);
    Store(scores + first, weights);
    totals += weights;
  }
  softmax.peak = peak;
  Store(softmax.totals, totals);
  lookahead.Fetch();
  AddValues<8>(scores, page + head_dim, visible, head_dim, 0, decay, out);
}

// One tile's queries for the KV heads in [first_head, end_head). The output starts at zero.
template <typename Element>
TARGET void Attend(const Attention& problem, const QueryTile& tile, int64_t first_head,
                   int64_t end_head) {
  const int64_t head_dim = problem.head_dim, group = problem.group, own = end_head - first_head;
  const int64_t heads = problem.kv_heads * group, token_size = 2 * problem.kv_heads * head_dim;
  const int64_t context = tile.first_position + tile.tokens;
  const float scale = 1 / std::sqrt(static_cast<float>(head_dim));
  std::vector<Softmax> softmaxes(own * group * tile.tokens);
  // A head's tokens lie a power of two apart in the pool, and would evict each other from L1.
  std::vector<float> storage(kPage * 2 * head_dim + kLineBytes);
  float* const page = storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % kLineBytes / 4;

  const auto page_at = [&](int64_t start) {
    return static_cast<const Element*>(problem.pool) +
           tile.pages[start / kPage] * kPage * token_size + first_head * 2 * head_dim;
  };
  Lookahead lookahead;
  lookahead.run_bytes = own * 2 * head_dim * sizeof(Element);
  lookahead.token_bytes = token_size * sizeof(Element);
  const int64_t calls = softmaxes.size() * (kPage / kLanes + 1);
  lookahead.lines_a_call = kPage * lookahead.run_bytes / kLineBytes / calls + 1;

  for (int64_t start = 0; start < context; start += kPage) {
    lookahead.at = 0;
    lookahead.tokens = std::min<int64_t>(kPage, context - start - kPage);
    if (lookahead.tokens > 0) lookahead.run = reinterpret_cast<const char*>(page_at(start + kPage));
    for (int64_t kv_head = 0; kv_head < own; ++kv_head) {
      for (int64_t token = 0; token < kPage && start + token < context; ++token) {
        const Element* from = page_at(start) + token * token_size + kv_head * 2 * head_dim;
        for (int64_t d = 0; d < head_dim; d += kLanes) {
          Store(page + token * 2 * head_dim + d, Load(from + d));
          Store(page + (token * 2 + 1) * head_dim + d, Load(from + head_dim + d));
        }
      }
      for (int64_t token = 0; token < tile.tokens; ++token) {
        const int64_t visible = tile.first_position + token + 1 - start;
        if (visible <= 0) continue;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const int64_t at = (tile.first_token + token) * heads + first_head * group + head;
          AttendToPage(problem.queries + at * head_dim, page, visible < kPage ? visible : kPage,
                       head_dim, scale, softmaxes[head * tile.tokens + token], lookahead,
                       problem.out + at * head_dim);
        }
      }
    }
  }
  for (int64_t token = 0; token < tile.tokens; ++token) {
    for (int64_t head = 0; head < own * group; ++head) {
      const int64_t at = (tile.first_token + token) * heads + first_head * group + head;
      float* out = problem.out + at * head_dim;
      const float total = Sum(Load(softmaxes[head * tile.tokens + token].totals));
      for (int64_t d = 0; d < head_dim; d += kLanes) Store(out + d, Load(out + d) / total);
    }
  }
}
