// The state that the kernels of one call share. abi.py generates `Arguments`, `Group` and `Progress`.
//
// A slot is one (token, choice) pair, numbered token * TOP_K + choice. A row is a slot's place when sorted by expert.
#include "common/ptx.cuh"
#include "common/weights.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int LOGITS = EXPERTS + given<SharedGate>;  // The shared expert's gate is one more router row.

constexpr bool DGRAD = DOWN_DGRAD || GATE_UP_DGRAD;  // The kernel runs one GEMM, on rows that come sorted.

// The first kernel of each call zeroes these. The contended ones have a cache line each.
struct Counters {
  alignas(128) int next_index;
  alignas(128) int other_indices[2 * PARTITIONS];  // One for each partition of each GEMM; or the GEMV's second phase.
  alignas(128) int done;                           // Counts finished down tiles, or the GEMV's finished up items.
  int next_row;                                    // W4A8 has handed out so many rows of h to be quantized.
  alignas(128) int rows[EXPERTS];
  Progress groups[1];
};
static_assert(offsetof(Counters, groups) <= 4 * COUNTER_HEAD_WORDS);

// The routing tables: in global memory, or for a few tokens in each block's shared memory.
struct Tables {
  int* experts;
  float* weights;
  float* shared_scores;
  int* slots;
  int* group_count;
  Group* groups;
};

// `row_scales` has a pair for each row of each weight tensor, in the tensors' order.
template <Matrix MATRIX> u32 row_scales_index(int expert, int row) {
  constexpr int BEFORE = (MATRIX > GATE) * EXPERTS * rows_of(GATE) + (MATRIX > DOWN) * EXPERTS * HIDDEN +
                         (MATRIX > SHARED_GATE) * rows_of(SHARED_GATE);
  return BEFORE + expert * rows_of(MATRIX) + row;
}

inline Tables global_tables(const Arguments& a) {
  return {a.experts, a.weights, a.shared_scores, a.slots, a.group_count, a.groups};
}

inline void clear_counters(const Arguments& a) {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0)
    for (int i = threadIdx.x; i < a.counter_words; i += blockDim.x) reinterpret_cast<int*>(a.counters)[i] = 0;
}
