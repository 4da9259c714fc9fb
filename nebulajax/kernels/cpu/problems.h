// What the handlers pass to the kernels, whatever their instruction set.
#pragma once

#include <cstdint>

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

// A core reads two streams of memory faster than one, so the weights of even and of odd inputs
// are packed apart.
constexpr int kStreams = 2;
constexpr int kPage = 16;  // Tokens in a page of KV.
constexpr int kLineBytes = 64;

// A panel is the output columns that are packed side by side. A tile is the rows that share one
// pass over a panel; they are as equal in number as they can be.
struct Matmul {
  const float* x;       // For each tile, [inner, its rows].
  const void* weights;  // [kStreams, columns / panel, inner / kStreams, panel]
  float* out;           // [rows, columns]
  int64_t rows, inner, columns, tiles;

  int64_t FirstRow(int64_t tile) const { return tile * rows / tiles; }
};

struct Attention {
  const float* queries;  // [tokens, kv_heads * group, head_dim]
  const void* cache;      // [pages, kv_heads, 2, kPage, head_dim]
  float* out;            // As queries.
  int64_t kv_heads, group, head_dim;
};

// Consecutive query tokens of one row, which share each read of a page.
struct QueryTile {
  const int32_t* pages;
  int64_t first_token, first_position, tokens;
};

using Multiplier = void (*)(const Matmul&, int64_t first_panel, int64_t end_panel);
using Attender = void (*)(const Attention&, const QueryTile&, int64_t first_head, int64_t end_head);

struct InstructionSet {
  int lanes, panel, tile_rows;
  Multiplier multiply_bfloat16, multiply_float16, multiply_float32, multiply_int8;
  Attender attend_bfloat16, attend_float32;
};
