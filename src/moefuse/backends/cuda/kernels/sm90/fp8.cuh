// The main loop and epilogues for FP8 MMA. Here tokens are wgmma's M dimension, so a thread has two tokens and needs
// two activation scales in each K step. The other way round it would read dozens from shared memory.
#include "common/activations.cuh"
#include "sm90/mma.cuh"

// `Accumulators` is indexed [token / 64][4 * (column / 8) + 2 * half + column % 2]. A thread holds the tokens of
// `own_token`, and those of the consumer's 128 weight rows, or columns, with column % 8 / 2 == lane % 4.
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

// FP8 wgmma accumulates at reduced precision, and each K step has its own scales. So each step is accumulated apart,
// then scaled and promoted to float32 while the other consumer's wgmma runs. That leaves no time for anything else: the
// next scales, the next full barrier's test, this stage's release and the loop's branch all overlap its own wgmma.
template <class Format, int BLOCKS>
__forceinline__ void multiply_fp8(Accumulators& acc, int steps, Pipeline& pipeline, Cursor<STAGES>& stage,
                                  int consumer) {
  using L = Layout<Format>;
  const auto operand = [&](int offset) {
    return smem_descriptor(shared_address(pipeline.stages) + offset) + u32(stage.index) * u32(sizeof(Stage) / 16);
  };
  u64 tokens = operand(L::tokens(0)), weights = operand(L::weights(0, 2 * consumer));
  float partial[64] OVERWRITTEN;
  const auto issue_wgmma = [&](int block) INLINED_LAMBDA {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++)
      WgmmaFp8<128>::run(partial, tokens + block * 64 * LINE_BYTES / 16 + 2 * k, weights + 2 * k, k > 0);
    wgmma_commit();
  };
  pipeline.full[stage.index].wait(stage.parity);
  issue_wgmma(0);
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
        ready = __all_sync(WHOLE_WARP, pipeline.full[stage.index].test_wait(stage.parity) & steps_left > 0);
      }
      next = {pipeline.stages[stage.index], (block + 1) % BLOCKS, consumer};
      wgmma_wait<0>();
      fence_operand(partial);
#pragma unroll
      for (int i = 0; i < 64; i++) acc[block][i] = fmaf(partial[i], factors[i / 32][i / 2 % 2], acc[block][i]);
      fence_operand(acc[block]);
      if (__builtin_expect(!ready, false)) {
        release(pipeline, current);
        if (steps_left == 0) return;
        pipeline.full[stage.index].wait(stage.parity);
        next = {pipeline.stages[stage.index], 0, consumer};
      }
      issue_wgmma((block + 1) % BLOCKS);
    }
    if (ready) release(pipeline, current);
    __syncwarp();  // Otherwise the compiler assumes divergence, and gives up its uniform registers.
  }
}

// Each thread loads one column's scale and bias before the main loop, and shares them after it.
template <class Format> struct ColumnTerms {
  static constexpr bool BIASED = given<GateUpBias> || given<DownBias>, FACTORED = given<typename Format::Factor>;
  RowTerms<Format> own;

  ColumnTerms(const Arguments& a, const Tile& tile, int consumer) : own(a, tile, 128 * consumer + threadIdx.x % 128) {}

  void apply(Accumulators& acc, const Tile& tile, const Tables& tables, const int* slots, Pipeline& pipeline,
             int consumer) const {
    float2* const terms = pipeline.fp8.terms[consumer];
    if constexpr (BIASED || FACTORED)
      terms[threadIdx.x % 128] = {own.factor(),
                                  tile.down ? own.template bias<true>(tile) : own.template bias<false>(tile)};
    bar_sync(CONSUMER_BARRIER + consumer, 128);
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
      float& sum = acc[block][index];
      sum = sum * (FACTORED ? term.x : 1) * weights[block][index / 2 % 2];
      if constexpr (BIASED) sum += term.y;
    }
  }
};

