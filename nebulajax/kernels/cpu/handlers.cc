// The library's entry points. The XLA handlers check their operands, and choose a kernel.
// bfloat16 arrives as U16, for the reason that `Kernels.stored_dtype` gives.

#include <algorithm>
#include <cstring>
#include <vector>

#include "instruction_sets.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace {
namespace ffi = xla::ffi;

constexpr int64_t kTileTokens = 64;

Threads* threads = nullptr;
const std::vector<InstructionSet> sets = SupportedInstructionSets();

ffi::Error MatmulHandler(ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer weights,
                         ffi::BufferR0<ffi::S32> live_rows, ffi::ResultBufferR2<ffi::F32> out,
                         int64_t instruction_set) {
  const InstructionSet& set = sets.at(instruction_set);
  const int64_t padded = x.dimensions()[0], inner = x.dimensions()[1];
  const int64_t rows = *live_rows.typed_data(), columns = out->dimensions()[1];
  if (rows < 0 || rows > padded || columns % set.panel != 0 || inner % kInnerMultiple != 0 ||
      static_cast<int64_t>(weights.element_count()) != inner * columns) {
    return ffi::Error::InvalidArgument("matmul: the operands' sizes disagree");
  }
  Multiplier multiply;
  switch (weights.element_type()) {
    case ffi::U16: multiply = set.multiply_bfloat16; break;
    case ffi::F16: multiply = set.multiply_float16; break;
    case ffi::F32: multiply = set.multiply_float32; break;
    case ffi::S8: multiply = set.multiply_int8; break;
    default: return ffi::Error::InvalidArgument("matmul: unsupported weight type");
  }
  std::fill(out->typed_data() + rows * columns, out->typed_data() + padded * columns, 0.0f);
  if (rows > 0) {
    RunMatmul(*threads, set, multiply, x.typed_data(), weights.untyped_data(), out->typed_data(),
              rows, inner, columns);
  }
  return ffi::Error::Success();
}

ffi::Error AttentionHandler(ffi::BufferR3<ffi::F32> queries, ffi::AnyBuffer cache,
                            ffi::BufferR2<ffi::S32> page_table, ffi::BufferR1<ffi::S32> starts,
                            ffi::BufferR1<ffi::S32> counts, ffi::ResultBufferR3<ffi::F32> out,
                            int64_t instruction_set) {
  const InstructionSet& set = sets.at(instruction_set);
  const auto shape = cache.dimensions();
  if (shape.size() != 5 || shape[2] != 2 || shape[3] != kPage || shape[4] % set.lanes != 0) {
    return ffi::Error::InvalidArgument("attention: unsupported cache shape");
  }
  const int64_t rows = page_table.dimensions()[0], row_pages = page_table.dimensions()[1];
  std::vector<QueryTile> tiles;
  for (int64_t row = 0, token = 0; row < rows; ++row) {
    const int32_t* pages = page_table.typed_data() + row * row_pages;
    const int64_t start = starts.typed_data()[row], count = counts.typed_data()[row];
    if (count <= 0) continue;
    const int64_t used = (start + count + kPage - 1) / kPage;
    if (start < 0 || used > row_pages || token + count > queries.dimensions()[0] ||
        std::any_of(pages, pages + used, [&](int32_t p) { return p < 0 || p >= shape[0]; })) {
      return ffi::Error::InvalidArgument("attention: a row lies outside its pages or tokens");
    }
    for (int64_t done = 0; done < count; done += kTileTokens) {
      tiles.push_back({pages, token + done, start + done, std::min(kTileTokens, count - done)});
    }
    token += count;
  }
  const int64_t kv_heads = shape[1];
  const Attention problem{queries.typed_data(), cache.untyped_data(), out->typed_data(),
                          kv_heads, queries.dimensions()[1] / kv_heads, shape[4]};
  std::fill_n(problem.out, out->element_count(), 0.0f);
  switch (cache.element_type()) {
    case ffi::U16: RunAttention(*threads, set.attend_bfloat16, problem, tiles); break;
    case ffi::F32: RunAttention(*threads, set.attend_float32, problem, tiles); break;
    default: return ffi::Error::InvalidArgument("attention: unsupported KV type");
  }
  return ffi::Error::Success();
}

// As `Kernels.gather`. Padding lies in page 0, and its part of the output is never touched.
ffi::Error GatherHandler(ffi::BufferR1<ffi::S32> slots, ffi::RemainingArgs caches,
                         ffi::Result<ffi::AnyBuffer> out) {
  const auto shape = out->dimensions();
  const int64_t layers = shape[1], planes = shape[2];
  const int64_t row_bytes = shape[3] * ffi::ByteWidth(out->element_type());
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto cache = caches.get<ffi::AnyBuffer>(layer);
    if (cache.has_error()) return cache.error();
    for (int64_t token = 0; token < shape[0]; ++token) {
      const int64_t slot = slots.typed_data()[token], page = slot / kPage;
      if (page <= 0 || page >= cache->dimensions()[0]) continue;
      const char* from = static_cast<const char*>(cache->untyped_data()) +
                         (page * planes * kPage + slot % kPage) * row_bytes;
      char* to = static_cast<char*>(out->untyped_data()) +
                 (token * layers + layer) * planes * row_bytes;
      for (int64_t plane = 0; plane < planes; ++plane) {
        std::memcpy(to + plane * row_bytes, from + plane * kPage * row_bytes, row_bytes);
      }
    }
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// Called once, before any kernel. The threads live as long as the process.
extern "C" void NebulaStartThreads(int count) { threads = new Threads(count); }

// Instruction sets count from the fastest. Both give 0 for one beyond the last.
extern "C" int NebulaLanes(unsigned set) { return set < sets.size() ? sets[set].lanes : 0; }
extern "C" int NebulaPanel(unsigned set) { return set < sets.size() ? sets[set].panel : 0; }

extern "C" void NebulaPack(const void* matrix, void* packed, int columns, int inner, int bytes,
                           int panel) {
  const auto pack = [&](auto bits) {
    using Bits = decltype(bits);
    Pack(*threads, static_cast<const Bits*>(matrix), static_cast<Bits*>(packed), columns, inner,
         panel);
  };
  bytes == 1 ? pack(uint8_t{}) : bytes == 2 ? pack(uint16_t{}) : pack(uint32_t{});
}

// Each thread reads 4 or 8 streams.
extern "C" uint32_t NebulaRead(const char* memory, int mebibytes, int streams) {
  return (streams == 4 ? ReadOnly<4> : ReadOnly<8>)(*threads, memory, mebibytes);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaMatmul, MatmulHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaAttention, AttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    NebulaGather, GatherHandler,
    ffi::Ffi::Bind().Arg<ffi::BufferR1<ffi::S32>>().RemainingArgs().Ret<ffi::AnyBuffer>());

#pragma GCC visibility pop
