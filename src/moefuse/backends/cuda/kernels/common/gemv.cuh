// The layer for one token, as two GEMVs. Nothing is sorted: the weights are cut by bytes into work items that keep
// every SM loading. An item of the second GEMV takes its outputs through all of the token's experts, so no combine
// follows.
#include "common/activations.cuh"
#include "common/gemv_chunk.cuh"
#include "common/routing.cuh"
#include "common/gemv_lora.cuh"
#include "common/prefetch.cuh"

struct GemvState {
  float sums[WARPS][THREADS];  // By warp, and by row of the work item.
  int experts[TOP_K];
  float weights[TOP_K], shared_score;
  int up_item, down_item;

  Tables tables() { return {experts, weights, &shared_score}; }
};

// The first GEMV, of the routed experts or of the shared one.
template <Matrix FIRST> struct UpPhase : UpItems<FIRST> {
  static constexpr bool ROUTED = FIRST == GATE;
  static constexpr u32 OUTPUTS = UpPhase::UpTiling::OUTPUTS, SLOT_OUTPUTS = outputs_of(FIRST);

  template <class Wait> static void multiply(const Arguments& a, GemvState& s, int item, Wait before_inputs) {
    const auto locate = [&](u32 index) {
      const u32 tile = index / UpPhase::CHUNKS, output = (item * UpPhase::EACH + tile) * OUTPUTS;
      const u32 slot = output / SLOT_OUTPUTS;
      const int expert = ROUTED ? s.experts[slot] : 0;
      const float weight = ROUTED && WEIGHT_ON_INPUT ? s.weights[slot] : 1;
      return ChunkPlace{expert, output % SLOT_OUTPUTS, index % UpPhase::CHUNKS, 0, tile * UpPhase::ROWS, weight};
    };
    multiply_chunks<FIRST, UpPhase, WARPS>(a, warp_id(), UpPhase::size(item) * UpPhase::CHUNKS, locate, a.x,
                                           s.sums[warp_id()], before_inputs);
  }

  template <class Sum> static void finish(const Arguments& a, const GemvState& s, u32 tile, u32 row, Sum sum_of_row) {
    if (row >= OUTPUTS) return;
    const u32 output = tile * OUTPUTS + row, own = output % SLOT_OUTPUTS;
    const int expert = ROUTED ? s.experts[output / SLOT_OUTPUTS] : -1;
    const auto preact = [&](int half) {
      const int column = GATED ? gated_row(FIRST, own, half) : own;
      const float bias = expert < 0 ? 0 : load_float(a.gate_up_bias, i64(expert) * rows_of(GATE) + column);
      const float value = sum_of_row(row + half * UpPhase::HALF) + bias;
      if constexpr (SAVES)
        (ROUTED ? a.preact : a.shared_preact)[output / SLOT_OUTPUTS * rows_of(FIRST) + column] =
            from_float<Element>(value);
      return value;
    };
    const float h = GATED ? activate(preact(0), preact(1)) : activate(preact(0));
    (ROUTED ? a.h : a.shared_h)[output] = from_float<Element>(h);
  }
};

struct DownPhase : DownItems {
  static float weight_of(const GemvState& s, int slot) { return WEIGHT_ON_INPUT ? 1 : s.weights[slot]; }

  // The shared expert may have another format, so it has its own warps.
  static constexpr int SHARED_CHUNKS = CHUNKS - TOP_K * SLOT_CHUNKS;
  static constexpr int SHARED_WARPS = lesser(ceil_div(WARPS * SHARED_CHUNKS, CHUNKS), WARPS - 1);

  template <Matrix MATRIX, class Wait> static void multiply_by(const Arguments& a, GemvState& s, int item, Wait wait) {
    constexpr bool ROUTED = MATRIX == DOWN;
    constexpr u32 OF_SLOT = ROUTED ? SLOT_CHUNKS : SHARED_CHUNKS, OF_TILE = ROUTED ? TOP_K * OF_SLOT : OF_SLOT;
    const auto locate = [&](u32 index) {
      const u32 row = index / OF_TILE * ROWS, slot = index % OF_TILE / OF_SLOT;
      const int expert = ROUTED ? s.experts[slot] : 0;
      const float weight = ROUTED ? weight_of(s, slot) : given<SharedGate> ? s.shared_score : 1;
      return ChunkPlace{expert, item * EACH * ROWS + row, index % OF_SLOT, slot * WIDTH, row, weight};
    };
    constexpr int OWN_WARPS = ROUTED ? WARPS - SHARED_WARPS : SHARED_WARPS;
    const int warp = warp_id();
    multiply_chunks<MATRIX, DownTiling, OWN_WARPS>(a, warp - ROUTED * SHARED_WARPS, size(item) * OF_TILE, locate,
                                                   ROUTED ? a.h : a.shared_h, s.sums[warp], wait);
  }
  template <class Wait> static void multiply(const Arguments& a, GemvState& s, int item, Wait before_inputs) {
    if constexpr (SHARED)
      if (warp_id() < SHARED_WARPS) return multiply_by<SHARED_DOWN>(a, s, item, before_inputs);
    multiply_by<DOWN>(a, s, item, before_inputs);
  }

