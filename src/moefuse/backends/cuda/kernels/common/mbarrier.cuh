// Barriers in shared memory, which sm_80 has too. What concerns clusters or transaction counts needs sm_90.
#include "common/ptx.cuh"

inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %cluster_ctarank;" : "=r"(rank));
  return rank;
}
inline u32 mapa(int rank, const void* pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

struct Mbarrier {
  u64 state;

  void init(int arrivals) { PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(shared_address(this)), "r"(arrivals)); }
  void arrive() { PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(shared_address(this))); }
  void arrive_cluster(int rank) { PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(mapa(rank, this))); }
  void arrive_expect_tx_cluster(int rank, int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;", "r"(mapa(rank, this)), "r"(bytes));
  }
  // Stores to another block's `target`, and counts the 4 bytes on that block's copy of this barrier.
  void st_async(int rank, int* target, int value) {
    PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];", "r"(mapa(rank, target)),
        "r"(value), "r"(mapa(rank, this)));
  }
  void arrive_expect_tx(int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(shared_address(this)), "r"(bytes));
  }
  // Arrives once this thread's earlier cp.async copies have landed.
  void cp_async_arrive() { PTX("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", "r"(shared_address(this))); }
  // On a new barrier a wait for parity 1 returns at once.
  void wait(u32 parity) {
    // Before sm_90 nothing suspends a waiting warp, whose spinning would take issue slots from the others.
    while (!test_wait<(__CUDA_ARCH__ >= 900)>(parity))
      if constexpr (__CUDA_ARCH__ < 900) __nanosleep(32);
  }
  // With SUSPENDS it is try_wait, which may sleep for a short while.
  template <bool SUSPENDS = false> bool test_wait(u32 parity) {
    u32 done;
#define WAIT(kind)                                                                                           \
  asm volatile("{.reg .pred p; mbarrier." kind ".parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}" \
               : "=r"(done)                                                                                  \
               : "r"(shared_address(this)), "r"(parity)                                                      \
               : "memory")
    if constexpr (SUSPENDS) WAIT("try_wait");
    else WAIT("test_wait");
#undef WAIT
    return done;
  }
};

// A position in a ring of barriers, like CUTLASS's PipelineState.
template <int SIZE> struct Cursor {
  int index = 0;
  u32 parity = 0;

  Cursor next() const { return index + 1 == SIZE ? Cursor{0, parity ^ 1} : Cursor{index + 1, parity}; }
  void advance() { *this = next(); }
};
