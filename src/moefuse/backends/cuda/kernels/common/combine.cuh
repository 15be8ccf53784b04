// The combine: the weighted sum of each token's slots, in slot order, plus what waits in `out` (the shared expert's).
#include "common/parts.cuh"

constexpr int COMBINE_THREADS = 256;
constexpr bool READS_OUT = SHARED || ADDS_TO_OUT;

inline void add_scaled(float (&total)[8], uint4 values, float weight) {
  float wide[8];
  unpack<Element>(wide, values);
#pragma unroll
  for (int i = 0; i < 8; i++) total[i] = fmaf(weight, wide[i], total[i]);
}

// The last 256 threads of every block run this, once all down tiles are done. A thread takes 16-byte vectors of `out`.
template <int BARRIER> void combine_slots(const Arguments& a, const Tables& tables) {
  // So few threads reach the memory's bandwidth only with many loads in flight each.
  constexpr int TERMS = lesser(TOP_K, 12), AT_ONCE = FEW_TOKENS || TOP_K > TERMS ? 1 : 24 / (TERMS + READS_OUT);
  constexpr u32 VECS = HIDDEN / 8;
  const int thread = threadIdx.x % COMBINE_THREADS;
  if (thread == 0) await_count(&a.counters->done, CLUSTER * tables.groups[*tables.group_count].down_items_before);
  bar_sync(BARRIER, COMBINE_THREADS);

  const uint4* const parts = reinterpret_cast<const uint4*>(a.parts);
  uint4* const out = reinterpret_cast<uint4*>(a.out);
  const u32 end = a.tokens * VECS, stride = gridDim.x * COMBINE_THREADS;
  for (u32 first = (thread / 32 * gridDim.x + blockIdx.x) * 32 + lane_id(); first < end; first += AT_ONCE * stride) {
    float totals[AT_ONCE][8] = {}, scores[AT_ONCE];
    uint4 shared[AT_ONCE];
#pragma unroll
    for (int done = 0; done < TOP_K; done += TERMS) {
      uint4 values[AT_ONCE][TERMS];
      float weights[AT_ONCE][TERMS];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const u32 index = min(first + i * stride, end - 1), token = index / VECS;
#pragma unroll
        for (int j = 0; j < lesser(TERMS, TOP_K - done); j++) {
          const u32 slot = token * TOP_K + done + j;
          const bool counts = (ROUTES && !given<ReplayedId>) || tables.experts[slot] >= 0;
          values[i][j] = counts ? __ldcs(parts + slot * VECS + index % VECS) : uint4{};
          weights[i][j] = WEIGHT_ON_INPUT || GATE_UP_DGRAD ? 1 : counts ? tables.weights[slot] : 0;
        }
        if (READS_OUT && done == 0) {
          shared[i] = first + i * stride < end ? __ldcs(out + index) : uint4{};
          scores[i] = given<SharedGate> ? tables.shared_scores[token] : 1;
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
#pragma unroll
        for (int j = 0; j < lesser(TERMS, TOP_K - done); j++) add_scaled(totals[i], values[i][j], weights[i][j]);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if constexpr (READS_OUT) add_scaled(totals[i], shared[i], scores[i]);
      const u32 index = first + i * stride;
      if (index < end) out[index] = pack<Element>(totals[i]);
      if (index >= end || !keeps_parts(a)) continue;
      __syncwarp(0xFFu << lane_id() / 8 * 8);  // Eight lanes have read each line.
#pragma unroll
      for (int done = 0; done < TOP_K; done += 8)
        if (const int j = done + lane_id() % 8; j < TOP_K)
          discard_l2(parts + (index / VECS * TOP_K + j) * VECS + index % VECS / 8 * 8);
    }
  }
}
