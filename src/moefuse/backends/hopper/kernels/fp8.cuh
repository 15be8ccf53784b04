// Tiles on the FP8 tensor cores. Here tokens take wgmma's 64-row side: a thread then has two tokens, and so two
// activation scales in each step, where the other way round it would read dozens from shared memory.
#pragma once
#include "activations.cuh"
#include "products.cuh"

// `Sums` is [token / 64][4 * (column / 8) + 2 * half + column % 2], for the tokens of `own_token` and those of the
// consumer's 128 weight rows, or columns, with column % 8 / 2 == lane % 4.
inline int own_token(int block, int half) { return own_line(0, block, half); }

// The scales of one block of 64 tokens in a stage.
template <class Format> struct Fp8Scales {
  float of_columns[2], of_tokens[2];  // [column / 64], [half]

  Fp8Scales(const Stage& stage, int block, int consumer) {
    const auto at = [&](int start, int index) { return reinterpret_cast<const float*>(stage.bytes + start)[index]; };
#pragma unroll
    for (int i = 0; i < 2; i++) {
      of_columns[i] = Format::BLOCKS ? at(Layout<Format>::BLOCK_SCALES, 2 * consumer + i) : 1;
      of_tokens[i] = at(Layout<Format>::TOKEN_SCALES, own_token(block, i));
    }
  }
};

// The tensor cores' FP8 sums are short of bits, and each step has scales of its own. So a step is summed apart, and
// added in float32 while the other consumer's products run. That leaves no time for anything else: the next scales,
// the look at the next stage, the release of this one and the loop's own jump all come while its own products run.
template <class Format, int BLOCKS>
__forceinline__ void multiply_fp8(Sums& sums, int steps, Pipeline& pipeline, Cursor<STAGES>& stage, int consumer) {
  using L = Layout<Format>;
  const auto operand = [&](int offset) {
    return operand_at(shared_address(pipeline.stages) + offset) + u32(stage.index) * u32(sizeof(Stage) / 16);
  };
  u64 tokens = operand(L::tokens(0)), weights = operand(L::weights(0, 2 * consumer));
  float products[64] OVERWRITTEN;
  const auto start_products = [&](int block) INLINED_LAMBDA {
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; k++)
      WgmmaFp8<128>::run(products, tokens + block * 64 * LINE_BYTES / 16 + 2 * k, weights + 2 * k, k > 0);
    commit_products();
  };
  pipeline.loaded[stage.index].wait(stage.parity);
  start_products(0);
  Fp8Scales<Format> next = {pipeline.stages[stage.index], 0, consumer};
#pragma unroll 1
  for (int steps_left = steps - 1;; steps_left--) {
    const int current = stage.index;
    bool ready = true;
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      float factors[2][2];
#pragma unroll
      for (int i = 0; i < 4; i++) factors[i / 2][i % 2] = next.of_columns[i / 2] * next.of_tokens[i % 2];
      if (block == BLOCKS - 1) {
        stage.advance();
        tokens = operand(L::tokens(0)), weights = operand(L::weights(0, 2 * consumer));
        ready = __all_sync(WHOLE_WARP, pipeline.loaded[stage.index].has_passed(stage.parity) & steps_left > 0);
      }
      next = {pipeline.stages[stage.index], (block + 1) % BLOCKS, consumer};
      await_products<0>();
      pin(products);
#pragma unroll
      for (int i = 0; i < 64; i++) sums[block][i] = fmaf(products[i], factors[i / 32][i / 2 % 2], sums[block][i]);
      pin(sums[block]);
      if (__builtin_expect(!ready, false)) {
        release(pipeline, current);
        if (steps_left == 0) return;
        pipeline.loaded[stage.index].wait(stage.parity);
        next = {pipeline.stages[stage.index], 0, consumer};
      }
      start_products((block + 1) % BLOCKS);
    }
    if (ready) release(pipeline, current);
    __syncwarp();  // or the compiler takes the loop to diverge, and gives up its uniform registers
  }
}

// Each thread loads one column's factor and bias before the main loop, and shares them after it.
template <class Format> struct ColumnTerms {
  static constexpr bool BIASED = given<GateUpBias> || given<DownBias>, FACTORED = given<typename Format::Factor>;
  RowTerms<Format> own;

  ColumnTerms(const Arguments& a, const Tile& tile, int consumer) : own(a, tile, 128 * consumer + threadIdx.x % 128) {}

  void apply(Sums& sums, const Tile& tile, const Tables& tables, const int* slots, Pipeline& pipeline,
             int consumer) const {
    float2* const terms = pipeline.fp8.terms[consumer];
    if constexpr (BIASED || FACTORED)
      terms[threadIdx.x % 128] = {own.factor(),
                                  tile.down ? own.template bias<true>(tile) : own.template bias<false>(tile)};
    sync_threads(CONSUMER_BARRIER + consumer, 128);
    float weights[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = own_token(i / 2, i % 2);
      weights[i / 2][i % 2] =
          WEIGHT_ON_INPUT && !tile.down && !tile.shared() && token < tile.rows ? tables.weights[slots[token]] : 1;
    }
#pragma unroll
    for (int i = 0; i < 128; i++) {
      const int block = i % 2, index = i / 2;
      const float2 term = terms[index / 4 * 8 + lane_id() % 4 * 2 + index % 2];
      float& sum = sums[block][index];
      sum = sum * (FACTORED ? term.x : 1) * weights[block][index / 2 % 2];
      if constexpr (BIASED) sum += term.y;
    }
  }
};

