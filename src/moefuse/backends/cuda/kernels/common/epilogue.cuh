// The forward epilogue: routing weight, bias and activation in registers, then a transpose through shared memory.
#include "common/activations.cuh"
#include "common/fragments.cuh"
#include "common/parts.cuh"

enum class Epilogue { DOWN, SAVED, UNGATED, PAIRED, ALTERNATING };

// `low` and `high` are this thread's two of a warp's 16 alternating gate and up rows. Returns output lane / 4 of 8.
inline float activate_alternating(float low, float high) {
  const int lane = lane_id(), source = lane / 4 % 4 * 8 + lane % 4;
  const bool holds_up = lane & 4, wants_high = lane & 16;
  const float first = __shfl_sync(WHOLE_WARP, holds_up ? high : low, source + (wants_high ? 4 : 0));
  const float second = __shfl_sync(WHOLE_WARP, holds_up ? low : high, source + (wants_high ? 0 : 4));
  return activate(wants_high ? second : first, wants_high ? first : second);
}

// Stores a thread's 8 pre-activations from each block, in the column order of the weight's rows.
inline void save_preact(const Arguments& a, const Tile& tile, int consumer, u32 row, uint4 first, uint4 second) {
  const int outputs = tile.outputs(), columns = (GATED ? 2 : 1) * outputs, own = threadIdx.x % 8 * 8;
  Element* const start = (tile.shared() ? a.shared_preact : a.preact) + u64(row) * columns;
  const auto save = [&](int column, uint4 values) {
    if (column < columns) __stcs(reinterpret_cast<uint4*>(start + column), values);
  };
  const int output = tile.first_output(consumer) + own, in_run = tile.first_weight + 128 * consumer + own;
  if (!tile.paired()) {
    save(in_run, first), save(in_run + 64, second);
  } else if (INTERLEAVED && !tile.shared()) {
    save(2 * output,
         {lows(first.x, second.x), highs(first.x, second.x), lows(first.y, second.y), highs(first.y, second.y)});
    save(2 * output + 8,
         {lows(first.z, second.z), highs(first.z, second.z), lows(first.w, second.w), highs(first.w, second.w)});
  } else if (output < outputs) {
    save(output, first), save(outputs + output, second);
  }
}

