// The layer for one token. Nothing is sorted: each GEMM's weights are cut by bytes into shares that keep every SM
// streaming, and go from memory straight to registers. A share of the second GEMM takes its outputs through all of
// the token's experts, so no sum follows.
#pragma once
#include "activations.cuh"
#include "select.cuh"
#include "warm.cuh"

constexpr int SPAN = 256;  // elements that a warp loads with one instruction
constexpr int LOADS = 8;   // that a thread has in flight; more would only delay the signal between the GEMMs

struct Stream {
  float sums[WARPS][THREADS];  // by warp and by row of the share
  int experts[TOP_K];
  float weights[TOP_K], shared_score;
  int up_ticket, down_ticket;
};

// A unit is PAIRS low and PAIRS high weight rows. A warp loads a chunk of it at a time: SPANS spans of each row.
template <int DEPTH> struct Cut {
  static constexpr int SPANS = DEPTH >= 8 * SPAN ? 4 : DEPTH % (2 * SPAN) == 0 ? 2 : 1;
  static constexpr int PAIRS = LOADS / 2 / SPANS, ROWS = 2 * PAIRS, LENGTH = SPANS * SPAN;
};

struct Chunk {
  const Element *low, *high, *input;  // in the first low row, the first high row and the activations
  int low_stride, high_stride;
  int length;  // of the reduction from here on; 0 if there is nothing to do
  float factor;
};

// Low rows are gate rows and high rows up rows. Without a gate, the high rows follow the low ones.
struct UpPhase : Cut<HIDDEN> {
  static constexpr int OUTPUTS = GATED ? PAIRS : ROWS, SHARED_UNITS = SHARED_WIDTH / OUTPUTS;
  static constexpr int UNITS = SHARED_UNITS + TOP_K * WIDTH / OUTPUTS, CHUNKS = ceil_div(HIDDEN, LENGTH);
  static_assert((WIDTH | SHARED_WIDTH) % OUTPUTS == 0);

  static Chunk chunk(const Arguments& a, const Stream& s, u32 unit, u32 place) {
    const int k = place * LENGTH;
    const auto rows = [&](Matrix low, Matrix high, int expert, int row, float factor) {
      return Chunk{run_at(a, low, expert, row) + k,
                   run_at(a, high, expert, GATED ? row : row + PAIRS) + k,
                   a.x + k,
                   int(run_stride(low)),
                   int(run_stride(high)),
                   expert < 0 ? 0 : HIDDEN - k,
                   factor};
    };
    if (SHARED && int(unit) < SHARED_UNITS) return rows(SHARED_GATE, SHARED_UP, 0, unit * OUTPUTS, 1);
    const u32 output = (unit - SHARED_UNITS) * OUTPUTS, slot = output / WIDTH;
    return rows(GATE, UP, s.experts[slot], output % WIDTH, WEIGHT_ON_INPUT ? s.weights[slot] : 1);
  }

  template <class Sum> static void finish(const Arguments& a, const Stream& s, u32 unit, int row, Sum sum_of_row) {
    const int output = unit * OUTPUTS + row - SHARED_WIDTH;  // below zero for the shared expert
    if (row >= OUTPUTS) return;
    const int expert = output < 0 ? -1 : s.experts[u32(output) / WIDTH], own = u32(output) % WIDTH;
    const auto projected = [&](int half) {
      const int entry = !GATED ? own : INTERLEAVED ? 2 * own + half : half * WIDTH + own;
      const float bias = expert < 0 ? 0 : load_float(a.gate_up_bias, i64(expert) * (GATED ? 2 : 1) * WIDTH + entry);
      return sum_of_row(row + half * PAIRS) + bias;
    };
    const float h = GATED ? activate(projected(0), projected(1)) : activate(projected(0));
    (output < 0 ? a.shared_h + SHARED_WIDTH : a.h)[output] = narrow<Element>(h);
  }
};

// The reduction runs through the slots, then the shared expert.
struct DownPhase : Cut<WIDTH> {
  static constexpr int SLOT_CHUNKS = ceil_div(WIDTH, LENGTH);
  static constexpr int UNITS = HIDDEN / ROWS, CHUNKS = TOP_K * SLOT_CHUNKS + ceil_div(SHARED_WIDTH, LENGTH);
  static_assert(HIDDEN % ROWS == 0);

  static float weight_of(const Stream& s, int slot) { return WEIGHT_ON_INPUT ? 1 : s.weights[slot]; }

