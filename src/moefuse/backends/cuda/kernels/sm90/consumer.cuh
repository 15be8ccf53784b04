// A consumer warpgroup's work on one tile: its main loop, then its epilogue.
#include "sm90/dgrad.cuh"
#include "sm90/mainloop.cuh"

// Each format has its own accumulators and epilogue, since each needs another register layout.
template <class Format>
__forceinline__ void consume_tile(const Arguments& a, Pipeline& pipeline, const Tables& tables, const Tile& tile,
                                  const int* slots, int consumer, Cursor<STAGES>& stage, u32& round) {
  if (!warp_uniform(tile.is_active(consumer)))
    return skip_steps(warp_uniform(tile.steps<Format>() + tile.expands()), pipeline, stage);
  Accumulators acc OVERWRITTEN;
  if constexpr (Format::FP8_INPUT) {
    static_assert(!Format::FP8_INPUT || (CONSUMERS == 2 && TILE_TOKENS == 128));
    const ColumnTerms<Format> terms(a, tile, consumer);
    multiply_tile<Format>(a, tile, acc, pipeline, stage, consumer);
    terms.apply(acc, tile, tables, slots, pipeline, consumer);
    if (is_down<Format>(tile)) store_parts(a, tile, slots, acc, pipeline, consumer);
    else store_requantized<Format>(a, tile, acc, pipeline, consumer);
  } else {
    const auto terms_of = [&](int block, int half) {
      return RowTerms<Format>(a, tile, own_line(consumer, block, half));
    };
    const RowTerms<Format> terms[4] = {terms_of(0, 0), terms_of(0, 1), terms_of(1, 0), terms_of(1, 1)};
    multiply_tile<Format>(a, tile, acc, pipeline, stage, consumer);
    if constexpr (HAS_LORA) scale_rows(acc, terms), lora_expand(tile, acc, pipeline, stage, consumer);
    if constexpr (DOWN_DGRAD) return store_gradients(a, tile, slots, acc, terms[0], pipeline, consumer, round);
    store_results(a, tables, Tile(tile), slots, acc, terms, pipeline, consumer, round);
  }
}
