// The PTX instructions that Hopper adds: clusters, TMA and wgmma.
#include "common/mbarrier.cuh"

inline void barrier_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Picks one lane of a whole warp. ptxas then knows that it runs alone, and keeps TMA's operands in uniform registers.
inline bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Orders generic accesses to shared memory before those of TMA and wgmma.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// wgmma sees rows from cp.async only after a proxy fence. One thread issues it, since the consumers have no time for
// it.
template <class Pipeline, int STAGES> void fence_gathered_stage(Pipeline& pipeline, const Cursor<STAGES>& stage) {
  pipeline.gathered[stage.index].wait(stage.parity);
  fence_proxy_async();
  pipeline.full[stage.index].arrive();
}

struct alignas(64) TensorMap {
  u64 opaque[16];
};

inline void prefetch_tensormap(const TensorMap& map) { PTX("prefetch.tensormap [%0];", "l"(&map)); }

// Loads one box of a tensor map, into this block or by multicast into both of a cluster. Out of bounds it gives zeros.
inline void tma_load(u32 target, const TensorMap& map, int3 corner, Mbarrier& full, u64 policy, bool to_both) {
#define COPY(multicast, mask)                                                                 \
  PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " mask "%6;",                          \
      "r"(target), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&full)), "l"(policy))
  if (to_both) COPY(".multicast::cluster", "3, ");
  else COPY("", "");
#undef COPY
}

inline void tma_load_multicast(u32 target, const TensorMap& map, int4 corner, Mbarrier& full) {
  PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], 3;",
      "r"(target), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(shared_address(&full)));
}

// Stores one box, marked to be evicted first since nothing reads it soon.
inline void tma_store(const TensorMap& map, int3 corner, u32 source) {
  PTX("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
      "cp.async.bulk.commit_group;",
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(source), "l"(createpolicy(true)));
}
template <int PENDING> void tma_store_wait() { PTX("cp.async.bulk.wait_group.read %0;", "n"(PENDING)); }

// Returns wgmma's descriptor of an operand in swizzled lines, with 1,024 bytes from one group of 8 lines to the next.
// An MN-major operand may be several lines wide, `block_bytes` apart.
inline u64 smem_descriptor(u32 address, int block_bytes = 16) {
  return u64(address >> 4 & 0x3FFF) | u64(block_bytes / 16) << 16 | 64ull << 32 | 1ull << 62;
}

// This marks accumulators that their first wgmma overwrites. Unless they are initialized, CUDA 12 serializes wgmma.
#if __CUDACC_VER_MAJOR__ < 13
#define OVERWRITTEN = {}
#else
#define OVERWRITTEN
#endif

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wgmma_wait() { PTX("wgmma.wait_group.sync.aligned %0;", "n"(PENDING)); }
// Keeps the compiler from reading accumulators before `wgmma_wait`.
template <int COUNT> void fence_operand(float (&acc)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(acc[i])::"memory");
}
// Keeps it from computing register operands after `wgmma_fence`.
inline void fence_operand(u32 (&pairs)[4]) {
  asm volatile("" : "+r"(pairs[0]), "+r"(pairs[1]), "+r"(pairs[2]), "+r"(pairs[3]));
}

// Stores a warp's 16 rows of 64 columns as swizzled lines, from 32 of each thread's accumulators.
template <class T> void store_lines(u32 address, const float* acc) {
#pragma unroll
  for (int sixteen = 0; sixteen < 4; sixteen++) {
    const auto pair = [&](int i) { return pack<T>(acc[8 * sixteen + 2 * i], acc[8 * sixteen + 2 * i + 1]); };
    stmatrix<false>(address + swizzled(lane_id() % 16, 2 * sixteen + lane_id() / 16),
                    {pair(0), pair(1), pair(2), pair(3)});
  }
}
