// What a consumer thread holds of a tile. wgmma and mma.sync deal rows and tokens to a warp's lanes alike.
#include "common/pipeline.cuh"

// They are indexed [block][4 * (token / 8) + 2 * half + token % 2]. A thread holds the weight rows of `own_line`, and
// the tokens with token % 8 / 2 == lane % 4.
using Accumulators = float[2][TILE_TOKENS / 2];

inline int own_line(int consumer, int block, int half) {
  return 128 * consumer + 64 * block + threadIdx.x % 128 / 32 * 16 + 8 * half + lane_id() / 4;
}

// Returns the global scales of the first and of the last row of a dgrad's weights.
inline float2 global_scales(const Arguments& a, const Tile& tile) {
  const auto of = [&](int row) {
    return load_entry<float>(params_at<DGRAD_MATRIX, FACTOR_PARAM>(a, tile.expert, row));
  };
  return {of(0), of(k_of(DGRAD_MATRIX) - 1)};
}

// Packs register i of a block's results for 16 tokens, as `stage_results` takes it. `result` takes (half, eight, odd).
template <class Format, class Result> __forceinline__ u32 pack_results(int i, Result result) {
  if constexpr (Format::TRANSPOSES) return pack<Element>(result(0, i / 2, i % 2), result(1, i / 2, i % 2));
  else return pack<Element>(result(i % 2, i / 2, 0), result(i % 2, i / 2, 1));
}

// Writes one block's results for 16 tokens into their lines of the staging buffers. `written(lane)` is for stmatrix.
template <class Format, class Buffers, class Written>
__forceinline__ void stage_results(Buffers& buffers, int block, Written written, const u32 (&packed)[4]) {
  if constexpr (Format::TRANSPOSES) {
    const int column = Format::column_of(own_line(0, block, 0));
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int line = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      *reinterpret_cast<u32*>(buffers[column / 64] + swizzled(line, column / 8 % 8) + column % 8 * 2) = packed[i];
    }
  } else store_transposed([&](int lane) { return shared_address(buffers[block]) + written(lane); }, packed);
}

// One weight row's bias and scale. They are loaded before the main loop and first used after it, to hide their latency.
template <class Format> struct RowTerms {
  GateUpBias gate_up;
  DownBias down;
  typename Format::Factor stored_factor;

  RowTerms(const Arguments& a, const Tile& tile, int line) {
    const i64 expert = max(tile.expert, 0);
    if constexpr (given<GateUpBias>) gate_up = a.gate_up_bias[expert * rows_of(GATE) + tile.stored_row<GATE>(line)];
    if constexpr (given<DownBias>) down = a.down_bias[expert * HIDDEN + tile.stored_row<DOWN>(line)];
    if constexpr (!Format::TRANSPOSES) {
      stored_factor = load_entry<typename Format::Factor>(tile.params_at<Format, FACTOR_PARAM>(a, line));
    } else if constexpr (given<typename Format::Factor>) {
      const float2 both = global_scales(a, tile);
      stored_factor = Format::TWO_FACTORS ? fmaxf(fabsf(both.x), fabsf(both.y)) : both.x;
    }
  }
  float factor() const { return factor_from<Format>(stored_factor); }
  template <bool OF_DOWN> float bias(const Tile& tile) const {
    return tile.shared() ? 0 : OF_DOWN ? to_float(down) : to_float(gate_up);
  }
};

// Finds a thread's scales or zero points in a stage. Its two rows in a block are 8 apart, and so have the same skew.
template <class ScaleTile> struct ScaleReader {
  using Entry = typename ScaleTile::Entry;
  int first_line;
  u32 addresses[2];

  ScaleReader(const Arguments& a, const Tile& tile, int consumer) : first_line(own_line(consumer, 0, 0)) {
    for (int block = 0; block < 2; block++)
      addresses[block] = u64(ScaleTile::row_of(a, tile, own_line(consumer, block, 0)));
  }
  const char* row_at(const char* start, int step, int block, int half) const {
    return start + (first_line + 64 * block + 8 * half) * ScaleTile::PITCH +
           ScaleTile::skew(block ? addresses[1] : addresses[0], step);
  }
  // Returns those of the two runs of 32 in one `line` of the K step, or of this lane's part of them.
  Two<Entry> at(const char* start, int step, int block, int half, int line) const {
    constexpr int GROUP = ScaleTile::GROUP;
    const int first = line * LINE / GROUP, second = (line * LINE + 32) / GROUP,
              own = GROUP < 32 ? lane_id() / 2 % 2 : 0;
    const char* const row = row_at(start, step, block, half);
    if constexpr (given<Entry> && sizeof(Entry) < 4 && GROUP <= 32 &&
                  ScaleTile::ALIGNMENT >= 4) {  // Both are in one word.
      const u32 word = load_entry<u32>(row, first * sizeof(Entry) / 4);
      return {sizeof(Entry) == 2 ? word : __byte_perm(word, 0, 0x4040 + first % 4 + second % 4 * 0x100 + own * 0x101)};
    } else return two(load_entry<Entry>(row, first + own), load_entry<Entry>(row, second + own));
  }
};

