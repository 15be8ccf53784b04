// A consumer warpgroup's work on one tile. An output's terms are added in the same order at every tile width, so its
// bits do not depend on the batch.
#include "common/consumer.cuh"
#include "sm80/fp8.cuh"
#include "sm80/mma.cuh"

// The last K step of a tile that expands a LoRA.
__forceinline__ void lora_expand(const Tile& tile, Accumulators& acc, Pipeline& pipeline, Cursor<STAGES>& stage,
                                 int consumer) {
  if (!warp_uniform(tile.expands())) return;
  const int depth = warp_uniform(rank_of(tile.matrix()) / 16);
  pipeline.full[stage.index].wait(stage.parity);
#pragma unroll 1
  for (int part = 0; 2 * part < depth; part++)
    DenseStep<false>{consumer}.multiply<TILE_TOKENS>(acc, pipeline.stages[stage.index], part, depth - 2 * part);
  release(pipeline, stage.index);
  stage.advance();
}

template <class Format>
__forceinline__ void consume_tile(const Arguments& a, Pipeline& pipeline, const Tables& tables, const Tile& tile,
                                  const int* slots, int consumer, Cursor<STAGES>& stage, u32& round) {
  constexpr int OWN = matrices_in<Format>(), STRIDE = TILE_TOKENS > 32 ? 16 : 8;
  const int rows = warp_uniform(tile.rows), steps = warp_uniform(tile.steps<Format>());
  if (!warp_uniform(tile.is_active(consumer))) return skip_steps(warp_uniform(steps + tile.expands()), pipeline, stage);
  const auto terms_of = [&](int block, int half) { return RowTerms<Format>(a, tile, own_line(consumer, block, half)); };
  const RowTerms<Format> terms[4] = {terms_of(0, 0), terms_of(0, 1), terms_of(1, 0), terms_of(1, 1)};
  Accumulators acc = {};
  const auto by = [&](auto step) INLINED_LAMBDA { main_loop<STRIDE>(rows, step, steps, acc, pipeline, stage); };
  if constexpr (Format::FP8_INPUT) by(Fp8Step<Format>{consumer});
  else if constexpr (Format::DEQUANTIZED) by(DequantizeStep<Format>(a, tile, consumer));
  else if constexpr (TRANSPOSED == 0 || TRANSPOSED == OWN) by(DenseStep<TRANSPOSED != 0>{consumer});
  else if (warp_uniform(tile.transposed())) by(DenseStep<true>{consumer});
  else by(DenseStep<false>{consumer});
  if constexpr (HAS_LORA) scale_rows(acc, terms), lora_expand(tile, acc, pipeline, stage, consumer);
  const Tile own = tile;
  if constexpr (!Format::FP8_INPUT) store_results(a, tables, own, slots, acc, terms, pipeline, consumer, round);
  else if (own.down) store_tile<Epilogue::DOWN, Dense>(a, tables, own, slots, acc, terms, pipeline, consumer, round);
  else store_requantized(a, tables, own, slots, acc, terms, pipeline, consumer);
}
