// The library's entry points. The XLA handlers check their operands, and choose a kernel.
// bfloat16 arrives as U16 and e4m3 as U8, for the reason that `Kernels.stored_dtype` gives.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "instruction_sets.h"
#include "matmul_operands.h"
#include "pages.h"
#include "parallel.h"
#include "parallel_attention.h"
#include "xla/ffi/api/ffi.h"

namespace {

Threads* threads = nullptr;
const std::vector<InstructionSet> sets = SupportedInstructionSets();

// So much padding is mostly logits, which nothing reads.
constexpr int64_t kMostWrittenPadding = 16 << 20;

// Whole pages are given back to the system, which has them read as zeros until they are written.
void ZeroLazily(void* memory, int64_t bytes) {
  char* const begin = static_cast<char*>(memory);
  char* zeroed = begin;
#ifdef __linux__
  const int64_t page = getpagesize();
  char* const first_whole = reinterpret_cast<char*>(RoundUp(reinterpret_cast<int64_t>(begin), page));
  const int64_t whole_bytes = (begin + bytes - first_whole) / page * page;
  if (whole_bytes > 0 && madvise(first_whole, whole_bytes, MADV_DONTNEED) == 0) {
    std::fill(begin, first_whole, 0);
    zeroed = first_whole + whole_bytes;
  }
#endif
  std::fill(zeroed, begin + bytes, 0);
}

// `matmul_operands.h` says what `optional` may have. `gating` is empty, or an `Activation`.
ffi::Error MatmulHandler(ffi::BufferR2<ffi::F32> x, ffi::BufferR0<ffi::S32> live_rows,
                         ffi::AnyBuffer weights, ffi::RemainingArgs optional,
                         ffi::ResultBufferR2<ffi::F32> out, int64_t instruction_set,
                         int64_t present, bool is_exact, ffi::Span<const float> gating,
                         float epsilon, float grid_unit) {
  const InstructionSet& set = sets.at(instruction_set);
  const MatmulOperands operands(optional, present);
  const bool is_gated = gating.size() * sizeof(float) == sizeof(Activation);
  const int64_t padded = out->dimensions()[0];
  const int64_t inner = x.dimensions()[1] >> is_gated;
  const int64_t columns = out->dimensions()[1];
  const int64_t matrices = operands.choices ? weights.dimensions()[0] : 1;
  const int64_t rows = *live_rows.typed_data() * (operands.choices ? operands.choices->dimensions()[1] : 1);

  Matmul problem{x.typed_data(), weights.untyped_data(), out->typed_data(), rows, inner, columns};
  problem.gating = is_gated ? reinterpret_cast<const Activation*>(gating.begin()) : nullptr;
  problem.epsilon = epsilon;
  problem.grid.unit = grid_unit;
  const std::optional<Format> format = operands.Describe(weights, matrices, problem);
  if (!format || rows < 0 || rows > padded || columns % set.panel != 0 ||
      (format == Format::kPairs && !(set.dots & kPairDots))) {
    return ffi::Error::InvalidArgument("matmul: the operands' sizes or types disagree");
  }
  const int64_t padding_bytes = (padded - rows) * columns * sizeof(float);
  if (padding_bytes > kMostWrittenPadding) {
    ZeroLazily(problem.out + rows * columns, padding_bytes);
  } else {
    std::memset(problem.out + rows * columns, 0, padding_bytes);
  }
  if (rows == 0) return ffi::Error::Success();
  if (!operands.choices) {
    RunMatmuls(*threads, set, *format, is_exact, {problem});
    return ffi::Error::Success();
  }

  const int32_t* chosen = static_cast<const int32_t*>(operands.choices->untyped_data());
  if (!Holds(*operands.choices, ffi::S32, padded) ||
      std::any_of(chosen, chosen + rows, [&](int32_t at) { return at < 0 || at >= matrices; })) {
    return ffi::Error::InvalidArgument("matmul: a choice lies outside the stack");
  }
  RunRouted(*threads, set, *format, is_exact, problem, chosen, padded / x.dimensions()[0]);
  return ffi::Error::Success();
}

ffi::Error NormHandler(ffi::Buffer<ffi::F32> x, ffi::BufferR1<ffi::F32> scale,
                       ffi::ResultBuffer<ffi::F32> out, int64_t instruction_set, float epsilon) {
  const InstructionSet& set = sets.at(instruction_set);
  const size_t size = scale.element_count(), total = x.element_count();
  if (size == 0 || size % set.lanes != 0 || total % size != 0 || total != out->element_count()) {
    return ffi::Error::InvalidArgument("norm: the operands' sizes disagree");
  }
  for (size_t at = 0; at < total; at += size) {
    set.normalize(x.typed_data() + at, scale.typed_data(), epsilon, size, out->typed_data() + at);
  }
  return ffi::Error::Success();
}

ffi::Error AttentionHandler(ffi::BufferR3<ffi::F32> queries, ffi::AnyBuffer cache,
                            ffi::BufferR2<ffi::S32> page_table, ffi::BufferR1<ffi::S32> starts,
                            ffi::BufferR1<ffi::S32> counts, ffi::BufferR1<ffi::S32> reaches,
                            ffi::RemainingArgs optional,
                            ffi::ResultBufferR3<ffi::F32> out, int64_t instruction_set, float scale,
                            int64_t window, float cap, bool is_exact) {
  const InstructionSet& set = sets.at(instruction_set);
  const auto shape = cache.dimensions();
  if (shape.size() != 5 || shape[2] != 2 || shape[3] != kPage || shape[4] % set.lanes != 0 ||
      shape[4] > kMostHeadSize) {
    return ffi::Error::InvalidArgument("attention: unsupported cache shape");
  }
  const std::optional<Format> format = FloatFormatOf(cache);
  if (!format) {
    return ffi::Error::InvalidArgument("attention: unsupported KV type");
  }
  const int64_t rows = page_table.dimensions()[0], row_pages = page_table.dimensions()[1];
  std::vector<QueryTile> live_rows;
  int64_t token = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int32_t* pages = page_table.typed_data() + row * row_pages;
    const int64_t start = starts.typed_data()[row], count = counts.typed_data()[row];
    if (count <= 0) continue;
    const int64_t used = (start + count + kPage - 1) / kPage;
    if (start < 0 || used > row_pages || token + count > queries.dimensions()[0] ||
        std::any_of(pages, pages + used, [&](int32_t p) { return p < 0 || p >= shape[0]; })) {
      return ffi::Error::InvalidArgument("attention: a row lies outside its pages or tokens");
    }
    const int64_t reach = row < reaches.dimensions()[0] ? std::max(reaches.typed_data()[row], 0) : 0;
    live_rows.push_back({pages, token, start, count, reach, start + count});
    token += count;
  }
  const int64_t kv_heads = shape[1];
  Attention problem{queries.typed_data(), cache.untyped_data(), out->typed_data(), kv_heads,
                    queries.dimensions()[1] / kv_heads, shape[4], scale, window, cap};
  if (!optional.empty()) {
    const auto sinks = optional.get<ffi::BufferR1<ffi::F32>>(0);
    if (sinks.has_error()) return sinks.error();
    problem.sinks = sinks->typed_data();
  }
  std::fill(problem.out + token * queries.dimensions()[1] * shape[4],
            problem.out + out->element_count(), 0.0f);
  const Attender attend = set.attender(set.dots, *format, is_exact, problem.head_dim);
  RunAttention(*threads, set, attend, problem, live_rows);
  return ffi::Error::Success();
}

