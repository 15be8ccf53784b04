// The producer of activations. Weights load separately, so that those of a down tile arrive before its rows exist.
#include "common/lora.cuh"

// Loads the scales or zero points of one weight row for each consumer. Past the row's end they are zeros.
template <class ScaleTile> struct ScaleLoader {
  const char* rows[CONSUMERS];
  int row_bytes;

  ScaleLoader(const Arguments& a, const Tile& tile) {
    row_bytes = ceil_div(tile.size_k(), ScaleTile::GROUP) * sizeof(typename ScaleTile::Entry);
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++) rows[i] = ScaleTile::row_of(a, tile, 128 * i + threadIdx.x % 128);
  }
  void load(u32 target, int step) const {
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++) {
      const int first = ScaleTile::offset(step) - ScaleTile::skew(u64(rows[i]), step);
#pragma unroll
      for (int done = 0; done < ScaleTile::PITCH; done += ScaleTile::COPY_BYTES)
        cp_async<ScaleTile::COPY_BYTES>(target + (128 * i + threadIdx.x % 128) * ScaleTile::PITCH + done,
                                        rows[i] + first + done,
                                        min(max(row_bytes - first - done, 0), ScaleTile::COPY_BYTES));
    }
  }
};

// Loads those of a dgrad's K step, a row of K to a thread. Outside the matrix they are zeros.
template <class ScaleTile, int BLOCK_K>
void load_transposed_scales(const Arguments& a, const Tile& tile, u32 target, int step) {
  constexpr int ROW_BYTES = ceil_div(outputs_of(DGRAD_MATRIX), ScaleTile::GROUP) * sizeof(typename ScaleTile::Entry);
  const u32 column_tile = u32(tile.first_weight) / TILE_WEIGHTS;
#pragma unroll
  for (int i = 0; i < ceil_div(BLOCK_K, 128); i++) {
    const int own = 128 * i + threadIdx.x % 128, row = step * BLOCK_K + own;
    const char* const start = params_at<DGRAD_MATRIX, ScaleTile::OF>(a, tile.expert, min(row, k_of(DGRAD_MATRIX) - 1));
    const int first = ScaleTile::offset(column_tile) - ScaleTile::skew(u64(start), column_tile);
#pragma unroll
    for (int done = 0; done < ScaleTile::PITCH; done += ScaleTile::COPY_BYTES) {
      const int valid = row < k_of(DGRAD_MATRIX) ? min(max(ROW_BYTES - first - done, 0), ScaleTile::COPY_BYTES) : 0;
      if (own < BLOCK_K)
        cp_async<ScaleTile::COPY_BYTES>(target + own * ScaleTile::PITCH + done, start + first + done, valid);
    }
  }
}

inline void await_tiles(const int* done, int count) {
  if (threadIdx.x % 128 == 0) await_count(done, count);
  bar_sync(GATHER_BARRIER, 128);
}

