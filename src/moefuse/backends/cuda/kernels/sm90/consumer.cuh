// The consumer warpgroups: each tile's main loop, then its epilogue.
#include "sm90/lora.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/dgrad.cuh"
#include "sm90/mainloop.cuh"

// Each format has its own accumulators and epilogue, since each needs another register layout.
template <class Format>
__forceinline__ void consume_tile(const Arguments& a, Pipeline& pipeline, const Tables& tables, const Tile& tile,
                                  const int* slots, int consumer, Cursor<STAGES>& stage, u32& round) {
  constexpr int UPS = GATE_UP_DGRAD ? 0 : matrices_in<Format>() & UP_MATRICES,
                DOWNS = matrices_in<Format>() & DOWN_MATRICES;
  if (!warp_uniform(tile.is_active(consumer)))
    return skip_steps(warp_uniform(tile.steps<Format>() + tile.expands()), pipeline, stage);
  Accumulators acc OVERWRITTEN;
  if constexpr (Format::FP8_INPUT) {
    static_assert(!Format::FP8_INPUT || (CONSUMERS == 2 && TILE_TOKENS == 128));
    const ColumnTerms<Format> terms(a, tile, consumer);
    multiply_tile<Format>(a, tile, acc, pipeline, stage, consumer);
    terms.apply(acc, tile, tables, slots, pipeline, consumer);
    if (DOWNS && (!UPS || tile.down)) store_parts(a, tile, slots, acc, pipeline, consumer);
    else store_requantized<Format>(a, tile, acc, pipeline, consumer);
  } else {
    const auto terms_of = [&](int block, int half) {
      return RowTerms<Format>(a, tile, own_line(consumer, block, half));
    };
    const RowTerms<Format> terms[4] = {terms_of(0, 0), terms_of(0, 1), terms_of(1, 0), terms_of(1, 1)};
    multiply_tile<Format>(a, tile, acc, pipeline, stage, consumer);
    if constexpr (HAS_LORA) lora_expand(tile, acc, terms, pipeline, stage, consumer);
    if constexpr (DOWN_DGRAD) return store_gradients(a, tile, slots, acc, pipeline, consumer, round);
    if (DOWNS && (!UPS || tile.down))
      return store_tile<Epilogue::DOWN, Dense>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
    if constexpr (SAVES)
      store_tile<Epilogue::SAVED, Dense>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
    if constexpr (UPS != 0)
      with_format<UPS << DOWN - GATE>(warp_uniform(tile.shared()) ? SHARED_DOWN : DOWN, [&](auto next) INLINED_LAMBDA {
        using Next = typename decltype(next)::Type;
        if constexpr (!GATED)
          store_tile<Epilogue::UNGATED, Next>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
        else if (tile.alternating())
          store_tile<Epilogue::ALTERNATING, Next>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
        else store_tile<Epilogue::PAIRED, Next>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
      });
  }
}

__forceinline__ void consume_tiles(const Arguments& a, Pipeline& pipeline, const Tables& tables, int consumer) {
  Cursor<STAGES> stage;
  u32 round = 0;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) INLINED_LAMBDA {
    const int* const slots = pipeline.slots[entry.index];
    const Matrix matrix = Matrix(warp_uniform(tile.matrix()));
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