// Each warp stages its 16 tokens in a buffer of its own, so that its stores are whole 128-byte lines.
inline void store_parts(const Arguments& a, const Tile& tile, const int* slots, const Accumulators& acc,
                        Pipeline& pipeline, int consumer) {
  const int warp = threadIdx.x % 128 / 32, lane = lane_id();
  const char* const buffer = pipeline.outputs[consumer][warp / 2 % OUTPUT_BUFFERS][warp % 2];
#pragma unroll
  for (int round = 0; round < 4; round++) {
    const int block = round / 2, first = 64 * block + 16 * warp,
              column = tile.first_output(consumer) + round % 2 * 64 + lane % 8 * 8;
    if (first >= tile.rows) break;
    store_lines<Element>(shared_address(buffer), acc[block] + round % 2 * 32);
    __syncwarp();
    uint4 values[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      values[i] = *reinterpret_cast<const uint4*>(buffer + swizzled(4 * i + lane / 8, lane % 8));
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = first + 4 * i + lane / 8;
      const u32 row = tile.shared() ? tile.first_row + token : slots[token];
      if (token < tile.rows && column < HIDDEN) store_part(a, tile.shared(), tile.first_row, row, column, values[i]);
    }
    __syncwarp();
  }
  bar_sync(CONSUMER_BARRIER + consumer, 128);  // The next tile may divide the buffers in another way.
}

// Applies the activation and quantizes it to FP8 in groups of 128. If gated, each consumer has half of a group.
template <class Format>
void store_requantized(const Arguments& a, const Tile& tile, Accumulators& acc, Pipeline& pipeline, int consumer) {
  constexpr int RESULTS = GATED ? 32 : 64;
  const int outputs = tile.outputs(), first = tile.first_output(consumer), quarter = lane_id() % 4;
  float amax[2][2] = {};
#pragma unroll
  for (int block = 0; block < 2; block++) {
    if (own_token(block, 0) - lane_id() / 4 >= tile.rows) break;
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
      float& h = acc[block][i];
      h = GATED ? activate(h, acc[block][(i + 32) % 64]) : activate(h);
      if ((WIDTH | SHARED_WIDTH) % INPUT_GROUP == 0 || first + i / 4 * 8 < outputs)
        amax[block][i / 2 % 2] = fmaxf(amax[block][i / 2 % 2], fabsf(h));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      for (int bit = 1; bit < 4; bit *= 2)
        amax[block][half] = fmaxf(amax[block][half], __shfl_xor_sync(WHOLE_WARP, amax[block][half], bit));
      if (GATED && quarter == 0) pipeline.fp8.amax[consumer][own_token(block, half)] = amax[block][half];
    }
  }
  if constexpr (GATED) bar_sync(JOINT_BARRIER, 256);

#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int block = i / 2, half = i % 2, token = own_token(block, half);
    if (token - lane_id() / 4 >= tile.rows) break;
    const Fp8Group group(GATED ? fmaxf(amax[block][half], pipeline.fp8.amax[1 - consumer][token]) : amax[block][half]);
    char* const row = reinterpret_cast<char*>(tile.shared() ? a.shared_h : a.h) +
                      u64(tile.first_row + token) * input_row_bytes<Format>(outputs);
#pragma unroll
    for (int run = 0; run < RESULTS / 32; run++) {
      const float* h = acc[block] + 32 * run + 2 * half;
      const auto four = [&](int j) { return group.round<false>(h[8 * j], h[8 * j + 1], h[8 * j + 4], h[8 * j + 5]); };
      const uint4 v = transposed_in_fours({four(0), four(1), four(2), four(3)});
      const int column = first + 64 * run + 16 * quarter;
      if (token < tile.rows && column < outputs) __stcg(reinterpret_cast<uint4*>(row + column), halves_sorted(v));
    }
    if (token < tile.rows && quarter == 0 && first % INPUT_GROUP == 0) group.store_scale(row, outputs, first);
  }
  bar_sync(GATED ? JOINT_BARRIER : CONSUMER_BARRIER + consumer, GATED ? 256 : 128);
}
