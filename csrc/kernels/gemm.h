// The GEMM kernel is for many tokens, and is compute-bound. A panel of weights is dequantized once, into the L1
// cache, and all tokens pass over it. An output's terms are added in one order, whatever tile it falls in.
#pragma once

#include "formats.h"

namespace moefuse {
namespace {

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr Size kPanelColumns = kLanes == 16 ? 128 : 256;
constexpr int kTileTokens = kLanes == 16 ? 8 : 6;
constexpr Size kPanelGroups = kPanelColumns / 4 + kLanes;  // A row's scales fit, since a group is a word or more.
constexpr Size kTileFloats = kPanelRows * kPanelColumns + 2 * kLanes * kPanelGroups;
constexpr Size kFetchColumns = 8;  // So many lie between prefetches: a burst would stall the FMAs.
constexpr Size kCachedTokenBytes = 128 << 10;
static_assert(kColumnUnit % kPanelRows == 0);

using Panel = Part;  // It is held as [column][row].

// Dequantizes kLanes rows of a panel. Where there are fewer, the last one is repeated.
template <class F> void dequantize_rows(const Matmul& p, const Panel panel, float* to, Size stride, float* scratch) {
  const Matrix& matrix = *p.matrix;
  const char* rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    rows[lane] = row_of(matrix.values, p.expert, panel.row + min(lane, panel.rows - 1)) + F::bytes(panel.column);

  float *scales = scratch, *zeros = scratch + kLanes * kPanelGroups;
  Floats scale = {}, zero = {};
  Size group = 0, group_end = 0;  // Both count from the panel's start.
  const Size first_group = F::kScaled ? panel.column / matrix.group : 0;
  if constexpr (F::kScaled) {
    const Size groups = divide_up(panel.column + panel.columns, matrix.group) - first_group;
    const float factor = F::kUnit * global_scale(p);
    for (int lane = 0; lane < kLanes; ++lane) {
      const Groups<F> own(matrix, p.expert, panel.row + min(lane, panel.rows - 1));
      for (Size at = 0; at < groups; at += kLanes) {
        store(scales + lane * kPanelGroups + at, factor * own.scales(matrix, first_group + at));
        if constexpr (F::kHasZero) store(zeros + lane * kPanelGroups + at, own.zeros(matrix, first_group + at));
      }
    }
  }

  const auto step = [&](Size at, Size available) __attribute__((always_inline)) {
    Words words[4];
    UNROLL for (int w = 0; w < 4; ++w) {
      words[w] = from_fours([&](int quad) __attribute__((always_inline)) {
        return load_up_to<Vector<std::uint32_t, 4>>(rows[4 * quad + w] + at, available);
      });
    }
    transpose_fours(words);
    UNROLL for (int w = 0; w < 4; ++w) {
      const Size column = (at / 4 + w) * F::kParts;
      if (F::kScaled && column >= group_end && column < panel.columns) {
        scale = every(kPanelGroups, scales + group, EachLane{});
        if constexpr (F::kHasZero) zero = every(kPanelGroups, zeros + group, EachLane{});
        group_end = (first_group + ++group) * matrix.group - panel.column;
      }
      UNROLL for (int j = 0; j < F::kParts; ++j) {
        const Floats value = F::kHasZero ? F::part(words[w], j) - zero : F::part(words[w], j);
        store(to + (column + j) * stride, F::kScaled ? value * scale : value);
      }
    }
  };
  const Size bytes = F::bytes(panel.columns);
  Size at = 0;
  for (; at + 16 <= bytes; at += 16) step(at, 16);
  if (at < bytes) step(at, bytes - at);
}

template <Type kType> void upcast_transposed(const Matmul& p, const Panel panel, float* to, Size to_stride) {
  const Size stride = p.matrix->values.column_stride;
  const char* from = row_of(p.matrix->values, p.expert, panel.row) + panel.column * stride;
  for (Size column = 0; column < panel.columns; ++column)
    store(to + column * to_stride, load_floats<kType>(from + column * stride, panel.rows * Tag<kType>::bytes));
}

INLINE bool has_blocks(const Matrix& matrix) { return matrix.values.type >= Type::q4_0; }

// Writes kPanelRows rows as to[column × stride + row].
void dequantize_panel(const Matmul& p, const Panel& panel, const Workspace& workspace, float* to, Size stride) {
  if (has_blocks(*p.matrix)) return workspace.integers->dequantize(*p.matrix, p.expert, panel, kPanelRows, to, stride);
  for (int v = 0; v < kPanelVectors; ++v, to += kLanes) {
    const Size skipped = min(v * kLanes, panel.rows - 1);
    const Panel part{panel.row + skipped, panel.rows - skipped, panel.column, panel.columns};
    float* scratch = workspace.memory + kPanelRows * kPanelColumns;
    if (p.matrix->transposed)
      with_float_type(p.matrix->values.type, [&](auto t) { upcast_transposed<t.type>(p, part, to, stride); });
    else with_format(*p.matrix, [&](auto format) { dequantize_rows<decltype(format)>(p, part, to, stride, scratch); });
  }
}

// Walks over a panel's cache lines, to fetch them while the panel before it is multiplied.
class Lines {
 public:
  Lines() = default;

