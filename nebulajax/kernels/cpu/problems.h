// What the handlers pass to the kernels, whatever their instruction set.
#pragma once

#include <cstdint>

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

constexpr int kPanel = 16;  // Output columns that are packed side by side.
// A core reads two streams of memory faster than one, so the weights of even and of odd inputs
// are packed apart.
constexpr int kStreams = 2;
constexpr int kPage = 16;  // Tokens in a page of KV.

struct Matmul {
  const float* x;       // [rows, inner]
  const void* weights;  // [kStreams, columns / kPanel, inner / kStreams, kPanel]
  float* out;           // [rows, columns]
  int64_t rows, inner, columns;
};

struct Attention {
  const float* queries;  // [tokens, kv_heads * group, head_dim]
  const void* pool;      // [pages, kPage, 2 * kv_heads, head_dim]
  float* out;            // As queries.
  int64_t kv_heads, group, head_dim;
};

// Consecutive query tokens of one row, which share each read of a page.
struct QueryTile {
  const int32_t* pages;
  int64_t first_token, first_position, tokens;
};