// Eight threads copy a line. Lines past the tile's rows keep stale data, whose results nobody reads.
template <class Format, class Copy>
void gather_tile(const Arguments& a, Pipeline& pipeline, const Tile& tile, const int* slots, Cursor<STAGES>& stage,
                 Copy copy_more) {
  using L = Layout<Format>;
  constexpr int PASSES = TILE_TOKENS / 16;
  constexpr bool WHOLE_STEPS = (HIDDEN | WIDTH | SHARED_WIDTH) % L::BLOCK_K == 0;
  const int thread = threadIdx.x % 128, first_line = thread / 8, vec = thread % 8;
  const int vecs = tile.size_k() / (Format::FP8_INPUT ? 16 : 8), steps = tile.steps<Format>();
  const uint4* input = static_cast<const uint4*>(!tile.down ? tokens_for<Format>(a) : tile.shared() ? a.shared_h : a.h);
  const auto start_of = [&](int line) {
    const u32 row = !tile.down && !tile.shared() ? u32(slots[line]) / TOP_K : tile.first_row + line;
    return row * (input_row_bytes<Format>(tile.size_k()) / 16);
  };
  u32 starts[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) starts[pass] = start_of(first_line + 16 * pass) + vec;
  const u32 scales_start = start_of(min(thread, TILE_TOKENS - 1)) + whole_lines(tile.size_k()) / 16;
  const auto* token_scales = reinterpret_cast<const float*>(add_offset(input, scales_start));
  const auto* block_scales = reinterpret_cast<const float*>(tile.params_at<Format, SCALE_PARAM>(a, thread % 4 * 64));
  const ScaleLoader<typename L::Scales> scales(a, tile);
  const ScaleLoader<typename L::Zeros> zeros(a, tile);
  if (tile.awaited) await_tiles(&a.counters->groups[tile.group].up_tiles, tile.awaited);
#pragma unroll 1
  for (int step = 0; step < steps; step++, stage.advance()) {
    const u32 target = shared_address(&pipeline.stages[stage.index]);
    pipeline.empty[stage.index].wait(stage.parity ^ 1);
    copy_more(target, step);
    const uint4* const at_step = add_offset(input, 8 * L::LINES * step);
    if constexpr (Format::TRANSPOSES) {
      load_transposed_scales<typename L::Scales, L::BLOCK_K>(a, tile, target + L::SCALES, step);
      load_transposed_scales<typename L::Zeros, L::BLOCK_K>(a, tile, target + L::ZEROS, step);
    } else {
      scales.load(target + L::SCALES, step);
      zeros.load(target + L::ZEROS, step);
      if (Format::BLOCKS && thread < 4)
        cp_async<4>(target + L::BLOCK_SCALES + 4 * thread, add_offset(block_scales, step), 4);
      if (Format::FP8_INPUT && thread < tile.rows)
        cp_async<4>(target + L::TOKEN_SCALES + 4 * thread, add_offset(token_scales, step), 4);
    }
#pragma unroll
    for (int line = 0; line < L::LINES; line++) {
      const bool inside = WHOLE_STEPS || 8 * (step * L::LINES + line) + vec < vecs;
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++)
        if (16 * pass < tile.rows - first_line)
          cp_async_16(target + L::tokens(line) + swizzled(first_line, vec) + 16 * pass * LINE_BYTES,
                      add_offset(at_step, starts[pass]) + 8 * line, inside);
    }
    pipeline.after_gather(stage.index).cp_async_arrive();
  }
}

inline void gather_lora_expand(const Arguments& a, Pipeline& pipeline, const Tile& tile, const int* slots,
                               Cursor<STAGES>& stage) {
  await_tiles(&a.counters->groups[tile.group].shrink_tiles[tile.down], tile.shrink_tiles);
  pipeline.empty[stage.index].wait(stage.parity ^ 1);
  with_lora(tile.matrix(), [&](auto matrix) {
    load_lora_b<matrix.VALUE>(a, tile, slots, shared_address(&pipeline.stages[stage.index]));
  });
  pipeline.after_gather(stage.index).cp_async_arrive();
  stage.advance();
}

// One warpgroup loads the activations, all scales and the LoRA factors, by cp.async.
inline void gather_rows(const Arguments& a, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) {
    const int* const slots = pipeline.slots[entry.index];
    if (tile.shrinks())
      return with_lora(tile.matrix(), [&](auto matrix) {
        gather_tile<LoraShrink>(a, pipeline, tile, slots, stage, [&](u32 target, int step) {
          load_lora_a<decltype(matrix)::VALUE>(a, tile, target, step);
        });
      });
    with_format(tile.matrix(), [&](auto format) {
      gather_tile<typename decltype(format)::Type>(a, pipeline, tile, slots, stage, [](u32, int) {});
    });
    if (tile.expands()) gather_lora_expand(a, pipeline, tile, slots, stage);
  });
  cp_async_commit();
  cp_async_wait<0>();
}

// For the LoRA steps, which load no weights: their factors come with the activations.
inline void pass_stages(Pipeline& pipeline, Cursor<STAGES>& stage, int count) {
  for (int step = 0; step < count; step++, stage.advance()) {
    pipeline.empty[stage.index].wait(stage.parity ^ 1);
    pipeline.full[stage.index].arrive();
  }
}
