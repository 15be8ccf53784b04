// The Hopper instructions that the kernels use, one function each.
#pragma once
#include "numbers.cuh"

constexpr u32 WHOLE_WARP = ~0u;

inline int lane_id() { return threadIdx.x % 32; }
// Tells the compiler that the whole warp has this value, which keeps those that depend on it in uniform registers.
inline int agreed(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }
inline int warp_id() { return agreed(threadIdx.x / 32); }
inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Over each LANES neighbouring lanes.
template <int LANES = 32> float sum_of_lanes(float value) {
#pragma unroll
  for (int bit = LANES / 2; bit; bit /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, bit);
  return value;
}

// Launches overlap. Wait for the kernel before, and only then let the next one start.
inline void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }
// Lets it start sooner, where it reads no results before its own wait.
inline void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %cluster_ctarank;" : "=r"(rank));
  return rank;
}
inline u32 address_in_block(int rank, const void* pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}
inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int COUNT> void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// For warps that arrive from different branches.
inline void sync_block_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }

struct Barrier {
  u64 state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(rank, this)) : "memory");
  }
  void expect_in_block(int rank, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in_block(rank, this)),
                 "r"(bytes)
                 : "memory");
  }
  // Stores to another block's `target`, and counts the 4 bytes on that block's copy of this barrier.
  void send(int rank, int* target, int value) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     address_in_block(rank, target)),
                 "r"(value), "r"(address_in_block(rank, this))
                 : "memory");
  }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's `copy_16` calls so far have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // A new barrier has passed parity 1.
  void wait(u32 parity) {
    while (!passed(parity)) {
    }
  }
  bool has_passed(u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }
  // The same, after a short wait.
  bool passed(u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }
};

// A place in a ring of barriers.
template <int SIZE> struct Cursor {
  int index = 0;
  u32 parity = 0;

  Cursor next() const { return index + 1 == SIZE ? Cursor{0, parity ^ 1} : Cursor{index + 1, parity}; }
  void advance() { *this = next(); }
};

// Counters in global memory that order one block's stores before another's loads.
inline void count_release(int* counter, int added = 1) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(added) : "memory");
}
inline int load_acquire(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}
inline void await_count(const int* counter, int count) {
  while (load_acquire(counter) < count) {
  }
}

inline void prefetch_run(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

inline u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// `base + index`, for loops that run beside wgmma. In any plainer form ptxas makes it an IMAD.WIDE, and each of those
// holds up the tensor cores for 6 to 20 cycles, whichever warp runs it.
template <class T> T* advanced(T* base, u32 index) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 16);
  asm("{.reg .b32 low, high, below, above; mov.b64 {low, high}, %0;"
      "shl.b32 below, %1, %2; shf.l.clamp.b32 above, %1, 0, %2;"
      "add.cc.u32 low, low, below; addc.u32 high, high, above; mov.b64 %0, {low, high};}"
      : "+l"(base)
      : "r"(index), "n"(sizeof(T) == 4 ? 2 : 4));
  return base;
}

// 16 bytes that no cache need keep. Zeros unless `real`.
inline uint4 load_once(const void* source, bool real) {
  uint4 v = {};
  if (real)
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(source), "l"(cache_policy(true)));
  return v;
}

// Global to shared: 4, 8 or 16 bytes, of which the first `real` are read and the rest are zeros. Only 16 can pass L1.
template <int BYTES> void copy_small(u32 target, const void* source, int real) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(real)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES),
                 "r"(real)
                 : "memory");
}
inline void copy_16(u32 target, const void* source, bool real) { copy_small<16>(target, source, real ? 16 : 0); }
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Orders ordinary accesses to shared memory before those of TMA and the tensor cores.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct alignas(64) TensorMap {
  u64 opaque[16];
};

inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// One box of a tensor map, by TMA, to this block or to both of a cluster. What lies outside the tensor is zeros.
inline void copy_box(u32 target, const TensorMap& map, int3 corner, Barrier& landed, u64 policy, bool to_both) {
#define COPY(multicast, mask)                                                                                    \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast           \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " mask "%6;" ::"r"(target),                      \
               "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&landed)), "l"(policy) \
               : "memory")
  if (to_both) COPY(".multicast::cluster", "3, ");
  else COPY("", "");
#undef COPY
}

inline void copy_box_to_both(u32 target, const TensorMap& map, int4 corner, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], 3;" ::"r"(target),
               "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(shared_address(&landed))
               : "memory");
}

// Shared to global. Nothing reads it soon.
inline void store_box(const TensorMap& map, int3 corner, u32 source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
               "cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(source), "l"(cache_policy(true))
               : "memory");
}
template <int PENDING> void await_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Operands lie in shared memory as lines of 128 bytes. The 16-byte pieces of line i are permuted by i % 8.
constexpr int LINE_BYTES = 128, LINE = 64;  // bytes, and 16-bit elements
inline u32 swizzled(int line, int piece) { return line * LINE_BYTES + (piece ^ line % 8) * 16; }

// Lines of 64 bytes are permuted in twos.
template <int BYTES> u32 swizzled_in(int line, int piece) {
  return BYTES == LINE_BYTES ? swizzled(line, piece) : line * BYTES + (piece ^ line / 2 % 4) * 16;
}

// Describes such an operand to wgmma: 128-byte swizzle, and 1,024 bytes from one group of 8 lines to the next.
// A transposed one may be several lines wide, `block_bytes` apart.
inline u64 operand_at(u32 address, int block_bytes = 16) {
  return u64(address >> 4 & 0x3FFF) | u64(block_bytes / 16) << 16 | 64ull << 32 | 1ull << 62;
}

// For accumulators that their first product overwrites. Unless they are set, CUDA 12 runs each wgmma to its end.
#if __CUDACC_VER_MAJOR__ < 13
#define OVERWRITTEN = {}
#else
#define OVERWRITTEN
#endif

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from reading accumulators before `await_products`.
template <int COUNT> void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
// Keeps it from computing operands after `begin_products`.
inline void pin(u32 (&pairs)[4]) { asm volatile("" : "+r"(pairs[0]), "+r"(pairs[1]), "+r"(pairs[2]), "+r"(pairs[3])); }

// sums[16 x 8] += a[16 x 16] * b[16 x 8], from registers.
template <class T> void warp_product(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
      "{%0,%1,%2,%3};"                                                                                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                          \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (same<T, Bfloat16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// The same over 32 of the reduction, 8 neighbours in a lane. A sum does not mind that order, as both operands have it.
template <class T> void warp_product(float (&sums)[4], uint4 low, uint4 high, uint4 b) {
  warp_product<T>(sums, low.x, high.x, low.y, high.y, b.x, b.y);
  warp_product<T>(sums, low.z, high.z, low.w, high.w, b.z, b.w);
}

// Four times 8 rows of 16 bytes. Lane l gives the address of row l % 8 of the (l / 8)-th.
// Of each it gets word l % 4 of row l / 4.
inline void load_words(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

inline void store_words(u32 address, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// A warp's 16 rows of 64 columns, from 32 of each thread's accumulators into swizzled lines.
template <class T> void store_lines(u32 address, const float* sums) {
#pragma unroll
  for (int sixteen = 0; sixteen < 4; sixteen++) {
    const auto pair = [&](int i) { return pack<T>(sums[8 * sixteen + 2 * i], sums[8 * sixteen + 2 * i + 1]); };
    store_words(address + swizzled(lane_id() % 16, 2 * sixteen + lane_id() / 16), {pair(0), pair(1), pair(2), pair(3)});
  }
}

// Four 8 x 8 matrices, transposed. Lane l gives the address of row l % 8 of matrix l / 8.
inline void store_transposed(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}
