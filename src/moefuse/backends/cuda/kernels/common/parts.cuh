// The parts are the slots' outputs. They go from the down tiles to the combine through memory, which fixes the order of
// the sum. On Hopper a short batch keeps its last parts in L2, and the combine discards them before they reach DRAM.
#include "common/arguments.cuh"

constexpr int KEPT_ROWS = (24 << 20) / (2 * HIDDEN);
// Of a longer batch so little is kept that the discards cost more than they save.
inline bool keeps_parts(const Arguments& a) {
  constexpr bool PREFILL = CLUSTER > 1 && TILE_TOKENS >= 128;
  return TMA && !FEW_TOKENS && !PREFILL && HIDDEN % 64 == 0 && a.tokens <= 6 * KEPT_ROWS / TOP_K;
}

// `first_row` is the tile's. Any part that is not kept would evict x and h from L2, if it were cached.
inline void store_part(const Arguments& a, bool shared, int first_row, u32 row, int column, uint4 values) {
  uint4* const target = reinterpret_cast<uint4*>((shared ? a.out : a.parts) + u64(row) * HIDDEN + column);
  if (keeps_parts(a) && !shared && a.tokens * TOP_K - first_row <= KEPT_ROWS) st_evict_last(target, values);
  else __stcs(target, values);
}
