// Fill the stages. Weights and activations load apart, so that a down tile's weights stream in before its rows exist.
#pragma once
#include "pipeline.cuh"

// One thread, by TMA.
inline void load_weights(const Matrices& matrices, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE>) {
    const int steps = tile.steps(), expert = max(tile.expert, 0),
              consumers = tile.employs(CONSUMERS - 1) ? CONSUMERS : tile.employs(0);
    const bool paired = tile.paired(), transposed = tile.transposed(), twinned = CLUSTER > 1 && tile.twinned;
    const TensorMap* maps = &matrices.maps[tile.matrix()];
    const u64 policy = cache_policy(tile.reads_weights_once);
    for (int step = 0; step < steps; step++, stage.advance()) {
      Barrier& loaded = pipeline.loaded[stage.index];
      pipeline.consumed[stage.index].wait(stage.parity ^ 1);
      loaded.arrive_expecting(consumers * 2 * SLICES * BLOCK_BYTES);
      for (int block = twinned ? block_rank() : 0; block < 2 * consumers; block += 1 + twinned) {
        const int row = paired ? tile.first_output(block / 2) : tile.first_weight + 64 * block;
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
          const int k = (step * SLICES + slice) * LINE;
          const u32 target = shared_address(pipeline.stages[stage.index].weights[slice]) + block * BLOCK_BYTES;
          copy_box(target, maps[paired ? block % 2 : 0], transposed ? int3{row, k, expert} : int3{k, row, expert},
                   loaded, policy, twinned);
        }
      }
      if (step == max(steps - LEAD_STEPS, 0)) pipeline.hungry.arrive();
    }
  });
}

// One warpgroup; 8 threads copy a line. Lines past the tile's rows keep old data, whose products nobody reads.
inline void gather_rows(const Arguments& a, Pipeline& pipeline) {
  constexpr int PASSES = TILE_TOKENS / 16;
  const int first_line = threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) {
    const int pieces = tile.depth() / 8, steps = tile.steps(), lines = tile.rows - first_line;
    const uint4* input = reinterpret_cast<const uint4*>(!tile.down ? a.x : tile.shared() ? a.shared_h : a.h) + piece;
    u32 starts[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int line = first_line + 16 * pass;
      const bool by_token = !tile.down && !tile.shared();
      starts[pass] = (by_token ? u32(pipeline.slots[entry.index][line]) / TOP_K : tile.first_row + line) * pieces;
    }
    if (tile.awaited) {
      if (threadIdx.x % 128 == 0) await_count(&a.counters->up_tiles_done[tile.group], tile.awaited);
      sync_threads(GATHER_BARRIER, 128);
    }
    for (int step = 0; step < steps; step++, stage.advance()) {
      pipeline.consumed[stage.index].wait(stage.parity ^ 1);
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        const u32 target = shared_address(pipeline.stages[stage.index].tokens[slice]) + swizzled(first_line, piece);
        const int done = 8 * (step * SLICES + slice);
        const bool inside = WHOLE_STEPS || done + piece < pieces;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
          if (16 * pass < lines) copy_16(target + 16 * pass * LINE_BYTES, input + (done + starts[pass]), inside);
      }
      pipeline.loaded[stage.index].arrive_after_copies();
    }
  });
  commit_copies();
  await_copies<0>();
}