  // `fetch_some` will be called that many times.
  Lines(const Matmul& p, const Panel& panel, Size calls) {
    const Array& values = p.matrix->values;
    const bool transposed = p.matrix->transposed;
    const auto bytes_of = [&](Size columns) { return columns * p.matrix->row_bytes / p.matrix->columns; };
    start = row_of(values, p.expert, panel.row) +
            (transposed ? panel.column * values.column_stride : bytes_of(panel.column));
    stride = transposed ? values.column_stride : values.row_stride;
    bytes = transposed ? panel.rows * values.row_stride : bytes_of(panel.columns);
    runs = transposed ? panel.columns : panel.rows;
    per_call = divide_up(runs * divide_up(bytes, kLineBytes), calls);
  }

  INLINE void fetch_some() {
    for (Size line = 0; line < per_call && at < bytes; ++line) {
      prefetch(start, run * stride + at);
      if (++run == runs) run = 0, at += kLineBytes;
    }
  }

 private:
  const char* start = nullptr;
  Size stride = 0, bytes = 0, runs = 0, per_call = 0, run = 0, at = 0;
};

template <int kTokens>
__attribute__((noinline)) void multiply_tile(const Matmul& p, const Panel& panel, const Floats* weights,
                                             Size first_token, Lines& ahead) {
  const float* tokens[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) tokens[t] = p.tokens[first_token + t] + panel.column;
  Floats accumulators[kTokens][kPanelVectors] = {};
  const Size columns = panel.columns;
  const auto add = [&](Size column) __attribute__((always_inline)) {
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Floats element = splat(tokens[t][column]);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) accumulators[t][v] =
          multiply_add(weights[column * kPanelVectors + v], element, accumulators[t][v]);
    }
  };
  Size column = 0;
  for (; column + kFetchColumns <= columns; column += kFetchColumns) {
    ahead.fetch_some();
    UNROLL for (Size within = 0; within < kFetchColumns; ++within) add(column + within);
  }
  for (; column < columns; ++column) add(column);
  const bool first = panel.column == 0;
  const Size stride = p.out_stride;
  Floats* out = reinterpret_cast<Floats*>(p.out + first_token * stride + (panel.row - p.first));
  UNROLL for (int t = 0; t < kTokens; ++t, out += stride / kLanes) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) out[v] = first ? accumulators[t][v] : out[v] + accumulators[t][v];
  }
}

// The matrix may continue one of `before` columns. It then meets later elements of the tokens, and adds to the outputs.
void gemm(const Matmul& p, const Workspace& workspace, Size before = 0) {
  float* memory = workspace.memory;
  const Size across = divide_up(p.count, kPanelRows), along = divide_up(p.matrix->columns, kPanelColumns),
             panels = across * along;
  // Memory prefers whole rows. But tokens that do not stay in the cache must meet all rows a few columns at a time.
  const bool by_rows = !p.matrix->transposed && 4 * p.token_count * p.matrix->columns <= kCachedTokenBytes;
  const auto panel_at = [&](Size index) {
    const Size row = (by_rows ? index / along : index % across) * kPanelRows;
    const Size column = (by_rows ? index % along : index / across) * kPanelColumns;
    return Panel{p.first + row, min(kPanelRows, p.count - row), column, min(kPanelColumns, p.matrix->columns - column)};
  };
  // Tiles are as even as can be: one of a token or two would wait for its FMAs' latency.
  const Size tiles = divide_up(p.token_count, kTileTokens), fewest = p.token_count / tiles,
             fuller = p.token_count % tiles;
  for (Size index = 0; index < panels; ++index) {
    Panel panel = panel_at(index);
    dequantize_panel(p, panel, workspace, memory, kPanelRows);
    panel.column += before;
    Lines ahead =
        index + 1 < panels ? Lines(p, panel_at(index + 1), tiles * divide_up(panel.columns, kFetchColumns)) : Lines();
    for (Size tile = 0, token = 0; tile < tiles; ++tile) {
      const Size count = fewest + (tile < fuller);
      with_constant<kTileTokens>(count, [&](auto tokens) {
        multiply_tile<tokens.value>(p, panel, reinterpret_cast<Floats*>(memory), token, ahead);
      });
      token += count;
    }
  }
}

}  // namespace
}  // namespace moefuse
