// These GEMMs stand alone: a model's dense projections, and the steps of the backward pass.
#pragma once

#include <vector>

#include "kernels.h"

namespace moefuse {

// `count` of a matrix's outputs, from `first` on, fill the result's columns from `column` on. `bias` may be absent.
struct Projection {
  Matrix matrix;
  Array bias;
  Size first, count, column;
};

// This is a `Plan`. It covers the sorted rows from `first` to `end`, and the operands that are sorted start at `first`.
struct Sorted {
  const std::int32_t *slots, *bounds;
  Size experts, first, end;
};

// Several matrices multiply one input.
struct Linear {
  std::vector<Projection> projections;
  bool dgrad;  // The matrices are quantized, and their transposes multiply.
  Size gemv_rows, task_tokens, task_columns;
};

// A term `rows @ weight[expert].T`, whose rows are sorted, joins the result. Its rank is `rows.columns`, or 0.
struct LowRank {
  Operand rows;
  Array weight;
};

// Computes `scale × (x @ matrix.T + bias)`. Without `sorted.bounds`, all rows meet expert 0.
void run_linear(Linear linear, const Operand& x, const Sorted& sorted, Size typical_rows, const LowRank& low_rank,
                float scale, const Operand& out, const InstructionSet& set, int threads);

// Computes `x @ matrix.T + bias` for contiguous x and y of that type.
void run_dense(const Linear& linear, Type type, char* x, char* y, Size tokens, const InstructionSet& set, int threads);

// Computes `out[e] = Σ factors[slot] · outer(left, right)` over each expert's rows, in order. `factors` may be null.
void run_wgrad(const Operand& left, const Operand& right, const Sorted& sorted, const float* factors, const Array& out,
               const InstructionSet& set, int threads);

}  // namespace moefuse
