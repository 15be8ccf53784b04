// The first launch of a call zeroes the counters and, if there is a router, computes split-K partial logits. It also
// copies x, where a format needs another layout. For many tokens each architecture has its own `logits`.
#include "common/inputs.cuh"

inline const Element* router_row(const Arguments& a, int logit) {
  return logit < EXPERTS ? a.router + i64(logit) * HIDDEN : reinterpret_cast<const Element*>(a.shared_gate);
}

inline void store_partial(const Arguments& a, int token, int split, int logit, float value) {
  if (token < a.tokens && logit < LOGITS) a.partial_logits[(i64(token) * a.splits + split) * LOGITS + logit] = value;
}

#if !ROUTES

extern "C" __global__ void clear(const __grid_constant__ Arguments a) {
  griddepcontrol_wait();
  clear_counters(a);
  copy_tokens(a, blockIdx.x);
}

#elif FEW_TOKENS

// A block of 8 warps takes 16 tokens, 8 logits and one split of K. Only latency counts, so operands go straight from
// global memory to registers, all at once. Its registers must fit on an SM beside the next kernel's.
extern "C" __global__ void __maxnreg__(GEMV ? 64 : 96) few_logits(const __grid_constant__ Arguments a) {
  constexpr int PARTS = 8, STEPS = ceil_div(HIDDEN, 32 * PARTS * FEW_SPLITS), BATCH = lesser(STEPS, 7);
  __shared__ float of_warp[PARTS][128];
  const int warp = warp_id(), lane = lane_id(), row = lane / 4, logit = blockIdx.x * 8 + row;
  griddepcontrol_wait();
  if (const int extra = blockIdx.x - ceil_div(LOGITS, 8); COPIES && extra >= 0)
    return copy_tokens(a, extra * FEW_SPLITS + blockIdx.y);

  float acc[4] = {};
  for (int done = 0; done < STEPS; done += BATCH) {
    uint4 weights[BATCH], low[BATCH], high[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int k = ((blockIdx.y * STEPS + done + i) * PARTS + warp) * 32 + lane % 4 * 8;
      const auto vec = [&](const Element* start, bool exists) {
        return exists && done + i < STEPS && k < HIDDEN ? __ldcg(reinterpret_cast<const uint4*>(start + k)) : uint4{};
      };
      weights[i] = vec(router_row(a, logit), logit < LOGITS);
      low[i] = vec(a.x + row * HIDDEN, row < a.tokens);
      high[i] = vec(a.x + (row + 8) * HIDDEN, !GEMV && row + 8 < a.tokens);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) mma_sync<Element>(acc, low[i], high[i], weights[i]);
  }
  for (int i = 0; i < 4; i++) of_warp[warp][i / 2 * 64 + 2 * lane + i % 2] = acc[i];
  clear_counters(a);
  __syncthreads();
  if (threadIdx.x < 128) {
    float total = 0;
    for (int other = 0; other < PARTS; other++) total += of_warp[other][threadIdx.x];
    store_partial(a, threadIdx.x / 8, blockIdx.y, blockIdx.x * 8 + threadIdx.x % 8, total);
  }
}

#endif
