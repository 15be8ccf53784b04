// LoRA in the persistent kernel. A shrink tile multiplies its rows by `a` while the GEMM's other tiles run. Each of
// those then takes one more K step, the expand: the shrink's output times `b`. Both factors are dense and of type
// Element. Their rank is a multiple of 16, and at most 64 (one line).
#include "common/fragments.cuh"

// Neighbouring operand rows lie 4 lines apart, so that a quarter warp's 16-byte loads have no bank conflict.
inline int spread_line(int row) { return row / 8 * 8 + row % 2 * 4 + row % 8 / 2; }

template <Matrix MATRIX> Element* shrunk_at(const Arguments& a, const Tile& tile, const int* slots, int line) {
  return a.loras[MATRIX == DOWN].shrunk + i64(DGRAD ? tile.first_row + line : slots[line]) * rank_of(MATRIX);
}

// The gather warpgroup loads one K step of `a` for a shrink tile.
template <Matrix MATRIX> void load_lora_a(const Arguments& a, const Tile& tile, u32 stage, int step) {
  using L = Layout<LoraShrink>;
  constexpr int RANK = rank_of(MATRIX), K = k_of(MATRIX);
  const Element* const factor = static_cast<const Element*>(a.loras[MATRIX == DOWN].a) + i64(tile.expert) * RANK * K;
#pragma unroll
  for (int i = 0; i < L::LINES * RANK / 16; i++) {
    const int line = i % L::LINES, row = i / L::LINES * 16 + threadIdx.x % 128 / 8, vec = threadIdx.x % 8;
    const int k = step * L::BLOCK_K + line * LINE + 8 * vec;
    cp_async_16(stage + L::weights(line, 0) + swizzled(spread_line(row), vec), factor + row * K + k, k < K);
  }
}

// The gather warpgroup loads `b` and the shrink's output for a tile's expand step.
template <Matrix MATRIX> void load_lora_b(const Arguments& a, const Tile& tile, const int* slots, u32 stage) {
  using L = Layout<Dense>;
  constexpr u32 VECS = rank_of(MATRIX) / 8;
  const uint4* const factor =
      static_cast<const uint4*>(a.loras[MATRIX == DOWN].b) + i64(tile.expert) * rows_of(MATRIX) * VECS;
#pragma unroll 1
  for (u32 i = threadIdx.x % 128; i < TILE_WEIGHTS * VECS; i += 128) {
    const u32 line = i / VECS, vec = i % VECS, place = stage + swizzled(line, vec);
    u32 row = line;
    if constexpr (FormatOf<MATRIX>::TRANSPOSES) row = line / 128 * 128 + FormatOf<MATRIX>::column_of(line % 128);
    cp_async_16(place + L::weights(0, 0), add_offset(factor, tile.stored_row<MATRIX>(row) * VECS + vec), true);
    if (line < tile.rows) cp_async_16(place + L::tokens(0), shrunk_at<MATRIX>(a, tile, slots, line) + 8 * vec, true);
  }
}

// Each consumer warp takes blocks of 16 tokens, with mma.sync: a rank is too small for wgmma's M of 64.
template <Matrix MATRIX>
void consume_shrink_tile(const Arguments& a, Pipeline& pipeline, const Tile& tile, const int* slots, int consumer,
                         Cursor<STAGES>& stage) {
  using L = Layout<LoraShrink>;
  using Order = Either<MATRIX == DOWN, FormatOf<DOWN>, Dense>;  // The shrink reads x in its original order.
  constexpr int RANK = rank_of(MATRIX), BLOCKS = ceil_div(TILE_TOKENS, 64 * CONSUMERS);
  const int own = spread_line(lane_id() / 4), quarter = lane_id() % 4, warp = warp_id() % 4,
            rows = warp_uniform(tile.rows);
  const auto first_of = [&](int block) { return 64 * (CONSUMERS * block + consumer) + warp * 16; };
  float acc[BLOCKS][RANK / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < ceil_div(k_of(MATRIX), L::BLOCK_K); step++, stage.advance()) {
    pipeline.full[stage.index].wait(stage.parity);
#pragma unroll
    for (int i = 0; i < BLOCKS * 2 * L::LINES; i++) {
      const int block = i / (2 * L::LINES), line = i / 2 % L::LINES, first = first_of(block);
      if (first >= rows) break;
      const char* const vecs = pipeline.stages[stage.index].bytes + swizzled(own, i % 2 * 4 + quarter);
      const auto read = [&](int start, int row) {
        return *reinterpret_cast<const uint4*>(vecs + start + row * LINE_BYTES);
      };
      const uint4 low = read(L::tokens(line), first), high = read(L::tokens(line), first + 8);
#pragma unroll
      for (int eight = 0; eight < RANK / 8; eight++)
        mma_sync<Element>(acc[block][eight], low, high, reordered_for<Order>(read(L::weights(line, 0), 8 * eight)));
    }
    release(pipeline, stage.index);
  }
  const float scale = a.lora_scales[MATRIX == DOWN];
#pragma unroll
  for (int i = 0; i < 2 * BLOCKS * RANK / 8; i++) {
    const int half = i % 2, block = i / 2 % BLOCKS, eight = i / 2 / BLOCKS, token = first_of(block) + 8 * half + own;
    const float* const pair = acc[block][eight] + 2 * half;
    if (token < rows)
      __stcg(reinterpret_cast<u32*>(shrunk_at<MATRIX>(a, tile, slots, token)) + 4 * eight + quarter,
             pack<Element>(scale * pair[0], scale * pair[1]));
  }
}

// With LoRA the per-row scales are applied before the expand and not in the epilogue, since it must not be scaled.
template <class Format> __forceinline__ void scale_rows(Accumulators& acc, const RowTerms<Format> (&terms)[4]) {
#pragma unroll
  for (int i = 0; i < TILE_TOKENS; i++) acc[i % 2][i / 2] *= terms[i % 2 * 2 + i / 4 % 2].factor();
}
