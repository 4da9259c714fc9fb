// Intel's tile registers (AMX), which multiply 16 rows by a strip at once, and bfloat16 in them.

static_assert(kLanes == 16 && kPanelVectors == 2);

// Gives the eight registers their shapes, for as long as it lives.
struct Tiles {
  struct Shape { int rows, bytes; };

  explicit Tiles(std::initializer_list<Shape> shapes) {
    struct alignas(64) { uint8_t palette = 1, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } config = {};
    int tile = 0;
    for (const Shape shape : shapes)
      config.rows[tile] = shape.rows, config.bytes[tile++] = shape.bytes;
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~Tiles() { asm volatile("tilerelease"); }
};

template <int Tile>
INLINE void ZeroTile() { asm volatile("tilezero %%tmm%c0" : : "i"(Tile)); }

template <int Tile>
INLINE void LoadTile(const void* from, int64_t stride = kLineBytes) {
  asm volatile("tileloadd (%1,%2), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
INLINE void StoreTile(void* to, int64_t stride = kLineBytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}

template <int Sums, int Inputs, int Weights>
INLINE void AddPairTiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

// `Count` tiles of rows against a panel. The two halves of the inputs take turns, which makes four
// streams of memory. A lone pass fetches just ahead of itself, and several share the next panel.
template <int Count>
INLINE void MultiplyPairPass(const Matmul& problem, int64_t tile, int64_t panel) {
  constexpr int64_t kAheadGroups = 2;
  const int64_t groups = problem.inner / kGroup, half = (groups + 1) / 2, depth = groups * kLanes;
  const int64_t passes = (problem.tiles + 1) / 2, lines = (kLanes - 1) / passes + 1;
  const Words* const weights = static_cast<const Words*>(problem.weights) + panel * 2 * depth;
  const int64_t rows[] = {problem.RowsOf(tile), Count == 2 ? problem.RowsOf(tile + 1) : 0};
  const PairedGroup* const first = problem.Prepared<PairedGroup, kGroup>(tile);
  const PairedGroup* const second = problem.Prepared<PairedGroup, kGroup>(tile + Count - 1);
  ZeroTile<0>(), ZeroTile<1>(), ZeroTile<2>(), ZeroTile<3>();
  for (int64_t turn = 0; turn < groups; ++turn) {
    const int64_t step = turn / 2, start = turn % 2 * half, group = start + step;
    const int64_t lone = step + kAheadGroups + (step + kAheadGroups >= half) * (2 * groups - half);
    const Words* ahead =
        weights + start * kLanes +
        (passes == 1 ? lone * kLanes : 2 * depth + (tile / 2 * half + step) * lines);
    for (int64_t line = 0; line < lines; ++line) {
      __builtin_prefetch(ahead + line, 0, 2);
      __builtin_prefetch(ahead + depth + line, 0, 2);
    }
    LoadTile<4>(first + group * rows[0]);
    LoadTile<6>(weights + group * kLanes), AddPairTiles<0, 4, 6>();
    LoadTile<7>(weights + depth + group * kLanes), AddPairTiles<1, 4, 7>();
    if constexpr (Count == 2) {
      LoadTile<5>(second + group * rows[1]), AddPairTiles<2, 5, 6>(), AddPairTiles<3, 5, 7>();
    }
  }
  RowSums sums[2][kMostTileRows];
  constexpr int64_t kStride = sizeof(RowSums);
  StoreTile<0>(&sums[0][0][0], kStride), StoreTile<1>(&sums[0][0][1], kStride);
  if constexpr (Count == 2)
    StoreTile<2>(&sums[1][0][0], kStride), StoreTile<3>(&sums[1][0][1], kStride);
  for (int part = 0; part < Count; ++part) {
    for (int64_t row = 0; row < rows[part]; ++row) {
      float* out = problem.Out(problem.FirstRow(tile + part) + row) + panel * kPanel;
      std::memcpy(out, sums[part][row], sizeof(RowSums));
    }
  }
}

// Even one row goes this way, since the other instructions would round its sums otherwise.
TARGET void MultiplyPairTiles(const Matmul& problem, int64_t panel, int64_t end) {
  constexpr Tiles::Shape kFull{kMostTileRows, kLineBytes};
  const Tiles::Shape own{int((problem.rows - 1) / problem.tiles + 1), kLineBytes};
  const Tiles tiles({own, own, own, own, own, own, kFull, kFull});
  for (; panel < end; ++panel) {
    int64_t tile = 0;
    for (; tile + 2 <= problem.tiles; tile += 2) MultiplyPairPass<2>(problem, tile, panel);
    if (tile < problem.tiles) MultiplyPairPass<1>(problem, tile, panel);
  }
}
