// Reads a quantized matrix's codes and factors, as `models/quantization/quantized.py` has them.

constexpr int kChunkGroups = 8;  // A chunk of a panel stays in the nearest cache for all the tiles.
constexpr int kQuads = kGroup / 4;

using RowSums = Floats[kPanelVectors];

// A code of `Bits` is its own value, or stands for a level of `LevelBits`. A group has `Parts`
// scales.
template <int Bits, int Parts = 1, int LevelBits = 0>
struct Coding {
  static constexpr int kBits = Bits, kParts = Parts, kValueBits = LevelBits ? LevelBits : Bits;
  static constexpr int kZero = 1 << (kValueBits - 1);  // Unless there are offsets.
  static constexpr bool kHasLevels = LevelBits > 0;
  static constexpr bool kMayHaveOffsets = !kHasLevels && (Bits == 2 || Bits == 4 || Bits == 5);
};

// One plane's bits of a quad, moved up by `Above`.
template <int Width, int Above>
INLINE Words FromPlane(const Words* plane, int64_t stride, int quad) {
  const int word = Width == 4 ? quad % 4 : Width == 2 ? quad / 4 : 0;
  const int place = Width == 4 ? quad / 4 * 4 : Width == 2 ? quad % 4 * 2 : quad;
  const Words bits = Read<Words>(plane + word * stride);
  const Words moved = place < Above ? bits << (Above - place) : bits >> (place - Above);
  return moved & (((1u << Width) - 1) << Above) * 0x01010101u;
}

// Inputs 4 * quad to 4 * quad + 3 of a strip's group, a byte each. Its words lie `stride` apart.
template <int Bits>
INLINE Words Unpack(const Words* group, int64_t stride, int quad) {
  constexpr int kLow = Bits < 4 ? 2 : 4;
  if constexpr (Bits == 8) {
    return Read<Words>(group + quad * stride);
  } else if constexpr (Bits == kLow) {
    return FromPlane<kLow, 0>(group, stride, quad);
  } else {
    return FromPlane<kLow, 0>(group, stride, quad) |
           FromPlane<Bits - kLow, kLow>(group + kLow * stride, stride, quad);
  }
}

// Some groups of one panel.
struct Chunk {
  int64_t first_group, groups;
  const char* codes;  // In the first stream.
  int64_t stream_bytes;
  bool has_offsets;
  Words levels;  // A table for `LookUp`. They count from the coding's zero.
  Floats scales[2 * kChunkGroups][kPanelVectors], offsets[2 * kChunkGroups][kPanelVectors];
};

// Widens a factor chunk by chunk. Its values lie in the order in which they are used.
template <typename Codes>
struct FactorReader {
  static constexpr int kStep = kGroup / Codes::kParts, kAhead = 4 * kChunkGroups * kPanel;
  static constexpr int kStepsInAByte = Codes::kBits == 2 ? 2 : 1;
  const Factor& factor;
  int64_t run, left, coarse, fine;  // A run is the steps that share a coarse value.

  FactorReader(const Factor& own, int64_t inner, int64_t panel) : factor(own) {
    run = left = own.span / kStep;
    coarse = own.coarse ? panel * (inner / own.span) * kPanel : 0;
    fine = panel * (inner / kStep / kStepsInAByte) * kPanel;
  }

  INLINE void ReadChunk(int64_t groups, Floats (*to)[kPanelVectors]) {
    if (factor.fine) return ReadAs<Float16, true>(groups, to);
    switch (factor.format) {
      case Format::kFloat16: return ReadAs<Float16, false>(groups, to);
      case Format::kBFloat16: return ReadAs<BFloat16, false>(groups, to);
      default: return ReadAs<float, false>(groups, to);
    }
  }

  static INLINE Floats FineValue(const int8_t* bytes, int part) {
    if constexpr (kStepsInAByte == 1) return Load(bytes + part * kPanel);
    return __builtin_convertvector(Extend(bytes) >> 4 * part & 15, Floats);
  }

  template <typename Coarse, bool IsFine>
  INLINE void ReadAs(int64_t groups, Floats (*__restrict to)[kPanelVectors]) {
    constexpr int kGroupBytes = Codes::kParts / kStepsInAByte * kPanel;
    const Coarse* from = static_cast<const Coarse*>(factor.coarse) + coarse;
    int64_t rest = left;
    for (int64_t group = 0; group < groups; ++group, to += Codes::kParts) {
      const int8_t* bytes = IsFine ? factor.fine + fine + group * kGroupBytes : nullptr;
      __builtin_prefetch(from + kAhead);
      if (IsFine) __builtin_prefetch(bytes + kAhead);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats shared = Load(from + v * kLanes);
        UNROLL for (int part = 0; part < Codes::kParts; ++part) {
          to[part][v] = IsFine ? shared * FineValue(bytes + v * kLanes, part) : shared;
        }
      }
      if ((rest -= Codes::kParts) == 0) rest = run, from += kPanel;
    }
    left = rest;
    fine += groups * kGroupBytes;
    coarse = from - static_cast<const Coarse*>(factor.coarse);
  }
};

// Points each chunk at the matrix's own codes. It must be given consecutive chunks.
template <typename Codes, int Streams>
struct PackedReader {
  static constexpr int kGroupBytes = Codes::kBits * sizeof(RowSums) / Streams;
  static constexpr int kFetchedStreams = Streams;
  const Matmul& problem;
  FactorReader<Codes> scales, offsets;

  INLINE PackedReader(const Matmul& own, int64_t panel, Chunk& chunk)
      : problem(own), scales(own.scales, own.inner, panel), offsets(own.offsets, own.inner, panel) {
    chunk.has_offsets = Codes::kMayHaveOffsets && problem.offsets.coarse;
    chunk.stream_bytes = problem.columns / kPanel * (problem.inner / kGroup) * kGroupBytes;
    if constexpr (Codes::kHasLevels) {
      uint8_t table[sizeof(Words)];
      for (size_t at = 0; at < sizeof table; ++at) table[at] = problem.levels[at % 16] + Codes::kZero;
      chunk.levels = Read<Words>(table);
    }
  }

  INLINE void ReadChunk(int64_t panel, Chunk& chunk) {
    const int64_t group = panel * (problem.inner / kGroup) + chunk.first_group;
    chunk.codes = static_cast<const char*>(problem.weights) + group * kGroupBytes;
    scales.ReadChunk(chunk.groups, chunk.scales);
    if (Codes::kMayHaveOffsets && chunk.has_offsets) offsets.ReadChunk(chunk.groups, chunk.offsets);
  }
};
