// DRAM would idle while the router runs, so the weights that will most likely be read first are prefetched into L2.
#include "common/arguments.cuh"

// Prefetches up to `budget` bytes of a gate and an up matrix, a contiguous run to a thread. Returns the budget left.
template <Matrix FIRST> int prefetch_pair(const Arguments& a, int experts, int budget) {
  // With JOINED, gate and up alternate within each run.
  constexpr bool K_STRIDED = TRANSPOSED >> FIRST & 1, JOINED = GATED && FIRST == GATE && K_STRIDED && INTERLEAVED;
  constexpr int HALVES = GATED && !JOINED ? 2 : 1, ROWS = (FIRST == GATE ? WIDTH : SHARED_WIDTH) * (JOINED ? 2 : 1);
  constexpr int RUNS = K_STRIDED ? HIDDEN : ROWS, RUN_BYTES = K_STRIDED ? 2 * ROWS : row_bytes<FIRST>();
  // The instruction takes whole vectors, which rows of GGUF's blocks may not be.
  constexpr bool ALIGNED = (RUN_BYTES | 2 * run_stride(FIRST) | 2 * expert_stride(FIRST)) % 16 == 0;
  const int count = !ALIGNED ? 0 : min(experts * HALVES * RUNS, budget / RUN_BYTES);
#pragma unroll 1
  for (int i = lane_id() * gridDim.x + blockIdx.x; i < count; i += 32 * gridDim.x) {
    const u32 run = u32(i) / HALVES;
    const auto start = [&](Matrix matrix) { return run_at(a, matrix, run / RUNS, run % RUNS); };
    cp_async_bulk_prefetch(i % HALVES ? start(Matrix(FIRST + 1)) : start(FIRST), RUN_BYTES);
  }
  return budget - count * RUN_BYTES;
}

inline void prefetch_weights(const Arguments& a) {
  if constexpr (ROUTES && PREFETCH_MIB > 0) {
    if (warp_id() != 3) return;  // This warp has no other work.
    // Tiles of 4-bit weights wait for their consumers, and not for memory. The whole budget would delay their start.
    int budget = (PREFETCH_MIB << 20) / (!GEMV && FormatOf<GATE>::BITS == 4 ? 4 : 1);
    if constexpr (SHARED) budget = prefetch_pair<SHARED_GATE>(a, 1, budget);
    if (!GEMV && 2 * a.tokens * TOP_K >= EXPERTS) prefetch_pair<GATE>(a, EXPERTS, budget);
  }
}
