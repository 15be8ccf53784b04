// The backward pass's small steps: a stable sort of the slots by expert, and the router's gradient.
// Triton has both, but one of its launches takes the host as long as ten of these.
#include "common/ptx.cuh"
#include "variant.cuh"  // small_steps.py generates it, with `Arguments`.

constexpr int THREADS = 1024, WARPS = THREADS / 32;
static_assert(EXPERTS <= THREADS && TOP_K <= 32);

// A block takes a span of slots.
extern "C" __global__ void __launch_bounds__(THREADS) count_slots(const __grid_constant__ Arguments a) {
  __shared__ int counts[THREADS];
  counts[threadIdx.x] = 0;
  __syncthreads();
  griddepcontrol_wait();
  const int first = blockIdx.x * a.span, length = min(a.span, a.count - first);
  for (int i = threadIdx.x; i < length; i += THREADS)
    if (const int expert = a.ids[first + i]; expert >= 0) atomicAdd(&counts[expert], 1);
  __syncthreads();
  if (threadIdx.x < EXPERTS) a.span_counts[blockIdx.x * EXPERTS + threadIdx.x] = counts[threadIdx.x];
}

// The whole block calls this. It returns the sum of the lower threads' values.
inline int exclusive_scan(int value) {
  __shared__ int of_warp[WARPS];
  int sum = value;
  for (int distance = 1; distance < 32; distance *= 2)
    if (const int below = __shfl_up_sync(WHOLE_WARP, sum, distance); lane_id() >= distance) sum += below;
  __syncthreads();
  if (lane_id() == 31) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(WHOLE_WARP, lane_id() < threadIdx.x / 32 ? of_warp[lane_id()] : 0);
}

// A block places the span that it counted. Its warps take turns, which keeps each expert's slots in rising order.
extern "C" __global__ void __launch_bounds__(THREADS) sort_slots(const __grid_constant__ Arguments a) {
  __shared__ int next_row[THREADS], totals[THREADS];
  next_row[threadIdx.x] = totals[threadIdx.x] = 0;
  __syncthreads();
  griddepcontrol_wait();
  constexpr int AT_ONCE = THREADS / EXPERTS;  // So many threads share the sum of one expert's counts.
  int earlier = 0, total = 0;
#pragma unroll 8
  for (int span = threadIdx.x / EXPERTS; threadIdx.x < AT_ONCE * EXPERTS && span < gridDim.x; span += AT_ONCE) {
    const int count = a.span_counts[span * EXPERTS + threadIdx.x % EXPERTS];
    total += count, earlier += span < blockIdx.x ? count : 0;
  }
  atomicAdd(&totals[threadIdx.x % EXPERTS], total), atomicAdd(&next_row[threadIdx.x % EXPERTS], earlier);
  __syncthreads();
  const int rows = totals[threadIdx.x], start = exclusive_scan(rows);
  next_row[threadIdx.x] += start;

  if (blockIdx.x == 0) {
    const int tiles = ceil_div(rows, a.tile_rows), first_tile = exclusive_scan(tiles);
    for (int tile = 0; tile < tiles; tile++) {
      int* const entry = a.tiles + 3 * (first_tile + tile);
      entry[0] = threadIdx.x, entry[1] = start + tile * a.tile_rows,
      entry[2] = start + min(rows, (tile + 1) * a.tile_rows);
    }
    if (threadIdx.x < EXPERTS) a.bounds[threadIdx.x] = start;
    if (threadIdx.x == EXPERTS - 1) a.bounds[EXPERTS] = start + rows, a.bounds[EXPERTS + 1] = first_tile + tiles;
  }

  const int first = blockIdx.x * a.span, length = min(a.span, a.count - first);
  for (int done = 0; done < length; done += THREADS) {
    const bool exists = done + threadIdx.x < length;
    const int slot = first + done + threadIdx.x, expert = exists ? a.ids[slot] : -1;
    const u32 peers = __match_any_sync(WHOLE_WARP, expert);
    const int rank = __popc(peers & (1u << lane_id()) - 1);
    int row = -1;
    for (int turn = 0; turn < min(WARPS, ceil_div(length - done, 32)); turn++) {
      __syncthreads();
      if (turn != threadIdx.x / 32) continue;
      if (expert >= 0) row = next_row[expert] + rank;
      __syncwarp();
      if (expert >= 0 && rank == 0) next_row[expert] = row + __popc(peers);
    }
    if (exists) a.row_of[slot] = row;
    if (row >= 0) a.slots[row] = slot;
  }
}

