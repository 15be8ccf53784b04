// Fill the stages. Weights and activations load apart, so that a down tile's weights stream in before its rows exist.
#pragma once
#include "adapters.cuh"

template <class Format>
void load_tile_weights(const Matrices& matrices, Pipeline& pipeline, const Tile& tile, Cursor<STAGES>& stage) {
  using L = Layout<Format>;
  const int steps = tile.steps<Format>(), expert = max(tile.expert, 0);
  const int consumers = tile.employs(CONSUMERS - 1) ? CONSUMERS : tile.employs(0);
  const bool paired = tile.paired(), transposed = tile.transposed(), twinned = CLUSTER > 1 && tile.twinned;
  const TensorMap* maps = &matrices.maps[tile.matrix()];
  // Memory is a little faster when it is asked for 256 bytes of a row at about the same time.
  const bool in_twos = Format::BITS < 16 && L::ROW_BYTES == LINE_BYTES && STAGES >= 4 && tile.reads_weights_once;
  const u64 policy = cache_policy(tile.reads_weights_once);
  for (int step = 0; step < steps; step++, stage.advance()) {
    Barrier& loaded = pipeline.loaded[stage.index];
    pipeline.consumed[stage.index].wait(stage.parity ^ 1);
    if (in_twos && step % 2 == 0 && step + 1 < steps) {
      const Cursor<STAGES> after = stage.next();
      pipeline.consumed[after.index].wait(after.parity ^ 1);
    }
    loaded.arrive_expecting(consumers * 128 * L::ROW_BYTES);
    for (int block = twinned ? block_rank() : 0; block < 2 * consumers; block += 1 + twinned) {
      const int row = paired ? tile.first_output(block / 2) : tile.first_weight + 64 * block;
#pragma unroll
      for (int box = 0; box < L::BOXES; box++) {
        const int k = (step * L::BOXES + box) * L::BOX_WIDTH / 2;
        copy_box(shared_address(&pipeline.stages[stage.index]) + L::weights(box, block), maps[paired ? block % 2 : 0],
                 transposed ? int3{row, k, expert} : int3{k, row, expert}, loaded, policy, twinned);
      }
    }
    if (step == max(steps - LEAD_STEPS, 0)) pipeline.hungry.arrive();
  }
}

// An adapter's factors come with the activations.
inline void pass_stages(Pipeline& pipeline, Cursor<STAGES>& stage, int count) {
  for (int step = 0; step < count; step++, stage.advance()) {
    pipeline.consumed[stage.index].wait(stage.parity ^ 1);
    pipeline.loaded[stage.index].arrive();
  }
}

// One thread, by TMA.
inline void load_weights(const Matrices& matrices, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE>) {
    if (tile.narrow()) {
      const int steps = tile.steps<Narrow>(), last = min(steps, LEAD_STEPS);
      pass_stages(pipeline, stage, steps - last);
      pipeline.hungry.arrive();
      return pass_stages(pipeline, stage, last);
    }
    with_format(tile.matrix(), [&](auto format) {
      load_tile_weights<typename decltype(format)::Type>(matrices, pipeline, tile, stage);
    });
    pass_stages(pipeline, stage, tile.adapted());
  });
}

// Copies the scales or zero points of one weight row for each consumer. Past the row's end they are zeros.
template <class Strip> struct StripLoader {
  const char* rows[CONSUMERS];
  int row_bytes;

  StripLoader(const Arguments& a, const Tile& tile) {
    row_bytes = ceil_div(tile.depth(), Strip::GROUP) * sizeof(typename Strip::Entry);
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++) rows[i] = Strip::row_of(a, tile, 128 * i + threadIdx.x % 128);
  }
  void load(u32 target, int step) const {
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++) {
      const int first = Strip::offset(step) - Strip::skew(u64(rows[i]), step);
#pragma unroll
      for (int done = 0; done < Strip::PITCH; done += Strip::PIECE)
        copy_small<Strip::PIECE>(target + (128 * i + threadIdx.x % 128) * Strip::PITCH + done, rows[i] + first + done,
                                 min(max(row_bytes - first - done, 0), Strip::PIECE));
    }
  }
};

inline void await_tiles(const int* done, int count) {
  if (threadIdx.x % 128 == 0) await_count(done, count);
  sync_threads(GATHER_BARRIER, 128);
}

