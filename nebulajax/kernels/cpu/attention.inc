// Attention that reads KV pages in place, a block of keys at a time.
//
// Blocks are merged into segments, and segments into the whole, always in order. So the result is
// the same to the last bit whether one thread takes a context, or several share its segments.

// The softmax of a tile's queries over some keys. A query has its weighted values, and its peak and
// total lie apart, so that they can be merged a vector at a time.
struct Softmax {
  float *peaks, *totals, *values;
  int64_t queries, head_dim;

  Softmax(float* memory, int64_t own_queries, int64_t own_head_dim)
      : peaks(memory),
        totals(peaks + RoundUp(own_queries, kMostLanes)),
        values(totals + RoundUp(own_queries, kMostLanes)),
        queries(own_queries),
        head_dim(own_head_dim) {}

  void Clear() const {
    std::fill(peaks, totals, kNoPeak);
    std::fill(totals, values + queries * head_dim, 0.0f);
  }
};

TARGET __attribute__((noinline)) void Merge(const Softmax& into, const Softmax& other) {
  const int64_t head_dim = into.head_dim;
  for (int64_t first = 0; first < into.queries; first += kLanes) {
    const Floats own_peaks = Load(into.peaks + first), other_peaks = Load(other.peaks + first);
    const Floats peaks = own_peaks > other_peaks ? own_peaks : other_peaks;
    const Floats kept = Exp(own_peaks - peaks), added = Exp(other_peaks - peaks);
    Store(into.peaks + first, peaks);
    Store(into.totals + first,
          MultiplyAdd(Load(other.totals + first), added, Load(into.totals + first) * kept));
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, into.queries - first); ++lane) {
      float* const own = into.values + (first + lane) * head_dim;
      const float* const others = other.values + (first + lane) * head_dim;
      const Floats own_share = Splat(kept[lane]), other_share = Splat(added[lane]);
      for (int64_t d = 0; d < head_dim; d += kLanes) {
        Store(own + d, MultiplyAdd(Load(others + d), other_share, Load(own + d) * own_share));
      }
    }
  }
}

// Where a tile's query lies among all, for one KV head. They go token by token.
inline int64_t PlaceOfQuery(const Attention& problem, const QueryTile& tile, int64_t kv_head,
                            int64_t query) {
  const int64_t token = tile.first_token + query / problem.group;
  return (token * problem.kv_heads + kv_head) * problem.group + query % problem.group;
}

// A sink is a key with a score of its own, and no value.
inline void StartSoftmax(const Attention& problem, int64_t kv_head, const Softmax& softmax) {
  softmax.Clear();
  for (int64_t query = 0; problem.sinks && query < softmax.queries; ++query) {
    softmax.peaks[query] = problem.sinks[kv_head * problem.group + query % problem.group];
    softmax.totals[query] = 1;
  }
}

TARGET void WriteAttended(const Attention& problem, const QueryTile& tile, int64_t kv_head,
                          const Softmax& softmax) {
  for (int64_t query = 0; query < softmax.queries; ++query) {
    float* out = problem.out + PlaceOfQuery(problem, tile, kv_head, query) * problem.head_dim;
    const float* values = softmax.values + query * problem.head_dim;
    const float inverse = 1 / softmax.totals[query];
    for (int64_t d = 0; d < problem.head_dim; d += kLanes) Store(out + d, Load(values + d) * inverse);
  }
}

// One tile's attention, a KV head at a time.
template <typename Arithmetic, typename Element>
class TileAttention {
 public:
  TileAttention(const Attention& problem, const QueryTile& tile) : problem_(problem), tile_(tile) {
    static thread_local Scratch scratch;
    const int64_t rows = queries_ + kQueryRows;  // As `QueryRows` needs.
    const int64_t score_floats = rows * kBlockKeys, query_floats = rows * depth_;
    const int64_t softmax_floats = 3 * problem.SoftmaxFloats(tile) + kQueryRows * problem.head_dim;
    // One word more keeps the strips from meeting in the same sets of the cache.
    keys_.stride = depth_ + 1;
    values_.stride = kBlockKeys / kValues + 1;
    const int64_t widened_floats = std::max(keys_.stride * kBlockKeys, values_.stride * problem.head_dim);
    memory_ = scratch.Take<float>(softmax_floats + score_floats + query_floats + widened_floats);
    scores_ = memory_ + softmax_floats;
    query_words_ = scores_ + score_floats;
    keys_.words = values_.words = reinterpret_cast<Words*>(query_words_ + query_floats);
  }

