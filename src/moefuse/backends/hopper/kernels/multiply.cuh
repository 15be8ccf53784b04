// The main loop. Weights take wgmma's 64-row side and tokens the side that steps by 8, so next to nothing is padded.
// An output's terms are added in the same order in every tile width, so its bits do not depend on the batch.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

// [block][4 * (token / 8) + 2 * half + token % 2], for weight row 16 * warp + 8 * half + lane / 4 of the block
// and the tokens with token % 8 / 2 == lane % 4.
using Sums = float[2][TILE_TOKENS / 2];

inline void release(Pipeline& pipeline, int stage) {
  if (lane_id() >= CLUSTER) return;
  if constexpr (CLUSTER > 1) pipeline.consumed[stage].arrive_in_block(lane_id());
  else pipeline.consumed[stage].arrive();
}

template <int TOKENS, bool WEIGHTS_TRANSPOSED>
void multiply(Sums& sums, Pipeline& pipeline, Cursor<STAGES>& stage, int consumer, int steps) {
  constexpr int WEIGHT_STRIDE = (WEIGHTS_TRANSPOSED ? 16 * LINE_BYTES : 32) / 16;  // of an operand, over 16 of k
#pragma unroll 1
  for (int step = 0; step < steps; step++, stage.advance()) {
    const Stage& operands = pipeline.stages[stage.index];
    pipeline.loaded[stage.index].wait(stage.parity);
    fence_async_proxy();  // the gather
    begin_products();
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      const u64 weights = operand_at(shared_address(operands.weights[slice][consumer]));
      const u64 tokens = operand_at(shared_address(operands.tokens[slice]));
#pragma unroll
      for (int k = 0; k < 4; k++)
#pragma unroll
        for (int block = 0; block < 2; block++)
          Wgmma<TOKENS>::template run<WEIGHTS_TRANSPOSED>(sums[block],
                                                          weights + block * BLOCK_BYTES / 16 + k * WEIGHT_STRIDE,
                                                          tokens + 2 * k, step + slice + k > 0);
    }
    commit_products();
    await_products<0>();  // the other consumer fills the gap, and the stage is free a step sooner
    release(pipeline, stage.index);
  }
}

// A tile's width is part of the instruction, so there is a loop for each. Finds it among FEWEST to MOST eights.
template <bool WEIGHTS_TRANSPOSED, int FEWEST = 1, int MOST = TILE_TOKENS / 8>
void multiply_rows(int rows, Sums& sums, Pipeline& pipeline, Cursor<STAGES>& stage, int consumer, int steps) {
  constexpr int MIDDLE = (FEWEST + MOST) / 2;
  if constexpr (FEWEST == MOST) multiply<8 * MOST, WEIGHTS_TRANSPOSED>(sums, pipeline, stage, consumer, steps);
  else if (rows <= 8 * MIDDLE)
    multiply_rows<WEIGHTS_TRANSPOSED, FEWEST, MIDDLE>(rows, sums, pipeline, stage, consumer, steps);
  else multiply_rows<WEIGHTS_TRANSPOSED, MIDDLE + 1, MOST>(rows, sums, pipeline, stage, consumer, steps);
}

inline void multiply_tile(const Tile& tile, Sums& sums, Pipeline& pipeline, Cursor<STAGES>& stage, int consumer) {
  constexpr int ALL = SHARED ? 1 << GATE | 1 << DOWN | 1 << SHARED_GATE | 1 << SHARED_DOWN : 1 << GATE | 1 << DOWN;
  const int rows = __shfl_sync(WHOLE_WARP, tile.rows, 0), steps = __shfl_sync(WHOLE_WARP, tile.steps(), 0);
  if constexpr (TRANSPOSED == 0 || TRANSPOSED == ALL)
    multiply_rows<TRANSPOSED != 0>(rows, sums, pipeline, stage, consumer, steps);
  else if (__any_sync(WHOLE_WARP, tile.transposed())) multiply_rows<true>(rows, sums, pipeline, stage, consumer, steps);
  else multiply_rows<false>(rows, sums, pipeline, stage, consumer, steps);
  pin(sums[0]);
  pin(sums[1]);
}

// For a consumer whose weight rows lie past the matrix's end.
inline void skip_tile(const Tile& tile, Pipeline& pipeline, Cursor<STAGES>& stage) {
  for (int step = 0; step < tile.steps(); step++, stage.advance()) {
    pipeline.loaded[stage.index].wait(stage.parity);
    __syncwarp();
    release(pipeline, stage.index);
  }
}
