// From sums to memory: routing weight, bias and activation in registers, then through shared memory to transpose.
#pragma once
#include "activations.cuh"
#include "multiply.cuh"

enum class Finish { DOWN, UNGATED, PAIRED, ALTERNATING };

// A thread's biases, as [block][half]. They load before the main loop and stay untouched until it ends, so that it
// hides their latency. Rows that do not exist, and the shared expert, get some other row's.
struct Biases {
  GateUpBias gate_up[2][2];
  DownBias down[2][2];

  Biases(const Arguments& a, const Tile& tile, int consumer) {
    const int line = threadIdx.x % 128 / 32 * 16 + lane_id() / 4, rows = tile.down ? HIDDEN : (GATED ? 2 : 1) * WIDTH;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int block = i / 2, half = i % 2, output = tile.first_output(consumer) + line + 8 * half;
      int row = tile.first_weight + 128 * consumer + 64 * block + line + 8 * half;
      if (tile.paired()) row = INTERLEAVED ? 2 * output + block : block * WIDTH + output;
      const i64 index = i64(max(tile.expert, 0)) * rows + min(row, rows - 1);
      if constexpr (given<GateUpBias>) gate_up[block][half] = a.gate_up_bias[tile.down ? 0 : index];
      if constexpr (given<DownBias>) down[block][half] = a.down_bias[tile.down ? index : 0];
    }
  }
};

// `low` and `high` are this thread's two of a warp's 16 alternating rows. Returns output lane / 4 of the warp's 8.
inline float activate_alternating(float low, float high) {
  const int lane = lane_id(), source = lane / 4 % 4 * 8 + lane % 4;
  const bool holds_up = lane & 4, wants_high = lane & 16;
  const float first = __shfl_sync(WHOLE_WARP, holds_up ? high : low, source + (wants_high ? 4 : 0));
  const float second = __shfl_sync(WHOLE_WARP, holds_up ? low : high, source + (wants_high ? 0 : 4));
  return activate(wants_high ? second : first, wants_high ? first : second);
}

// `round` counts over all of a consumer's tiles, and picks one of its two buffers.
template <Finish FINISH>
void store_tile(const Arguments& a, const Tables& tables, const Tile& tile, const int* slots, const Sums& sums,
                const Biases& biases, Pipeline& pipeline, int consumer, u32& round) {
  constexpr bool DOWN = FINISH == Finish::DOWN, BIASED = DOWN ? given<DownBias> : given<GateUpBias>;
  constexpr int BLOCKS = DOWN || FINISH == Finish::UNGATED ? 2 : 1;  // of 64 outputs
  const int thread = threadIdx.x % 128, warp = thread / 32, lane = lane_id();

  // Each 8 x 8 matrix of results is 16 bytes of 8 tokens' lines. A lane names one such piece, and later copies another.
  const int half = lane / 8 % 2, piece = FINISH == Finish::ALTERNATING ? 4 * half + warp : 2 * warp + half;
  const u32 written = swizzled(lane / 16 * 8 + lane % 8, piece), read = swizzled(thread / 8, thread % 8);
  const int outputs = tile.outputs(), output = tile.first_output(consumer) + thread % 8 * 8;
  Element* const target = (DOWN ? (tile.shared() ? a.out : a.parts) : (tile.shared() ? a.shared_h : a.h)) + output;

#pragma unroll
  for (int first = 0; first < TILE_TOKENS; first += ROUND_TOKENS) {
    if (first >= tile.rows) break;
    const auto projected = [&](int block, int half, int eight, int odd) {
      float value = sums[block][first / 2 + 4 * eight + 2 * half + odd];
      if constexpr (WEIGHT_ON_INPUT && !DOWN) {
        const int token = first + 8 * eight + lane % 4 * 2 + odd;
        if (token < tile.rows && !tile.shared()) value *= tables.weights[slots[token]];
      }
      const float bias = DOWN ? widen(biases.down[block][half]) : widen(biases.gate_up[block][half]);
      return BIASED ? value + (tile.shared() ? 0 : bias) : value;
    };
    const auto result = [&](int block, int half, int eight, int odd) {
      if constexpr (DOWN) return projected(block, half, eight, odd);
      else if constexpr (FINISH == Finish::UNGATED) return activate(projected(block, half, eight, odd));
      else if constexpr (FINISH == Finish::PAIRED)
        return activate(projected(0, half, eight, odd), projected(1, half, eight, odd));
      else return activate_alternating(projected(half, 0, eight, odd), projected(half, 1, eight, odd));
    };

    auto& buffers = pipeline.outputs[consumer][round++ % 2];
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      u32 matrices[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        matrices[i] = pack<Element>(result(block, i % 2, i / 2, 0), result(block, i % 2, i / 2, 1));
      store_transposed(shared_address(buffers[block]) + written, matrices);
    }
    const int line = first + thread / 8;
    const u32 row = DOWN && !tile.shared() ? slots[line] : tile.first_row + line;
    sync_threads(CONSUMER_BARRIER + consumer, 128);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      const uint4 values = *reinterpret_cast<const uint4*>(buffers[block] + read);
      uint4* const address = reinterpret_cast<uint4*>(target + u64(row) * outputs + 64 * block);
      if (line >= tile.rows || output + 64 * block >= outputs) continue;
      if constexpr (DOWN && !FEW_TOKENS) __stcs(address, values);  // would push x and h out of L2
      else __stcg(address, values);
    }
  }
}

inline void consume_tiles(const Arguments& a, Pipeline& pipeline, const Tables& tables, int consumer) {
  Cursor<STAGES> stage;
  u32 round = 0;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) {
    if (__any_sync(WHOLE_WARP, tile.employs(consumer))) {
      Sums sums OVERWRITTEN;
      const Biases biases(a, tile, consumer);
      multiply_tile(tile, sums, pipeline, stage, consumer);
      const int* slots = pipeline.slots[entry.index];
      if (tile.down) store_tile<Finish::DOWN>(a, tables, tile, slots, sums, biases, pipeline, consumer, round);
      else if (!GATED) store_tile<Finish::UNGATED>(a, tables, tile, slots, sums, biases, pipeline, consumer, round);
      else if (tile.alternating())
        store_tile<Finish::ALTERNATING>(a, tables, tile, slots, sums, biases, pipeline, consumer, round);
      else store_tile<Finish::PAIRED>(a, tables, tile, slots, sums, biases, pipeline, consumer, round);
    } else {
      skip_tile(tile, pipeline, stage);
    }
    __syncwarp();
    if (lane_id() == 0) pipeline.stored[entry.index].arrive();
  });
}