  TARGET void Run(const AttentionTask& task) {
    const int64_t floats = problem_.SoftmaxFloats(tile_);
    const int64_t first_key = std::max(task.first_segment * kSegmentKeys, problem_.FirstKey(tile_));
    const int64_t end_key = std::min(task.end_segment * kSegmentKeys, tile_.EndKey());
    const int64_t first_block = first_key / kBlockKeys, end_block = (end_key - 1) / kBlockKeys + 1;
    const Softmax whole = SoftmaxAt(memory_), of_block = SoftmaxAt(memory_ + 2 * floats);
    of_block.Clear();
    const std::vector<const char*> pages = PagesOf(task, first_key, end_key);
    const char* const* const end_of_pages = &pages.back() + 1 - Lookahead::kPages;
    const char* const* used = lookahead_.next = pages.data();
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      PrepareQueries(head);
      if (!tile_.segments) StartSoftmax(problem_, head, whole);
      int64_t number = first_block;
      for (int64_t segment = task.first_segment; segment < task.end_segment; ++segment) {
        const Softmax of_segment = SoftmaxAt(
            tile_.segments ? problem_.SegmentOf(tile_, head, segment) : memory_ + floats);
        of_segment.Clear();
        for (; number < std::min(end_block, (segment + 1) * kSegmentKeys / kBlockKeys); ++number) {
          const Block block = BlockAt(head, number);
          lookahead_.limit = used += (block.end - 1) / kPage + 1 - block.first / kPage;
          while (lookahead_.next < used) lookahead_.Fetch();
          lookahead_.limit += std::min<int64_t>(kBlockPages, end_of_pages - used);
          AttendToBlock(block, of_block);
          Merge(of_segment, of_block);
        }
        if (!tile_.segments) Merge(whole, of_segment);
      }
      if (!tile_.segments) WriteAttended(problem_, tile_, head, whole);
    }
  }

 private:
  static constexpr int kValues = Arithmetic::kValues, kStep = kValues * kLanes;

  Softmax SoftmaxAt(float* memory) const { return {memory, queries_, problem_.head_dim}; }

  const char* PageAt(int64_t head, int64_t number) const {
    const int64_t place = tile_.pages[number] * problem_.kv_heads + head;
    return static_cast<const char*>(problem_.cache) + place * lookahead_.page_bytes;
  }

  // In the order of their use, as `Lookahead` needs them.
  std::vector<const char*> PagesOf(const AttentionTask& task, int64_t first_key, int64_t end_key) const {
    const int64_t first = first_key / kPage, end = (end_key - 1) / kPage + 1;
    std::vector<const char*> pages;
    pages.reserve((task.end_head - task.first_head) * (end - first) + Lookahead::kPages);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t number = first; number < end; ++number) pages.push_back(PageAt(head, number));
    }
    pages.insert(pages.end(), Lookahead::kPages, pages.back());
    return pages;
  }

  Block BlockAt(int64_t head, int64_t number) const {
    Block block;
    block.position = number * kBlockKeys;
    block.first = std::max<int64_t>(problem_.FirstKey(tile_) - block.position, 0);
    block.end = std::min<int64_t>(tile_.EndKey() - block.position, kBlockKeys);
    for (int page = 0; page < kBlockPages; ++page) {
      const int64_t key = block.position + std::clamp(page * kPage, block.first, block.end - 1);
      block.pages[page] = PageAt(head, key / kPage);
    }
    return block;
  }

  TARGET void PrepareQueries(int64_t head) {
    const int64_t head_dim = problem_.head_dim;
    float* to = query_words_;
    for (int64_t query = 0; query < queries_; ++query) {
      const float* from = problem_.queries + PlaceOfQuery(problem_, tile_, head, query) * head_dim;
      for (int64_t d = 0; d < head_dim; d += kStep, to += kLanes) {
        Floats values[kValues];
        UNROLL for (int at = 0; at < kValues; ++at) values[at] = Load(from + d + at * kLanes) * problem_.scale;
        Write(to, Arithmetic::Word(values));
      }
    }
  }

  // The keys of a block that a token of the tile sees. There may be none.
  Keys SeenBy(int token, const Block& block) const {
    const int64_t first = tile_.first_position + token + 1 - problem_.window;
    return {int(std::clamp<int64_t>(first - block.position, 0, kBlockKeys)),
            int(std::clamp<int64_t>(tile_.EndKeyOf(token) - block.position, 0, kBlockKeys))};
  }

  // The keys that some consecutive queries need, in whole vectors of words.
  Keys ComputedFor(int first_query, int rows, const Block& block) const {
    const int group = problem_.group;
    const int first = SeenBy(first_query / group, block).first;
    const int end = SeenBy((first_query + rows - 1) / group, block).end;
    return first < end ? Keys{first / kStep * kStep, int(RoundUp(end, kStep))} : Keys{0, 0};
  }

  Extent OfKeys(Keys keys) const { return {keys.first / kLanes, keys.end / kLanes, 0, depth_}; }

  Extent OfValues(Keys keys) const {
    return {0, problem_.head_dim / kLanes, keys.first / kValues, keys.end / kValues};
  }

  // Few queries read the pages as they lie. Each matmul takes all the queries in turn, so that what
  // was widened stays in the nearest cache.
  TARGET void AttendToBlock(const Block& block, const Softmax& out) {
    const StoredKeys<Arithmetic, Element> keys(block);
    const StoredValues<Arithmetic, Element> values(block, problem_.head_dim);
    if (queries_ <= 4) {
      Score<1, 2, 4>(block, keys, out);
      AddValues<1, 2, 4>(block, values, out);
    } else {
      const Keys all = ComputedFor(0, queries_, block);
      Widen(keys, OfKeys(all), keys_, lookahead_);
      Score<2, 4, kQueryRows>(block, keys_, out);
      Widen(values, OfValues(all), values_, lookahead_);
      AddValues<2, 4, kQueryRows>(block, values_, out);
    }
  }

  // Leaves each query's weights in `scores_`, and its peak and total in `out`.
  template <int... Sizes, typename Right>
  INLINE void Score(const Block& block, const Right& keys, const Softmax& out) {
    for (int first = 0; first < queries_; first += kQueryRows) {
      const int count = std::min(kQueryRows, queries_ - first);
      const Keys computed = ComputedFor(first, count, block);
      const QueryRows rows{query_words_ + first * depth_, depth_, scores_ + first * kBlockKeys,
                           kBlockKeys, count};
      MultiplyRows<Arithmetic, Sizes...>(rows, keys, OfKeys(computed), lookahead_);
      for (int query = first; query < first + count; ++query) {
        lookahead_.Fetch();
        Weigh<Arithmetic>(scores_ + query * kBlockKeys, computed, SeenBy(query / problem_.group, block),
                          problem_.cap, out.peaks[query], out.totals[query]);
      }
    }
  }

  template <int... Sizes, typename Right>
  INLINE void AddValues(const Block& block, const Right& values, const Softmax& out) {
    const int64_t head_dim = problem_.head_dim;
    for (int first = 0; first < queries_; first += kQueryRows) {
      const int count = std::min(kQueryRows, queries_ - first);
      const QueryRows rows{scores_ + first * kBlockKeys, kBlockKeys, out.values + first * head_dim,
                           head_dim, count};
      const Extent extent = OfValues(ComputedFor(first, count, block));
      MultiplyRows<Arithmetic, Sizes...>(rows, values, extent, lookahead_);
    }
  }

  const Attention& problem_;
  const QueryTile& tile_;
  const int queries_ = tile_.tokens * problem_.group;
  const int64_t depth_ = problem_.head_dim / kValues;  // A query's words.
  Lookahead lookahead_{nullptr, nullptr, 0, 2 * kPage * problem_.head_dim * int64_t(sizeof(Element))};
  Widened keys_, values_;
  float *memory_, *scores_, *query_words_;
};

template <typename Arithmetic, typename Element>
TARGET void Attend(const Attention& problem, const AttentionTask& task) {
  TileAttention<Arithmetic, Element>(problem, *task.tile).Run(task);
}

// Finishes one head of a tile whose segments were computed apart.
TARGET void JoinSegments(const Attention& problem, const QueryTile& tile, int64_t head) {
  static thread_local Scratch scratch;
  const int64_t queries = tile.tokens * problem.group;
  const Softmax whole(scratch.Take<float>(problem.SoftmaxFloats(tile)), queries, problem.head_dim);
  StartSoftmax(problem, head, whole);
  for (int64_t segment = problem.FirstSegment(tile); segment < tile.EndSegment(); ++segment) {
    Merge(whole, {problem.SegmentOf(tile, head, segment), queries, problem.head_dim});
  }
  WriteAttended(problem, tile, head, whole);
}
