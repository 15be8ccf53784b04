// What the consumers do with a tile.
#pragma once
#include "adapters.cuh"
#include "epilogue.cuh"
#include "gradient.cuh"
#include "multiply.cuh"

// Each format has sums and stores of its own, since each needs its registers laid out in another way.
template <class Format>
__forceinline__ void consume_tile(const Arguments& a, Pipeline& pipeline, const Tables& tables, const Tile& tile,
                                  const int* slots, int consumer, Cursor<STAGES>& stage, u32& round) {
  constexpr int UPS = SECOND_ONLY ? 0 : matrices_in<Format>() & UP_MATRICES,
                DOWNS = matrices_in<Format>() & DOWN_MATRICES;
  if (!agreed(tile.employs(consumer)))
    return skip_steps(agreed(tile.steps<Format>() + tile.adapted()), pipeline, stage);
  Sums sums OVERWRITTEN;
  if constexpr (Format::FP8_INPUT) {
    static_assert(!Format::FP8_INPUT || (CONSUMERS == 2 && TILE_TOKENS == 128));
    const ColumnTerms<Format> terms(a, tile, consumer);
    multiply_tile<Format>(a, tile, sums, pipeline, stage, consumer);
    terms.apply(sums, tile, tables, slots, pipeline, consumer);
    if (DOWNS && (!UPS || tile.down)) store_parts(a, tile, slots, sums, pipeline, consumer);
    else store_requantized<Format>(a, tile, sums, pipeline, consumer);
  } else {
    const auto terms_of = [&](int block, int half) {
      return RowTerms<Format>(a, tile, own_line(consumer, block, half));
    };
    const RowTerms<Format> terms[4] = {terms_of(0, 0), terms_of(0, 1), terms_of(1, 0), terms_of(1, 1)};
    multiply_tile<Format>(a, tile, sums, pipeline, stage, consumer);
    if constexpr (ADAPTED) add_low_rank(tile, sums, terms, pipeline, stage, consumer);
    if constexpr (FIRST_ONLY) return store_gradients(a, tile, slots, sums, pipeline, consumer, round);
    if (DOWNS && (!UPS || tile.down))
      return store_tile<Finish::DOWN, Dense>(a, tables, tile, slots, sums, terms, pipeline, consumer, round);
    if constexpr (SAVES)
      store_tile<Finish::SAVED, Dense>(a, tables, tile, slots, sums, terms, pipeline, consumer, round);
    if constexpr (UPS != 0)
      with_format<UPS << DOWN - GATE>(agreed(tile.shared()) ? SHARED_DOWN : DOWN, [&](auto next) INLINED_LAMBDA {
        using Next = typename decltype(next)::Type;
        if constexpr (!GATED)
          store_tile<Finish::UNGATED, Next>(a, tables, tile, slots, sums, terms, pipeline, consumer, round);
        else if (tile.alternating())
          store_tile<Finish::ALTERNATING, Next>(a, tables, tile, slots, sums, terms, pipeline, consumer, round);
        else store_tile<Finish::PAIRED, Next>(a, tables, tile, slots, sums, terms, pipeline, consumer, round);
      });
  }
}

__forceinline__ void consume_tiles(const Arguments& a, Pipeline& pipeline, const Tables& tables, int consumer) {
  Cursor<STAGES> stage;
  u32 round = 0;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) INLINED_LAMBDA {
    const int* const slots = pipeline.slots[entry.index];
    const Matrix matrix = Matrix(agreed(tile.matrix()));
    if (ADAPTED && agreed(tile.narrow()))
      with_adapter(matrix,
                   [&](auto chosen) { consume_narrow_tile<chosen.VALUE>(a, pipeline, tile, slots, consumer, stage); });
    else
      with_format(matrix, [&](auto format) INLINED_LAMBDA {
        consume_tile<typename decltype(format)::Type>(a, pipeline, tables, tile, slots, consumer, stage, round);
      });
    __syncwarp();
    if (lane_id() == 0) pipeline.stored[entry.index].arrive();
  });
}