// 8 threads copy a line. Lines past the tile's rows keep old data, whose products nobody reads.
template <class Format, class Copy>
void gather_tile(const Arguments& a, Pipeline& pipeline, const Tile& tile, const int* slots, Cursor<STAGES>& stage,
                 Copy copy_more) {
  using L = Layout<Format>;
  constexpr int PASSES = TILE_TOKENS / 16;
  constexpr bool WHOLE_STEPS = (HIDDEN | WIDTH | SHARED_WIDTH) % L::DEPTH == 0;
  const int thread = threadIdx.x % 128, first_line = thread / 8, piece = thread % 8;
  const int pieces = tile.depth() / (Format::FP8_INPUT ? 16 : 8), steps = tile.steps<Format>();
  const uint4* input = static_cast<const uint4*>(!tile.down ? tokens_for<Format>(a) : tile.shared() ? a.shared_h : a.h);
  const auto start_of = [&](int line) {
    const u32 row = !tile.down && !tile.shared() ? u32(slots[line]) / TOP_K : tile.first_row + line;
    return row * (input_row_bytes<Format>(tile.depth()) / 16);
  };
  u32 starts[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) starts[pass] = start_of(first_line + 16 * pass) + piece;
  const u32 scales_start = start_of(min(thread, TILE_TOKENS - 1)) + whole_lines(tile.depth()) / 16;
  const auto* token_scales = reinterpret_cast<const float*>(advanced(input, scales_start));
  const auto* block_scales = reinterpret_cast<const float*>(tile.side_at<Format, SCALE_SIDE>(a, thread % 4 * 64));
  const StripLoader<typename L::Scales> scales(a, tile);
  const StripLoader<typename L::Zeros> zeros(a, tile);
  if (tile.awaited) await_tiles(&a.counters->groups[tile.group].up_tiles, tile.awaited);
#pragma unroll 1
  for (int step = 0; step < steps; step++, stage.advance()) {
    const u32 target = shared_address(&pipeline.stages[stage.index]);
    pipeline.consumed[stage.index].wait(stage.parity ^ 1);
    copy_more(target, step);
    const uint4* const at_step = advanced(input, 8 * L::LINES * step);
    scales.load(target + L::SCALES, step);
    zeros.load(target + L::ZEROS, step);
    if (Format::BLOCKS && thread < 4)
      copy_small<4>(target + L::BLOCK_SCALES + 4 * thread, advanced(block_scales, step), 4);
    if (Format::FP8_INPUT && thread < tile.rows)
      copy_small<4>(target + L::TOKEN_SCALES + 4 * thread, advanced(token_scales, step), 4);
#pragma unroll
    for (int line = 0; line < L::LINES; line++) {
      const bool inside = WHOLE_STEPS || 8 * (step * L::LINES + line) + piece < pieces;
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++)
        if (16 * pass < tile.rows - first_line)
          copy_16(target + L::tokens(line) + swizzled(first_line, piece) + 16 * pass * LINE_BYTES,
                  advanced(at_step, starts[pass]) + 8 * line, inside);
    }
    pipeline.gathered[stage.index].arrive_after_copies();
  }
}

inline void gather_low_rank(const Arguments& a, Pipeline& pipeline, const Tile& tile, const int* slots,
                            Cursor<STAGES>& stage) {
  await_tiles(&a.counters->groups[tile.group].narrow_tiles[tile.down], tile.narrow_tiles);
  pipeline.consumed[stage.index].wait(stage.parity ^ 1);
  with_adapter(tile.matrix(), [&](auto matrix) {
    copy_low_rank<matrix.VALUE>(a, tile, slots, shared_address(&pipeline.stages[stage.index]));
  });
  pipeline.gathered[stage.index].arrive_after_copies();
  stage.advance();
}

// One warpgroup, for the activations, all scales and the adapters.
inline void gather_rows(const Arguments& a, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) {
    const int* const slots = pipeline.slots[entry.index];
    if (tile.narrow())
      return with_adapter(tile.matrix(), [&](auto matrix) {
        gather_tile<Narrow>(a, pipeline, tile, slots, stage, [&](u32 target, int step) {
          copy_first_factor<decltype(matrix)::VALUE>(a, tile, target, step);
        });
      });
    with_format(tile.matrix(), [&](auto format) {
      gather_tile<typename decltype(format)::Type>(a, pipeline, tile, slots, stage, [](u32, int) {});
    });
    if (tile.adapted()) gather_low_rank(a, pipeline, tile, slots, stage);
  });
  commit_copies();
  await_copies<0>();
}

// One thread. The tensor cores see gathered rows only after a fence, which the consumers have no time for.
inline void fence_gathered_rows(Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE>) {
    const int steps = stages_taken(tile);
    for (int step = 0; step < steps; step++, stage.advance()) {
      pipeline.gathered[stage.index].wait(stage.parity);
      fence_async_proxy();
      pipeline.loaded[stage.index].arrive();
    }
  });
}