using FloatsR1 = ffi::BufferR1<ffi::F32>;
using FloatsR2 = ffi::BufferR2<ffi::F32>;
using IntsR1 = ffi::BufferR1<ffi::S32>;

// The first operand is the cache, and the same buffer as the first result. `norms` has a row for
// each of a query, a key and a value, and `normed` a bit for each that is used.
ffi::Error WriteKvHandler(ffi::AnyBuffer, FloatsR2 joined, FloatsR2 cos, FloatsR2 sin,
                          FloatsR2 norms, IntsR1 slots, ffi::Result<ffi::AnyBuffer> cache,
                          ffi::ResultBufferR3<ffi::F32> queries, int64_t instruction_set,
                          int64_t normed, int64_t query_stride, float epsilon) {
  const InstructionSet& set = sets.at(instruction_set);
  const auto shape = cache->dimensions();
  const int64_t tokens = slots.dimensions()[0], width = joined.dimensions()[1];
  const int64_t heads = queries->dimensions()[1], size = shape[4], keys = shape[1] * size;
  Projections problem{joined.typed_data(), cos.typed_data(), sin.typed_data(), {},
                      slots.typed_data(), queries->typed_data(), cache->untyped_data(), width, heads,
                      shape[1], size, cos.dimensions()[1], query_stride,
                      width - heads * query_stride - keys, epsilon};
  for (int part = 0; part < 3; ++part) {
    if (normed >> part & 1) problem.norms[part] = norms.typed_data() + part * size;
  }
  const bool is_narrow = cache->element_type() == ffi::F16;
  const auto is_outside = [&](int32_t slot) { return slot < 0 || slot >= shape[0] * kPage; };
  if (!(is_narrow || cache->element_type() == ffi::F32) || size > kMostHeadSize ||
      size % set.lanes != 0 || problem.pairs % set.lanes != 0 || problem.values_after < 0 ||
      std::any_of(problem.slots, problem.slots + tokens, is_outside)) {
    return ffi::Error::InvalidArgument("write_kv: unsupported shapes, or a slot outside the cache");
  }
  threads->Run((tokens - 1) / kPage + 1, [&](int64_t task) {
    for (int64_t token = task * kPage; token < std::min(tokens, (task + 1) * kPage); ++token) {
      if (problem.slots[token] >= kPage) {
        set.write_kv[is_narrow](problem, token);
      } else {  // Padding lies in page 0.
        std::fill_n(problem.queries + token * heads * size, heads * size, 0.0f);
      }
    }
  });
  return ffi::Error::Success();
}

