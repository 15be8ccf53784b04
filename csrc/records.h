// Python describes a layer in these records. It has T tokens, hidden size H, expert width I, E experts and top-k.
// They are plain data: code that is compiled for different instruction sets must share no inline function.
#pragma once

#include <cstdint>

namespace moefuse {

using Size = std::int64_t;

enum class Type { float32, bfloat16, float16, e4m3, e8m0, e2m1, int4, int8, uint8, int32, int64 };

// A tensor is seen as [expert, row, column], with strides in bytes. Each call supplies its address.
struct Array {
  int argument = -1;  // This indexes the call's addresses, and is negative if there is no such tensor.
  Type type = Type::float32;
  Size expert_stride = 0, row_stride = 0, column_stride = 0;
  Size bytes = 0;  // They run from its first element to the end of its last.
  char* data = nullptr;
};

// Each weight of an [E, N, K] stack is (value − zero) × scale × global_scale. N counts rows, and K columns.
struct Matrix {
  Array values, scale, zero;
  Array global_scale;  // Its "rows" are the two halves of the matrix.
  Size rows = 0, columns = 0;
  Size group = 0, rows_per_scale = 1;
  bool transposed = false;  // Columns are contiguous, and not rows. Quantized weights never are.
  bool gemv = false;        // The GEMV kernel multiplies by it, and not the GEMM kernel.
};

enum class Function { silu, gelu, gelu_tanh, relu, relu2 };

struct Activation {
  Function function;
  bool gated;
  float limit, alpha, up_offset;
};

// These are the routed experts, or the shared one.
struct Experts {
  Matrix gate, up, down;  // `up` is read only if the activation is gated and the rows are not interleaved.
  Size first_up_row;
  bool interleaved;
  Array gate_up_bias, down_bias;
};

enum class Scoring { softmax, sigmoid, sqrt_softplus };

struct Routing {
  Scoring scoring;
  bool renormalize, sums_best_two;
  Size groups, top_groups;
  float scale;
};

struct Layer {
  Size tokens, experts, top_k;
  Array x, weights, ids, expert_map;
  Size global_experts;
  Matrix router, shared_gate;
  Array router_bias, selection_bias;
  Routing routing;
  Experts routed, shared;
  Activation activation;
  bool weight_on_input;
  Size task_tokens, task_columns;  // One task takes at most so many. Neither changes a bit of the result.
};

}  // namespace moefuse
