// These kernels are for the backward pass, and for adapters.
#pragma once

#include "epilogues.h"
#include "gemm.h"

namespace moefuse {
namespace {

constexpr Size kSlabRows = 128,
               kSlabStride = kSlabRows + 16;  // The padding keeps columns out of each other's cache sets.
constexpr Size kWgradDepth = 64, kWgradStride = kMostPartColumns + 16;
constexpr Size kBackwardFloats = kTileFloats + (kMostWgradRows + 2 * kWgradDepth) * kWgradStride;
static_assert(kTileFloats % 16 == 0 && kMostPartColumns * kSlabStride <= kBackwardFloats - kTileFloats);

// Dequantizes a slab of rows as [column][row], which is an ordinary float32 matrix for the GEMM.
void dgrad(const Matmul& p, Workspace& workspace) {
  const Matrix& matrix = *p.matrix;
  float* slab = workspace.memory + kTileFloats;
  const Size half = matrix.global_scale.data ? divide_up(matrix.rows, 2) : 0;
  workspace.packed_for = nullptr;
  for (Size first = 0, rows; first < matrix.rows; first += rows) {
    rows = min(kSlabRows, (first < half ? half : matrix.rows) - first);
    for (Size row = 0; row < rows; row += kPanelRows) {
      const Matmul stored{&matrix, p.expert, first + row, 0, nullptr, 0, nullptr, 0, {}};
      for (Size column = 0; column < p.count; column += kPanelColumns) {
        const Part part{first + row, min(kPanelRows, rows - row), p.first + column,
                        min(kPanelColumns, p.count - column)};
        dequantize_panel(stored, part, workspace, slab + column * kSlabStride + row, kSlabStride);
      }
    }
    Matrix transposed;
    transposed.values = {-1, Type::float32, 0, 4 * kSlabStride, 4, 0, reinterpret_cast<char*>(slab)};
    transposed.rows = p.count, transposed.columns = rows, transposed.row_bytes = 4 * rows;
    gemm({&transposed, 0, 0, p.count, p.tokens, p.token_count, p.out, p.out_stride, p.token_type}, workspace, first);
  }
}

// Adds `depth` outer products to a tile of four rows. `left` and `right` start at the tile.
template <int kVectors>
INLINE void add_outer_products(const float* left, const float* right, Size depth, bool first, float* out) {
  Floats accumulators[4][kVectors];
  UNROLL for (int n = 0; n < 4; ++n) {
    UNROLL for (int v = 0; v < kVectors; ++v) accumulators[n][v] =
        first ? Floats{} : load<Floats>(out + n * kWgradStride + v * kLanes);
  }
  for (Size row = 0; row < depth; ++row, left += kWgradStride, right += kWgradStride) {
    UNROLL for (int n = 0; n < 4; ++n) {
      UNROLL for (int v = 0; v < kVectors; ++v) accumulators[n][v] =
          multiply_add(splat(left[n]), load<Floats>(right + v * kLanes), accumulators[n][v]);
    }
  }
  UNROLL for (int n = 0; n < 4; ++n) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(out + n * kWgradStride + v * kLanes, accumulators[n][v]);
  }
}

void wgrad(const Wgrad& p, float* workspace) {
  const Part part = p.part;
  float *left = workspace, *right = left + kWgradDepth * kWgradStride, *out = right + kWgradDepth * kWgradStride;
  const auto gather = [&](const Operand& operand, Size row, Size first, Size count, float* to) {
    const char* from = row_of(operand.rows, 0, operand.sharing ? p.slots[row] / operand.sharing : row);
    upcast(operand.rows.type, from + first * operand.rows.column_stride, count, to);
  };
  for (Size done = 0; done == 0 || done < p.rows; done += kWgradDepth) {
    const Size depth = min(kWgradDepth, p.rows - done);
    for (Size at = 0, row = p.first_row + done; at < depth; ++at, ++row) {
      float* own = left + at * kWgradStride;
      gather(*p.left, row, part.row, part.rows, own);
      gather(*p.right, row, part.column, part.columns, right + at * kWgradStride);
      for (Size n = 0; p.factors && n < part.rows; n += kLanes)
        store(own + n, p.factors[p.slots[row]] * load<Floats>(own + n));
    }
    for (Size k = 0; k < part.columns; k += 3 * kLanes) {
      with_constant<3>(min(3, divide_up(part.columns - k, kLanes)), [&](auto vectors) {
        for (Size n = 0; n < part.rows; n += 4)
          add_outer_products<vectors.value>(left + n, right + k, depth, done == 0, out + n * kWgradStride + k);
      });
    }
  }
  for (Size n = 0; n < part.rows; ++n) {
    char* to = const_cast<char*>(row_of(*p.out, p.expert, part.row + n)) + part.column * p.out->column_stride;
    const Term term{out + n * kWgradStride, nullptr, {}, 1};
    sum(&term, 1, part.columns, p.out->type, to);
  }
}

template <class Element, std::size_t... kLane>
INLINE Vector<Element> gather(const char* from, const Size* offsets, std::index_sequence<kLane...>) {
  return Vector<Element>{load<Element>(from + offsets[kLane])...};
}

// PEFT stores a stack's `b` with the experts innermost, so each element is gathered by itself.
void expand(const Matmul& given) {
  constexpr Size kRanks = 8;
  const Matmul p = given;  // No store can change a copy.
  const Array values = p.matrix->values;
  const Size columns = p.matrix->columns;
  with_float_type(values.type, [&](auto tag) {
    using Element = std::conditional_t<tag.bytes == 4, float, std::uint16_t>;
    Size offsets[kLanes];
    for (Size n = 0; n < p.count; n += kLanes) {
      if (n == 0 || n + kLanes > p.count)
        for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = min(lane, p.count - n - 1) * values.row_stride;
      for (Size first = 0; first < columns; first += kRanks) {
        const Size ranks = min(kRanks, columns - first);
        const char* from = row_of(values, p.expert, p.first + n) + first * values.column_stride;
        Floats weights[kRanks];
        for (Size r = 0; r < ranks; ++r) {
          const auto stored = gather<Element>(from + r * values.column_stride, offsets, EachLane{});
          weights[r] = load_floats<tag.type>(reinterpret_cast<const char*>(&stored), sizeof stored);
        }
        for (Size token = 0; token < p.token_count; ++token) {
          float* out = p.out + token * p.out_stride + n;
          const float* own = p.tokens[token] + first;
          Floats term = {};
          for (Size r = 0; r < ranks; ++r) term = multiply_add(weights[r], splat(own[r]), term);
          store(out, load<Floats>(out) + term);
        }
      }
    }
  });
}

}  // namespace
}  // namespace moefuse