// The first three operands are the state, and are the same buffers as the first three results.
ffi::Error RecurHandler(ffi::AnyBuffer, ffi::AnyBuffer, ffi::AnyBuffer, FloatsR2 entries,
                        FloatsR2 conv, FloatsR1 decay_rates, FloatsR1 decay_biases, IntsR1 requests,
                        IntsR1 starts, IntsR1 counts, ffi::ResultBufferR4<ffi::F32> matrices,
                        ffi::ResultBufferR3<ffi::F32> log, ffi::Result<IntsR1> settled,
                        ffi::ResultBufferR3<ffi::F32> out, int64_t instruction_set) {
  const auto shape = matrices->dimensions();
  const int64_t key_heads = (conv.dimensions()[1] - shape[1] * shape[3]) / (2 * shape[2]);
  const Recurrence problem{entries.typed_data(), conv.typed_data(), decay_rates.typed_data(),
                           decay_biases.typed_data(), matrices->typed_data(), log->typed_data(),
                           out->typed_data(), key_heads, shape[1], shape[2], shape[3],
                           conv.dimensions()[0], log->dimensions()[1]};
  const int64_t lag = problem.kept - problem.conv_width + 1;
  std::vector<RecurrentRow> rows;
  for (int64_t row = 0, token = 0; row < counts.dimensions()[0]; ++row) {
    const int64_t request = requests.typed_data()[row], start = starts.typed_data()[row];
    const int64_t count = counts.typed_data()[row];
    if (count <= 0) continue;
    if (request < 0 || request >= shape[0] || token + count > entries.dimensions()[0]) {
      return ffi::Error::InvalidArgument("recur: a row lies outside the state or the tokens");
    }
    int32_t& own = settled->typed_data()[request];
    const int64_t from = start ? own : 0;
    if (start < from || start > from + lag) {
      return ffi::Error::InvalidArgument("recur: a row's state is not at its start");
    }
    own = std::max(from, start + count - lag);
    rows.push_back({request, token, start, start + count, from, own});
    token += count;
  }
  std::fill_n(problem.out, out->element_count(), 0.0f);
  RunRecurrence(*threads, sets.at(instruction_set), problem, rows);
  return ffi::Error::Success();
}

// The first operand is the product, and the same buffer as the result. `norm_scale` may be empty.
ffi::Error AdaptHandler(FloatsR2, FloatsR2 x, FloatsR1 norm_scale, ffi::AnyBuffer downs,
                        ffi::AnyBuffer ups, IntsR1 places, ffi::ResultBufferR2<ffi::F32> out,
                        int64_t instruction_set, ffi::Span<const int64_t> part_sizes,
                        ffi::Span<const float> gating, float epsilon) {
  const InstructionSet& set = sets.at(instruction_set);
  const bool is_gated = gating.size() * sizeof(float) == sizeof(Activation);
  const int64_t count = ups.dimensions()[0], rows = places.element_count();
  const Adaptation problem{
      x.typed_data(), downs.untyped_data(), ups.untyped_data(), out->typed_data(),
      x.dimensions()[1] >> is_gated, out->dimensions()[1], ups.dimensions()[1],
      static_cast<int64_t>(part_sizes.size()), part_sizes.begin(),
      norm_scale.element_count() ? norm_scale.typed_data() : nullptr, epsilon,
      is_gated ? reinterpret_cast<const Activation*>(gating.begin()) : nullptr};
  const bool is_narrow = ups.element_type() == ffi::U16;
  const ffi::DataType type = is_narrow ? ffi::U16 : ffi::F32;
  if (!Holds(downs, type, count * problem.parts * problem.rank * problem.inner) ||
      !Holds(ups, type, count * problem.rank * problem.columns) || out->dimensions()[0] != rows) {
    return ffi::Error::InvalidArgument("adapt: the operands' sizes or types disagree");
  }
  const std::vector<AdapterTile> tiles = TilesByAdapter(places.typed_data(), rows, count);
  threads->Run(tiles.size(), [&](int64_t at) { set.add_low_rank[is_narrow](problem, tiles[at]); });
  return ffi::Error::Success();
}

