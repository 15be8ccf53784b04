// The first launch of a call zeroes the counters and, if there is a router, computes split-K partial logits. It also
// copies x, where a format needs another layout. For many tokens each architecture has its own `logits`.
#include "common/inputs.cuh"

inline const Element* router_row(const Arguments& a, int logit) {
  return logit < EXPERTS ? reinterpret_cast<const Element*>(a.router) + i64(logit) * HIDDEN
                         : reinterpret_cast<const Element*>(a.shared_gate);
}

// A router of another type than x is split, in registers, into three terms of x's type that hold float32's 24 bits.
// In float16 a gain keeps the last term above the subnormals, and so limits a weight's magnitude to 4,094.
constexpr bool SPLITS_ROUTER = !same<Router, Element> || (given<SharedGate> && !same<SharedGate, Element>);
constexpr int ROUTER_TERMS = 3;
constexpr float ROUTER_GAIN = SPLITS_ROUTER && !BF16 ? 16 : 1;

// One logit's row of the router. Its loads have no branch, and nothing reads them before `take_term`, so that they
// are all in flight together. A logit past the last has the first row, and is never stored.
struct RouterRow {
  using Gate = Either<given<SharedGate>, SharedGate, Router>;
  bool is_gate;
  const char* start;

  RouterRow(const Arguments& a, int logit) : is_gate(given<SharedGate> && logit == EXPERTS) {
    start = static_cast<const char*>(is_gate ? static_cast<const void*>(a.shared_gate)
                                             : a.router + (logit < EXPERTS ? logit : 0) * HIDDEN);
  }

  u32 offset_of(u32 k) const { return k * u32(is_gate ? sizeof(Gate) : sizeof(Router)); }
  // Returns the 8 bytes that hold weights k and k + 1, or zeros.
  float2 load(u32 k, bool exists) const {
    return exists && k < HIDDEN ? __ldg(reinterpret_cast<const float2*>(start + offset_of(k) / 8 * 8)) : float2{};
  }

  // Returns the next term of the pair that was loaded for k, and leaves what remains of its weights.
  u32 take_term(float2& weights, u32 k, int term) const {
    if constexpr (!SPLITS_ROUTER) return __float_as_uint(k & 2 ? weights.y : weights.x);
    if (term == 0) {
      weights = is_gate ? pair_in<Gate>(weights, k) : pair_in<Router>(weights, k);
      weights = {ROUTER_GAIN * weights.x, ROUTER_GAIN * weights.y};
    }
    const u32 rounded = pack<Element>(weights.x, weights.y);
    weights = {weights.x - unpack<Element>(rounded).x, weights.y - unpack<Element>(rounded).y};
    return rounded;
  }

  template <class T> static float2 pair_in(float2 loaded, u32 k) {
    if constexpr (sizeof(T) == 2) return unpack<T>(__float_as_uint(k & 2 ? loaded.y : loaded.x));
    else return loaded;
  }
};

// Returns the lines of K in each split of `logits`. That kernel may copy x two lines at a time.
constexpr int lines_per_split(int splits) {
  const int together = (TMA || W8A8) && COPIES ? 2 : 1;
  return together * ceil_div(ceil_div(HIDDEN, together * LINE), splits);
}

inline void store_partial(const Arguments& a, int token, int split, int logit, float value) {
  value *= 1 / ROUTER_GAIN;
  if (token < a.tokens && logit < LOGITS) a.partial_logits[(i64(token) * a.splits + split) * LOGITS + logit] = value;
}

#if !ROUTES

extern "C" __global__ void clear(const __grid_constant__ Arguments a) {
  griddepcontrol_wait();
  clear_counters(a);
  copy_tokens(a, blockIdx.x);
}

#elif FEW_TOKENS && TILED_LOGITS

