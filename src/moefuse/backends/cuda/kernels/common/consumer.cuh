// The consumer warpgroups. Each architecture defines `consume_tile`, and the K steps of its main loop.
#include "common/epilogue.cuh"
#include "common/lora.cuh"

template <class Format>
__forceinline__ void consume_tile(const Arguments& a, Pipeline& pipeline, const Tables& tables, const Tile& tile,
                                  const int* slots, int consumer, Cursor<STAGES>& stage, u32& round);

// There is a loop for each number of tokens. A binary search finds it among FEWEST to MOST strides.
template <int STRIDE, int FEWEST = 1, int MOST = TILE_TOKENS / STRIDE, class Loop>
__forceinline__ void with_tokens(int rows, Loop loop) {
  constexpr int MIDDLE = (FEWEST + MOST) / 2;
  if constexpr (FEWEST == MOST) loop(Chosen<STRIDE * MOST>{});
  else if (rows <= STRIDE * MIDDLE) with_tokens<STRIDE, FEWEST, MIDDLE>(rows, loop);
  else with_tokens<STRIDE, MIDDLE + 1, MOST>(rows, loop);
}

template <int STRIDE, class Step>
__forceinline__ void main_loop(int rows, const Step& step, int steps, Accumulators& acc, Pipeline& pipeline,
                               Cursor<STAGES>& stage) {
  with_tokens<STRIDE>(rows, [&](auto tokens) INLINED_LAMBDA {
#pragma unroll 1
    for (int done = 0; done < steps; done++, stage.advance()) {
      pipeline.full[stage.index].wait(stage.parity);
      step.template run<decltype(tokens)::VALUE>(acc, pipeline.stages[stage.index], done);
      release(pipeline, stage.index);
    }
  });
}

// Releases the stages of a consumer whose weight rows lie past the matrix's end.
inline void skip_steps(int steps, Pipeline& pipeline, Cursor<STAGES>& stage) {
  for (int step = 0; step < steps; step++, stage.advance()) {
    pipeline.full[stage.index].wait(stage.parity);
    release(pipeline, stage.index);
  }
}

// `before_down` runs once, before the block's first down tile.
template <class Work>
__forceinline__ void consume_tiles(const Arguments& a, Pipeline& pipeline, const Tables& tables, int consumer,
                                   Work before_down) {
  bool down = false;
  Cursor<STAGES> stage;
  u32 round = 0;
  for_each_tile(pipeline, [&](const Tile& copy, Cursor<QUEUE> entry) INLINED_LAMBDA {
    const Tile& tile =
        TMA && !W4A8 ? copy : pipeline.tiles[entry.index];  // Other loops have no registers to keep it in.
    const int* const slots = pipeline.slots[entry.index];
    const Matrix matrix = Matrix(warp_uniform(tile.matrix()));
    if (tile.down && !down) before_down();
    down = tile.down;
    if (HAS_LORA && warp_uniform(tile.shrinks()))
      with_lora(matrix,
                [&](auto chosen) { consume_shrink_tile<chosen.VALUE>(a, pipeline, tile, slots, consumer, stage); });
    else
      with_format(matrix, [&](auto format) INLINED_LAMBDA {
        consume_tile<typename decltype(format)::Type>(a, pipeline, tables, tile, slots, consumer, stage, round);
      });
    __syncwarp();
    if (lane_id() == 0) pipeline.stored[entry.index].arrive();
  });
}
