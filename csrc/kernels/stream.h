// The kernel for few tokens, where memory is the limit: weights go from memory through registers into dot products.
#pragma once

#include "steps.h"

namespace moefuse {
namespace {

constexpr int kStreams = 4;       // rows that are read at once, far apart: one core needs several to fill its bus
constexpr int kStreamTokens = 4;  // that share one widening
constexpr Size kAheadBytes = 512;
constexpr Size kWidestStep = 8 * kLanes;

// For each step, the first scale that it needs, and how far after that one each lane's is.
struct StepGroups {
  Words lanes;
  Size first;
};

// The workspace, in pieces.
struct StreamMemory {
  Size token_floats, group_floats;
  Size groups_at, scales_at, zeros_at, tokens_at;

  explicit StreamMemory(const Matrix& matrix) {
    const Size groups = matrix.group ? divide_up(matrix.columns, matrix.group) : 0;
    token_floats = round_up(matrix.columns, kWidestStep) + kLanes;  // so that tokens do not share cache sets
    group_floats = round_up(groups, kLanes) + kLanes;
    groups_at = 0;
    scales_at = groups ? divide_up(matrix.columns, 4 * kLanes) * sizeof(StepGroups) / 4 : 0;
    zeros_at = scales_at + kStreams * group_floats;
    tokens_at = zeros_at + kStreams * group_floats;
  }
};

template <class F> class Stream {
 public:
  Stream(const Product& product, Workspace& workspace)
      : p(product), matrix(*product.matrix), layout(matrix), memory(workspace.memory) {
    if (workspace.arranged_tokens != p.tokens || !same_arrangement(workspace.arranged_for)) arrange();
    workspace.arranged_tokens = p.tokens, workspace.arranged_for = &matrix;
  }

  void run() const {
    const Size length = divide_up(p.count, kStreams), groups = F::kScaled ? divide_up(matrix.columns, matrix.group) : 0;
    for (Size along = 0; along < length; ++along) {
      Size rows[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        rows[s] = least(s * length + along, p.count - 1);  // a stream that has run out repeats the last row
        if constexpr (F::kScaled) {
          float *scales = memory + layout.scales_at + s * layout.group_floats, *zeros = scales + zeros_offset();
          widen_groups<F>(matrix, p.expert, p.first + rows[s], 0, groups, scales, zeros);
          if (matrix.rows_per_scale == 1) prefetch(row_of(matrix.scale, p.expert, p.first + rows[s]), 4 * kLineBytes);
        }
      }
      for (Size token = 0; token < p.token_count; token += kStreamTokens) {
        with_constant<kStreamTokens>(least(kStreamTokens, p.token_count - token), [&](auto count) {
          constexpr int kRows = count.value <= 2 ? kStreams : kStreams / 2;  // as registers allow
          for (int s = 0; s < kStreams; s += kRows) dot<kRows, count.value>(rows, s, token);
        });
      }
    }
  }

 private:
  static constexpr Size kStepColumns = kLanes * F::kParts;

  Size zeros_offset() const { return layout.zeros_at - layout.scales_at; }
  StepGroups* step_groups() const { return reinterpret_cast<StepGroups*>(memory + layout.groups_at); }
  Floats* arranged(Size token) const {
    return reinterpret_cast<Floats*>(memory + layout.tokens_at + token * layout.token_floats);
  }

  bool same_arrangement(const Matrix* other) const {
    return other->values.type == matrix.values.type && other->group == matrix.group;
  }

  void arrange() const {
    for (Size token = 0; token < p.token_count; ++token) {
      for (Size column = 0; column < matrix.columns; column += kStepColumns) {
        Floats parts[F::kParts];
        UNROLL for (int j = 0; j < F::kParts; ++j) {
          const Size at = least(column + j * kLanes, matrix.columns);
          parts[j] = load_up_to<Floats>(p.tokens[token] + at, 4 * (matrix.columns - at));
        }
        Step<F>::arrange(parts);
        UNROLL for (int j = 0; j < F::kParts; ++j) arranged(token)[column / kLanes + j] = parts[j];
      }
    }
    if constexpr (F::kScaled) {
      for (Size start = 0, group = 0; start < matrix.columns; start += kStepColumns) {
        StepGroups& step = step_groups()[start / kStepColumns];
        for (int lane = 0; lane < kLanes; ++lane) {
          group += least(start + lane * F::kParts, matrix.columns - 1) >= (group + 1) * matrix.group;
          if (lane == 0) step.first = group;
          step.lanes[lane] = group - step.first;
        }
      }
    }
  }

  template <int kRows, int kTokens> void dot(const Size* rows, int first_stream, Size first_token) const {
    const char* weights[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) weights[r] =
        row_of(matrix.values, p.expert, p.first + rows[first_stream + r]);
    const Size bytes = F::bytes(matrix.columns), token_vectors = layout.token_floats / kLanes;
    const Size group_floats = layout.group_floats, zeros_after = zeros_offset();
    const float* scales = memory + layout.scales_at + first_stream * group_floats;
    const StepGroups* groups = step_groups();
    const Floats* token = arranged(first_token);
    Floats sums[kRows][kTokens] = {};

    const auto step = [&](Size at, Size available) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        prefetch(weights[r], at + kAheadBytes);
        const Words words = load_up_to<Words>(weights[r] + at, available);
        Floats scale = {}, zero = {};
        if constexpr (F::kScaled) {
          const float* own = scales + r * group_floats + groups->first;
          scale = look_up(load<Floats>(own), groups->lanes);
          if constexpr (F::kHasZero) zero = look_up(load<Floats>(own + zeros_after), groups->lanes);
        }
        UNROLL for (int t = 0; t < kTokens; ++t) sums[r][t] =
            Step<F>::add(sums[r][t], words, token + t * token_vectors, scale, zero);
      }
      token += F::kParts;
      if constexpr (F::kScaled) ++groups;
    };
    Size at = 0;
    for (; at + kVectorBytes <= bytes; at += kVectorBytes) step(at, kVectorBytes);
    if (at < bytes) step(at, bytes - at);

