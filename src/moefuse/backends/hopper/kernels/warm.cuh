// The memory would idle while the router decides. Fetch into L2 the weights that will most likely be read first.
#pragma once
#include "arguments.cuh"

// Up to `budget` bytes of a gate and an up matrix, a dense run a thread. Returns what is left of the budget.
template <Matrix FIRST> int warm_pair(const Arguments& a, int experts, int budget) {
  // JOINED: gate and up alternate within each run.
  constexpr bool BY_DEPTH = TRANSPOSED >> FIRST & 1, JOINED = GATED && FIRST == GATE && BY_DEPTH && INTERLEAVED;
  constexpr int HALVES = GATED && !JOINED ? 2 : 1, ROWS = (FIRST == GATE ? WIDTH : SHARED_WIDTH) * (JOINED ? 2 : 1);
  constexpr int RUNS = BY_DEPTH ? HIDDEN : ROWS, RUN_BYTES = (BY_DEPTH ? ROWS : HIDDEN) * FormatOf<FIRST>::BITS / 8;
  const int count = min(experts * HALVES * RUNS, budget / RUN_BYTES);
#pragma unroll 1
  for (int i = lane_id() * gridDim.x + blockIdx.x; i < count; i += 32 * gridDim.x) {
    const u32 run = u32(i) / HALVES;
    const auto start = [&](Matrix matrix) { return a.run_at(matrix, run / RUNS, run % RUNS); };
    prefetch_run(i % HALVES ? start(Matrix(FIRST + 1)) : start(FIRST), RUN_BYTES);
  }
  return budget - count * RUN_BYTES;
}

inline void warm_weights(const Arguments& a) {
  if constexpr (ROUTES && WARMED_MIB > 0) {
    if (warp_id() != 3) return;  // one that has no other work
    int budget = WARMED_MIB << 20;
    if constexpr (SHARED) budget = warm_pair<SHARED_GATE>(a, 1, budget);
    if (!STREAMS && 2 * a.tokens * TOP_K >= EXPERTS) warm_pair<GATE>(a, EXPERTS, budget);
  }
}
