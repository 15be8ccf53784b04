// Each instruction set has its own copy of the vector code, behind these tables.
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

// This is a part of one matrix. It lies between two multiples of kMostPartColumns.
constexpr Size kMostPartColumns = 256;
struct Part {
  Size row, rows, column, columns;
};

struct IntegerKernels;

// This is one thread's scratch memory for one table. It remembers the tokens that were last packed into it.
struct Workspace {
  float* memory;
  const IntegerKernels* integers;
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

// This is a matrix with a row for each slot. Without `sharing` its rows are sorted by expert, and with it slot s has
// row s / sharing.
struct Operand {
  Array rows;
  Size columns, sharing;
};

// A wgrad computes out[n][k] = Σ factors[slot] · left[slot][n] · right[slot][k], over sorted rows, for a part of `out`.
constexpr Size kMostWgradRows = 64;
struct Wgrad {
  const Operand *left, *right;
  const std::int32_t* slots;
  const float* factors;  // This may be null.
  Size first_row, rows;
  const Array* out;
  Size expert;
  Part part;
};

// out is softmax(scale · queries @ keys.T) @ values. All four have contiguous rows of `size`, a multiple of 16.
struct Attend {
  const float* queries;
  Size query_count, size;
  Type type;  // It is that of the keys and values.
  const char *keys, *values;
  Size length;
  const bool* mask;  // It says which positions the queries see, and may be null.
  float scale;
  float* scores;  // This scratch has a row for each query.
  Size scores_stride;
  float* out;
};

constexpr int kInt4Group = 32;  // `quantize_int4` gives so many weights one scale.

struct Kernels {
  int lanes;
  Size (*workspace_floats)(const Matrix&, Size tokens);
  void (*multiply)(const Matmul&, Workspace&);
  // Multiplies by a quantized matrix's transpose. The outputs are its columns, between multiples of kMostPartColumns.
  void (*dgrad)(const Matmul&, Workspace&);
  Size backward_floats;  // The workspace of `dgrad` and `wgrad` has so many.
  void (*wgrad)(const Wgrad&, float* workspace);
  // Adds to the outputs. The matrix has few columns, and any strides.
  void (*expand)(const Matmul&);
  void (*upcast)(Type, const char* from, Size count, float* to);
  void (*round)(Type, float factor, Size count, float* values);  // It multiplies and rounds in place.
  void (*activate)(const Activation&, const PreActivation&, Size count, float* h);
  void (*sum)(const Term*, Size terms, Size count, Type, char* out);
  void (*attend)(const Attend&);
  bool (*quantize_int4)(Type, const char* weights, Size groups, char* codes, char* scales);
};

struct IntegerKernels {
  // Says whether these kernels multiply by a matrix, and not the float kernels of that many lanes. The answer never
  // follows a task's actual rows, so where one token goes does not change how another is rounded.
  bool (*takes)(const Matrix&, Type token_type, int float_lanes);
  Size (*workspace_floats)(const Matrix&, Size tokens);
  void (*multiply)(const Matmul&, Workspace&);
  // Writes `height` rows of GGUF's blocks as to[column × stride + row]. Past the part's last row, that is repeated.
  void (*dequantize)(const Matrix&, Size expert, const Part&, Size height, float* to, Size stride);
};

struct InstructionSet {
  const Kernels* floats;
  const IntegerKernels* integers;
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;
extern const IntegerKernels baseline_integer_kernels, avx2_integer_kernels, vnni_integer_kernels,
    dotprod_integer_kernels;

}  // namespace moefuse