    UNROLL for (int r = 0; r < kRows; ++r) {
      const Size row = rows[first_stream + r];
      const float factor = row_factor<F>(matrix, p.expert, p.first + row);
      UNROLL for (int t = 0; t < kTokens; ++t) p.out[(first_token + t) * p.out_stride + row] =
          factor * sum_of_lanes(sums[r][t]);
    }
  }

  const Product& p;
  const Matrix& matrix;
  const StreamMemory layout;
  float* const memory;
};

// Weights stored [in, out]: each column, times a token's element, is added to that token's outputs.
template <Type kType> void stream_transposed(const Product& p) {
  constexpr int kColumns = 8;
  constexpr Size kBytes = Tag<kType>::bytes;
  const Matrix& matrix = *p.matrix;
  const Size stride = matrix.values.column_stride, count = p.count;
  for (Size token = 0; token < p.token_count; ++token) std::memset(p.out + token * p.out_stride, 0, 4 * count);

  const auto add = [&](Size column, auto columns) __attribute__((always_inline)) {
    const char* weights = row_of(matrix.values, p.expert, p.first) + column * stride;
    for (Size token = 0; token < p.token_count; ++token) {
      float* out = p.out + token * p.out_stride;
      Floats elements[columns.value];
      UNROLL for (int c = 0; c < columns.value; ++c) elements[c] = splat(p.tokens[token][column + c]);
      const auto step = [&](Size at, Size available) __attribute__((always_inline)) {
        Floats sum = {};
        UNROLL for (int c = 0; c < columns.value; ++c) {
          prefetch(weights, (c + kColumns) * stride + at * kBytes);
          sum = multiply_add(load_floats<kType>(weights + c * stride + at * kBytes, available), elements[c], sum);
        }
        store(out + at, load<Floats>(out + at) + sum);
      };
      Size at = 0;
      for (; at + kLanes <= count; at += kLanes) step(at, kLanes);
      if (at < count) step(at, count - at);
    }
  };
  Size column = 0;
  for (; column + kColumns <= matrix.columns; column += kColumns) add(column, Constant<kColumns>{});
  for (; column < matrix.columns; ++column) add(column, Constant<1>{});
}

}  // namespace
}  // namespace moefuse
