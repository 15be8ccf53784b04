// A worker is one thread's way to the kernels. It chooses among them, and has the scratch memory of each.
#pragma once

#include <algorithm>
#include <memory>

#include "kernels.h"

namespace moefuse {

// Holds uninitialized float32 rows, each aligned and with room for whole vectors.
class Rows {
 public:
  // The extra cache line keeps rows of 2^n columns out of each other's cache sets.
  Rows(Size rows, Size columns)
      : stride((columns + kColumnUnit - 1) / kColumnUnit * kColumnUnit + kLineFloats),
        memory(rows && columns ? new float[rows * stride + kLineFloats] : nullptr),
        first(reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(memory.get()) + 63) / 64 * 64)) {}

  float* operator[](Size row) const { return first + row * stride; }

  const Size stride;

 private:
  static constexpr Size kLineFloats = 16;
  const std::unique_ptr<float[]> memory;
  float* const first;
};

inline bool takes_integers(const InstructionSet& set, const Matrix& matrix, Type token_type) {
  return set.integers->takes(matrix, token_type, set.floats->lanes);
}

// Counts the floats that a worker needs, for the matrices that are added.
struct Needs {
  Size floats = 0, integers = 0;

  void add(const InstructionSet& set, const Matrix& matrix, Size tokens, Type token_type) {
    if (!matrix.rows) return;
    if (takes_integers(set, matrix, token_type))
      integers = std::max(integers, set.integers->workspace_floats(matrix, tokens));
    else floats = std::max(floats, (set.floats->workspace_floats(matrix, tokens) + 15) / 16 * 16);
  }
};

class Worker {
 public:
  Worker(const InstructionSet& set, const Needs& needs, float* memory)
      : set(set), floats{memory, set.integers}, integers{memory + needs.floats, set.integers} {}

  void multiply(const Matmul& p) {
    if (takes_integers(set, *p.matrix, p.token_type)) set.integers->multiply(p, integers);
    else set.floats->multiply(p, floats);
  }

  void dgrad(const Matmul& p) { set.floats->dgrad(p, floats); }

  // Workspaces know tokens by their addresses. This says that those now hold other values.
  void forget_tokens() { floats.packed_for = integers.packed_for = nullptr; }

 private:
  const InstructionSet& set;
  Workspace floats, integers;
};

// Returns the fewest outputs that are worth a task.
inline Size fewest_columns(const Matrix& matrix) {
  constexpr Size kShortestRun = 512;         // Memory delivers a shorter run of a transposed matrix slowly.
  constexpr Size kShortestBytes = 72 << 10;  // A GEMV task reads at least so much, since it first waits for memory.
  if (!matrix.gemv) return kColumnUnit;
  return matrix.transposed ? kShortestRun
                           : std::max(kColumnUnit, kShortestBytes / std::max<Size>(matrix.values.row_stride, 1));
}

}  // namespace moefuse