ffi::Error BestHandler(FloatsR2 scores, ffi::BufferR0<ffi::S32> live_rows, ffi::Result<IntsR1> tokens,
                       ffi::Result<FloatsR1> peaks, ffi::Result<FloatsR1> confidences,
                       int64_t instruction_set) {
  const InstructionSet& set = sets.at(instruction_set);
  const int64_t size = scores.dimensions()[1];
  threads->Run(scores.dimensions()[0], [&](int64_t row) {
    const bool is_live = row < *live_rows.typed_data();
    const Best best = is_live ? set.best(scores.typed_data() + row * size, size) : Best{};
    tokens->typed_data()[row] = best.token, peaks->typed_data()[row] = best.score;
    confidences->typed_data()[row] = best.confidence;
  });
  return ffi::Error::Success();
}

// As `Kernels.add_noise`. The scores are the same buffer as the result.
ffi::Error NoiseHandler(FloatsR2, ffi::BufferR2<ffi::U32> keys, IntsR1 positions, IntsR1 ids,
                        ffi::ResultBufferR2<ffi::F32> out, int64_t instruction_set) {
  constexpr int64_t kPiece = 2048;
  const InstructionSet& set = sets.at(instruction_set);
  const int64_t rows = out->dimensions()[0], size = out->dimensions()[1];
  if (keys.dimensions()[0] != rows || keys.dimensions()[1] != 2 ||
      positions.dimensions()[0] != rows || ids.dimensions()[0] != size) {
    return ffi::Error::InvalidArgument("noise: the operands' sizes disagree");
  }
  const int64_t pieces = (size + kPiece - 1) / kPiece;
  threads->Run(rows * pieces, [&](int64_t task) {
    const int64_t row = task / pieces, first = task % pieces * kPiece;
    const NoisyRow noisy{out->typed_data() + row * size, ids.typed_data(),
                         keys.typed_data() + 2 * row,
                         static_cast<uint32_t>(positions.typed_data()[row])};
    set.add_noise(noisy, first, std::min(first + kPiece, size));
  });
  return ffi::Error::Success();
}

// As `Kernels.gather`.
ffi::Error GatherHandler(IntsR1 slots, ffi::RemainingArgs caches, ffi::Result<ffi::AnyBuffer> out) {
  const auto shape = out->dimensions();
  const int64_t layers = shape[1], layer_size = shape[2] * shape[3];
  const int64_t element_bytes = ffi::ByteWidth(out->element_type());
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto cache = caches.get<ffi::AnyBuffer>(layer);
    if (cache.has_error()) return cache.error();
    char* const rows = static_cast<char*>(out->untyped_data()) + layer * layer_size * element_bytes;
    const PageCopy copy{cache->untyped_data(), rows, slots.typed_data(), shape[0],
                        cache->dimensions()[0], shape[2] / 2, shape[3], layers * layer_size};
    CopyPages<false>(copy, element_bytes);
  }
  return ffi::Error::Success();
}

// As `Kernels.scatter`. The caches are the same buffers as the results. Threads take a layer each,
// since most of a long restore goes to the first touch of its memory.
ffi::Error ScatterHandler(IntsR1 slots, ffi::AnyBuffer entries, ffi::RemainingArgs,
                          ffi::RemainingRets caches) {
  const int64_t tokens = slots.dimensions()[0], layers = caches.size();
  const int64_t element_bytes = ffi::ByteWidth(entries.element_type());
  std::vector<PageCopy> copies;
  for (int64_t layer = 0; layer < layers; ++layer) {
    auto cache = caches.get<ffi::AnyBuffer>(layer);
    if (cache.has_error()) return cache.error();
    const auto shape = (*cache)->dimensions();
    const int64_t layer_size = shape[1] * 2 * shape[4];
    if (!Holds(entries, (*cache)->element_type(), tokens * layers * layer_size)) {
      return ffi::Error::InvalidArgument("scatter: the entries do not fit the caches");
    }
    char* const rows = static_cast<char*>(entries.untyped_data()) + layer * layer_size * element_bytes;
    copies.push_back({(*cache)->untyped_data(), rows, slots.typed_data(), tokens, shape[0], shape[1],
                      shape[4], layers * layer_size});
  }
  threads->Run(layers, [&](int64_t layer) { CopyPages<true>(copies[layer], element_bytes); });
  return ffi::Error::Success();
}

