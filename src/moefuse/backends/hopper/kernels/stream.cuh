// The layer for one token. Nothing is sorted: each GEMM's weights are cut by bytes into shares that keep every SM
// streaming. A share of the second GEMM takes its outputs through all of the token's experts, so no sum follows.
#pragma once
#include "activations.cuh"
#include "chunk.cuh"
#include "select.cuh"
#include "stream_adapters.cuh"
#include "warm.cuh"

struct Stream {
  float sums[WARPS][THREADS];  // by warp and by row of the share
  int experts[TOP_K];
  float weights[TOP_K], shared_score;
  int up_ticket, down_ticket;

  Tables tables() { return {experts, weights, &shared_score}; }
};

// The first GEMM, of the routed experts or of the shared one.
template <Matrix FIRST> struct UpPhase : UpShares<FIRST> {
  static constexpr bool ROUTED = FIRST == GATE;
  static constexpr u32 OUTPUTS = UpPhase::UpCut::OUTPUTS, SLOT_OUTPUTS = outputs_of(FIRST);

  template <class Wait>
  static void multiply(const Arguments& a, const Stream& s, u32 unit, u32 place, bool real, float* sums, Wait wait) {
    const u32 output = unit * OUTPUTS, slot = output / SLOT_OUTPUTS;
    multiply_chunk<FIRST, UpPhase>(a,
                                   !real    ? -1
                                   : ROUTED ? s.experts[slot]
                                            : 0,
                                   output % SLOT_OUTPUTS, place, a.x, ROUTED && WEIGHT_ON_INPUT ? s.weights[slot] : 1,
                                   sums, wait);
  }

  static void adapt(const Arguments& a, Stream& s, int share, float* sums) {
    if constexpr (rank_of(FIRST) > 0) add_first_adapter(a, s.tables(), share, sums);
  }

  template <class Sum> static void finish(const Arguments& a, const Stream& s, u32 unit, u32 row, Sum sum_of_row) {
    if (row >= OUTPUTS) return;
    const u32 output = unit * OUTPUTS + row, own = output % SLOT_OUTPUTS;
    const int expert = ROUTED ? s.experts[output / SLOT_OUTPUTS] : -1;
    const auto projected = [&](int half) {
      const int column = GATED ? gated_row(FIRST, own, half) : own;
      const float bias = expert < 0 ? 0 : load_float(a.gate_up_bias, i64(expert) * rows_of(GATE) + column);
      const float value = sum_of_row(row + half * UpPhase::HALF) + bias;
      if constexpr (SAVES)
        (ROUTED ? a.saved : a.shared_saved)[output / SLOT_OUTPUTS * rows_of(FIRST) + column] = narrow<Element>(value);
      return value;
    };
    const float h = GATED ? activate(projected(0), projected(1)) : activate(projected(0));
    (ROUTED ? a.h : a.shared_h)[output] = narrow<Element>(h);
  }
};

struct DownPhase : DownShares {
  static float weight_of(const Stream& s, int slot) { return WEIGHT_ON_INPUT ? 1 : s.weights[slot]; }

  template <class Wait>
  static void multiply(const Arguments& a, const Stream& s, u32 unit, u32 place, bool real, float* sums, Wait wait) {
    if constexpr (SHARED)
      if (place >= TOP_K * SLOT_CHUNKS)
        return multiply_chunk<SHARED_DOWN, DownCut>(a, real ? 0 : -1, unit * ROWS, place - TOP_K * SLOT_CHUNKS,
                                                    a.shared_h, given<SharedGate> ? s.shared_score : 1, sums, wait);
    const u32 slot = place / SLOT_CHUNKS;
    multiply_chunk<DOWN, DownCut>(a, real ? s.experts[slot] : -1, unit * ROWS, place % SLOT_CHUNKS, a.h + slot * WIDTH,
                                  weight_of(s, slot), sums, wait);
  }

  static void adapt(const Arguments& a, Stream& s, int share, float* sums) {
    if constexpr (DOWN_RANK > 0) add_second_adapter(a, s.tables(), share, sums);
  }

  template <class Sum> static void finish(const Arguments& a, const Stream& s, u32 unit, int row, Sum sum_of_row) {
    const int output = unit * ROWS + row;
    float total = sum_of_row(row);
    if constexpr (given<DownBias>) {
      for (int slot = 0; slot < TOP_K; slot++)
        if (s.experts[slot] >= 0)
          total += weight_of(s, slot) * load_float(a.down_bias, s.experts[slot] * HIDDEN + output);
    }
    a.out[output] = narrow<Element>(total);
  }
};

