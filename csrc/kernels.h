// Each instruction set has its own copy of the vector code, behind this table.
#pragma once

#include "records.h"

namespace moefuse {

// Tasks start at multiples of this column, and kernels may read and write a float32 row up to the next multiple.
constexpr Size kColumnUnit = 32;

// A matmul computes out[t][n] = Σ_k tokens[t][k] · matrix[expert][first + n][k], for n < count.
struct Matmul {
  const Matrix* matrix;
  Size expert, first, count;
  const float* const* tokens;
  Size token_count;
  float* out;
  Size out_stride;
  Type token_type;  // The tokens were upcast from this type.
};

// This is one thread's scratch memory. It remembers the tokens that the GEMV last packed.
struct Workspace {
  float* memory;
  const float* const* packed_tokens = nullptr;
  Size packed_count = 0;
  const Matrix* packed_for = nullptr;
};

// h is activation(factor · values + bias), rounded to `rounding`. Interleaved values and biases are all in `gate`.
struct PreActivation {
  const float *gate, *up, *gate_bias, *up_bias;  // The biases may be null.
  bool interleaved;
  float factor;
  Type rounding;
};

// A term of the sum is weight · (values + bias), where the bias may be null.
struct Term {
  const float* values;
  const char* bias;
  Type bias_type;
  float weight;
};

struct Kernels {
  Size (*workspace_floats)(const Matrix&, Size tokens);
  void (*multiply)(const Matmul&, Workspace&);
  void (*upcast)(Type, const char* from, Size count, float* to);
  void (*activate)(const Activation&, const PreActivation&, Size count, float* h);
  void (*sum)(const Term*, Size terms, Size count, Type, char* out);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace moefuse