// `round` counts over all of a consumer's tiles, and picks its staging buffer. `Next` is the format of the weights that
// will multiply the results.
template <Epilogue KIND, class Next, class Format>
__forceinline__ void store_tile(const Arguments& a, const Tables& tables, const Tile& tile, const int* slots,
                                const Accumulators& acc, const RowTerms<Format> (&terms)[4], Pipeline& pipeline,
                                int consumer, u32& round) {
  constexpr bool DOWN = KIND == Epilogue::DOWN, BIASED = DOWN ? given<DownBias> : given<GateUpBias>;
  constexpr int BLOCKS = KIND == Epilogue::PAIRED || KIND == Epilogue::ALTERNATING ? 1 : 2;  // Of 64 outputs.
  const int thread = threadIdx.x % 128, warp = thread / 32, lane = lane_id();

  // Each 8 x 8 result matrix is 16 bytes of 8 tokens' lines. A lane gives stmatrix one vector, and copies out another.
  const auto written = [&](int lane) {
    const int half = lane / 8 % 2, vec = KIND == Epilogue::ALTERNATING ? 4 * half + warp : 2 * warp + half;
    return swizzled(lane / 16 * 8 + lane % 8, vec);
  };
  const u32 read = swizzled(thread / 8, thread % 8);
  const int outputs = tile.outputs(), output = tile.first_output(consumer) + thread % 8 * 8;
  Element* const target = (DOWN ? (tile.shared() ? a.out : a.parts) : (tile.shared() ? a.shared_h : a.h));

#pragma unroll
  for (int first = 0; first < TILE_TOKENS; first += ROUND_TOKENS) {
    if (first >= tile.rows) break;
    const auto gemm_output = [&](int block, int half, int eight, int odd) {
      float value = acc[block][first / 2 + 4 * eight + 2 * half + odd];
      if constexpr (!HAS_LORA) value *= terms[2 * block + half].factor();
      if constexpr (WEIGHT_ON_INPUT && !DOWN) {
        const int token = first + 8 * eight + lane % 4 * 2 + odd;
        if (token < tile.rows && !tile.shared()) value *= tables.weights[slots[token]];
      }
      return BIASED ? value + terms[2 * block + half].template bias<DOWN>(tile) : value;
    };
    const auto result = [&](int block, int half, int eight, int odd) {
      if constexpr (DOWN || KIND == Epilogue::SAVED) return gemm_output(block, half, eight, odd);
      else if constexpr (KIND == Epilogue::UNGATED) return activate(gemm_output(block, half, eight, odd));
      else if constexpr (KIND == Epilogue::PAIRED)
        return activate(gemm_output(0, half, eight, odd), gemm_output(1, half, eight, odd));
      else if constexpr (KIND == Epilogue::ALTERNATING)
        return activate_alternating(gemm_output(half, 0, eight, odd), gemm_output(half, 1, eight, odd));
    };

    auto& buffers = pipeline.outputs[consumer][round++ % OUTPUT_BUFFERS];
    if constexpr (OUTPUT_BUFFERS == 1) bar_sync(CONSUMER_BARRIER + consumer, 128);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      u32 matrices[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        matrices[i] =
            pack_results<Format>(i, [&](int half, int eight, int odd) { return result(block, half, eight, odd); });
      stage_results<Format>(buffers, block, written, matrices);
    }
    const int line = first + thread / 8;
    const u32 row = (DOWN || KIND == Epilogue::SAVED) && !tile.shared() ? slots[line] : tile.first_row + line;
    bar_sync(CONSUMER_BARRIER + consumer, 128);
    const auto vec_of = [&](int block) { return *reinterpret_cast<const uint4*>(buffers[block] + read); };
    if constexpr (KIND == Epilogue::SAVED) {
      if (line < tile.rows) save_preact(a, tile, consumer, row, vec_of(0), vec_of(1));
    } else {
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        const uint4 values = vec_of(block);
        const int column = output + 64 * block;
        if constexpr (!DOWN || FEW_TOKENS) store_input<Next>(target, row, line < tile.rows, outputs, column, values);
        else if (line < tile.rows && column < HIDDEN) store_part(a, tile.shared(), tile.first_row, row, column, values);
      }
    }
  }
}

template <class Format> constexpr int UPS = GATE_UP_DGRAD ? 0 : matrices_in<Format>() & UP_MATRICES;
template <class Format> bool is_down(const Tile& tile) {
  return matrices_in<Format>() & DOWN_MATRICES && (!UPS<Format> || tile.down);
}

template <class Format>
__forceinline__ void store_results(const Arguments& a, const Tables& tables, const Tile& tile, const int* slots,
                                   const Accumulators& acc, const RowTerms<Format> (&terms)[4], Pipeline& pipeline,
                                   int consumer, u32& round) {
  if (is_down<Format>(tile))
    return store_tile<Epilogue::DOWN, Dense>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
  if constexpr (SAVES)
    store_tile<Epilogue::SAVED, Dense>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
  if constexpr (UPS<Format> != 0)
    with_format<UPS<Format> << DOWN - GATE>(
        warp_uniform(tile.shared()) ? SHARED_DOWN : DOWN, [&](auto next) INLINED_LAMBDA {
          using Next = typename decltype(next)::Type;
          if constexpr (!GATED)
            store_tile<Epilogue::UNGATED, Next>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
          else if (tile.alternating())
            store_tile<Epilogue::ALTERNATING, Next>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
          else store_tile<Epilogue::PAIRED, Next>(a, tables, tile, slots, acc, terms, pipeline, consumer, round);
        });
}
