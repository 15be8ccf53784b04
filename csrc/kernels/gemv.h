// The GEMV kernel is for few tokens, and is memory-bound: weights go from memory through registers into dot products.
#pragma once

#include "digits.h"

namespace moefuse {
namespace {

constexpr int kStreams = 4;  // So many distant rows are read at once: one core needs several to fill its bus.
constexpr Size kAheadBytes = 1024, kScalesAheadBytes = 256;
// One line from here fills the TLB in time. That pays on Zen 3, and costs a few percent on Zen 5, which has AVX-512.
constexpr Size kPagesAheadBytes = kLanes < 16 ? 8192 : 0;

// Holds the first group that a step needs, and how far after that one each lane's is.
struct StepGroups {
  Words lanes;
  Size first;
};

template <class F, class Step> class Gemv {
  static constexpr int kWords = Step::kWords, kVectors = Step::kVectors;
  static constexpr Size kRunColumns = kVectors, kStepColumns = kLanes * kRunColumns, kStepBytes = kWords * kVectorBytes;
  static constexpr int kMostTokens = F::kParts == 8 ? 2 : 4;  // So many share one dequantization.

 public:
  static bool can_read(const Matrix& matrix) {
    return matrix.group % Step::kSharingColumns == 0 || matrix.group == matrix.columns;
  }

  static Size workspace_floats(const Matrix& matrix, Size tokens) {
    return divide_up(matrix.columns, kStepColumns) * Size{sizeof(StepGroups) / 4} +
           tokens * token_vectors(matrix) * kLanes;
  }

  Gemv(const Matmul& matmul, Workspace& workspace)
      : p(matmul),
        matrix(*matmul.matrix),
        step_groups(reinterpret_cast<StepGroups*>(workspace.memory)),
        packed(reinterpret_cast<Floats*>(workspace.memory + workspace_floats(matrix, 0))) {
    start_fetching();
    const Matrix* last = workspace.packed_for;
    const bool alike = last && last->values.type == matrix.values.type && last->group == matrix.group &&
                       !last->zero.data == !matrix.zero.data && last->columns == matrix.columns;
    if (F::kScaled && !alike) find_groups();
    if (!alike || workspace.packed_count < p.token_count ||
        std::memcmp(workspace.packed_tokens, p.tokens, p.token_count * sizeof *p.tokens))
      pack();
    workspace.packed_tokens = p.tokens, workspace.packed_count = p.token_count, workspace.packed_for = &matrix;
  }

  // Further tokens take a few rows at a time, while those are in the cache.
  void run() const {
    const Size length = divide_up(p.count, kStreams), chunk = p.token_count > kMostTokens ? 2 : length;
    for (Size along = 0; along < length; along += chunk) {
      const Size end = min(along + chunk, length);
      for (Size token = 0, count; token < p.token_count; token += count) {
        int most = digits(token);  // Tokens that go together are all integers, or none is.
        for (count = 1; count < min(kMostTokens, p.token_count - token) && !digits(token + count) == !most; ++count)
          most = digits(token + count) > most ? digits(token + count) : most;
        if (most == 0) dots<0>(count, token, length, along, end);
        else if (most == Step::kMostDigits) dots<Step::kMostDigits>(count, token, length, along, end);
        else dots<min(2, Step::kMostDigits)>(count, token, length, along, end);
      }
    }
  }

 private:
  // One more keeps tokens out of each other's cache sets, and holds its number of digits.
  static Size token_vectors(const Matrix& matrix) { return divide_up(matrix.columns, kStepColumns) * kVectors + 1; }

  // The last streams may overlap.
  static Size first_row(Size stream, Size length, Size count) { return min(stream * length, count - length); }

  // Prefetches what `dot` takes to be on its way already. It arrives while the tokens are packed.
  void start_fetching() const {
    for (int stream = 0; stream < kStreams; ++stream) {
      const Size row = p.first + first_row(stream, divide_up(p.count, kStreams), p.count);
      const Groups<F> groups(matrix, p.expert, row);
      for (Size at = 0; at < kScalesAheadBytes; at += kLineBytes) groups.prefetch_ahead(at);
      for (Size at = 0; at < kAheadBytes; at += kLineBytes) prefetch(row_of(matrix.values, p.expert, row), at);
    }
  }

  int digits(Size token) const { return static_cast<int>(packed[(token + 1) * token_vectors(matrix) - 1][0]); }

  void find_groups() const {
    Words runs[kWords];
    for (int w = 0; w < kWords; ++w) runs[w] = ((Words)counting(EachLane{}) + unsigned(w * kLanes)) / kWords;
    gather_runs(runs);
    for (Size start = 0; start < matrix.columns; start += kStepColumns) {
      StepGroups& step = step_groups[start / kStepColumns];
      step.first = start / matrix.group;
      for (int lane = 0; lane < kLanes; ++lane)
        step.lanes[lane] = min(start + runs[0][lane] * kRunColumns, matrix.columns - 1) / matrix.group - step.first;
    }
  }

  void pack() const {
    const Size columns = matrix.columns;
    for (Size token = 0; token < p.token_count; ++token) {
      Floats* to = packed + token * token_vectors(matrix);
      std::memcpy(to, p.tokens[token], 4 * columns);
      std::memset(reinterpret_cast<float*>(to) + columns, 0, 4 * (round_up(columns, kStepColumns) - columns));
      to[token_vectors(matrix) - 1] = splat(Step::pack(to, divide_up(columns, kStepColumns), p.token_type));
    }
  }

  template <int kDigits> INLINE void dots(Size tokens, Size first_token, Size length, Size from, Size to) const {
    with_constant<kMostTokens>(tokens, [&](auto count) { dot<count.value, kDigits>(first_token, length, from, to); });
  }

  // Computes rows `from` to `to` of each stream.
  template <int kTokens, int kDigits>
  __attribute__((noinline)) void dot(Size first_token, Size length, Size from, Size to) const {
    constexpr int kRows = kTokens <= 2 ? kStreams : kStreams / 2;  // More would spill registers.
    const Matrix matrix = this->matrix;                            // No store can change a copy.
    const Matmul p = this->p;
    const Size bytes = F::bytes(matrix.columns), stride = token_vectors(matrix);
    const Size last_group = F::kScaled ? (matrix.columns - 1) / matrix.group : 0;
    const Size scale_bytes = F::kScaled ? (last_group + 1) * matrix.scale.column_stride : 0;
    const float factor = F::kUnit * global_scale(p);
    for (Size along = from; along < to; ++along) {
      for (int stream = 0; stream < kStreams; stream += kRows) {
        Size rows[kRows];
        const char* weights[kRows];
        Groups<F> groups[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) {
          rows[r] = first_row(stream + r, length, p.count) + along;
          weights[r] = row_of(matrix.values, p.expert, p.first + rows[r]);
          groups[r] = Groups<F>(matrix, p.expert, p.first + rows[r]);
          for (Size at = 0; at < scale_bytes; at += kLineBytes) groups[r].prefetch_ahead(kScalesAheadBytes + at);
          if constexpr (kPagesAheadBytes > 0) prefetch(weights[r], kPagesAheadBytes);
        }
        const StepGroups* where = step_groups;
        const Floats* tokens = packed + first_token * stride;
        Floats accumulators[kRows][kTokens] = {};
        // Near the end of a row or of the scales, a step must mind how much it reads.
        const auto step = [&](Size at, bool room) __attribute__((always_inline)) {
          UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (Size line = 0; line < kStepBytes; line += kLineBytes)
                prefetch(weights[r], at + line + kAheadBytes);
            Words padded[kWords];
            UNROLL for (int w = 0; w < kWords; ++w) {
              const Size start = min(at + w * kVectorBytes, bytes);
              if (!room) padded[w] = load_up_to<Words>(weights[r] + start, bytes - start);
            }
            Floats scale = {}, zero = {};
            if constexpr (F::kScaled) scale = look_up(groups[r].scales(matrix, where->first, room), where->lanes);
            if constexpr (F::kHasZero) zero = look_up(groups[r].zeros(matrix, where->first, room), where->lanes);
            Step::template add<kDigits>(accumulators[r], room ? weights[r] + at : reinterpret_cast<const char*>(padded),
                                        F::kScaled ? laundered(tokens) : tokens, stride, scale, zero);
          }
          tokens += kVectors, ++where;
        };
        Size at = 0;
        if (groups[kRows - 1].has_room(matrix, last_group))  // The others lie before it.
          for (; at + kStepBytes <= bytes; at += kStepBytes) step(at, true);
        for (; at < bytes; at += kStepBytes) step(at, false);

        UNROLL for (int t = 0; t < kTokens; ++t) {
          const auto totals = factor * sums_of_lanes({accumulators[0][t], accumulators[1][t],
                                                      accumulators[2 % kRows][t], accumulators[3 % kRows][t]});
          UNROLL for (int r = 0; r < kRows; ++r) p.out[(first_token + t) * p.out_stride + rows[r]] = totals[r];
        }
      }
    }
  }

