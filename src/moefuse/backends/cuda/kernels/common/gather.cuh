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
  // Counting the bytes that are left takes a dozen instructions for each copy, so only a row's last steps do it.
  void load(u32 target, int step) const {
    if (ScaleTile::offset(step) + ScaleTile::PITCH <= row_bytes) copy<true>(target, step);
    else copy<false>(target, step);
  }
  template <bool WITHIN_ROW> void copy(u32 target, int step) const {
    constexpr int BYTES = ScaleTile::COPY_BYTES;
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++) {
      const u64 wanted = u64(rows[i]) + u32(ScaleTile::offset(step)),
                start = ScaleTile::ALIGNMENT < 4 ? wanted & ~3ull : wanted;
      const int left = row_bytes - ScaleTile::offset(step) + int(wanted - start);
#pragma unroll
      for (int done = 0; done < ScaleTile::PITCH; done += BYTES)
        cp_async<BYTES>(target + (128 * i + threadIdx.x % 128) * ScaleTile::PITCH + done,
                        reinterpret_cast<const char*>(start) + done,
                        WITHIN_ROW ? BYTES : min(max(left - done, 0), BYTES));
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

// Loads a K step of GGUF's blocks, whose rows TMA cannot address. Half of the threads take each block of 64 rows.
// Past a matrix's edges they load zeros.
template <Matrix MATRIX> struct GgufLoader {
  using Format = FormatOf<MATRIX>;
  using L = Layout<Format>;
  static constexpr bool PAIRED = GATED && MATRIX % 3 == 0;
  static constexpr int STRIDE = 2 * run_stride(MATRIX), CONSUMER_ROWS = PAIRED ? 64 : 128;
  const char* rows;
  int rows_left;

  GgufLoader(const Arguments& a, const Tile& tile)
      : rows(tile.block_at<MATRIX>(a, 0, threadIdx.x / 64 % 2)),
        rows_left(outputs_of(MATRIX) - tile.first_row_of(0, threadIdx.x / 64 % 2)) {}

  // Copies the vectors from FIRST of each span from SPAN, a power of two of them at a time. A thread's rows are a
  // multiple of 8 apart, and so have the same skew.
  template <int SPAN = 0, int FIRST = 0> __forceinline__ void load(u32 target, u32 step) const {
    constexpr int LEFT = L::vecs(SPAN) - FIRST, LANES = LEFT >= 8 ? 8 : LEFT >= 4 ? 4 : LEFT >= 2 ? 2 : LEFT;
    if constexpr (LANES > 0) {
      constexpr bool WHOLE_ROWS = outputs_of(MATRIX) % (CONSUMERS * CONSUMER_ROWS) == 0;
      constexpr bool WHOLE_VECS = L::alignment(SPAN) == 16 && L::bytes(SPAN) % 16 == 0;
      const u32 row = threadIdx.x % 64 / LANES, vec = FIRST + threadIdx.x % LANES;
      const int first = L::offset(SPAN, step) - L::skew(SPAN, u64(rows) + row * STRIDE, step) + 16 * vec;
      const int valid = WHOLE_VECS ? 16 : min(max(row_bytes<MATRIX>() - first, 0), 16);
      const char* const source = rows + (int(row * STRIDE) + first);
      const u32 own = target + (threadIdx.x & 64 | row) * L::PITCH + L::place(SPAN) + 16 * vec;
#pragma unroll
      for (int i = 0; i < CONSUMERS * LANES; i++) {
        const int consumer = i / LANES, pass = i % LANES * (64 / LANES), further = consumer * CONSUMER_ROWS + pass;
        cp_async<16>(own + (128 * consumer + pass) * L::PITCH, source + i64(further) * STRIDE,
                     WHOLE_ROWS || int(row) + further < rows_left ? valid : 0);
      }
      load<SPAN, FIRST + LANES>(target, step);
    } else if constexpr (SPAN < 2) load<SPAN + 1>(target, step);
  }
};

// Loads W4A8's scales of the weight rows and of the tokens, which only a tile's first and last K steps read.
template <class Format, class Start>
void load_row_scales(const Arguments& a, const Tile& tile, u32 target, const uint4* input, Start start_of) {
  using L = Layout<Format>;
  with_matrix<matrices_in<Format>()>(tile.matrix(), [&](auto chosen) {
    constexpr Matrix MATRIX = decltype(chosen)::VALUE;
#pragma unroll 1
    for (int line = threadIdx.x % 128; line < greater(TILE_WEIGHTS, TILE_TOKENS); line += 128) {
      const u32 row = row_scales_index<MATRIX>(max(tile.expert, 0), tile.stored_row<MATRIX>(line));
      if (line < TILE_WEIGHTS) cp_async<8>(target + L::ROW_SCALES + 8 * line, add_offset(a.row_scales, 2 * row), 8);
      if (line < tile.rows)
        cp_async<4>(target + L::TOKEN_SCALES + 4 * line,
                    add_offset(input, start_of(line) + whole_lines(k_of(MATRIX)) / 16), 4);
    }
  });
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
  constexpr bool WHOLE_STEPS = Format::FOLDED || (HIDDEN | WIDTH | SHARED_WIDTH) % L::BLOCK_K == 0;
  const int thread = threadIdx.x % 128, first_line = thread / 8, vec = thread % 8, rows = warp_uniform(tile.rows);
  const int vecs = tile.size_k() / (FORM<Format> ? 8 : 16), steps = tile.steps<Format>();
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
    } else if constexpr (!Format::GGUF) {
      scales.load(target + L::SCALES, step);
      zeros.load(target + L::ZEROS, step);
      if (Format::BLOCKS && thread < 4)
        cp_async<4>(target + L::BLOCK_SCALES + 4 * thread, add_offset(block_scales, step), 4);
      if (Format::FP8_INPUT && thread < tile.rows)
        cp_async<4>(target + L::TOKEN_SCALES + 4 * thread, add_offset(token_scales, step), 4);
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      // The consumers of dequantized weights need the issue slots of the passes that copy nothing.
      if (Format::DEQUANTIZED && pass > 0 && pass % 2 == 0 && 16 * pass >= rows) break;
      const uint4* const source = add_offset(at_step, starts[pass]);
#pragma unroll
      for (int line = 0; line < L::LINES; line++)
        if (16 * pass < tile.rows - first_line)
          cp_async_16(target + L::tokens(line) + swizzled(first_line, vec) + 16 * pass * LINE_BYTES, source + 8 * line,
                      WHOLE_STEPS || 8 * (step * L::LINES + line) + vec < vecs);
    }
    if constexpr (Format::FOLDED)
      if (step == 0 || step == steps - 1) load_row_scales<Format>(a, tile, target, input, start_of);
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

// One warpgroup loads the activations, all scales, the LoRA factors and GGUF's blocks, by cp.async.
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
      using Format = typename decltype(format)::Type;
      if constexpr (!Format::GGUF) gather_tile<Format>(a, pipeline, tile, slots, stage, [](u32, int) {});
      else
        with_matrix<matrices_in<Format>()>(tile.matrix(), [&](auto matrix) {
          const GgufLoader<decltype(matrix)::VALUE> weights(a, tile);
          gather_tile<Format>(a, pipeline, tile, slots, stage,
                              [&](u32 target, int step) { weights.load(target, step); });
        });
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
// The same for a whole tile whose weights come with the activations. One thread `leads`, and asks for the next tile.
template <class Format> void pass_tile(Pipeline& pipeline, const Tile& tile, Cursor<STAGES>& stage, bool leads) {
  const int steps = tile.steps<Format>(), last = min(steps, LEAD_STEPS);
  pass_stages(pipeline, stage, steps - last);
  if (leads) pipeline.wants_tile.arrive();
  pass_stages(pipeline, stage, last);
}
