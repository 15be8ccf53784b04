// The router's split-K logits for many tokens, on wgmma.
#include "common/logits.cuh"
#include "sm90/ptx.cuh"

// Two warpgroups take 128 logits, one split of K and an even share of the tokens, up to TOKENS.
// They leave registers for `select`. A router that is split has twice the bytes to bring from L2,
// so it meets twice the tokens.
extern "C" __global__ void __maxnreg__(SPLITS_ROUTER ? 224 : 128) logits(const __grid_constant__ Arguments a) {
  constexpr int TILE = 128, ROUTER_PITCH = (1 + SPLITS_ROUTER) * LINE_BYTES, ROUTER_BYTES = TILE * ROUTER_PITCH;
  constexpr int TOKENS = (1 + SPLITS_ROUTER) * TILE;
  constexpr int STAGE_BYTES = ROUTER_BYTES + TOKENS * LINE_BYTES, RING = LOGITS_SHARED_BYTES / STAGE_BYTES;
  constexpr int AHEAD = RING - 2;  // The wgmma of this stage and of the one before may be in flight.
  extern __shared__ __align__(1024) char memory[];
  const int first_logit = blockIdx.x * TILE, warp = warp_id(), lane = lane_id();
  const int share = ceil_div(a.tokens, 16 * gridDim.y) * 16, first_token = blockIdx.y * share;
  const int tokens = min(share, a.tokens - first_token);
  const int steps = lines_per_split(a.splits);
  const auto stage = [&](int step) { return shared_address(memory) + step % RING * STAGE_BYTES; };
  // A router that is split lies as it is stored, but with each four rows' runs of 32 bytes in different banks.
  const auto router_byte = [](int line, u32 byte) { return line * ROUTER_PITCH + (byte ^ line % 4 * 32); };

  const auto load = [&](int step) {
    const int first_k = (blockIdx.z * steps + step) * LINE, vec = threadIdx.x % 8, k = first_k + vec * 8;
#pragma unroll
    for (int i = 0; i < TOKENS / 32; i++) {
      const int line = 32 * i + threadIdx.x / 8, logit = first_logit + line, token = first_token + line;
      const u32 target = stage(step) + swizzled(line, vec);
      if (!SPLITS_ROUTER && step < steps && logit < LOGITS) cp_async_16(target, router_row(a, logit) + k, k < HIDDEN);
      if (step < steps && line < tokens) cp_async_16(target + ROUTER_BYTES, a.x + i64(token) * HIDDEN + k, k < HIDDEN);
      const RouterRow row(a, logit);
#pragma unroll
      for (int half = 0; SPLITS_ROUTER && i < TILE / 32 && half < 2; half++) {
        const u32 byte = half * LINE_BYTES + 16 * vec, offset = row.offset_of(first_k) + byte;
        if (step < steps && logit < LOGITS)
          cp_async_16(stage(step) + router_byte(line, byte), row.start + offset, offset < row.offset_of(HIDDEN));
      }
    }
    cp_async_commit();
  };

  // Two K steps hold one quantization group of each token's activations.
  const auto copy_group = [&](int first_step) {
    const int vec = threadIdx.x % 16, column = (blockIdx.z * steps + first_step) * LINE + vec * 8;
    const char* lines = memory + (first_step + vec / 8) % RING * STAGE_BYTES + ROUTER_BYTES;
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
      if (i > 0 && i == lowest_bit(i) && 16 * i >= tokens) break;  // Few branches keep the rows' work interleaved.
      const int line = 16 * i + threadIdx.x / 16;
      store_copies(a, line < tokens ? first_token + line : a.tokens, column,
                   *reinterpret_cast<const uint4*>(lines + swizzled(line, vec % 8)));
    }
  };

  // Returns the bytes that hold register i of this thread's fragment, for the k-th 16 of a step.
  const int own_line = 16 * warp + lane / 4;
  const RouterRow rows[2] = {{a, first_logit + own_line}, {a, first_logit + own_line + 8}};
  const auto fragment = [&](int step, int k, int i) {
    const u32 byte = rows[i % 2].offset_of(16 * k + i / 2 * 8 + lane % 4 * 2) / 8 * 8;
    return *reinterpret_cast<const float2*>(memory + step % RING * STAGE_BYTES +
                                            router_byte(own_line + i % 2 * 8, byte));
  };

  float acc[TOKENS / 2] OVERWRITTEN;
  // Multiplies one step of a router that is split by the first `halves` of 128 tokens. It splits the next 16 of K, and
  // loads the next step, while the tensor cores are busy.
  const auto multiply_split = [&](int step, u64 tokens, int halves) INLINED_LAMBDA {
#pragma unroll
    for (int k = 0; k < 4; k++) {
      float2 wide[4] = {fragment(step, k, 0), fragment(step, k, 1), fragment(step, k, 2), fragment(step, k, 3)};
      u32 terms[ROUTER_TERMS][4];
#pragma unroll
      for (int term = 0; term < ROUTER_TERMS; term++) {
        for (int j = 0; j < 4; j++) terms[term][j] = rows[j % 2].take_term(wide[j], 2 * lane, term);
        fence_operand(terms[term]);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < halves * ROUTER_TERMS; i++) {
        const u32(&term)[4] = terms[i / halves];
        WgmmaFromRegisters<TILE>::run(acc + i % halves * TILE / 2, {term[0], term[1], term[2], term[3]},
                                      tokens + i % halves * TILE * LINE_BYTES / 16 + 2 * k, step + k + i / halves > 0);
      }
      wgmma_commit();
      if (k == 0) load(step + AHEAD);
      if (k < 3) wgmma_wait<1>();
    }
    wgmma_wait<0>();  // The next step overwrites operands that are in registers.
  };

  griddepcontrol_wait();
  for (int step = 0; step < AHEAD; step++) load(step);
  clear_counters(a);
  for (int step = 0; step < steps; step++) {
    cp_async_wait<AHEAD - 1>();
    fence_proxy_async();
    __syncthreads();
    const u64 weights = smem_descriptor(stage(step) + warp / 4 * 64 * LINE_BYTES);
    const u64 rows = smem_descriptor(stage(step) + ROUTER_BYTES);
    if constexpr (SPLITS_ROUTER) {
      if (first_logit + warp / 4 * 64 >= LOGITS) load(step + AHEAD);
      else if (tokens > TILE) multiply_split(step, rows, 2);
      else multiply_split(step, rows, 1);
    } else {
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) Wgmma<TILE>::run<false>(acc, weights + 2 * k, rows + 2 * k, step + k > 0);
      wgmma_commit();
      load(step + AHEAD);
    }
    if (COPIES && step % 2 == 1 && step / 2 % gridDim.x == blockIdx.x) copy_group(step - 1);
    if constexpr (!SPLITS_ROUTER) wgmma_wait<1>();
  }
  wgmma_wait<0>();
  fence_operand(acc);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    if (i % 8 == 0 && 2 * i >= tokens) break;
    const int line = i / 4 * 8 + lane % 4 * 2 + i % 2;
    store_partial(a, first_token + line, blockIdx.z, first_logit + own_line + i / 2 % 2 * 8, acc[i]);
  }
}
