// One step of a tile's reduction in shared memory. Each format divides a stage's bytes in its own way.
#pragma once
#include "inputs.cuh"

// A tile is TILE_WEIGHTS rows of a weight matrix times at most TILE_TOKENS rows of activations.
constexpr int TILE_WEIGHTS = 128 * CONSUMERS;

constexpr int common_divisor(int a, int b) { return b == 0 ? a : common_divisor(b, a % b); }

// The entries of one side that a weight row needs for a step. They are copied in aligned pieces of 4 bytes or more,
// so they may lie a few bytes into their place.
template <class Format, Side SIDE, int DEPTH> struct Strip {
  using Entry = Either<SIDE == SCALE_SIDE, typename Format::Scale, typename Format::Zero>;
  static constexpr int GROUP = given<Entry> ? Format::GROUP : DEPTH;
  static constexpr int BYTES = ceil_div(DEPTH, GROUP) * sizeof(Entry);
  static constexpr int alignment(int matrices = matrices_in<Format>()) {
    if (matrices == 0) return common_divisor(BYTES, 16);
    return common_divisor(grid_of(first_of(matrices), SIDE).alignment, alignment(matrices & matrices - 1));
  }
  static constexpr int ALIGNMENT = alignment(), PIECE = ALIGNMENT < 4 ? 4 : ALIGNMENT;
  static constexpr int PITCH = given<Entry> ? ceil_div(BYTES + PIECE - ALIGNMENT, PIECE) * PIECE : 0;

  template <class Tile> static const char* row_of(const Weights& weights, const Tile& tile, int line) {
    return tile.template side_at<Format, SIDE>(weights, line);
  }
  // Of the step's entries within their row, and within their place.
  static int offset(u32 step) { return (GROUP > DEPTH ? step / (GROUP / DEPTH) : step) * BYTES; }
  static int skew(u32 row_address, u32 step) { return ALIGNMENT < 4 ? (row_address + offset(step)) % 4 : 0; }
};

// An adapter's first factor. It has so few rows that a stage holds more of the reduction, which hides more latency.
struct Narrow : Dense {
  static constexpr int ROWS = greater(GATE_UP_RANK, DOWN_RANK);
  static constexpr int LINES = lesser(SLICES * (TILE_WEIGHTS + TILE_TOKENS) / (ROWS + TILE_TOKENS), 4);
};

// TMA brings boxes of 64 weight rows. Offsets are in bytes.
template <class Format> struct Layout {
  static constexpr int ROWS = same<Format, Narrow> ? Narrow::ROWS : TILE_WEIGHTS;
  static constexpr int ROW_BYTES = same<Format, Narrow> ? Narrow::LINES * LINE_BYTES
                                   : Format::WIDENED    ? PACKED_BYTES
                                   : Format::FP8_INPUT  ? INPUT_GROUP
                                                        : SLICES * LINE_BYTES;
  static constexpr int BOX_WIDTH = lesser(ROW_BYTES, LINE_BYTES), BOX_BYTES = 64 * BOX_WIDTH,
                       BOXES = ROW_BYTES / BOX_WIDTH;
  static constexpr int DEPTH = ROW_BYTES * 8 / Format::BITS, LINES = Format::FP8_INPUT ? 1 : DEPTH / LINE;
  using Scales = Strip<Format, SCALE_SIDE, DEPTH>;
  using Zeros = Strip<Format, ZERO_SIDE, DEPTH>;

  // `block` counts 64 rows through all consumers, and `line` 128 bytes along a token's row.
  static constexpr int weights(int box, int block) { return box * ROWS * BOX_WIDTH + block * BOX_BYTES; }
  static constexpr int tokens(int line) { return ROWS * ROW_BYTES + line * TILE_TOKENS * LINE_BYTES; }
  static constexpr int SCALES = tokens(LINES), ZEROS = SCALES + TILE_WEIGHTS * Scales::PITCH;
  static constexpr int TOKEN_SCALES = ZEROS + TILE_WEIGHTS * Zeros::PITCH;
  static constexpr int BLOCK_SCALES = TOKEN_SCALES + (Format::FP8_INPUT ? 4 * TILE_TOKENS : 0);
  static constexpr int BYTES = BLOCK_SCALES + (Format::BLOCKS ? 8 * CONSUMERS : 0);
};

template <int AMONG = UP_MATRICES | DOWN_MATRICES> constexpr int stage_bytes() {
  if constexpr (AMONG == 0) return ADAPTED ? Layout<Dense>::BYTES : 0;
  else return greater(Layout<FormatOf<first_of(AMONG)>>::BYTES, stage_bytes<AMONG & AMONG - 1>());
}

struct alignas(1024) Stage {
  char bytes[stage_bytes()];
};
