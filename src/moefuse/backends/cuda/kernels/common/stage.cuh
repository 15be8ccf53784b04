// One K step of a tile in shared memory. Each format divides a stage's bytes in its own way.
#include "common/inputs.cuh"
#include "common/sort.cuh"

// The scales or zero points that a weight row needs for a K step. cp.async copies aligned units of 4 bytes or more, so
// they may start a few bytes into their place.
template <class Format, Param PARAM, int BLOCK_K> struct ScaleTile {
  using Entry = Either<PARAM == SCALE_PARAM, typename Format::Scale, typename Format::Zero>;
  static constexpr int GROUP = given<Entry> ? Format::GROUP : BLOCK_K;
  static constexpr int BYTES = ceil_div(BLOCK_K, GROUP) * sizeof(Entry);
  static constexpr int alignment(int matrices = matrices_in<Format>()) {
    if (matrices == 0) return lowest_bit(BYTES | 16);
    return lesser(param_strides(first_of(matrices), PARAM).alignment, alignment(matrices & matrices - 1));
  }
  static constexpr int ALIGNMENT = alignment(), COPY_BYTES = ALIGNMENT < 4 ? 4 : ALIGNMENT;
  static constexpr int PITCH = given<Entry> ? ceil_div(BYTES + COPY_BYTES - ALIGNMENT, COPY_BYTES) * COPY_BYTES : 0;

  static constexpr Param OF = PARAM;
  template <class Tile> static const char* row_of(const Arguments& a, const Tile& tile, int line) {
    return tile.template params_at<Format, PARAM>(a, line);
  }
  // These two give the step's byte offset within the row, and within its place in the stage.
  static int offset(u32 step) { return (GROUP > BLOCK_K ? step / (GROUP / BLOCK_K) : step) * BYTES; }
  static int skew(u32 row_address, u32 step) { return ALIGNMENT < 4 ? (row_address + offset(step)) % 4 : 0; }
};

// The format of a LoRA's `a`. It has so few rows that a stage holds more of K, which hides more latency.
struct LoraShrink : Dense {
  static constexpr int ROWS = greater(GATE_UP_RANK, DOWN_RANK);
  static constexpr int LINES = lesser(K_SLICES * (TILE_WEIGHTS + TILE_TOKENS) / (ROWS + TILE_TOKENS), 4);
};

// Weights lie in boxes of 64 rows, as TMA loads them. Offsets are in bytes.
template <class Format, bool GGUF = Format::GGUF> struct Layout {
  static constexpr int ROWS = same<Format, LoraShrink> ? LoraShrink::ROWS : TILE_WEIGHTS;
  static constexpr int ROW_BYTES = same<Format, LoraShrink> ? LoraShrink::LINES * LINE_BYTES
                                   : Format::DEQUANTIZED    ? greater(PACKED_BYTES, LINE* Format::BITS / 8)
                                   : Format::FP8_INPUT      ? INPUT_GROUP
                                                            : K_SLICES * LINE_BYTES;
  static constexpr int BOX_WIDTH = lesser(ROW_BYTES, LINE_BYTES), BOX_BYTES = 64 * BOX_WIDTH,
                       BOXES = ROW_BYTES / BOX_WIDTH;
  static constexpr int BLOCK_K = ROW_BYTES * 8 / Format::BITS, LINES = BLOCK_K / (FORM<Format> ? LINE : LINE_BYTES);
  using Scales = ScaleTile<Format, SCALE_PARAM, BLOCK_K>;
  using Zeros = ScaleTile<Format, ZERO_PARAM, BLOCK_K>;

  // `block` counts 64 rows through all consumers, and `line` 128 bytes along a token's row.
  static constexpr int weights(int box, int block) { return box * ROWS * BOX_WIDTH + block * BOX_BYTES; }
  static constexpr int tokens(int line) { return ROWS * ROW_BYTES + line * TILE_TOKENS * LINE_BYTES; }
  static constexpr int SCALES = tokens(LINES), ZEROS = SCALES + TILE_WEIGHTS * Scales::PITCH;
  static constexpr int TOKEN_SCALES = ZEROS + TILE_WEIGHTS * Zeros::PITCH;
  static constexpr int BLOCK_SCALES = TOKEN_SCALES + (FORM<Format> ? 0 : 4 * TILE_TOKENS), ROW_SCALES = BLOCK_SCALES;
  static constexpr int BYTES = BLOCK_SCALES + (Format::BLOCKS ? 8 * CONSUMERS : Format::FOLDED ? 8 * TILE_WEIGHTS : 0);
};

