#include "linear.h"

#include <omp.h>

#include <utility>

#include "tasks.h"
#include "worker.h"

namespace moefuse {
namespace {

constexpr Size kSerialBytes = 64 << 10;  // One thread reads so few weights sooner than it wakes the others.

char* row_of(const Operand& operand, const Sorted& sorted, Size row) {
  return operand.rows.data +
         (operand.sharing ? sorted.slots[row] / operand.sharing : row - sorted.first) * operand.rows.row_stride;
}

}  // namespace

void run_linear(Linear linear, const Operand& x, const Sorted& sorted, Size typical_rows, const LowRank& low_rank,
                float scale, const Operand& out, const InstructionSet& set, int threads) {
  if (sorted.first == sorted.end) return;
  const Kernels& kernels = *set.floats;
  const Size rows = sorted.end - sorted.first, task_rows = std::min(linear.task_tokens, rows),
             rank = low_rank.rows.columns;
  const Size projections = linear.projections.size(),
             task_columns = linear.dgrad ? kMostPartColumns : linear.task_columns;
  Needs needs{linear.dgrad ? kernels.backward_floats : 0};
  Size bytes = 0;
  for (Projection& projection : linear.projections) {
    Matrix& matrix = projection.matrix;
    matrix.gemv = typical_rows <= linear.gemv_rows;
    if (!linear.dgrad) needs.add(set, matrix, task_rows, x.rows.type);
    bytes += matrix.rows * matrix.row_bytes;
  }
  if (rows * bytes <= kSerialBytes) threads = 1;

  Tasks tasks((sorted.experts + rows / task_rows + 1) * projections);
  for (Size expert = 0; expert < sorted.experts; ++expert) {
    Size first = sorted.bounds ? std::max<Size>(sorted.bounds[expert], sorted.first) : sorted.first;
    const Size end = sorted.bounds ? std::min<Size>(sorted.bounds[expert + 1], sorted.end) : sorted.end;
    for (Size pieces = (end - first + task_rows - 1) / task_rows, count; first < end; first += count, --pieces) {
      count = (end - first) / pieces;
      for (Size which = 0; which < projections; ++which)
        tasks.add({which, expert, first, count}, task_rows, linear.projections[which].count);
    }
  }
  const Size fewest = linear.dgrad ? kMostPartColumns : fewest_columns(linear.projections[0].matrix);
  const Rows inputs{threads * task_rows, x.columns}, between{threads * task_rows, rank},
      results{threads * task_rows, task_columns};
  const Rows workspaces{threads, needs.floats + needs.integers};
  std::vector<const float*> input_rows(threads * task_rows), between_rows(rank ? threads * task_rows : 0);
  Matrix factor;
  factor.values = low_rank.weight, factor.columns = rank;

#pragma omp parallel num_threads(threads)
  {
    const Size thread = omp_get_thread_num(), own = thread * task_rows;
    Worker worker(set, needs, workspaces[thread]);
    Size gathered = -1;  // The thread's inputs are those from this row on.
    for (Task task; (task = tasks.take(fewest, task_columns, threads)).group;) {
      const Group& group = *task.group;
      const Projection& projection = linear.projections[group.which];
      if (std::exchange(gathered, group.first_row) != group.first_row) {
        worker.forget_tokens();
        for (Size at = own, row = group.first_row; at < own + group.rows; ++at, ++row) {
          kernels.upcast(x.rows.type, row_of(x, sorted, row), x.columns, inputs[at]), input_rows[at] = inputs[at];
          if (rank)
            kernels.upcast(low_rank.rows.rows.type, row_of(low_rank.rows, sorted, row), rank, between[at]),
                between_rows[at] = between[at];
        }
      }
      const Size first = projection.first + task.first, column = projection.column + task.first;
      const Matmul p{&projection.matrix, group.expert, first,          task.count, &input_rows[own],
                     group.rows,         results[own], results.stride, x.rows.type};
      linear.dgrad ? worker.dgrad(p) : worker.multiply(p);
      if (rank)
        kernels.expand(
            {&factor, group.expert, column, task.count, &between_rows[own], group.rows, p.out, p.out_stride, {}});
      const Array& bias = projection.bias;
      for (Size at = 0; at < group.rows; ++at) {
        const Term term{results[own + at], bias.data ? bias.data + first * bias.column_stride : nullptr, bias.type,
                        scale};
        char* to = row_of(out, sorted, group.first_row + at) + column * out.rows.column_stride;
        kernels.sum(&term, 1, task.count, out.rows.type, to);
      }
    }
  }
}

void run_dense(const Linear& linear, Type type, char* x, char* y, Size tokens, const InstructionSet& set, int threads) {
  const Size bytes = type == Type::float32 ? 4 : 2;
  const auto operand = [&](char* data, Size columns) {
    return Operand{{-1, type, 0, columns * bytes, bytes, 0, data}, columns, 0};
  };
  const Projection& last = linear.projections.back();
  run_linear(linear, operand(x, last.matrix.columns), {nullptr, nullptr, 1, 0, tokens}, tokens, {}, 1,
             operand(y, last.column + last.count), set, threads);
}

void run_wgrad(const Operand& left, const Operand& right, const Sorted& sorted, const float* factors, const Array& out,
               const InstructionSet& set, int threads) {
  const Size down = (left.columns + kMostWgradRows - 1) / kMostWgradRows,
             across = (right.columns + kMostPartColumns - 1) / kMostPartColumns;
  const Rows workspaces{threads, set.floats->backward_floats};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (Size task = 0; task < sorted.experts * down * across; ++task) {
    const Size expert = task / (down * across), row = task % down * kMostWgradRows,
               column = task / down % across * kMostPartColumns;
    const Part part{row, std::min(kMostWgradRows, left.columns - row), column,
                    std::min(kMostPartColumns, right.columns - column)};
    const Size first = sorted.bounds[expert];
    set.floats->wgrad(
        {&left, &right, sorted.slots, factors, first, sorted.bounds[expert + 1] - first, &out, expert, part},
        workspaces[omp_get_thread_num()]);
  }
}

}  // namespace moefuse
