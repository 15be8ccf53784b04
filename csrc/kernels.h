// The vector code, of which there is one copy for each instruction set.
#pragma once

#include "records.h"

namespace moefuse {

// Tasks start at multiples of this column, and kernels may read and write a float32 row up to the next multiple.
constexpr Size kColumnUnit = 32;

// out[t][n] = Σ_c tokens[t][c] · matrix[expert][first + n][c], for n < count.
struct Product {
  const Matrix* matrix;
  Size expert, first, count;
  const float* const* tokens;
  Size token_count;
  float* out;
  Size out_stride;
  Type token_type;  // what the tokens were widened from
};

// One thread's memory, which remembers the tokens that the streaming kernel last put in its own order.
struct Workspace {
  float* memory;
  const float* const* arranged_tokens = nullptr;
  Size arranged_count = 0;
  const Matrix* arranged_for = nullptr;
};

// h = activation(factor · projected + bias), rounded to `rounding`. Interleaved values and biases are all in `gate`.
struct Projected {
  const float *gate, *up, *gate_bias, *up_bias;  // the biases may be null
  bool interleaved;
  float factor;
  Type rounding;
};

// weight · (values + bias), where the bias may be null.
struct Term {
  const float* values;
  const char* bias;
  Type bias_type;
  float weight;
};

struct Kernels {
  Size (*workspace_floats)(const Matrix&, Size tokens);
  void (*multiply)(const Product&, Workspace&);
  void (*widen)(Type, const char* from, Size count, float* to);
  void (*activate)(const Activation&, const Projected&, Size count, float* h);
  void (*sum)(const Term*, Size terms, Size count, Type, char* out);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace moefuse