// All threads call `before_inputs` once, while their first weights load.
template <class Phase, class Wait> void multiply_share(const Arguments& a, Stream& s, int share, Wait before_inputs) {
  const u32 warp = warp_id(), chunks = Phase::size(share) * Phase::CHUNKS;
  for (int row = lane_id(); row < Phase::EACH * Phase::ROWS; row += 32) s.sums[warp][row] = 0;
  __syncwarp();
#pragma unroll 1
  for (u32 index = warp; index == warp || index < chunks; index += WARPS) {
    const u32 unit = min(index, chunks - 1) / Phase::CHUNKS;
    Phase::multiply(a, s, share * Phase::EACH + unit, index % Phase::CHUNKS, index < chunks,
                    &s.sums[warp][unit * Phase::ROWS], [&] {
                      if (index == warp) before_inputs();
                    });
  }
  // By now the warps are out of step, so that some still stream weights while others wait for the factors.
  if constexpr (ADAPTED) __syncwarp(), Phase::adapt(a, s, share, s.sums[warp]);
}

template <class Phase> void finish_share(const Arguments& a, Stream& s, int share) {
  const int unit = threadIdx.x / Phase::ROWS;
  __syncthreads();
  if (unit >= Phase::size(share)) return;
  Phase::finish(a, s, share * Phase::EACH + unit, threadIdx.x % Phase::ROWS, [&](int row) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += s.sums[warp][unit * Phase::ROWS + row];
    return total;
  });
}

constexpr int TICKET_TAKER = THREADS - 1;

template <Matrix FIRST> void run_up_share(const Arguments& a, Stream& s, int share) {
  if constexpr (FIRST == GATE || SHARED) {
    multiply_share<UpPhase<FIRST>>(a, s, share, [&] {
      if constexpr (FIRST == GATE && ADAPTED) warm_adapters(a, s.experts, share);
    });
    const int next = threadIdx.x == TICKET_TAKER ? atomicAdd(&a.counters->tickets, 1) : 0;
    finish_share<UpPhase<FIRST>>(a, s, share);
    if (threadIdx.x == TICKET_TAKER) s.up_ticket = next;
    __syncthreads();
    if constexpr (FIRST == GATE && DOWN_RANK > 0) {
      narrow_outputs(a, s.experts, share);
      __syncthreads();
    }
  }
}

// Shares go by ticket, and a block waits only once all shares of the first GEMM are with running blocks.
// Its registers leave room for `few_logits` to finish on the same SM.
extern "C" __global__ void __maxnreg__(96) stream(const __grid_constant__ Arguments a) {
  constexpr int SHARED_SHARES = UpShares<SHARED_GATE>::COUNT, UP_SHARES = SHARED_SHARES + UpShares<GATE>::COUNT;
  __shared__ Stream s;
  const bool takes_tickets = threadIdx.x == TICKET_TAKER;
  warm_weights(a);
  await_inputs();
  if (takes_tickets) {
    const int first = atomicAdd(&a.counters->tickets, 1), second = atomicAdd(a.counters->other_tickets, 1);
    s.up_ticket = first, s.down_ticket = second;
  }
  if (warp_id() == 0) assign_slots(a, s.tables(), 0, blockIdx.x == 0);
  __syncthreads();

  int finished = 0;
  for (int share = s.up_ticket; share < UP_SHARES; share = s.up_ticket, finished++) {
    if (SHARED && share < SHARED_SHARES) run_up_share<SHARED_GATE>(a, s, share);
    else run_up_share<GATE>(a, s, share - SHARED_SHARES);
  }
  if (takes_tickets && finished) count_release(&a.counters->done, finished);

  bool waits = true;
  for (int share = s.down_ticket; share < DownPhase::COUNT; share = s.down_ticket, waits = false) {
    int next;
    multiply_share<DownPhase>(a, s, share, [&] {
      if (waits) {
        if (takes_tickets) await_count(&a.counters->done, UP_SHARES);
        sync_block_anywhere();
      }
      if (takes_tickets) next = atomicAdd(a.counters->other_tickets, 1);
    });
    finish_share<DownPhase>(a, s, share);
    if (takes_tickets) s.down_ticket = next;
    __syncthreads();
  }
}
