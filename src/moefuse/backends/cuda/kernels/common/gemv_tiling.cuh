// How the GEMV tiles its two phases: a block takes a work item of several warp tiles, and a warp a chunk of one's K.
#include "common/arguments.cuh"

// Returns the 16-byte loads that a thread has in a chunk. Two chunks of quantized weights must fit its registers. More
// than 8 would only delay the signal between the phases, and GGUF's other codes take twice the registers.
template <Matrix MATRIX> constexpr int loads_of() {
  if constexpr (FormatOf<MATRIX>::GGUF) return FormatOf<MATRIX>::CODE_BITS == 4 ? 8 : 4;
  else return FormatOf<MATRIX>::DEQUANTIZED ? 4 : 8;
}

// A lane's part of a row is a vector of 16 bytes, or 32 of GGUF's weights.
template <Matrix MATRIX> constexpr int ROW_VECS = FormatOf<MATRIX>::GGUF ? k_of(MATRIX) / 32 : row_bytes<MATRIX>() / 16;

// Returns the most lanes to a row that leave few of them idle at the row's end.
constexpr int lanes_for(int vecs, int lanes = 32) {
  return lanes == 8 || 8 * ceil_div(vecs, lanes) * lanes <= 9 * vecs ? lanes : lanes_for(vecs, lanes / 2);
}

// A warp-wide load reads LANES vectors from each of ROWS_PER_LOAD rows. A warp tile is HALF low and HALF high rows, and
// a chunk is K_ITERS loads deep. Quantized weights need more activations for each byte, so more rows share them.
template <int VECS, bool PACKED, int LOADS> struct Tiling {
  static constexpr int LANES = PACKED ? lanes_for(VECS) : 32, ROWS_PER_LOAD = 32 / LANES;
  static constexpr int K_ITERS = PACKED ? 1 : VECS >= 8 * LANES ? 4 : VECS % (2 * LANES) == 0 ? 2 : 1;
  static constexpr int PAIRS = LOADS / 2 / K_ITERS, HALF = PAIRS * ROWS_PER_LOAD, ROWS = 2 * HALF,
                       LENGTH = K_ITERS * LANES;
  static constexpr int MAX_TILES = THREADS / ROWS;  // In a work item, where a thread finishes a row.
};

// Low rows are gate rows and high rows up rows. Without a gate, the high rows follow the low ones.
template <Matrix FIRST> struct UpTiling : Tiling<ROW_VECS<FIRST>, FormatOf<FIRST>::DEQUANTIZED, loads_of<FIRST>()> {
  static constexpr int OUTPUTS = GATED ? UpTiling::HALF : UpTiling::ROWS;
  static constexpr int TILES = (FIRST == GATE ? TOP_K * WIDTH : SHARED_WIDTH) / OUTPUTS;
  static constexpr int CHUNKS = ceil_div(ROW_VECS<FIRST>, UpTiling::LENGTH);
  // A chunk of 4-bit weights takes about twice as long as another.
  static constexpr int COST = CHUNKS * (FormatOf<FIRST>::BITS == 4 ? 2 : 1);
  static_assert(outputs_of(FIRST) % OUTPUTS == 0);
};

// K runs through the slots, then the shared expert.
struct DownTiling : Tiling<ROW_VECS<DOWN>, FormatOf<DOWN>::DEQUANTIZED || FormatOf<SHARED_DOWN>::DEQUANTIZED,
                           lesser(loads_of<DOWN>(), loads_of<SHARED_DOWN>())> {
  static constexpr int SLOT_CHUNKS = ceil_div(ROW_VECS<DOWN>, LENGTH);
  static constexpr int TILES = HIDDEN / ROWS, CHUNKS = TOP_K * SLOT_CHUNKS + ceil_div(ROW_VECS<SHARED_DOWN>, LENGTH);
  static constexpr int COST = CHUNKS;
  static_assert(HIDDEN % ROWS == 0);
};

template <class Tiling> constexpr int tiles_within(int cost) {
  return lesser(greater(cost / Tiling::COST, 1), Tiling::MAX_TILES);
}

// Returns the least cost of a work item with which all items fit the fewest waves of blocks.
template <class... Tilings> constexpr int item_cost() {
  const int waves = ceil_div((ceil_div(Tilings::TILES, Tilings::MAX_TILES) + ...), SMS);
  int low = 1, high = THREADS * (Tilings::COST + ...);
  while (low < high) {
    const int middle = (low + high) / 2;
    if ((ceil_div(Tilings::TILES, tiles_within<Tilings>(middle)) + ...) <= waves * SMS) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The work items of one of the tilings `Together`, which run in one phase.
template <class Tiling, class... Together> struct Items : Tiling {
  static constexpr int EACH = tiles_within<Tiling>(item_cost<Together...>()), COUNT = ceil_div(Tiling::TILES, EACH);

  static int size(int item) { return min(EACH, Tiling::TILES - item * EACH); }
};

template <Matrix FIRST>
using UpItems = Either<SHARED, Items<UpTiling<FIRST>, UpTiling<GATE>, UpTiling<SHARED_GATE>>,
                       Items<UpTiling<FIRST>, UpTiling<GATE>>>;
using DownItems = Items<DownTiling, DownTiling>;
