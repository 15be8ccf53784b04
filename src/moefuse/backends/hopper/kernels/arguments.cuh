// What every kernel of one call is given. launcher.py lists it, in this order.
//
// A slot is one (token, choice) pair, numbered token * TOP_K + choice. A row is a slot's place when sorted by expert.
#pragma once
#include "ptx.cuh"
#include "weights.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int LOGITS = EXPERTS + given<SharedGate>;  // the shared expert's gate is one more row of the router

constexpr bool ONE_GEMM = FIRST_ONLY || SECOND_ONLY;

// Rows of one expert that sweep its weights together. The last entry holds the totals alone.
struct Group {
  int expert;  // -1 for the shared expert, whose rows are the tokens
  int first_row, rows;
  int up_tickets_before, down_tickets_before;
};

// How many of a group's tiles are done.
struct Progress {
  int up_tiles, narrow_tiles[2];  // of each GEMM
};

// The first kernel of each call zeroes these. The busy ones have a cache line each.
struct Counters {
  alignas(128) int tickets;
  alignas(128) int other_tickets[2 * PARTITIONS];  // each share's for each GEMM; for `stream`, its second GEMM's
  alignas(128) int done;                           // down tiles; for `stream`, up shares
  alignas(128) int rows[EXPERTS];
  Progress groups[1];
};

// Adds `scale · b @ a` to a routed expert's matrix.
struct Adapter {
  const void *a, *b;
  Element* narrowed;  // the GEMM's input times a, scaled: by slot, or with ONE_GEMM by row
};

struct Arguments : Weights {
  Element* out;
  const Element* x;
  const GateUpBias* gate_up_bias;
  const DownBias* down_bias;

  const GivenWeight* given_weights;
  const GivenId* given_ids;
  const MappedId* expert_map;

  const Element* router;
  const RouterBias* router_bias;
  const SelectionBias* selection_bias;
  const SharedGate* shared_gate;
  float* kept_logits;  // these three are null unless the caller wants the routing
  float* kept_weights;
  int* kept_ids;
  Element* saved;  // the pre-activations by slot, and the shared expert's by token
  Element* shared_saved;

  const int* bounds;    // with ONE_GEMM: 0, and where each expert's rows end
  Element* grad_saved;  // with FIRST_ONLY: by row
  float* grad_weights;  // with FIRST_ONLY: [WIDTH / 128, slots], still to be summed

  Counters* counters;
  float* partial_logits;  // [tokens, splits, LOGITS]
  int* experts;           // [slots]: local, or -1
  float* weights;         // [slots]
  float* shared_scores;   // [tokens]
  int* ranks;             // [slots]: the place among its expert's rows
  int* slots;             // [rows]
  int* group_count;
  Group* groups;
  Element* routed_x;  // these four are in the forms of inputs.cuh
  Element* shared_x;
  Element* h;         // [rows, WIDTH]
  Element* shared_h;  // [tokens, SHARED_WIDTH]
  Element* parts;     // [slots, HIDDEN]

  Adapter adapters[2];  // of each GEMM
  float adapter_scales[2];
  int tokens, splits, counter_words;
  int share;  // of a partitioned layer: the first GEMM's shares, then the second's, then the sum
};

struct Matrices {
  TensorMap maps[MATRICES];
};

// The routing as the experts kernel reads it: in global memory, or for a few tokens in each block's shared memory.
struct Tables {
  int* experts;
  float* weights;
  float* shared_scores;
  int* slots;
  int* group_count;
  Group* groups;
};

inline Tables global_tables(const Arguments& a) {
  return {a.experts, a.weights, a.shared_scores, a.slots, a.group_count, a.groups};
}

inline void clear_counters(const Arguments& a) {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0)
    for (int i = threadIdx.x; i < a.counter_words; i += blockDim.x) reinterpret_cast<int*>(a.counters)[i] = 0;
}