// Reads a thread's quantized weights and their scales from a stage.
template <class Format, bool GGUF = Format::GGUF> struct PackedReader {
  using L = Layout<Format>;
  ScaleReader<typename L::Scales> scales;
  ScaleReader<typename L::Zeros> zeros;
  u32 own_vec;  // This lane's address for ldmatrix.

  PackedReader(const Arguments& a, const Tile& tile, int consumer)
      : scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_vec = L::weights(0, 2 * consumer) +
              swizzled_in<L::BOX_WIDTH>(threadIdx.x % 128 / 32 * 16 + lane_id() % 16, lane_id() / 16);
  }

  // A thread's fragment of one block, over 64 of K.
  struct Packed {
    u32 words[Format::BITS / 4][4];         // [][2 * vec + half]
    Two<typename Format::Scale> scales[2];  // [half]
    Two<typename Format::Zero> zeros[2];
  };

  using Terms = Absent;  // Its scales need no decoding, and are loaded with the weights.

  Terms decode_terms(const Stage&, int, int, int) const { return {}; }
  Packed load(const Stage& stage, int step, int line, int block, Terms) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Format::BITS / 4; i++) {
      const int byte = 32 * i + line * LINE * Format::BITS / 8;
      ldmatrix(packed.words[i],
               shared_address(&stage) + (own_vec ^ byte % L::BOX_WIDTH) + L::weights(byte / L::BOX_WIDTH, block));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      packed.scales[half] = scales.at(stage.bytes + L::SCALES, step, block, half, line);
      packed.zeros[half] = zeros.at(stage.bytes + L::ZEROS, step, block, half, line);
    }
    return packed;
  }

  // Gives the four pairs of one row in the first or the second 32 of K.
  static __forceinline__ void dequantize(const Packed& p, int part, int half, u32* pairs) {
    constexpr int VECS = Format::BITS / 4, PAIRS = Format::VALUES / 2;  // In 32 of K, and in a word.
    const Format groups(p.scales[half], p.zeros[half]);
#pragma unroll
    for (int vec = part * VECS; vec < (part + 1) * VECS; vec++)
      groups.dequantize(p.words[vec / 2][vec % 2 * 2 + half], part, pairs + vec % VECS * PAIRS);
  }
};

// The same for GGUF's blocks. The four lanes that share two rows each work out a quarter of their scales.
template <class Format> struct PackedReader<Format, true> {
  using L = Layout<Format>;
  static constexpr int GROUPS = 32 / Format::SCALED_COLUMNS;  // In 32 of K.
  u32 first_byte, addresses[2];

  PackedReader(const Arguments& a, const Tile& tile, int consumer) : first_byte(own_line(consumer, 0, 0) * L::PITCH) {
    with_matrix<matrices_in<Format>()>(tile.matrix(), [&](auto chosen) {
      constexpr Matrix MATRIX = decltype(chosen)::VALUE;
      for (int block = 0; block < 2; block++)
        addresses[block] = u64(tile.block_at<MATRIX>(a, consumer, block)) + lane_id() / 4 * 2 * run_stride(MATRIX);
    });
  }

  struct Terms {
    u32 of[GROUPS];  // Those of half lane % 4 / 2, in part lane % 2.
  };
  struct Packed {
    u32 low[2][4], high[2][4];  // [half][16 of K]
    Terms terms;
    u32 column;  // The line's first in its block.
  };

  // Returns the step's first column in its block.
  static u32 first_column(u32 step) { return L::HALVES ? step % 2 * L::BLOCK_K : 0; }
  // Returns where a row's field starts, in the block that holds one of the step's columns.
  __forceinline__ const char* field_at(const Stage& stage, u32 step, int block, u32 half, u32 column, int field) const {
    const int span = L::span_of(field), fixed = 64 * block * L::PITCH + L::place(span) + field - L::start(span);
    return stage.bytes + int(first_byte + L::skew(span, addresses[block], step)) + int(8 * half * L::PITCH) +
           int(column / Format::COLUMNS * Format::BYTES) + fixed;
  }

  __forceinline__ Terms decode_terms(const Stage& stage, u32 step, int line, int block) const {
    const u32 own = threadIdx.x % 4, column = line * LINE | own % 2 * 32;
    Terms terms;
#pragma unroll
    for (int i = 0; i < GROUPS; i++)
      terms.of[i] = Format::terms([&](int field) { return field_at(stage, step, block, own / 2, column, field); },
                                  (first_column(step) | column) % Format::COLUMNS / Format::SCALED_COLUMNS | i);
    return terms;
  }

  __forceinline__ Packed load(const Stage& stage, u32 step, int line, int block, Terms terms) const {
    using Low = typename Format::Codes;
    using High = typename Format::MoreCodes;
    Packed packed = {{}, {}, terms, first_column(step) + line * LINE};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u32 half = i / 4, column = line * LINE + i % 4 * 16, index = column % Format::COLUMNS | threadIdx.x % 4 * 4;
      const auto at = [&](int field) { return field_at(stage, step, block, half, column, field); };
      packed.low[half][i % 4] = Low::template load_four<Format::ALIGNMENT>(at(Low::AT), index);
      packed.high[half][i % 4] = High::template load_four<Format::ALIGNMENT>(at(High::AT), first_column(step) | index);
    }
    return packed;
  }

  static __forceinline__ void dequantize(const Packed& p, int part, int half, u32* pairs) {
    u32 terms;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (i < GROUPS) terms = __shfl_sync(WHOLE_WARP, p.terms.of[i % GROUPS], 2 * half + part, 4);
      const u32 vec = 2 * part + i, column = (p.column | 16 * vec) % Format::COLUMNS | threadIdx.x % 4 * 4;
      Format::dequantize(p.low[half][vec], p.high[half][vec], column, terms, pairs + 2 * i);
    }
  }
};