// Each warp passes its 16 tokens through a buffer of its own, to store whole lines.
inline void store_parts(const Arguments& a, const Tile& tile, const int* slots, const Sums& sums, Pipeline& pipeline,
                        int consumer) {
  const int warp = threadIdx.x % 128 / 32, lane = lane_id();
  const char* const buffer = pipeline.outputs[consumer][warp / 2 % OUTPUT_BUFFERS][warp % 2];
#pragma unroll
  for (int round = 0; round < 4; round++) {
    const int block = round / 2, first = 64 * block + 16 * warp,
              column = tile.first_output(consumer) + round % 2 * 64 + lane % 8 * 8;
    if (first >= tile.rows) break;
    store_lines<Element>(shared_address(buffer), sums[block] + round % 2 * 32);
    __syncwarp();
    uint4 values[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      values[i] = *reinterpret_cast<const uint4*>(buffer + swizzled(4 * i + lane / 8, lane % 8));
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = first + 4 * i + lane / 8;
      const u32 row = tile.shared() ? tile.first_row + token : slots[token];
      if (token < tile.rows && column < HIDDEN)
        __stcs(reinterpret_cast<uint4*>((tile.shared() ? a.out : a.parts) + u64(row) * HIDDEN + column), values[i]);
    }
    __syncwarp();
  }
  sync_threads(CONSUMER_BARRIER + consumer, 128);  // the next tile may use the buffers in another way
}

// The activation, rounded to FP8 in groups of 128. With a gate, each consumer has half of a group.
template <class Format>
void store_requantized(const Arguments& a, const Tile& tile, Sums& sums, Pipeline& pipeline, int consumer) {
  constexpr int RESULTS = GATED ? 32 : 64;
  const int outputs = tile.outputs(), first = tile.first_output(consumer), quarter = lane_id() % 4;
  float most[2][2] = {};
#pragma unroll
  for (int block = 0; block < 2; block++) {
    if (own_token(block, 0) - lane_id() / 4 >= tile.rows) break;
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
      float& h = sums[block][i];
      h = GATED ? activate(h, sums[block][(i + 32) % 64]) : activate(h);
      if ((WIDTH | SHARED_WIDTH) % INPUT_GROUP == 0 || first + i / 4 * 8 < outputs)
        most[block][i / 2 % 2] = fmaxf(most[block][i / 2 % 2], fabsf(h));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      for (int bit = 1; bit < 4; bit *= 2)
        most[block][half] = fmaxf(most[block][half], __shfl_xor_sync(WHOLE_WARP, most[block][half], bit));
      if (GATED && quarter == 0) pipeline.fp8.most[consumer][own_token(block, half)] = most[block][half];
    }
  }
  if constexpr (GATED) sync_threads(JOINT_BARRIER, 256);

#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int block = i / 2, half = i % 2, token = own_token(block, half);
    if (token - lane_id() / 4 >= tile.rows) break;
    const Fp8Group group(GATED ? fmaxf(most[block][half], pipeline.fp8.most[1 - consumer][token]) : most[block][half]);
    char* const row = reinterpret_cast<char*>(tile.shared() ? a.shared_h : a.h) +
                      u64(tile.first_row + token) * input_row_bytes<Format>(outputs);
#pragma unroll
    for (int run = 0; run < RESULTS / 32; run++) {
      const float* h = sums[block] + 32 * run + 2 * half;
      const auto four = [&](int j) { return group.round<false>(h[8 * j], h[8 * j + 1], h[8 * j + 4], h[8 * j + 5]); };
      const uint4 v = transposed_in_fours({four(0), four(1), four(2), four(3)});
      const int column = first + 64 * run + 16 * quarter;
      if (token < tile.rows && column < outputs) __stcg(reinterpret_cast<uint4*>(row + column), halves_sorted(v));
    }
    if (token < tile.rows && quarter == 0 && first % INPUT_GROUP == 0) group.store_scale(row, outputs, first);
  }
  sync_threads(GATED ? JOINT_BARRIER : CONSUMER_BARRIER + consumer, GATED ? 256 : 128);
}
