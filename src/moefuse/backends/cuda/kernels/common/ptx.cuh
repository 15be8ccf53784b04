// The PTX instructions that every architecture has, one function each.
#include "common/numbers.cuh"

// Issues an instruction that has inputs and no result, in order with the memory accesses around it.
#define PTX(text, ...) asm volatile(text::__VA_ARGS__ : "memory")

constexpr u32 WHOLE_WARP = ~0u;

inline int lane_id() { return threadIdx.x % 32; }
// Tells the compiler that a value is warp-uniform, which keeps what depends on it in uniform registers.
inline int warp_uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }
inline int warp_id() { return warp_uniform(threadIdx.x / 32); }
inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Sums over each run of LANES neighbouring lanes.
template <int LANES = 32> float sum_of_lanes(float value) {
#pragma unroll
  for (int bit = LANES / 2; bit; bit /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, bit);
  return value;
}

// With PDL, waits for the previous kernel, and only then lets the next one start.
inline void griddepcontrol_wait() {
  if constexpr (__CUDA_ARCH__ >= 900)
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
// Lets the next kernel start sooner, which is safe if it reads no results before its own wait.
inline void griddepcontrol_launch_dependents() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

// From sm_90a on, a warpgroup can give up registers, or wait for those that others have given up.
template <int COUNT> void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

inline void bar_sync(int barrier, int threads) { PTX("bar.sync %0, %1;", "r"(barrier), "r"(threads)); }

// Unlike __syncthreads, this is safe for warps that arrive from different branches.
inline void barrier_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Counters in global memory order one block's stores before another's loads.
inline void red_release(int* counter, int added = 1) {
  PTX("red.release.gpu.global.add.s32 [%0], %1;", "l"(counter), "r"(added));
}
inline int ld_acquire(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}
inline void await_count(const int* counter, int count) {
  while (ld_acquire(counter) < count) {
  }
}

// Before sm_90 there is no such instruction, and this hint does nothing.
inline void cp_async_bulk_prefetch(const void* address, int bytes) {
  if constexpr (__CUDA_ARCH__ >= 900)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}
inline void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

inline void st_evict_last(uint4* target, uint4 v) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  PTX("st.global.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;", "l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w),
      "l"(policy));
}
// Drops an aligned line from L2 without writing it back. Its bytes are then undefined.
inline void discard_l2(const void* line) { PTX("discard.global.L2 [%0], 128;", "l"(line)); }

inline u64 createpolicy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Returns `base + index`, for loops that run beside wgmma. In any plainer form ptxas makes it an IMAD.WIDE, and each of
// those stalls the tensor cores for 6 to 20 cycles, whichever warp runs it.
template <class T> T* add_offset(T* base, u32 index) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 16);
  asm("{.reg .b32 low, high, below, above; mov.b64 {low, high}, %0;"
      "shl.b32 below, %1, %2; shf.l.clamp.b32 above, %1, 0, %2;"
      "add.cc.u32 low, low, below; addc.u32 high, high, above; mov.b64 %0, {low, high};}"
      : "+l"(base)
      : "r"(index), "n"(sizeof(T) == 4 ? 2 : 4));
  return base;
}

// Loads 16 bytes that no cache need keep. Returns zeros unless `valid`.
inline uint4 ld_evict_first(const void* source, bool valid) {
  uint4 v = {};
  if (valid)
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(source), "l"(createpolicy(true)));
  return v;
}

// Loads 1, 2 or 4 bytes into a whole register. If it were not relaxed, ptxas would wait for a warp-uniform one at once,
// to move it into a uniform register.
template <int BYTES> u32 ld_narrow(const void* source) {
  u32 bits;
  if constexpr (BYTES == 1) asm volatile("ld.relaxed.cta.global.u8 %0, [%1];" : "=r"(bits) : "l"(source));
  else if constexpr (BYTES == 2) asm volatile("ld.relaxed.cta.global.u16 %0, [%1];" : "=r"(bits) : "l"(source));
  else asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(bits) : "l"(source));
  return bits;
}

// Copies 4, 8 or 16 bytes to shared memory: the first `valid` are read, and the rest are zeros. Only 16 can bypass L1.
template <int BYTES> void cp_async(u32 target, const void* source, int valid) {
  if constexpr (BYTES == 16)
    PTX("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;", "r"(target), "l"(source), "r"(valid));
  else PTX("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;", "r"(target), "l"(source), "n"(BYTES), "r"(valid));
}
inline void cp_async_16(u32 target, const void* source, bool valid) { cp_async<16>(target, source, valid ? 16 : 0); }
inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> void cp_async_wait() { PTX("cp.async.wait_group %0;", "n"(PENDING)); }

// MMA operands lie in shared memory as lines: rows of 128 bytes, whose 16-byte vectors are swizzled by line % 8.
constexpr int LINE_BYTES = 128, LINE = 64;  // In bytes, and in 16-bit elements.
inline u32 swizzled(int line, int vec) { return line * LINE_BYTES + (vec ^ line % 8) * 16; }

// With lines of 64 or 32 bytes this is the swizzle of that name.
template <int BYTES> u32 swizzled_in(int line, int vec) {
  return BYTES == LINE_BYTES ? swizzled(line, vec)
                             : line * BYTES + (vec ^ line / (LINE_BYTES / BYTES) % (BYTES / 16)) * 16;
}

// Computes acc[16 x 8] += a[16 x 16] * b[16 x 8], from registers.
template <class T> void mma_sync(float (&acc)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
      "{%0,%1,%2,%3};"                                                                                      \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                              \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (is_bfloat16<T>()) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// The same over 32 of K, with 8 neighbours in a lane. That permutation of K is harmless, as both operands have it.
template <class T> void mma_sync(float (&acc)[4], uint4 low, uint4 high, uint4 b) {
  mma_sync<T>(acc, low.x, high.x, low.y, high.y, b.x, b.y);
  mma_sync<T>(acc, low.z, high.z, low.w, high.w, b.z, b.w);
}

// Loads four matrices of 8 rows of 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8, and gets word l % 4
// of row l / 4 of each.
inline void ldmatrix(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
// The same with each matrix transposed: lane l gets element l / 4 of rows 2 (l % 4) and 2 (l % 4) + 1.
inline void ldmatrix_trans(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Stores four 8 x 8 matrices, TRANSPOSED or not. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED> void stmatrix(u32 address, const u32 (&m)[4]) {
#define STORE(layout)                                                                                        \
  PTX("stmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 [%0], {%1, %2, %3, %4};", "r"(address), "r"(m[0]), \
      "r"(m[1]), "r"(m[2]), "r"(m[3]))
  if constexpr (TRANSPOSED) STORE(".trans");
  else STORE("");
#undef STORE
}

// Does what a transposing `stmatrix` does, with `address_of(lane)`. Before sm_90 each matrix is transposed in
// registers.
template <class Address> void store_transposed(Address address_of, const u32 (&m)[4]) {
  if constexpr (__CUDA_ARCH__ >= 900) stmatrix<true>(address_of(lane_id()), m);
  else
#pragma unroll
    for (int i = 0; i < 4; i++)
      PTX("{.reg .b32 row; movmatrix.sync.aligned.m8n8.trans.b16 row, %1; st.shared.b32 [%0], row;}",
          "r"(address_of(8 * i + lane_id() / 4) + lane_id() % 4 * 4), "r"(m[i]));
}