// This gives a few tokens the bits of `logits`, since an MMA's sum depends only on its 16 products and its accumulator.
// The warps load their parts of a split at once, and then pass the accumulators on in the order of K.
extern "C" __global__ void __maxnreg__(96) few_logits(const __grid_constant__ Arguments a) {
  constexpr int PARTS = 8, DEPTH = 8, TERMS = SPLITS_ROUTER ? ROUTER_TERMS : 1,
                SPAN = lines_per_split(FEW_SPLITS) * LINE;
  __shared__ float passed[8][32];
  const int warp = warp_id(), lane = lane_id(), row = lane / 4, logit = blockIdx.x * 8 + row;
  griddepcontrol_wait();
  if (const int extra = blockIdx.x - ceil_div(LOGITS, 8); COPIES && extra >= 0)
    return copy_tokens(a, extra * FEW_SPLITS + blockIdx.y);

  const RouterRow router(a, logit);
  for (int done = 0; done < SPAN; done += PARTS * DEPTH * 16) {
    const int first = done + warp * DEPTH * 16;
    u32 x[DEPTH][4];
    float2 weights[DEPTH][2];
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; i++) {
      const int k = blockIdx.y * SPAN + first + 8 * i + lane % 4 * 2;
      const bool inside = first + 8 * i < SPAN && k < HIDDEN;
      const auto pair = [&](int token) {
        return inside && token < a.tokens ? __ldcg(reinterpret_cast<const u32*>(a.x + token * HIDDEN + k)) : 0;
      };
      weights[i / 2][i % 2] = router.load(k, inside);
      x[i / 2][i % 2 * 2] = pair(row), x[i / 2][i % 2 * 2 + 1] = pair(row + 8);
    }
    for (int turn = 0; turn < PARTS && done + turn * DEPTH * 16 < SPAN; turn++) {
      if (turn == warp) {
        float sums[2][4];  // sm80's `logits` sums the smaller terms apart, and Hopper's does not.
        for (int i = 0; i < 8; i++) sums[i / 4][i % 4] = first > 0 ? passed[i][lane] : 0;
#pragma unroll
        for (int i = 0; i < DEPTH * TERMS; i++) {
          const int step = i / TERMS, term = i % TERMS;
          const auto of = [&](int half) { return router.take_term(weights[step][half], 2 * lane, term); };
          mma_sync<Element>(sums[term > 0 && !TMA], x[step][0], x[step][1], x[step][2], x[step][3], of(0), of(1));
        }
        for (int i = 0; i < 8; i++) passed[i][lane] = sums[i / 4][i % 4];
      }
      __syncthreads();
    }
  }
  clear_counters(a);
  if (warp < 4)
    store_partial(a, row + warp / 2 * 8, blockIdx.y, blockIdx.x * 8 + lane % 4 * 2 + warp % 2,
                  SPLITS_ROUTER && !TMA ? passed[warp][lane] + passed[4 + warp][lane] : passed[warp][lane]);
}

#elif FEW_TOKENS

// A block of 8 warps takes 16 tokens, 8 logits and one split of K. Only latency counts, so operands go straight from
// global memory to registers, all at once. Its registers must fit on an SM beside the next kernel's.
extern "C" __global__ void __maxnreg__(GEMV ? 64 : 96) few_logits(const __grid_constant__ Arguments a) {
  constexpr int PARTS = 8, STEPS = ceil_div(HIDDEN, 32 * PARTS * FEW_SPLITS),
                BATCH = lesser(STEPS, SPLITS_ROUTER ? 4 : 7);
  __shared__ float of_warp[PARTS][128];
  const int warp = warp_id(), lane = lane_id(), row = lane / 4, logit = blockIdx.x * 8 + row;
  griddepcontrol_wait();
  if (const int extra = blockIdx.x - ceil_div(LOGITS, 8); COPIES && extra >= 0)
    return copy_tokens(a, extra * FEW_SPLITS + blockIdx.y);

  const RouterRow router(a, logit);
  float acc[4] = {}, rest[4] = {};
  for (int done = 0; done < STEPS; done += BATCH) {
    uint4 weights[BATCH], low[BATCH], high[BATCH];
    float2 wide[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int k = ((blockIdx.y * STEPS + done + i) * PARTS + warp) * 32 + lane % 4 * 8;
      const auto vec = [&](const Element* start, bool exists) {
        return exists && done + i < STEPS && k < HIDDEN ? __ldcg(reinterpret_cast<const uint4*>(start + k)) : uint4{};
      };
      if constexpr (!SPLITS_ROUTER) weights[i] = vec(router_row(a, logit), logit < LOGITS);
      for (int pair = 0; SPLITS_ROUTER && pair < 4; pair++) wide[i][pair] = router.load(k + 2 * pair, done + i < STEPS);
      low[i] = vec(a.x + row * HIDDEN, row < a.tokens);
      high[i] = vec(a.x + (row + 8) * HIDDEN, !GEMV && row + 8 < a.tokens);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if constexpr (!SPLITS_ROUTER) mma_sync<Element>(acc, low[i], high[i], weights[i]);
#pragma unroll
      for (int term = 0; SPLITS_ROUTER && term < ROUTER_TERMS; term++) {
        const auto of = [&](int pair) { return router.take_term(wide[i][pair], 2 * pair, term); };
        mma_sync<Element>(term ? rest : acc, low[i], high[i], uint4{of(0), of(1), of(2), of(3)});
      }
    }
  }
  for (int i = 0; i < 4; i++) of_warp[warp][i / 2 * 64 + 2 * lane + i % 2] = SPLITS_ROUTER ? acc[i] + rest[i] : acc[i];
  clear_counters(a);
  __syncthreads();
  if (threadIdx.x < 128) {
    float total = 0;
    for (int other = 0; other < PARTS; other++) total += of_warp[other][threadIdx.x];
    store_partial(a, threadIdx.x / 8, blockIdx.y, blockIdx.x * 8 + threadIdx.x % 8, total);
  }
}

#endif
