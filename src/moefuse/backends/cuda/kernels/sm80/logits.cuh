// The router's split-K logits for many tokens, on mma.sync.
#include "common/logits.cuh"

// Eight warps take 64 logits, 64 tokens and one split of K. Each has 16 logits and 32 tokens.
extern "C" __global__ void __launch_bounds__(256, SPLITS_ROUTER ? 1 : 2) logits(const __grid_constant__ Arguments a) {
  constexpr int TILE = 64, OPERAND_BYTES = TILE * LINE_BYTES, RING = LOGITS_SHARED_BYTES / (2 * OPERAND_BYTES);
  constexpr int TERMS = SPLITS_ROUTER ? ROUTER_TERMS : 1;
  extern __shared__ __align__(1024) char memory[];
  const int first_logit = blockIdx.x * TILE, first_token = blockIdx.y * TILE, warp = warp_id(), lane = lane_id();
  const int steps = lines_per_split(a.splits), vec = threadIdx.x % 8;
  const auto stage = [&](int step) { return step % RING * 2 * OPERAND_BYTES; };
  const auto column = [&](int step) { return int(blockIdx.z * steps + step) * LINE + vec * 8; };

  const auto load = [&](int step) {
#pragma unroll
    for (int i = 0; i < TILE / 32; i++) {
      const int line = 32 * i + threadIdx.x / 8, logit = first_logit + line, token = first_token + line,
                k = column(step);
      const u32 target = shared_address(memory) + stage(step) + swizzled(line, vec);
      if (!SPLITS_ROUTER && step < steps && logit < LOGITS) cp_async_16(target, router_row(a, logit) + k, k < HIDDEN);
      if (step < steps && token < a.tokens)
        cp_async_16(target + OPERAND_BYTES, a.x + i64(token) * HIDDEN + k, k < HIDDEN);
    }
    cp_async_commit();
  };

  // A router that is split does not pass through shared memory. A thread loads its fragments a step ahead.
  const RouterRow rows[2] = {{a, first_logit + warp % 4 * 16 + lane / 4},
                             {a, first_logit + warp % 4 * 16 + lane / 4 + 8}};
  float2 wide[4][4];
  const auto load_fragments = [&](int step, int k) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      wide[k][i] =
          rows[i % 2].load((blockIdx.z * steps + step) * LINE + 16 * k + i / 2 * 8 + lane % 4 * 2, step < steps);
  };

  griddepcontrol_wait();
  for (int step = 0; step < RING - 1; step++) load(step);
#pragma unroll
  for (int k = 0; SPLITS_ROUTER && k < 4; k++) load_fragments(0, k);
  clear_counters(a);
  float acc[4][4] = {}, rest[4][4] = {};
  for (int step = 0; step < steps; step++) {
    cp_async_wait<RING - 2>();
    __syncthreads();
    load(step + RING - 1);
    const u32 start = shared_address(memory) + stage(step);
#pragma unroll
    for (int part = 0; part < 2; part++) {
      u32 x[4][4];
#pragma unroll
      for (int eight = 0; eight < 4; eight++)
        ldmatrix(x[eight], start + OPERAND_BYTES + swizzled(warp / 4 * 32 + 8 * eight + lane % 8, 4 * part + lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * TERMS; i++) {
        const int half = i / TERMS, k = 2 * part + half, term = i % TERMS;
        u32 w[4];
        if constexpr (!SPLITS_ROUTER) ldmatrix(w, start + swizzled(warp % 4 * 16 + lane % 16, 2 * k + lane / 16));
        for (int j = 0; SPLITS_ROUTER && j < 4; j++) w[j] = rows[j % 2].take_term(wide[k][j], 2 * lane, term);
        if (SPLITS_ROUTER && term == TERMS - 1) load_fragments(step + 1, k);
#pragma unroll
        for (int eight = 0; eight < 4; eight++)
          mma_sync<Element>((term ? rest : acc)[eight], w[0], w[1], w[2], w[3], x[eight][2 * half],
                            x[eight][2 * half + 1]);
      }
    }
    if constexpr (W8A8) {  // A group of FP8 activations spans two steps, and the first one's stage is being refilled.
      const int k = int(blockIdx.z * steps + step - 1) * LINE + threadIdx.x % 16 * 8;
#pragma unroll
      for (int i = 0; i < TILE / 16 && step % 2 && step / 2 % gridDim.x == blockIdx.x; i++) {
        const int token = first_token + 16 * i + threadIdx.x / 16;
        const uint4* const values = reinterpret_cast<const uint4*>(a.x + i64(token) * HIDDEN + k);
        store_copies(a, token, k, token < a.tokens && k < HIDDEN ? __ldcg(values) : uint4{});
      }
    } else if (COPIES && step % gridDim.x == blockIdx.x) {
#pragma unroll
      for (int i = 0; i < TILE / 32; i++) {
        const int line = 32 * i + threadIdx.x / 8;
        const char* const values = memory + stage(step) + OPERAND_BYTES + swizzled(line, vec);
        store_copies(a, first_token + line, column(step), *reinterpret_cast<const uint4*>(values));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int token = first_token + warp / 4 * 32 + i / 4 * 8 + lane % 4 * 2 + i % 2;
    const float sum = SPLITS_ROUTER ? acc[i / 4][i % 4] + rest[i / 4][i % 4] : acc[i / 4][i % 4];
    store_partial(a, token, blockIdx.z, first_logit + warp % 4 * 16 + i / 2 % 2 * 8 + lane / 4, sum);
  }
}
