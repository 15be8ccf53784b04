// Adapters in tiles. A narrow tile multiplies its rows by `a`, while the GEMM's other tiles run. Each of those then
// takes one more step: the narrow tiles' results times `b`.
// Both factors are dense and of Element. Their rank is a multiple of 16, and at most a line.
#pragma once
#include "products.cuh"

// With neighbouring rows of an operand 4 lines apart, the 16-byte loads of a quarter warp meet in no bank.
inline int spread_line(int row) { return row / 8 * 8 + row % 2 * 4 + row % 8 / 2; }

template <Matrix MATRIX> Element* narrowed_at(const Arguments& a, const Tile& tile, const int* slots, int line) {
  return a.adapters[MATRIX == DOWN].narrowed + i64(ONE_GEMM ? tile.first_row + line : slots[line]) * rank_of(MATRIX);
}

// The gathering warpgroup, for a step of a narrow tile.
template <Matrix MATRIX> void copy_first_factor(const Arguments& a, const Tile& tile, u32 stage, int step) {
  using L = Layout<Narrow>;
  constexpr int RANK = rank_of(MATRIX), DEPTH = depth_of(MATRIX);
  const Element* const factor =
      static_cast<const Element*>(a.adapters[MATRIX == DOWN].a) + i64(tile.expert) * RANK * DEPTH;
#pragma unroll
  for (int i = 0; i < L::LINES * RANK / 16; i++) {
    const int line = i % L::LINES, row = i / L::LINES * 16 + threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
    const int k = step * L::DEPTH + line * LINE + 8 * piece;
    copy_16(stage + L::weights(line, 0) + swizzled(spread_line(row), piece), factor + row * DEPTH + k, k < DEPTH);
  }
}

// The gathering warpgroup, for the last step of an adapted tile.
template <Matrix MATRIX> void copy_low_rank(const Arguments& a, const Tile& tile, const int* slots, u32 stage) {
  using L = Layout<Dense>;
  constexpr u32 PIECES = rank_of(MATRIX) / 8;
  const uint4* const factor =
      static_cast<const uint4*>(a.adapters[MATRIX == DOWN].b) + i64(tile.expert) * rows_of(MATRIX) * PIECES;
#pragma unroll 1
  for (u32 i = threadIdx.x % 128; i < TILE_WEIGHTS * PIECES; i += 128) {
    const u32 line = i / PIECES, piece = i % PIECES, place = stage + swizzled(line, piece);
    copy_16(place + L::weights(0, 0), advanced(factor, tile.stored_row<MATRIX>(line) * PIECES + piece), true);
    if (line < tile.rows) copy_16(place + L::tokens(0), narrowed_at<MATRIX>(a, tile, slots, line) + 8 * piece, true);
  }
}

// Each consumer warp takes blocks of 16 tokens. A rank is too few rows for wgmma's 64.
template <Matrix MATRIX>
void consume_narrow_tile(const Arguments& a, Pipeline& pipeline, const Tile& tile, const int* slots, int consumer,
                         Cursor<STAGES>& stage) {
  using L = Layout<Narrow>;
  using Order = Either<MATRIX == DOWN, FormatOf<DOWN>, Dense>;  // x is read as it was given
  constexpr int RANK = rank_of(MATRIX), BLOCKS = ceil_div(TILE_TOKENS, 64 * CONSUMERS);
  const int own = spread_line(lane_id() / 4), quarter = lane_id() % 4, warp = warp_id() % 4, rows = agreed(tile.rows);
  const auto first_of = [&](int block) { return 64 * (CONSUMERS * block + consumer) + warp * 16; };
  float sums[BLOCKS][RANK / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < ceil_div(depth_of(MATRIX), L::DEPTH); step++, stage.advance()) {
    pipeline.loaded[stage.index].wait(stage.parity);
#pragma unroll
    for (int i = 0; i < BLOCKS * 2 * L::LINES; i++) {
      const int block = i / (2 * L::LINES), line = i / 2 % L::LINES, first = first_of(block);
      if (first >= rows) break;
      const char* const pieces = pipeline.stages[stage.index].bytes + swizzled(own, i % 2 * 4 + quarter);
      const auto read = [&](int start, int row) {
        return *reinterpret_cast<const uint4*>(pieces + start + row * LINE_BYTES);
      };
      const uint4 low = read(L::tokens(line), first), high = read(L::tokens(line), first + 8);
#pragma unroll
      for (int eight = 0; eight < RANK / 8; eight++)
        warp_product<Element>(sums[block][eight], low, high,
                              reordered_for<Order>(read(L::weights(line, 0), 8 * eight)));
    }
    release(pipeline, stage.index);
  }
  const float scale = a.adapter_scales[MATRIX == DOWN];
#pragma unroll
  for (int i = 0; i < 2 * BLOCKS * RANK / 8; i++) {
    const int half = i % 2, block = i / 2 % BLOCKS, eight = i / 2 / BLOCKS, token = first_of(block) + 8 * half + own;
    const float* const pair = sums[block][eight] + 2 * half;
    if (token < rows)
      __stcg(reinterpret_cast<u32*>(narrowed_at<MATRIX>(a, tile, slots, token)) + 4 * eight + quarter,
             pack<Element>(scale * pair[0], scale * pair[1]));
  }
}

// Where a layer has an adapter, all sums take their rows' factors here and not in the epilogue.
template <class Format>
__forceinline__ void add_low_rank(const Tile& tile, Sums& sums, const RowTerms<Format> (&terms)[4], Pipeline& pipeline,
                                  Cursor<STAGES>& stage, int consumer) {
#pragma unroll
  for (int i = 0; i < TILE_TOKENS; i++) sums[i % 2][i / 2] *= terms[i % 2 * 2 + i / 4 % 2].factor();
  if (!agreed(tile.adapted())) return;
  const int steps = agreed(rank_of(tile.matrix()) / 16);
  const u32 start = shared_address(&pipeline.stages[stage.index]);
  const u64 weights = operand_at(start + Layout<Dense>::weights(0, 2 * consumer)),
            tokens = operand_at(start + Layout<Dense>::tokens(0));
  pin(sums[0]), pin(sums[1]);
  pipeline.loaded[stage.index].wait(stage.parity);
#pragma unroll 1
  for (int k = 0; k < steps; k++) {
    begin_products();
#pragma unroll
    for (int block = 0; block < 2; block++)
      Wgmma<TILE_TOKENS>::run(sums[block], weights + block * Layout<Dense>::BOX_BYTES / 16 + 2 * k, tokens + 2 * k,
                              true);
    commit_products();
    await_products<0>();
  }
  pin(sums[0]), pin(sums[1]);
  release(pipeline, stage.index);
  stage.advance();
}