ffi::Error ZerosHandler(ffi::RemainingRets results) {
  for (size_t index = 0; index < results.size(); ++index) {
    auto result = results.get<ffi::AnyBuffer>(index);
    if (result.has_error()) return result.error();
    ZeroLazily((*result)->untyped_data(), (*result)->size_bytes());
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// It changes with the handlers' signatures, here and in `library.py`.
extern "C" int NebulaInterfaceVersion() { return 3; }

// Called once, before any kernel. The threads live as long as the process.
extern "C" void NebulaStartThreads(int count) { threads = new Threads(count); }

// Instruction sets count from the fastest. One beyond the last is null.
extern "C" const InstructionSet* NebulaInstructionSet(unsigned set) {
  return set < sets.size() ? &sets[set] : nullptr;
}

extern "C" void NebulaPack(const void* matrix, void* packed, int columns, int inner, int bytes,
                           int panel, int streams) {
  const auto pack = [&](auto bits) {
    using Bits = decltype(bits);
    Pack(*threads, static_cast<const Bits*>(matrix), static_cast<Bits*>(packed), columns, inner,
         panel, streams);
  };
  bytes == 1 ? pack(uint8_t{}) : bytes == 2 ? pack(uint16_t{}) : pack(uint32_t{});
}

// Each thread reads 4 or 8 streams.
extern "C" uint32_t NebulaRead(const char* memory, int mebibytes, int streams) {
  return (streams == 4 ? ReadOnly<4> : ReadOnly<8>)(*threads, memory, mebibytes);
}

// Multiplies bytes on every thread for some milliseconds. Returns the multiply-adds.
extern "C" int64_t NebulaMultiplyAtTheLimit(int instruction_set) {
  const InstructionSet& set = sets.at(instruction_set);
  std::atomic<int64_t> done{0};
  threads->Share(1024 * threads->count(), [&](int64_t first, int64_t end) {
    done += set.multiply_at_the_limit(set.dots, (end - first) * 8192);
  });
  return done;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaMatmul, MatmulHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set")
                                  .Attr<int64_t>("present")
                                  .Attr<bool>("is_exact")
                                  .Attr<ffi::Span<const float>>("gating")
                                  .Attr<float>("epsilon")
                                  .Attr<float>("grid_unit"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaNorm, NormHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set")
                                  .Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaAttention, AttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set")
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("window")
                                  .Attr<float>("cap")
                                  .Attr<bool>("is_exact"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaAdapt, AdaptHandler,
                              ffi::Ffi::Bind()
                                  .Arg<FloatsR2>().Arg<FloatsR2>().Arg<FloatsR1>()
                                  .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<IntsR1>()
                                  .Ret<FloatsR2>()
                                  .Attr<int64_t>("instruction_set")
                                  .Attr<ffi::Span<const int64_t>>("part_sizes")
                                  .Attr<ffi::Span<const float>>("gating")
                                  .Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaBest, BestHandler,
                              ffi::Ffi::Bind()
                                  .Arg<FloatsR2>().Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<IntsR1>().Ret<FloatsR1>().Ret<FloatsR1>()
                                  .Attr<int64_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaNoise, NoiseHandler,
                              ffi::Ffi::Bind()
                                  .Arg<FloatsR2>().Arg<ffi::BufferR2<ffi::U32>>()
                                  .Arg<IntsR1>().Arg<IntsR1>()
                                  .Ret<FloatsR2>()
                                  .Attr<int64_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaWriteKv, WriteKvHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<FloatsR2>().Arg<FloatsR2>().Arg<FloatsR2>().Arg<FloatsR2>()
                                  .Arg<IntsR1>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set")
                                  .Attr<int64_t>("normed")
                                  .Attr<int64_t>("query_stride")
                                  .Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaRecur, RecurHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                                  .Arg<FloatsR2>().Arg<FloatsR2>().Arg<FloatsR1>().Arg<FloatsR1>()
                                  .Arg<IntsR1>().Arg<IntsR1>().Arg<IntsR1>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Ret<IntsR1>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    NebulaGather, GatherHandler,
    ffi::Ffi::Bind().Arg<ffi::BufferR1<ffi::S32>>().RemainingArgs().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    NebulaScatter, ScatterHandler,
    ffi::Ffi::Bind().Arg<IntsR1>().Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaZeros, ZerosHandler, ffi::Ffi::Bind().RemainingRets());

#pragma GCC visibility pop
