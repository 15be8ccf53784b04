// The form of cp.async that stands in for TMA.
#include "common/ptx.cuh"

// Copies 16 bytes of weights, or zeros. A stage holds so little of each row that DRAM needs the hint to fetch more.
inline void cp_async_weights(u32 target, const void* source, bool valid) {
  PTX("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;", "r"(target), "l"(source), "r"(valid ? 16 : 0));
}