  static Chunk chunk(const Arguments& a, const Stream& s, u32 unit, u32 place) {
    const auto rows = [&](Matrix matrix, int expert, const Element* input, int k, int depth, float factor) {
      const Element* const low = run_at(a, matrix, expert, unit * ROWS) + k;
      const int stride = run_stride(matrix);
      return Chunk{low,    low + PAIRS * run_stride(matrix), input + k, stride,
                   stride, expert < 0 ? 0 : depth - k,       factor};
    };
    if (SHARED && place >= TOP_K * SLOT_CHUNKS) {
      const int k = (place - TOP_K * SLOT_CHUNKS) * LENGTH;
      return rows(SHARED_DOWN, 0, a.shared_h, k, SHARED_WIDTH, given<SharedGate> ? s.shared_score : 1);
    }
    const u32 slot = place / SLOT_CHUNKS;
    return rows(DOWN, s.experts[slot], a.h + slot * WIDTH, place % SLOT_CHUNKS * LENGTH, WIDTH, weight_of(s, slot));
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

// A phase's units in equal shares, which fill whole waves of blocks.
template <class Phase> struct Shares {
  static constexpr int MOST = THREADS / Phase::ROWS;  // a thread finishes a row
  static constexpr int EACH = ceil_div(Phase::UNITS, PROCESSORS* ceil_div(Phase::UNITS, PROCESSORS* MOST));
  static constexpr int COUNT = ceil_div(Phase::UNITS, EACH);

  static int size(int share) { return min(EACH, Phase::UNITS - share * EACH); }
};

// Each pair of rows is multiplied as 16 x 32: a row's span lies along 8 lines, and the input's along 8 columns. So the
// terms that count are on two diagonals. Adds them up in lane 0.
inline float2 diagonal_sums(const float (&products)[4]) {
  const bool odd = lane_id() & 4;
  float2 sums = {odd ? products[1] : products[0], odd ? products[3] : products[2]};
  const auto add_lane = [&](int flipped_bits) {
    sums.x += __shfl_xor_sync(WHOLE_WARP, sums.x, flipped_bits);
    sums.y += __shfl_xor_sync(WHOLE_WARP, sums.y, flipped_bits);
  };
  add_lane(4), add_lane(9), add_lane(18);  // term g is in lane 4g + g / 2
  return sums;
}

// All threads call `before_inputs` once, while their first weights load.
template <class Phase, class Wait> void multiply_share(const Arguments& a, Stream& s, int share, Wait before_inputs) {
  constexpr int PAIRS = Phase::PAIRS, SPANS = Phase::SPANS, EACH = Shares<Phase>::EACH;
  const u32 warp = warp_id(), lane = lane_id(), chunks = Shares<Phase>::size(share) * Phase::CHUNKS;
  for (int row = lane; row < EACH * Phase::ROWS; row += 32) s.sums[warp][row] = 0;
  __syncwarp();
#pragma unroll 1
  for (u32 index = warp; index == warp || index < chunks; index += WARPS) {
    const u32 unit = min(index, chunks - 1) / Phase::CHUNKS;
    const Chunk chunk = Phase::chunk(a, s, share * EACH + unit, index % Phase::CHUNKS);
    const int length = index < chunks ? chunk.length : 0;
    uint4 low[SPANS][PAIRS], high[SPANS][PAIRS];
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
#pragma unroll
      for (int span = 0; span < SPANS; span++) {
        const int k = span * SPAN + 8 * lane;
        low[span][pair] = load_once(chunk.low + pair * chunk.low_stride + k, k < length);
        high[span][pair] = load_once(chunk.high + pair * chunk.high_stride + k, k < length);
      }
    }
    if (index == warp) before_inputs();
    if (length == 0) continue;
    uint4 inputs[SPANS];
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
      const int k = span * SPAN + 8 * lane;
      inputs[span] = k < length ? *reinterpret_cast<const uint4*>(chunk.input + k) : uint4{};
    }
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      float products[4] = {};
#pragma unroll
      for (int span = 0; span < SPANS; span++) {
        const uint4 l = low[span][pair], h = high[span][pair], input = inputs[span];
        warp_product<Element>(products, l.x, h.x, l.y, h.y, input.x, input.y);
        warp_product<Element>(products, l.z, h.z, l.w, h.w, input.z, input.w);
      }
      const float2 sums = diagonal_sums(products);
      float* const row = &s.sums[warp][unit * Phase::ROWS + pair];
      if (lane == 0) row[0] += chunk.factor * sums.x, row[PAIRS] += chunk.factor * sums.y;
    }
  }
}

template <class Phase> void finish_share(const Arguments& a, Stream& s, int share) {
  const int unit = threadIdx.x / Phase::ROWS;
  __syncthreads();
  if (unit >= Shares<Phase>::size(share)) return;
  Phase::finish(a, s, share * Shares<Phase>::EACH + unit, threadIdx.x % Phase::ROWS, [&](int row) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += s.sums[warp][unit * Phase::ROWS + row];
    return total;
  });
}

// Shares go by ticket, and a block waits only once all shares of the first GEMM are with running blocks.
// Its registers leave room for `few_logits` to finish on the same SM.
extern "C" __global__ void __maxnreg__(96) stream(const __grid_constant__ Arguments a) {
  __shared__ Stream s;
  const bool takes_tickets = threadIdx.x == THREADS - 1;
  warm_weights(a);
  await_inputs();
  if (takes_tickets) {
    const int first = atomicAdd(&a.counters->tickets, 1), second = atomicAdd(&a.counters->down_tickets, 1);
    s.up_ticket = first, s.down_ticket = second;
  }
  if (warp_id() == 0) assign_slots(a, {s.experts, s.weights, &s.shared_score}, 0, blockIdx.x == 0);
  __syncthreads();

  int finished = 0;
  for (int share = s.up_ticket; share < Shares<UpPhase>::COUNT; share = s.up_ticket, finished++) {
    multiply_share<UpPhase>(a, s, share, [] {});
    const int next = takes_tickets ? atomicAdd(&a.counters->tickets, 1) : 0;
    finish_share<UpPhase>(a, s, share);
    if (takes_tickets) s.up_ticket = next;
    __syncthreads();
  }
  if (takes_tickets && finished) count_release(&a.counters->done, finished);

  bool waits = true;
  for (int share = s.down_ticket; share < Shares<DownPhase>::COUNT; share = s.down_ticket, waits = false) {
    int next;
    multiply_share<DownPhase>(a, s, share, [&] {
      if (waits) {
        if (takes_tickets) await_count(&a.counters->done, Shares<UpPhase>::COUNT);
        __syncthreads();
      }
      if (takes_tickets) next = atomicAdd(&a.counters->down_tickets, 1);
    });
    finish_share<DownPhase>(a, s, share);
    if (takes_tickets) s.down_ticket = next;
    __syncthreads();
  }
}