// Here a box is 64 rows of K and one consumer's 128 columns. Each row of K has scales for the tile's columns.
template <class Stored, bool TWO_FACTORS> struct Layout<Transposed<Stored, TWO_FACTORS>, false> {
  static constexpr int BOX_WIDTH = 16 * Stored::BITS, BOX_BYTES = 64 * BOX_WIDTH;
  static constexpr int BLOCK_K = PACKED_BYTES * 8 / Stored::BITS, LINES = BLOCK_K / LINE;
  using Scales = ScaleTile<Transposed<Stored, TWO_FACTORS>, SCALE_PARAM, TILE_WEIGHTS>;
  using Zeros = ScaleTile<Transposed<Stored, TWO_FACTORS>, ZERO_PARAM, TILE_WEIGHTS>;

  static constexpr int weights(int line, int consumer) { return (consumer * LINES + line) * BOX_BYTES; }
  static constexpr int tokens(int line) { return weights(0, CONSUMERS) + line * TILE_TOKENS * LINE_BYTES; }
  static constexpr int SCALES = tokens(LINES), ZEROS = SCALES + BLOCK_K * Scales::PITCH;
  static constexpr int BYTES = ZEROS + BLOCK_K * Zeros::PITCH;
};

// A row of GGUF's blocks lies in spans: the step's whole blocks, or for half of a block, the bytes before its low
// codes, that half of them, and the bytes after them. As in a `ScaleTile`, a span may start a few bytes into its place.
template <class Format> struct Layout<Format, true> {
  static constexpr int BLOCK_K = Format::CODE_BITS <= 4 && PACKED_BYTES >= 128 ? 256 : 128, LINES = BLOCK_K / LINE;
  static constexpr bool HALVES = BLOCK_K < Format::COLUMNS;
  static constexpr int CODES = Format::Codes::AT, HALF_BYTES = BLOCK_K * Format::Codes::BITS / 8;
  using Scales = ScaleTile<Format, SCALE_PARAM, BLOCK_K>;
  using Zeros = Scales;

  // These give a span's first byte in the block, its bytes, its alignment, and the vectors that cover it.
  static constexpr int start(int span) { return span == 0 ? 0 : span == 1 ? CODES : CODES + 2 * HALF_BYTES; }
  static constexpr int bytes(int span) {
    if (!HALVES) return span == 0 ? BLOCK_K / Format::COLUMNS * Format::BYTES : 0;
    return span == 0 ? CODES : span == 1 ? HALF_BYTES : Format::BYTES - start(2);
  }
  static constexpr int alignment(int span) { return lowest_bit(Format::ALIGNMENT | start(span)); }
  static constexpr int vecs(int span) { return bytes(span) ? ceil_div(bytes(span) + 16 - alignment(span), 16) : 0; }
  static constexpr int place(int span) { return 16 * ((span > 0) * vecs(0) + (span > 1) * vecs(1)); }
  static constexpr int span_of(int field) { return !HALVES || field < CODES ? 0 : field == CODES ? 1 : 2; }
  // Returns a span's first byte in the row.
  static u32 offset(int span, u32 step) {
    return HALVES ? step / 2 * Format::BYTES + start(span) + (span == 1) * (step % 2) * HALF_BYTES : step * bytes(0);
  }
  static u32 skew(int span, u32 row_address, u32 step) {
    return alignment(span) < 16 ? (row_address + offset(span, step)) % 16 : 0;
  }

  // An odd number of vectors puts eight rows in different banks.
  static constexpr int PITCH = 16 * (vecs(0) + vecs(1) + vecs(2) | 1);
  static constexpr int tokens(int line) { return TILE_WEIGHTS * PITCH + line * TILE_TOKENS * LINE_BYTES; }
  static constexpr int BYTES = tokens(LINES);
};

template <int AMONG = UP_MATRICES | DOWN_MATRICES> constexpr int stage_bytes() {
  if constexpr (AMONG == 0) return HAS_LORA ? Layout<Dense>::BYTES : 0;
  else return greater(Layout<FormatOf<first_of(AMONG)>>::BYTES, stage_bytes<AMONG & AMONG - 1>());
}

struct alignas(1024) Stage {
  char bytes[stage_bytes()];
};
