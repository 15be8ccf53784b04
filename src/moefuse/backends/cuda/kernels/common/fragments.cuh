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
