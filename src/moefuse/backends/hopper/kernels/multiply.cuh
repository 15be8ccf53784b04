// The main loop. But for FP8 products, weights take wgmma's 64-row side and tokens the side that steps by 8, so next to
// nothing is padded. An output's terms are added in the same order in every tile width, so its bits do not depend on
// the batch.
#pragma once
#include "fp8.cuh"

template <int TOKENS, class Step>
__forceinline__ void multiply(const Step& step, int steps, Sums& sums, Pipeline& pipeline, Cursor<STAGES>& stage) {
#pragma unroll 1
  for (int done = 0; done < steps; done++, stage.advance()) {
    pipeline.loaded[stage.index].wait(stage.parity);
    step.template run<TOKENS>(sums, pipeline.stages[stage.index], done);
    release(pipeline, stage.index);
  }
}

// A tile's width is part of the instruction, so there is a loop for each. Finds it among FEWEST to MOST strides.
template <int STRIDE, int FEWEST = 1, int MOST = TILE_TOKENS / STRIDE, class Step>
__forceinline__ void multiply_rows(int rows, const Step& step, int steps, Sums& sums, Pipeline& pipeline,
                                   Cursor<STAGES>& stage) {
  constexpr int MIDDLE = (FEWEST + MOST) / 2;
  if constexpr (FEWEST == MOST) multiply<STRIDE * MOST>(step, steps, sums, pipeline, stage);
  else if (rows <= STRIDE * MIDDLE) multiply_rows<STRIDE, FEWEST, MIDDLE>(rows, step, steps, sums, pipeline, stage);
  else multiply_rows<STRIDE, MIDDLE + 1, MOST>(rows, step, steps, sums, pipeline, stage);
}

template <class Format>
__forceinline__ void multiply_tile(const Arguments& a, const Tile& tile, Sums& sums, Pipeline& pipeline,
                                   Cursor<STAGES>& stage, int consumer) {
  // Few of the shared expert's tiles are narrow, so a format that only it has gets half of the loops.
  constexpr int OWN = matrices_in<Format>(), STRIDE = OWN & (1 << GATE | 1 << DOWN) ? 8 : 16;
  const int rows = agreed(tile.rows), steps = agreed(tile.steps<Format>());
  const auto by = [&](auto step) INLINED_LAMBDA { multiply_rows<STRIDE>(rows, step, steps, sums, pipeline, stage); };
  // Sums that were never set would hold their registers through other kinds of tiles, and through the epilogue.
  if constexpr (Format::FP8_INPUT || ADAPTED || FIRST_ONLY || OWN != (UP_MATRICES | DOWN_MATRICES)) {
#pragma unroll
    for (int i = 0; i < TILE_TOKENS; i++) sums[i % 2][i / 2] = 0;
    pin(sums[0]), pin(sums[1]);
  }
  if constexpr (Format::FP8_INPUT) {
    if (rows > 64) multiply_fp8<Format, 2>(sums, steps, pipeline, stage, consumer);
    else multiply_fp8<Format, 1>(sums, steps, pipeline, stage, consumer);
  } else if constexpr (Format::WIDENED) by(WidenedStep<Format>(a, tile, consumer));
  else if constexpr (TRANSPOSED == 0 || TRANSPOSED == OWN) by(DenseStep<TRANSPOSED != 0>{consumer});
  else if constexpr (ONE_GEMM) by(DenseStep<(TRANSPOSED >> (FIRST_ONLY ? GATE : DOWN) & 1)>{consumer});
  else if (agreed(tile.transposed())) by(DenseStep<true>{consumer});
  else by(DenseStep<false>{consumer});
  pin(sums[0]), pin(sums[1]);
}

// For a consumer whose weight rows lie past the matrix's end.
inline void skip_steps(int steps, Pipeline& pipeline, Cursor<STAGES>& stage) {
  for (int step = 0; step < steps; step++, stage.advance()) {
    pipeline.loaded[stage.index].wait(stage.parity);
    release(pipeline, stage.index);
  }
}
