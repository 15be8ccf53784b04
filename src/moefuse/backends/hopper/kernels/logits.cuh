// The first launch of a call: it zeroes the counters and, if there is a router, computes partial logits.
// It also copies x, where a format needs it in another form.
#pragma once
#include "inputs.cuh"
#include "wgmma.cuh"

inline const Element* router_row(const Arguments& a, int logit) {
  return logit < EXPERTS ? a.router + i64(logit) * HIDDEN : reinterpret_cast<const Element*>(a.shared_gate);
}

inline void store_partial(const Arguments& a, int token, int split, int logit, float value) {
  if (token < a.tokens && logit < LOGITS) a.partial_logits[(i64(token) * a.splits + split) * LOGITS + logit] = value;
}

#if !ROUTES

extern "C" __global__ void clear(const __grid_constant__ Arguments a) {
  await_inputs();
  clear_counters(a);
  copy_tokens(a, blockIdx.x);
}

#elif FEW_TOKENS

// A block of 8 warps takes 16 tokens, 8 logits and one split of the hidden size. Latency is all that counts, so
// operands go straight from memory to registers, all at once. Its registers and the experts kernel's share an SM.
extern "C" __global__ void __maxnreg__(STREAMS ? 64 : 96) few_logits(const __grid_constant__ Arguments a) {
  constexpr int PARTS = 8, STEPS = ceil_div(HIDDEN, 32 * PARTS * FEW_SPLITS), BATCH = lesser(STEPS, 7);
  __shared__ float of_warp[PARTS][128];
  const int warp = warp_id(), lane = lane_id(), row = lane / 4, logit = blockIdx.x * 8 + row;
  await_inputs();
  if (const int extra = blockIdx.x - ceil_div(LOGITS, 8); COPIES && extra >= 0)
    return copy_tokens(a, extra * FEW_SPLITS + blockIdx.y);

  float sums[4] = {};
  for (int done = 0; done < STEPS; done += BATCH) {
    uint4 weights[BATCH], low[BATCH], high[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int k = ((blockIdx.y * STEPS + done + i) * PARTS + warp) * 32 + lane % 4 * 8;
      const auto piece = [&](const Element* start, bool exists) {
        return exists && done + i < STEPS && k < HIDDEN ? __ldcg(reinterpret_cast<const uint4*>(start + k)) : uint4{};
      };
      weights[i] = piece(router_row(a, logit), logit < LOGITS);
      low[i] = piece(a.x + row * HIDDEN, row < a.tokens);
      high[i] = piece(a.x + (row + 8) * HIDDEN, !STREAMS && row + 8 < a.tokens);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) warp_product<Element>(sums, low[i], high[i], weights[i]);
  }
  for (int i = 0; i < 4; i++) of_warp[warp][i / 2 * 64 + 2 * lane + i % 2] = sums[i];
  clear_counters(a);
  __syncthreads();
  if (threadIdx.x < 128) {
    float total = 0;
    for (int other = 0; other < PARTS; other++) total += of_warp[other][threadIdx.x];
    store_partial(a, threadIdx.x / 8, blockIdx.y, blockIdx.x * 8 + threadIdx.x % 8, total);
  }
}

#else

// Two warpgroups take 128 logits, 128 tokens and one split of the hidden size. They leave registers for `select`.
extern "C" __global__ void __maxnreg__(128) logits(const __grid_constant__ Arguments a) {
  constexpr int SIDE = 128, OPERAND_BYTES = SIDE * LINE_BYTES, RING = LOGITS_SHARED_BYTES / (2 * OPERAND_BYTES);
  constexpr int AHEAD = RING - 2;  // one stage is being multiplied, and the one before it may still be
  extern __shared__ __align__(1024) char memory[];
  const int first_logit = blockIdx.x * SIDE, first_token = blockIdx.y * SIDE, warp = warp_id(), lane = lane_id();
  const int steps =
      COPIES ? 2 * ceil_div(ceil_div(HIDDEN, 2 * LINE), a.splits) : ceil_div(ceil_div(HIDDEN, LINE), a.splits);
  const auto stage = [&](int step) { return shared_address(memory) + step % RING * 2 * OPERAND_BYTES; };

  const auto load = [&](int step) {
    const int piece = threadIdx.x % 8, k = (blockIdx.z * steps + step) * LINE + piece * 8;
#pragma unroll
    for (int i = 0; i < SIDE / 32; i++) {
      const int line = 32 * i + threadIdx.x / 8, logit = first_logit + line, token = first_token + line;
      const u32 target = stage(step) + swizzled(line, piece);
      if (step < steps && logit < LOGITS) copy_16(target, router_row(a, logit) + k, k < HIDDEN);
      if (step < steps && token < a.tokens) copy_16(target + OPERAND_BYTES, a.x + i64(token) * HIDDEN + k, k < HIDDEN);
    }
    commit_copies();
  };

  // Two steps hold a group of each token's activations.
  const auto copy_group = [&](int first_step) {
    const int piece = threadIdx.x % 16, column = (blockIdx.z * steps + first_step) * LINE + piece * 8;
    const char* lines = memory + (first_step + piece / 8) % RING * 2 * OPERAND_BYTES + OPERAND_BYTES;
#pragma unroll
    for (int i = 0; i < SIDE / 16; i++) {
      const int line = 16 * i + threadIdx.x / 16;
      store_copies(a, first_token + line, column, *reinterpret_cast<const uint4*>(lines + swizzled(line, piece % 8)));
    }
  };

  await_inputs();
  for (int step = 0; step < AHEAD; step++) load(step);
  clear_counters(a);
  float sums[SIDE / 2] OVERWRITTEN;
  for (int step = 0; step < steps; step++) {
    await_copies<AHEAD - 1>();
    fence_async_proxy();
    __syncthreads();
    const u64 weights = operand_at(stage(step) + warp / 4 * 64 * LINE_BYTES);
    const u64 tokens = operand_at(stage(step) + OPERAND_BYTES);
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; k++) Wgmma<SIDE>::run<false>(sums, weights + 2 * k, tokens + 2 * k, step + k > 0);
    commit_products();
    load(step + AHEAD);
    if (COPIES && step % 2 == 1 && step / 2 % gridDim.x == blockIdx.x) copy_group(step - 1);
    await_products<1>();
  }
  await_products<0>();
  pin(sums);
#pragma unroll
  for (int i = 0; i < SIDE / 2; i++) {
    const int token = first_token + i / 4 * 8 + lane % 4 * 2 + i % 2;
    store_partial(a, token, blockIdx.z, first_logit + 16 * warp + i / 2 % 2 * 8 + lane / 4, sums[i]);
  }
}

#endif
