// The router's split-K logits for many tokens, on wgmma.
#include "common/logits.cuh"
#include "sm90/ptx.cuh"

// Two warpgroups take 128 logits, 128 tokens and one split of K. They leave registers for `select`.
extern "C" __global__ void __maxnreg__(SPLITS_ROUTER ? 224 : 128) logits(const __grid_constant__ Arguments a) {
  constexpr int TILE = 128, OPERAND_BYTES = TILE * LINE_BYTES, RING = LOGITS_SHARED_BYTES / (2 * OPERAND_BYTES);
  constexpr int AHEAD = RING - 2;  // The wgmma of this stage and of the one before may be in flight.
  extern __shared__ __align__(1024) char memory[];
  const int first_logit = blockIdx.x * TILE, first_token = blockIdx.y * TILE, warp = warp_id(), lane = lane_id();
  const int steps =
      COPIES ? 2 * ceil_div(ceil_div(HIDDEN, 2 * LINE), a.splits) : ceil_div(ceil_div(HIDDEN, LINE), a.splits);
  const auto stage = [&](int step) { return shared_address(memory) + step % RING * 2 * OPERAND_BYTES; };

  const auto load = [&](int step) {
    const int vec = threadIdx.x % 8, k = (blockIdx.z * steps + step) * LINE + vec * 8;
#pragma unroll
    for (int i = 0; i < TILE / 32; i++) {
      const int line = 32 * i + threadIdx.x / 8, logit = first_logit + line, token = first_token + line;
      const u32 target = stage(step) + swizzled(line, vec);
      if (!SPLITS_ROUTER && step < steps && logit < LOGITS) cp_async_16(target, router_row(a, logit) + k, k < HIDDEN);
      if (step < steps && token < a.tokens)
        cp_async_16(target + OPERAND_BYTES, a.x + i64(token) * HIDDEN + k, k < HIDDEN);
    }
    cp_async_commit();
  };

  // Two K steps hold one quantization group of each token's activations.
  const auto copy_group = [&](int first_step) {
    const int vec = threadIdx.x % 16, column = (blockIdx.z * steps + first_step) * LINE + vec * 8;
    const char* lines = memory + (first_step + vec / 8) % RING * 2 * OPERAND_BYTES + OPERAND_BYTES;
#pragma unroll
    for (int i = 0; i < TILE / 16; i++) {
      const int line = 16 * i + threadIdx.x / 16;
      store_copies(a, first_token + line, column, *reinterpret_cast<const uint4*>(lines + swizzled(line, vec % 8)));
    }
  };

  // A router that is split does not pass through shared memory. A thread loads its fragments a step ahead.
  const RouterRow rows[2] = {{a, first_logit + 16 * warp + lane / 4}, {a, first_logit + 16 * warp + lane / 4 + 8}};
  float2 wide[4][4];
  const auto load_fragments = [&](int step, int k) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      wide[k][i] =
          rows[i % 2].load((blockIdx.z * steps + step) * LINE + 16 * k + i / 2 * 8 + lane % 4 * 2, step < steps);
  };

  griddepcontrol_wait();
  for (int step = 0; step < AHEAD; step++) load(step);
#pragma unroll
  for (int k = 0; SPLITS_ROUTER && k < 4; k++) load_fragments(0, k);
  clear_counters(a);
  float acc[TILE / 2] OVERWRITTEN;
  for (int step = 0; step < steps; step++) {
    cp_async_wait<AHEAD - 1>();
    fence_proxy_async();
    __syncthreads();
    const u64 weights = smem_descriptor(stage(step) + warp / 4 * 64 * LINE_BYTES);
    const u64 tokens = smem_descriptor(stage(step) + OPERAND_BYTES);
    if constexpr (SPLITS_ROUTER) {
#pragma unroll
      for (int k = 0; k < 4; k++) {  // The next 16 of K are split while these are multiplied.
        u32 terms[ROUTER_TERMS][4];
#pragma unroll
        for (int term = 0; term < ROUTER_TERMS; term++) {
          for (int j = 0; j < 4; j++) terms[term][j] = rows[j % 2].take_term(wide[k][j], 2 * lane, term);
          fence_operand(terms[term]);
        }
        wgmma_fence();
#pragma unroll
        for (int term = 0; term < ROUTER_TERMS; term++)
          WgmmaFromRegisters<TILE>::run(acc, {terms[term][0], terms[term][1], terms[term][2], terms[term][3]},
                                        tokens + 2 * k, step + k + term > 0);
        wgmma_commit();
        load_fragments(step + 1, k);
        if (k < 3) wgmma_wait<1>();
      }
    } else {
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) Wgmma<TILE>::run<false>(acc, weights + 2 * k, tokens + 2 * k, step + k > 0);
      wgmma_commit();
    }
    load(step + AHEAD);
    if (COPIES && step % 2 == 1 && step / 2 % gridDim.x == blockIdx.x) copy_group(step - 1);
    wgmma_wait<SPLITS_ROUTER ? 0 : 1>();  // The next step overwrites operands that are in registers.
  }
  wgmma_wait<0>();
  fence_operand(acc);
#pragma unroll
  for (int i = 0; i < TILE / 2; i++) {
    const int token = first_token + i / 4 * 8 + lane % 4 * 2 + i % 2;
    store_partial(a, token, blockIdx.z, first_logit + 16 * warp + i / 2 % 2 * 8 + lane / 4, acc[i]);
  }
}
