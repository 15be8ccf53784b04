// The epilogue of the down dgrad, whose accumulators are the gradient of h before the routing weight. They are
// transposed as in epilogue.cuh, then go back through the activation, 8 columns of a token at a time.
#include "common/activations.cuh"
#include "sm90/mma.cuh"

constexpr int PREACT_COLUMNS = PREACT_HALVES * WIDTH;

// The pre-activations of 8 outputs lie in one 16-byte vector for each half.
inline int preact_column(int output, int half) { return INTERLEAVED ? 2 * output + 8 * half : half * WIDTH + output; }

// What a thread loads for one round: one token's pre-activations, in each block of 64 outputs.
struct SavedPreact {
  uint4 of[2][PREACT_HALVES];
  GivenWeight weight;

  void load(const Arguments& a, bool exists, const int* slot, int output) {
    const u64 own = exists ? *slot : 0;
#pragma unroll
    for (int i = 0; i < 2 * PREACT_HALVES; i++) {
      const int first = output + i % 2 * 64;
      of[i % 2][i / 2] =
          ld_evict_first(a.preact + own * PREACT_COLUMNS + preact_column(first, i / 2), exists && first < WIDTH);
    }
    if constexpr (!WEIGHT_ON_INPUT) weight = a.given_weights[own];
  }
};

// For 8 outputs, stores the pre-activations' gradients and the weighted h. Returns a term of the weight's gradient.
inline float activation_backward(const Arguments& a, u64 row, int output, bool exists, uint4 packed_grads,
                                 const uint4 (&saved)[PREACT_HALVES], float weight) {
  float grads[8], values[16], weighted[8], dot = 0;
  unpack<Element>(grads, packed_grads);
#pragma unroll
  for (int half = 0; half < PREACT_HALVES; half++) unpack<Element>(values + 8 * half, saved[half]);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    float &gate = values[INTERLEAVED ? 2 * i : i], &up = values[INTERLEAVED ? 2 * i + 1 : 8 + i];
    const float factor = PREACT_HALVES == 2 ? up_factor(up) : 1, h = activate(gate) * factor, grad = grads[i] * weight;
    dot = fmaf(grads[i], h, dot), weighted[i] = h * weight;
    if constexpr (PREACT_HALVES == 2) up = up_gradient(grad, gate, up);
    gate = gate_gradient(grad * factor, gate);
  }
  const auto store = [&](bool wanted, Element* target, const float* eight) {
    if (const uint4 packed = pack<Element>(eight); wanted) __stcs(reinterpret_cast<uint4*>(target), packed);
  };
#pragma unroll
  for (int half = 0; half < PREACT_HALVES; half++)
    store(exists, a.grad_preact + row * PREACT_COLUMNS + preact_column(output, half), values + 8 * half);
  store(exists && a.h, a.h + row * WIDTH + output, weighted);
  return dot;  // Past the last output h is 0.
}

template <class Format>
__forceinline__ void store_gradients(const Arguments& a, const Tile& tile, const int* slots, const Accumulators& acc,
                                     const RowTerms<Format>& terms, Pipeline& pipeline, int consumer, u32& round) {
  constexpr int ROUNDS = TILE_TOKENS / ROUND_TOKENS, AHEAD = 2;  // AHEAD rounds of loads are in flight.
  const int thread = threadIdx.x % 128, lane = lane_id(), first = tile.first_output(consumer),
            output = first + thread % 8 * 8;
  const u32 written = swizzled(lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2),
            read = swizzled(thread / 8, thread % 8);
  const auto line_in = [&](int index) { return index * ROUND_TOKENS + thread / 8; };
  SavedPreact saved[ROUNDS];
  const auto load = [&](int index) {
    if (index < ROUNDS) saved[index].load(a, line_in(index) < tile.rows, slots + line_in(index), output);
  };

  load(0);
  u32 matrices[ROUNDS][2][4];  // Downcasting all accumulators first frees registers for those loads.
#pragma unroll
  for (int i = 0; i < 8 * ROUNDS; i++) {
    matrices[i / 8][i / 4 % 2][i % 4] = pack_results<Format>(i % 4, [&](int half, int eight, int odd) {
      const float value = acc[i / 4 % 2][i / 8 * 8 + 4 * eight + 2 * half + odd];
      return Format::TRANSPOSES && !HAS_LORA ? value * terms.factor() : value;
    });
    if (i % 4 == 3) fence_operand(matrices[i / 8][i / 4 % 2]);
  }
#pragma unroll
  for (int index = 1; index < AHEAD; index++) load(index);

#pragma unroll
  for (int index = 0; index < ROUNDS; index++) {
    if (index * ROUND_TOKENS >= tile.rows) break;
    auto& buffers = pipeline.outputs[consumer][round++ % OUTPUT_BUFFERS];
    if constexpr (OUTPUT_BUFFERS == 1) bar_sync(CONSUMER_BARRIER + consumer, 128);
#pragma unroll
    for (int block = 0; block < 2; block++)
      stage_results<Format>(buffers, block, [&](int) { return written; }, matrices[index][block]);
    load(index + AHEAD);
    bar_sync(CONSUMER_BARRIER + consumer, 128);
    const int line = line_in(index);
    float dot = 0;
#pragma unroll
    for (int block = 0; block < 2; block++)
      dot += activation_backward(a, tile.first_row + line, output + 64 * block,
                                 line < tile.rows && output + 64 * block < WIDTH,
                                 *reinterpret_cast<const uint4*>(buffers[block] + read), saved[index].of[block],
                                 WEIGHT_ON_INPUT ? 1 : to_float(saved[index].weight));
    dot = sum_of_lanes<8>(dot);
    if (!WEIGHT_ON_INPUT && line < tile.rows && thread % 8 == 0)
      a.grad_weights[i64(first / 128) * a.tokens * TOP_K + slots[line]] = dot;
  }
}
