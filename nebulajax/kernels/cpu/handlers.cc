// The XLA handlers: check the operands, choose an instruction set, and share out the work.
// bfloat16 arrives as U16, for the reason that `Kernels.stored_dtype` gives.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#include "problems.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace portable {
#define TARGET
#include "vector.inc"
#include "matmul.inc"
#include "attention.inc"
#undef TARGET
}  // namespace portable

#ifdef __x86_64__
#include <immintrin.h>
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define HAS_F16C
#include "vector.inc"
#include "matmul.inc"
#include "attention.inc"
}  // namespace avx2
static bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#else
namespace avx2 = portable;
static bool HasAvx2() { return false; }
#endif

namespace {
namespace ffi = xla::ffi;

constexpr int64_t kTasksPerThread = 12;  // Enough to balance, and few enough to keep streams long.
constexpr int64_t kTileTokens = 16;

Threads* threads = nullptr;

template <typename Bits>
void Pack(const Bits* matrix, Bits* packed, int64_t columns, int64_t inner) {
  const int64_t depth = inner / kStreams;
  threads->Run(columns / kPanel, [&](int64_t panel) {
    for (int64_t k = 0; k < inner; ++k) {
      Bits* to = packed + k % kStreams * depth * columns + (panel * depth + k / kStreams) * kPanel;
      const Bits* from = matrix + panel * kPanel * inner + k;
      for (int lane = 0; lane < kPanel; ++lane) to[lane] = from[lane * inner];
    }
  });
}

template <typename Weight>
void RunMatmul(const Matmul& problem, bool use_avx2) {
  const auto multiply = use_avx2 ? avx2::Multiply<Weight> : portable::Multiply<Weight>;
  const int64_t panels = problem.columns / kPanel;
  const int64_t step = 2 * std::max<int64_t>(1, panels / (2 * kTasksPerThread * threads->count()));
  threads->Run((panels + step - 1) / step, [&](int64_t task) {
    multiply(problem, task * step, std::min(panels, (task + 1) * step));
  });
}

ffi::Error MatmulHandler(ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer weights,
                         ffi::BufferR0<ffi::S32> live_rows, ffi::ResultBufferR2<ffi::F32> out,
                         bool portable_only) {
  const int64_t padded = x.dimensions()[0], inner = x.dimensions()[1];
  const int64_t rows = *live_rows.typed_data(), columns = out->dimensions()[1];
  if (rows < 0 || rows > padded || columns % kPanel != 0 || inner % kStreams != 0 ||
      static_cast<int64_t>(weights.element_count()) != inner * columns) {
    return ffi::Error::InvalidArgument("matmul: the operands' sizes disagree");
  }
  const Matmul problem{x.typed_data(), weights.untyped_data(), out->typed_data(),
                       rows, inner, columns};
  std::fill(problem.out + rows * columns, problem.out + padded * columns, 0.0f);
  if (rows == 0) return ffi::Error::Success();
  const bool use_avx2 = HasAvx2() && !portable_only;
  switch (weights.element_type()) {
    case ffi::U16: RunMatmul<BFloat16>(problem, use_avx2); break;
    case ffi::F16: RunMatmul<Float16>(problem, use_avx2); break;
    case ffi::F32: RunMatmul<float>(problem, use_avx2); break;
    default: return ffi::Error::InvalidArgument("matmul: unsupported weight type");
  }
  return ffi::Error::Success();
}

template <typename Element>
void RunAttention(const Attention& problem, const std::vector<QueryTile>& tiles, bool use_avx2) {
  const auto attend = use_avx2 ? avx2::Attend<Element> : portable::Attend<Element>;
  const int64_t parts = std::min<int64_t>(problem.kv_heads, 2 * threads->count());
  threads->Run(tiles.size() * parts, [&](int64_t task) {
    const int64_t part = task % parts;
    attend(problem, tiles[task / parts], part * problem.kv_heads / parts,
           (part + 1) * problem.kv_heads / parts);
  });
}

ffi::Error AttentionHandler(ffi::BufferR3<ffi::F32> queries, ffi::AnyBuffer pool,
                            ffi::BufferR2<ffi::S32> page_table, ffi::BufferR1<ffi::S32> starts,
                            ffi::BufferR1<ffi::S32> counts, ffi::ResultBufferR3<ffi::F32> out,
                            bool portable_only) {
  const auto shape = pool.dimensions();
  if (shape.size() != 4 || shape[1] != kPage || shape[3] % portable::kLanes != 0) {
    return ffi::Error::InvalidArgument("attention: unsupported pool shape");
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
  const int64_t kv_heads = shape[2] / 2;
  const Attention problem{queries.typed_data(), pool.untyped_data(), out->typed_data(),
                          kv_heads, queries.dimensions()[1] / kv_heads, shape[3]};
  std::fill_n(problem.out, out->element_count(), 0.0f);
  const bool use_avx2 = HasAvx2() && !portable_only;
  switch (pool.element_type()) {
    case ffi::U16: RunAttention<BFloat16>(problem, tiles, use_avx2); break;
    case ffi::F32: RunAttention<float>(problem, tiles, use_avx2); break;
    default: return ffi::Error::InvalidArgument("attention: unsupported KV type");
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// Called once, before any kernel. The pool lives as long as the process.
extern "C" void NebulaStartThreads(int count) { threads = new Threads(count); }

// Rearranges a [columns, inner] matrix as `Matmul::weights`.
extern "C" void NebulaPack(const void* matrix, void* packed, int columns, int inner, int bytes) {
  if (bytes == 2) {
    Pack(static_cast<const uint16_t*>(matrix), static_cast<uint16_t*>(packed), columns, inner);
  } else {
    Pack(static_cast<const uint32_t*>(matrix), static_cast<uint32_t*>(packed), columns, inner);
  }
}

// Brings every cache line of `mebibytes` in, on all threads, each reading 4 or 8 streams.
extern "C" uint32_t NebulaRead(const char* memory, int mebibytes, int streams) {
  constexpr int64_t kTaskBytes = 1 << 20;
  const auto read = streams == 4 ? portable::ReadOnly<4> : portable::ReadOnly<8>;
  std::atomic<uint32_t> seen{0};
  threads->Run(mebibytes, [&](int64_t task) {
    seen ^= read(memory + task * kTaskBytes, kTaskBytes);
  });
  return seen;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaMatmul, MatmulHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<bool>("portable_only"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(NebulaAttention, AttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<bool>("portable_only"));

#pragma GCC visibility pop
