// Copies tokens' KV between a layer's pages and rows in which each key and each value lies whole.
#pragma once

#include <algorithm>
#include <cstdint>

#include "problems.h"

struct PageCopy {
  void* cache;  // As `Attention::cache`.
  void* rows;   // For each token, [kv_heads, 2, head_dim].
  const int32_t* slots;
  int64_t tokens, pages, kv_heads, head_dim, row_stride;
};

// It takes a page's tokens together, so that each line of its keys is met once. Padding lies in
// page 0, and is left out.
template <typename Bits, bool IsToPages>
void CopyPages(const PageCopy& copy) {
  const int64_t size = copy.head_dim;
  const auto move = [](Bits* in_page, Bits* in_row, int64_t count) {
    IsToPages ? std::copy_n(in_row, count, in_page) : std::copy_n(in_page, count, in_row);
  };
  for (int64_t first = 0, end; first < copy.tokens; first = end) {
    const int64_t page = copy.slots[first] / kPage;
    for (end = first + 1; end < copy.tokens && copy.slots[end] / kPage == page;) ++end;
    if (page <= 0 || page >= copy.pages) continue;
    for (int64_t head = 0; head < copy.kv_heads; ++head) {
      Bits* const keys = static_cast<Bits*>(copy.cache) + (page * copy.kv_heads + head) * 2 * kPage * size;
      for (int64_t token = first; token < end; ++token) {
        const int64_t within = copy.slots[token] % kPage;
        Bits* const row = static_cast<Bits*>(copy.rows) + token * copy.row_stride + head * 2 * size;
        _Pragma("GCC unroll 4") for (int64_t d = 0; d < size; ++d) {
          move(keys + d * kPage + within, row + d, 1);
        }
        move(keys + (kPage + within) * size, row + size, size);
      }
    }
  }
}

template <bool IsToPages>
void CopyPages(const PageCopy& copy, int64_t element_bytes) {
  if (element_bytes == 1) return CopyPages<uint8_t, IsToPages>(copy);
  if (element_bytes == 2) return CopyPages<uint16_t, IsToPages>(copy);
  CopyPages<uint32_t, IsToPages>(copy);
}
