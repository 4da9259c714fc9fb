// What the handlers pass to the kernels, whatever their instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
struct Float8 { uint8_t bits; };  // e4m3

// A core reads several streams of memory faster than one. So the weights of even and of odd inputs
// are packed apart, as is each of the words that hold a group's codes.
constexpr int kStreams = 2;
constexpr int kPage = 16;   // Tokens in a page of KV.
constexpr int kGroup = 32;  // Inputs whose codes are packed together.
constexpr int kLineBytes = 64;
constexpr int kMostTileRows = 16;
constexpr int kMostHeadSize = 512;
constexpr int kMostLanes = 16;
// Attention takes keys by blocks, and threads may share a context by segments. Both count from
// position 0, so `CpuKernels.ALIGNED_PAGES` is one segment.
constexpr int kBlockKeys = 128, kSegmentKeys = 1024;

constexpr int64_t RoundUp(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// A panel is the outputs that are multiplied side by side, and a strip is one vector of them.
enum class Format {
  kFloat32, kFloat16, kBFloat16,  // [kStreams, panels, inner / kStreams, panel]
  kPairs,                         // [strips, inner / 2, lanes] words of two bfloat16s
  kFloat8,                        // [4, panels, inner / 4, panel]
  // [bits, panels, groups, panel] words, as `Quantized` has them
  kCodes2, kCodes3, kCodes4, kCodes5, kCodes6, kCodes8,
  kLevels, kSmallLevels,  // As kCodes4. Small ones lie between -16 and 15.
  kGrid,                  // [1, panels, blocks * words, panel]
};

// A quantized matrix's scales, or its offsets.
struct Factor {
  Format format;
  const void* coarse = nullptr;  // [panels, inner / span, panel]
  int64_t span;
  const int8_t* fine = nullptr;  // As `Quantized` has them. They multiply a float16.
  int64_t coarse_bytes = 0, fine_bytes = 0;  // Of one matrix in a stack.
};

// These three are as in `models/quantization/codebooks.py`.
struct BitField { uint32_t start, width; };
struct Octet { BitField indexes[2][3], signs, scale; };
struct Grid {
  const uint32_t* table;  // [2, points]
  const Octet* fields;    // [octets]
  int64_t points, octets, words;
  float unit;
};

struct Activation { float linear, cubic, shift, limit; };  // As in `models.parts`.

// A tile is the rows that share one pass over a panel; they are as equal in number as they can be.
struct Matmul {
  const float* x;  // [rows, inner]
  const void* weights;
  float* out;  // [rows, columns]
  int64_t rows, inner, columns;
  Factor scales = {}, offsets = {};
  const float* norm_scale = nullptr;  // With it, `x` is first normalized.
  float epsilon = 0;
  const Activation* gating = nullptr;  // With it, `x` is [rows, 2 * inner], and is first gated.
  const int8_t* levels = nullptr;
  Grid grid = {};
  int64_t weight_bytes = 0;  // Of one matrix in a stack.
  const int32_t *x_rows = nullptr, *out_rows = nullptr;  // Where an expert's rows lie among all.

  int64_t tiles = 0;
  void* prepared = nullptr;  // Tile after tile of `x`, in the form that the multiplier reads.

  // With the matrix that lies `index` further on in a stack.
  Matmul InStack(int64_t index) const {
    Matmul moved = *this;
    moved.weights = static_cast<const char*>(weights) + index * weight_bytes;
    for (Factor* factor : {&moved.scales, &moved.offsets}) {
      factor->coarse = static_cast<const char*>(factor->coarse) + index * factor->coarse_bytes;
      factor->fine += index * factor->fine_bytes;
    }
    return moved;
  }

  float* Out(int64_t row) const { return out + (out_rows ? out_rows[row] : row) * columns; }

  int64_t FirstRow(int64_t tile) const { return tile * rows / tiles; }
  int64_t RowsOf(int64_t tile) const { return FirstRow(tile + 1) - FirstRow(tile); }

  // A row is prepared as one `Piece` for each `Inputs` inputs, and a tile as [pieces, its rows].
  template <typename Piece, int Inputs>
  Piece* Prepared(int64_t tile) const {
    static_assert(sizeof(Piece) <= Inputs * sizeof(float));
    return static_cast<Piece*>(prepared) + FirstRow(tile) * (inner / Inputs);
  }
};

struct Multiplier {
  int tile_rows;
  void (*prepare)(const Matmul&, int64_t tile, const float* inputs);  // [the tile's rows, inner]
  void (*multiply)(const Matmul&, int64_t first_panel, int64_t end_panel);
};

// A layer's queries, keys and values, as `models.rotary.Projected` has them.
struct Projections {
  const float *joined, *cos, *sin;
  const float* norms[3];  // Any may be null.
  const int32_t* slots;
  float* queries;
  void* cache;
  int64_t width, heads, kv_heads, head_dim, pairs;
  int64_t query_stride, values_after;  // From one query to the next, and from a key to its value.
  float epsilon;
};

// Consecutive query tokens of one row, which share each read of a page.
struct QueryTile {
  const int32_t* pages;
  int64_t first_token, first_position, tokens;
  int64_t reach, row_end;     // A token sees so many later ones, up to the end of its row.
  float* segments = nullptr;  // If threads share its context: [kv_heads, segments] softmaxes.

  int64_t EndKeyOf(int64_t token) const { return std::min(first_position + token + 1 + reach, row_end); }
  int64_t EndKey() const { return EndKeyOf(tokens - 1); }
  int64_t EndSegment() const { return (EndKey() - 1) / kSegmentKeys + 1; }
};

struct Attention {
  const float* queries;  // [tokens, kv_heads * group, head_dim]
  // For each page and KV head, keys as [head_dim, kPage], and then values as [kPage, head_dim].
  const void* cache;
  float* out;            // As queries.
  int64_t kv_heads, group, head_dim;
  float scale;
  int64_t window = INT32_MAX;
  float cap = 0;
  const float* sinks = nullptr;  // [heads]

  int64_t FirstKey(const QueryTile& tile) const {
    return std::max<int64_t>(tile.first_position + 1 - window, 0);
  }
  int64_t FirstSegment(const QueryTile& tile) const { return FirstKey(tile) / kSegmentKeys; }
  int64_t Segments(const QueryTile& tile) const { return tile.EndSegment() - FirstSegment(tile); }

  // The size of one KV head's softmax for a tile.
  int64_t SoftmaxFloats(const QueryTile& tile) const {
    const int64_t count = tile.tokens * group;
    return 2 * RoundUp(count, kMostLanes) + RoundUp(count * head_dim, kMostLanes);
  }

  float* SegmentOf(const QueryTile& tile, int64_t kv_head, int64_t segment) const {
    const int64_t place = kv_head * Segments(tile) + segment - FirstSegment(tile);
    return tile.segments + place * SoftmaxFloats(tile);
  }
};

struct AttentionTask {
  const QueryTile* tile;
  int64_t first_head, end_head, first_segment, end_segment;
};

using Attender = void (*)(const Attention&, const AttentionTask&);

// A gated delta net. `kv.device.Recurrent` explains its state.
struct Recurrence {
  const float *entries, *conv, *decay_rates, *decay_biases;  // As `Ops.recur` is given them.
  float *matrices, *log, *out;
  int64_t key_heads, value_heads, key_dim, value_dim, conv_width, kept;

  int64_t Channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

struct RecurrentRow {
  int64_t request, first_token, start, end, settled, now_settled;
};

// As `Kernels.adapt`. Its `x` may have to be normalized or gated, as a `Matmul`'s.
struct Adaptation {
  const float* x;
  const void *downs, *ups;  // [places, parts * rank, inner] and [places, rank, columns]
  float* out;               // [rows, columns], which it adds to.
  int64_t inner, columns, rank, parts;
  const int64_t* part_sizes;
  const float* norm_scale;
  float epsilon;
  const Activation* gating;
};

constexpr int kAdapterRows = 6;

struct AdapterTile { int64_t place, count, rows[kAdapterRows]; };

struct Best { int32_t token; float score, confidence; };

struct NoisyRow {
  float* scores;
  const int32_t* ids;  // The token that each score is for.
  const uint32_t* key;
  uint32_t position;
};

// The dot products that a processor may have, besides its vectors.
enum Dots { kByteDots = 1, kPairDots = 2, kTileDots = 4, kTileByteDots = 8 };

struct InstructionSet {
  const char* name;
  int dots, lanes, panel;
  // Unless it is exact, a quantized matrix takes its inputs rounded to bytes.
  Multiplier (*multiplier)(int dots, Format weights, bool is_exact, int64_t rows);
  // Unless it is exact, attention may round its operands to bfloat16.
  Attender (*attender)(int dots, Format cache, bool is_exact, int64_t head_dim);
  void (*join_segments)(const Attention&, const QueryTile&, int64_t kv_head);
  void (*normalize)(const float* x, const float* scale, float epsilon, int64_t size, float* out);
  void (*gate)(const float* x, const Activation&, int64_t size, float* out);
  void (*recur)(const Recurrence&, const RecurrentRow&, int64_t key_head);
  Best (*best)(const float* scores, int64_t size);
  void (*write_kv[2])(const Projections&, int64_t token);  // For a cache of float32, and of float16.
  int64_t (*multiply_at_the_limit)(int dots, int64_t steps);
  void (*add_low_rank[2])(const Adaptation&, const AdapterTile&);  // For float32, and bfloat16.
  void (*add_noise)(const NoisyRow&, int64_t first, int64_t end);
};