  template <class Sum> static void finish(const Arguments& a, const GemvState& s, u32 tile, int row, Sum sum_of_row) {
    const int output = tile * ROWS + row;
    float total = sum_of_row(row);
    if constexpr (given<DownBias>) {
      for (int slot = 0; slot < TOP_K; slot++)
        if (s.experts[slot] >= 0)
          total += weight_of(s, slot) * load_float(a.down_bias, s.experts[slot] * HIDDEN + output);
    }
    a.out[output] = from_float<Element>(total);
  }
};

// All threads call `before_inputs` once, while their first weights load.
template <class Phase, class Wait> void multiply_item(const Arguments& a, GemvState& s, int item, Wait before_inputs) {
  const u32 warp = warp_id();
  for (int row = lane_id(); row < Phase::EACH * Phase::ROWS; row += 32) s.sums[warp][row] = 0;
  __syncwarp();
  Phase::multiply(a, s, item, before_inputs);
  // By now the warps are out of step, so that some still load weights while others wait for the LoRA factors.
  if constexpr (HAS_LORA) __syncwarp();
  if constexpr (same<Phase, UpPhase<GATE>> && GATE_UP_RANK > 0) add_gate_up_lora(a, s.tables(), item, s.sums[warp]);
  if constexpr (same<Phase, DownPhase> && DOWN_RANK > 0) add_down_lora(a, s.tables(), item, s.sums[warp]);
}

template <class Phase> void finish_item(const Arguments& a, GemvState& s, int item) {
  const int tile = threadIdx.x / Phase::ROWS;
  __syncthreads();
  if (tile >= Phase::size(item)) return;
  Phase::finish(a, s, item * Phase::EACH + tile, threadIdx.x % Phase::ROWS, [&](int row) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += s.sums[warp][tile * Phase::ROWS + row];
    return total;
  });
}

constexpr int SCHEDULER_THREAD = THREADS - 1;

template <Matrix FIRST> void run_up_item(const Arguments& a, GemvState& s, int item) {
  if constexpr (FIRST == GATE || SHARED) {
    int next = 0;
    multiply_item<UpPhase<FIRST>>(a, s, item, [&] {
      if (threadIdx.x == SCHEDULER_THREAD) next = atomicAdd(&a.counters->next_index, 1);
      if constexpr (FIRST == GATE && HAS_LORA) prefetch_loras(a, s.experts, item);
    });
    finish_item<UpPhase<FIRST>>(a, s, item);
    if (threadIdx.x == SCHEDULER_THREAD) s.up_item = next;
    __syncthreads();
    if constexpr (FIRST == GATE && DOWN_RANK > 0) {
      shrink_outputs(a, s.experts, item);
      __syncthreads();
    }
  }
}

// Work items come from atomic counters, and a block waits only once running blocks hold all items of the first phase.
// Its registers leave room for `few_logits` to finish on the same SM.
extern "C" __global__ void __maxnreg__(96) gemv(const __grid_constant__ Arguments a) {
  constexpr int SHARED_ITEMS = UpItems<SHARED_GATE>::COUNT, UP_ITEMS = SHARED_ITEMS + UpItems<GATE>::COUNT;
  __shared__ GemvState s;
  const bool schedules = threadIdx.x == SCHEDULER_THREAD;
  prefetch_weights(a);
  griddepcontrol_wait();
  if (schedules) {
    const int first = atomicAdd(&a.counters->next_index, 1), second = atomicAdd(a.counters->other_indices, 1);
    s.up_item = first, s.down_item = second;
  }
  if (warp_id() == 0) assign_slots(a, s.tables(), 0, blockIdx.x == 0);
  __syncthreads();

  int finished = 0;
  for (int item = s.up_item; item < UP_ITEMS; item = s.up_item, finished++) {
    if (SHARED && item < SHARED_ITEMS) run_up_item<SHARED_GATE>(a, s, item);
    else run_up_item<GATE>(a, s, item - SHARED_ITEMS);
  }
  if (schedules && finished) red_release(&a.counters->done, finished);

  bool waits = true;
  for (int item = s.down_item; item < DownPhase::COUNT; item = s.down_item, waits = false) {
    int next = 0;
    multiply_item<DownPhase>(a, s, item, [&] {
      if (waits) {
        if (schedules) await_count(&a.counters->done, UP_ITEMS);
        barrier_sync();
      }
      if (schedules) next = atomicAdd(a.counters->other_indices, 1);
    });
    finish_item<DownPhase>(a, s, item);
    if (schedules) s.down_item = next;
    __syncthreads();
  }
}
