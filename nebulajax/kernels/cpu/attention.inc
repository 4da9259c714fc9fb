// Causal attention that reads KV pages in place, with a running softmax from page to page.

// One query's softmax so far. Its weighted values accumulate in the output itself.
struct Softmax {
  float peak = -INFINITY, totals[kLanes] = {};
};

// Fetches half of each of the next two blocks while this one is used. Bursts stall the core, so
// `Lines` at a time are spread evenly over all the queries' steps.
template <int Lines>
struct Lookahead {
  const char *next, *after_next;
  int64_t stride;

  INLINE void Fetch() {
    UNROLL for (int line = 0; line < Lines; ++line, next += stride, after_next += stride) {
      __builtin_prefetch(next);
      __builtin_prefetch(after_next);
    }
  }
};

// out = out * decay + weights @ values, in blocks of `Vectors` and then in smaller ones.
template <int Vectors, typename Element, int Lines>
INLINE void AddValues(const float* weights, const Element* __restrict values, int visible,
                      int64_t head_dim, int64_t d, float decay, Lookahead<Lines>& lookahead,
                      float* __restrict out) {
  for (; d + Vectors * kLanes <= head_dim; d += Vectors * kLanes) {
    Floats sums[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = Load(out + d + v * kLanes) * decay;
    for (int token = 0; token < visible; ++token) {
      lookahead.Fetch();
      const Element* value = values + token * head_dim + d;
      UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += weights[token] * Load(value + v * kLanes);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) Store(out + d + v * kLanes, sums[v]);
  }
  if constexpr (Vectors > 1) {
    AddValues<Vectors / 2>(weights, values, visible, head_dim, d, decay, lookahead, out);
  }
}

// Adds tokens `hidden` to `visible` of one head's `block`, which is [2, kPage, head_dim], to a query.
template <typename Element, int Lines>
INLINE void AttendToBlock(const float* __restrict query, const Element* __restrict block,
                          int hidden, int visible, int64_t head_dim, const Attention& problem,
                          Softmax& softmax, Lookahead<Lines>& lookahead, float* __restrict out) {
  float scores[kPage];
  for (int first = 0; first < kPage; first += kLanes) {
    Floats products[kLanes] = {};
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      lookahead.Fetch();
      UNROLL for (int t = 0; t < kLanes; ++t) {
        products[t] += Load(query + d) * Load(block + (first + t) * head_dim + d);
      }
    }
    Store(scores + first, FoldEach(products, Plus{}) * problem.scale);
  }
  for (int token = 0; problem.cap && token < visible; ++token) {
    scores[token] = problem.cap * std::tanh(scores[token] / problem.cap);
  }
  for (int token = 0; token < hidden; ++token) scores[token] = -INFINITY;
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
  AddValues<8>(scores, block + kPage * head_dim, visible, head_dim, 0, decay, lookahead, out);
}

// One tile's queries for the KV heads in [first_head, end_head). The output starts at zero.
// If `Used` is not `Element`, each block is widened once for all the queries.
template <typename Element, typename Used, int HeadDim, int Lines>
TARGET void AttendTile(const Attention& problem, const QueryTile& tile, int64_t first_head,
                       int64_t end_head) {
  const int64_t head_dim = HeadDim ? HeadDim : problem.head_dim, group = problem.group;
  const int64_t own = end_head - first_head, heads = problem.kv_heads * group;
  const int64_t context = tile.first_position + tile.tokens, block_size = 2 * kPage * head_dim;
  const int64_t steps =
      kPage * head_dim / (kLanes * kLanes) + kPage * (1 + (head_dim - 1) / (8 * kLanes));
  const int64_t half_bytes = block_size * sizeof(Element) / 2;
  const int64_t stride = half_bytes / (group * tile.tokens * steps * Lines);
  std::vector<Softmax> softmaxes(own * group * tile.tokens);
  for (size_t at = 0; problem.sinks && at < softmaxes.size(); ++at) {
    softmaxes[at] = {problem.sinks[first_head * group + at / tile.tokens], {1}};
  }
  struct alignas(kLineBytes) Line { float values[kLineBytes / sizeof(float)]; };
  std::vector<Line> room(std::is_same_v<Used, Element> ? 0
                                                       : block_size * sizeof(float) / kLineBytes);
  [[maybe_unused]] float* const widened = reinterpret_cast<float*>(room.data());
  // The two halves of the heads take turns, which makes two streams of memory.
  const auto head_at = [&](int64_t turn) { return turn / 2 + turn % 2 * ((own + 1) / 2); };
  const auto block_at = [&](int64_t position, int64_t turn) {
    for (; turn >= own; turn -= own) position += kPage;
    const int64_t page = tile.pages[std::min(position, context - 1) / kPage];
    return static_cast<const Element*>(problem.cache) +
           (page * problem.kv_heads + first_head + head_at(turn)) * block_size;
  };

  const int64_t passed = std::max<int64_t>(tile.first_position + 1 - problem.window, 0);
  for (int64_t start = passed / kPage * kPage; start < context; start += kPage) {
    for (int64_t turn = 0; turn < own; ++turn) {
      const int64_t kv_head = head_at(turn);
      const Element* stored = block_at(start, turn);
      const Used* block = reinterpret_cast<const Used*>(stored);
      if constexpr (!std::is_same_v<Used, Element>) {
        for (int64_t at = 0; at < block_size; at += kLanes) Store(widened + at, Load(stored + at));
        block = widened;
      }
      Lookahead<Lines> lookahead{
          reinterpret_cast<const char*>(block_at(start, turn + 1)) + half_bytes,
          reinterpret_cast<const char*>(block_at(start, turn + 2)), stride};
      for (int64_t token = 0; token < tile.tokens; ++token) {
        const int64_t visible = tile.first_position + token + 1 - start;
        if (visible <= 0 || visible - kPage >= problem.window) continue;
        const int hidden = visible > problem.window ? visible - problem.window : 0;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const int64_t at = (tile.first_token + token) * heads + first_head * group + head;
          AttendToBlock(problem.queries + at * head_dim, block, hidden,
                        visible < kPage ? visible : kPage, head_dim, problem,
                        softmaxes[head * tile.tokens + token], lookahead,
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

// The usual sizes of a head are compiled in, which frees registers.
template <typename Element, typename Used, int Lines>
constexpr Attender ForHead(int64_t head_dim) {
  return head_dim == 64    ? AttendTile<Element, Used, 64, Lines>
         : head_dim == 128 ? AttendTile<Element, Used, 128, Lines>
                           : AttendTile<Element, Used, 0, Lines>;
}

template <typename Element>
void Attend(const Attention& problem, const QueryTile& tile, int64_t first_head, int64_t end_head) {
  constexpr int kLines = std::max<int>(kLanes * sizeof(Element) / 16, 1);
  const bool has_few_queries = tile.tokens * problem.group < 2;
  const auto attend =
      has_few_queries ? ForHead<Element, Element, kLines> : ForHead<Element, float, 1>;
  attend(problem.head_dim)(problem, tile, first_head, end_head);
}
