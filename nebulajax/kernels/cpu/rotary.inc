// As `models.rotary.split_heads`, with the write of the keys and values into their page.

INLINE void Store(Float16* to, Floats vector) {
  const Words bits = (Words)vector, magnitude = bits & 0x7fffffffu;
  // Both round to even. Adding a half leaves a subnormal in the low bits.
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - (126 << 23);
  const Words beyond = magnitude > 0x7f800000u ? 0x7e00 + Words{} : 0x7c00 + Words{};
  const Words own = magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : beyond;
  Write(to, __builtin_convertvector(own | (bits >> 16 & 0x8000), Halves));
}

// `part` is 0 for a query, 1 for a key and 2 for a value.
INLINE void PrepareHead(const Projections& problem, int64_t token, int part, const float* x,
                        float* __restrict out) {
  const int64_t size = problem.head_dim, pairs = part < 2 ? problem.pairs : 0;
  if (problem.norms[part]) {
    Normalize(x, problem.norms[part], problem.epsilon, size, out);
  } else {
    for (int64_t at = 0; at < size; at += kLanes) Store(out + at, Load(x + at));
  }
  for (int64_t at = 0; at < pairs; at += kLanes) {
    const Floats cos = Load(problem.cos + token * pairs + at), first = Load(out + at);
    const Floats sin = Load(problem.sin + token * pairs + at), second = Load(out + pairs + at);
    Store(out + at, MultiplyAdd(first, cos, -second * sin));
    Store(out + pairs + at, MultiplyAdd(second, cos, first * sin));
  }
}

template <typename Element>
TARGET void WriteKv(const Projections& problem, int64_t token) {
  const int64_t size = problem.head_dim, slot = problem.slots[token];
  const float* x = problem.joined + token * problem.width;
  for (int64_t head = 0; head < problem.heads; ++head, x += problem.query_stride) {
    PrepareHead(problem, token, 0, x, problem.queries + (token * problem.heads + head) * size);
  }
  Element* keys = static_cast<Element*>(problem.cache) + slot / kPage * problem.kv_heads * 2 * kPage * size;
  for (int64_t head = 0; head < problem.kv_heads; ++head, x += size, keys += 2 * kPage * size) {
    float prepared[kMostHeadSize];
    Element key[kMostHeadSize];
    PrepareHead(problem, token, 1, x, prepared);
    for (int64_t at = 0; at < size; at += kLanes) Store(key + at, Load(prepared + at));
    for (int64_t at = 0; at < size; ++at) keys[at * kPage + slot % kPage] = key[at];

    PrepareHead(problem, token, 2, x + problem.values_after, prepared);
    Element* const value = keys + (kPage + slot % kPage) * size;
    for (int64_t at = 0; at < size; at += kLanes) Store(value + at, Load(prepared + at));
  }
}
