// The main loop. Except for FP8 MMA, weights are wgmma's M dimension and tokens its N, which steps by 8, so almost
// nothing is padded. An output's terms are added in the same order at every N, so its bits do not depend on the batch.
#include "common/consumer.cuh"
#include "sm90/fp8.cuh"
#include "sm90/transposed.cuh"
#include "sm90/w4a8.cuh"

template <class Format>
__forceinline__ void multiply_tile(const Arguments& a, const Tile& tile, Accumulators& acc, Pipeline& pipeline,
                                   Cursor<STAGES>& stage, int consumer) {
  // Few of the shared expert's tiles are partial, so a format that only it has gets half of the loops.
  constexpr int OWN = matrices_in<Format>(), STRIDE = OWN & (1 << GATE | 1 << DOWN) ? 8 : 16;
  const int rows = warp_uniform(tile.rows), steps = warp_uniform(tile.steps<Format>());
  const auto by = [&](auto step) INLINED_LAMBDA { main_loop<STRIDE>(rows, step, steps, acc, pipeline, stage); };
  // Uninitialized accumulators would stay live through other kinds of tiles, and through the epilogue.
  if constexpr (FP8_MMA || HAS_LORA || DOWN_DGRAD || OWN != (UP_MATRICES | DOWN_MATRICES)) {
#pragma unroll
    for (int i = 0; i < TILE_TOKENS; i++) acc[i % 2][i / 2] = 0;
    fence_operand(acc[0]), fence_operand(acc[1]);
  }
  if constexpr (Format::FP8_INPUT) {
    if (rows > 64) multiply_fp8<Format, 2>(acc, steps, pipeline, stage, consumer);
    else multiply_fp8<Format, 1>(acc, steps, pipeline, stage, consumer);
  } else if constexpr (Format::FOLDED) multiply_folded<Format, STRIDE>(a, tile, acc, pipeline, stage, consumer);
  else if constexpr (Format::DEQUANTIZED) {
    const DequantizeLoop<Format> loop(a, tile, consumer);
    const int size_k = warp_uniform(tile.size_k());
    with_tokens<STRIDE>(rows, [&](auto tokens) INLINED_LAMBDA {
      loop.template run<decltype(tokens)::VALUE>(acc, size_k, pipeline, stage);
    });
  } else if constexpr (Format::TRANSPOSES) by(TransposedStep<Format>(a, tile, consumer));
  else if constexpr (TRANSPOSED == 0 || TRANSPOSED == OWN) by(DenseStep<TRANSPOSED != 0>{consumer});
  else if constexpr (DGRAD) by(DenseStep<(TRANSPOSED >> (DOWN_DGRAD ? GATE : DOWN) & 1)>{consumer});
  else if (warp_uniform(tile.transposed())) by(DenseStep<true>{consumer});
  else by(DenseStep<false>{consumer});
  fence_operand(acc[0]), fence_operand(acc[1]);
}