enum class Scoring { softmax, sigmoid, sqrt_softplus };

inline float sigmoid(float z) { return 1 / (1 + expf(-z)); }
inline float softplus(float z) { return z > 20 ? z : log1pf(expf(z)); }

template <class T> void store(T* target, float value) {
  if constexpr (same<T, float>) *target = value;
  else *target = from_float<T>(value);
}

// Computes `routing.choose_backward`. A warp takes a token, and lane j its j-th choice.
extern "C" __global__ void __launch_bounds__(256) routing_backward(const __grid_constant__ Arguments a) {
  constexpr bool SOFTMAX = Scoring::SCORING == Scoring::softmax, SIGMOID = Scoring::SCORING == Scoring::sigmoid;
  static_assert(SOFTMAX || SIGMOID || Scoring::SCORING == Scoring::sqrt_softplus);
  const int lane = lane_id();
  const i64 token = blockIdx.x * 8 + threadIdx.x / 32;
  griddepcontrol_wait();
  if (token >= a.count) return;
  const float* const logits = a.logits + token * EXPERTS;
  const int id = lane < TOP_K ? a.ids[token * TOP_K + lane] : -1;
  float top = -3.4028234663852886e38f, divisor = 0;
  if constexpr (SOFTMAX) {
    for (int expert = lane; expert < EXPERTS; expert += 32) top = fmaxf(top, logits[expert]);
    for (int bit = 16; bit; bit /= 2) top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, bit));
    for (int expert = lane; expert < EXPERTS; expert += 32) divisor += expf(logits[expert] - top);
    divisor = sum_of_lanes(divisor);
  }
  const auto score = [&](float z) {
    return SOFTMAX ? expf(z - top) / divisor : SIGMOID ? sigmoid(z) : sqrtf(softplus(z));
  };

  const float logit = logits[max(id, 0)];
  float weight = id < 0 ? 0 : score(logit), grad = id < 0 ? 0 : SCALE * a.grad_weights[token * TOP_K + lane];
  if constexpr (RENORMALIZE) {
    const float total = sum_of_lanes(weight);
    weight = total == 0 ? 0 : weight / total;
    grad -= sum_of_lanes(grad * weight);
  }
  grad *= weight;  // This gradient of the score's logarithm stays finite however small the score is.
  if constexpr (SIGMOID) grad *= sigmoid(-logit);
  else if constexpr (!SOFTMAX) grad *= sigmoid(fmaxf(logit, -30)) / (2 * softplus(fmaxf(logit, -30)));
  const float of_divisor = SOFTMAX && !RENORMALIZE ? sum_of_lanes(grad) : 0;

  for (int first = 0; first < EXPERTS; first += 32) {
    const int expert = first + lane;
    float total = 0;
    for (int j = 0; j < TOP_K; j++) {
      const float offered = __shfl_sync(WHOLE_WARP, grad, j);
      if (__shfl_sync(WHOLE_WARP, id, j) == expert) total += offered;
    }
    if (expert >= EXPERTS) continue;
    if constexpr (SOFTMAX && !RENORMALIZE) total -= score(logits[expert]) * of_divisor;
    store(static_cast<GradLogit*>(a.grad_logits) + token * EXPERTS + expert, total);
  }
}
