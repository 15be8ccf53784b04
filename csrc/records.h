// Python describes a layer in these records. It has T tokens, hidden size H, expert width I, E experts and top-k.
// They are plain data: code that is compiled for different instruction sets must share no inline function.
#pragma once

#include <cstdint>

namespace moefuse {

using Size = std::int64_t;

// clang-format off
enum class Type {
  float32, bfloat16, float16, e4m3, e8m0, e2m1, int4, int8, uint8, int32, int64,
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, gguf_mxfp4  // These are GGUF's blocks.
};
// clang-format on

// A tensor is seen as [expert, row, column], with strides in bytes. A call may supply another address.
struct Array {
  int argument = -1;  // This indexes the call's addresses, and is negative if `data` stays as it is.
  Type type = Type::float32;
  Size expert_stride = 0, row_stride = 0, column_stride = 0;
  Size bytes = 0;        // They run from its first element to the end of its last.
  char* data = nullptr;  // This is null if there is no such tensor.
};

// Each weight of an [E, N, K] stack is (value − zero) × scale × global_scale. N counts rows, and K columns.
// GGUF's blocks are all in `values`.
struct Matrix {
  Array values, scale, zero;
  Array global_scale;  // Its "rows" are the two halves of the matrix.
  Size rows = 0, columns = 0, row_bytes = 0;
  Size group = 0, rows_per_scale = 1;
  bool transposed = false;  // Columns are contiguous, and not rows. Quantized weights never are.
  bool gemv = false;        // The GEMV kernel multiplies by it, and not the GEMM kernel.
  bool a8 = false;          // Its input is quantized to int8.
};

enum class Function { silu, gelu, gelu_tanh, relu, relu2 };

struct Activation {
  Function function;
  bool gated;
  float limit, alpha, up_offset;
  bool limit_after;
  float gate_softcap, up_softcap;  // Each is 0 if there is none.
};

// An adapter adds scale · b @ a to a matrix. It has rank `a.rows`, which is 0 if there is none. `b` has any strides.
struct Adapter {
  Matrix a;
  Array b;
  float scale = 1;
};

// These are the routed experts, or the shared one.
struct Experts {
  Matrix gate, up, down;  // `up` is read only if the activation is gated and the rows are not interleaved.
  Size first_up_row;
  bool interleaved;
  Array gate_up_bias, down_bias;
  Adapter gate_up_lora, down_lora;
};

enum class Scoring { softmax, sigmoid, sqrt_softplus };

struct Routing {
  Scoring scoring;
  bool renormalize, sums_best_two, biases_logits;
  Size groups, top_groups;
  float scale;
};

struct Layer {
  Size tokens, experts, top_k;
  Array x, weights, ids, expert_map;
  Size global_experts;
  Matrix router, shared_gate;
  Array router_bias, selection_bias;  // Beside a router, `ids` are those that it replays.
  Routing routing;
  Experts routed, shared;
  Activation activation;
  bool weight_on_input;
  Size task_tokens, task_columns;  // One task takes at most so many. Neither changes a bit of the result.
};

}  // namespace moefuse