  const Matmul& p;
  const Matrix& matrix;
  StepGroups* const step_groups;
  Floats* const packed;
};

// Calls `body` with the fastest Kind of GEMV that reads the matrix. Returns whether there is one.
template <class Body> INLINE bool with_gemv(const Matrix& matrix, Body body) {
  bool found = false;
  const auto attempt = [&](auto kind) {
    if (!found && decltype(kind)::type::can_read(matrix)) found = true, body(kind);
  };
  with_format(matrix, [&](auto format) {
    using F = decltype(format);
#if defined(X86)
    if constexpr (std::is_same_v<F, Fp8>) attempt(Kind<Gemv<F, ByteStep<F>>>{});
    if constexpr (std::is_same_v<F, Int8>) attempt(Kind<Gemv<F, ShortStep>>{});
    if constexpr (F::kParts == 8) attempt(Kind<Gemv<F, DigitStep<F>>>{});
    else
#endif
      attempt(Kind<Gemv<F, FloatStep<F>>>{});
  });
  return found;
}

// For weights stored [K, N], each column, times a token's element, is added to that token's outputs.
template <Type kType> void gemv_transposed(const Matmul& p) {
  constexpr Size kBytes = Tag<kType>::bytes, kLineRows = kLineBytes / kBytes;
  const Matrix& matrix = *p.matrix;
  const Size stride = matrix.values.column_stride, count = p.count, length = matrix.columns / kStreams;
  const char* start = row_of(matrix.values, p.expert, p.first);
  for (Size token = 0; token < p.token_count; ++token)
    std::memset(p.out + token * p.out_stride, 0, 4 * round_up(count, kLanes));

  const auto add = [&](Size column, auto streams) __attribute__((always_inline)) {
    for (Size token = 0; token < p.token_count; ++token) {
      float* out = p.out + token * p.out_stride;
      const char* weights[streams.value];
      Floats elements[streams.value];
      UNROLL for (int s = 0; s < streams.value; ++s) weights[s] = start + (column + s * length) * stride,
                                                     elements[s] = splat(p.tokens[token][column + s * length]);
      const auto step = [&](Size at, Size available) __attribute__((always_inline)) {
        Floats sum = {};
        UNROLL for (int s = 0; s < streams.value; ++s) sum =
            multiply_add(load_floats<kType>(weights[s] + at * kBytes, available * kBytes), elements[s], sum);
        store(out + at, load<Floats>(out + at) + sum);
      };
      Size at = 0;
      for (; at + kLineRows <= count; at += kLineRows) {
        UNROLL for (int s = 0; s < streams.value; ++s) prefetch(weights[s], stride + at * kBytes);
        UNROLL for (Size within = 0; within < kLineRows; within += kLanes) step(at + within, kLanes);
      }
      for (; at < count; at += kLanes) step(at, count - at);
    }
  };
  for (Size column = 0; column < length; ++column) add(column, Constant<kStreams>{});
  for (Size column = kStreams * length; column < matrix.columns; ++column) add(column, Constant<1>{});
}

}  // namespace
}  // namespace moefuse
