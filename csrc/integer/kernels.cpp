// These kernels multiply quantized weights by int8 digits. This file is compiled once for each instruction set, with
// KERNELS as the name of its table.

#include "digits.h"

namespace moefuse {
namespace {

constexpr bool kTuned = kLanes > 4 || kHasDotInstruction;  // Without this, build time matters more than speed.
constexpr int kGemvRows = kTuned ? 3 : 0;                  // Up to so many rows of digits, no panel is stored.
constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes, kPanelGroups = 16;
constexpr int kTileRows = kHasDotInstruction ? 6 : kTuned ? 4 : 1;
constexpr Size kAheadBytes = 512;  // The GEMV prefetches so far ahead in each lane.
static_assert(kColumnUnit % kPanelRows == 0);

// This is one group of kLanes rows, decoded.
struct Decoded {
  Words codes[8];
  Floats scales[2], biases[2];
  INLINE Words operand(int j) const { return codes[j]; }
  INLINE Floats scale(int half) const { return scales[half]; }
  INLINE Floats bias(int half) const { return biases[half]; }
};

// This is the same, decoded only as it is read.
template <class D> struct Encoded {
  const D& block;
  int group;
  INLINE Words operand(int j) const { return Dot<D::kSigned>::operand(block.codes(group, j), D::kOffset); }
  INLINE Floats scale(int half) const { return block.scale(group, half); }
  INLINE Floats bias(int half) const { return block.bias(group, half); }
};

using Panel = Decoded[kPanelGroups][kPanelVectors];
using Sums = Floats[kPanelVectors];

// Prefetches a run of bytes, an equal part at each call.
struct Ahead {
  const char* next;
  Size lines, step;
  Ahead(const char* start, Size bytes, Size calls)
      : next(start), lines(divide_up(bytes, calls * kLineBytes)), step(lines ? divide_up(bytes, calls * lines) : 0) {}
  INLINE void fetch_some() {
    for (Size line = 0; line < lines; ++line) prefetch(next, 0), next += step;
  }
};

// Multiplies a row of each lane straight from memory. `sums[r]` gets a row of digits' results. The lanes take turns to
// prefetch, and `turn` is the next one.
template <class D, int kRows> void gemv(const Source& given, Size groups, Size turn, const Digits* digits, Sums* sums) {
  constexpr int kBytes = kLanes * D::kBytes / D::kGroups, kLines = divide_up(kBytes, kLineBytes);
  const Source source = given;  // No store can change a copy.
  Floats own[kRows][1] = {};
  for (Size at = 0; at < groups / D::kGroups; ++at) {
    const D block(source, at);
    UNROLL for (int group = 0; group < D::kGroups; ++group, ++digits) {
      const Size lane = turn++ & (kLanes - 1), ahead = given.values.offsets[lane] + at * D::kBytes + kAheadBytes;
      UNROLL for (int line = 0; line < kLines; ++line) prefetch(source.values.first, ahead + line * kBytes / kLines);
      if (D::kScaleBytes)
        prefetch(source.scale.first, given.scale.offsets[lane] + at * D::kScaleBytes + kAheadBytes / 4);
      const Encoded<D> weights{block, group};
      add_group<ArithmeticOf<D>, kRows>(&weights, digits, groups, own);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] = own[r][0];
}

// Decodes that many groups of kLanes rows, from a group that starts a block, into every kPanelVectors-th of `to`.
template <class D>
void decode(const Matrix& matrix, Size expert, Size row, Size rows, Size first_group, Size groups, Decoded* to) {
  const Source source(matrix, expert, row, rows);
  for (Size at = first_group / D::kGroups; at < (first_group + groups) / D::kGroups; ++at) {
    const D block(source, at);
    if (D::kScaleBytes)
      prefetch(source.scale.first, kPanelRows * matrix.scale.row_stride + at * kLanes * D::kScaleBytes);
    UNROLL for (int group = 0; group < D::kGroups; ++group, to += kPanelVectors) {
      const Encoded<D> weights{block, group};
      UNROLL for (int j = 0; j < 8; ++j) to->codes[j] = weights.operand(j);
      UNROLL for (int half = 0; half < D::kScales; ++half) {
        to->scales[half] = weights.scale(half);
        if (D::kBiased) to->biases[half] = weights.bias(half);
      }
    }
  }
}

// Passes rows of digits over a panel.
template <class A>
void gemm(const Panel& panel, Size groups, const Digits* digits, Size stride, Size rows, Sums* sums, Ahead& given) {
  Ahead ahead = given;
  // Tiles are as even as can be: one of a single row would wait for its own latency.
  for (Size tiles = divide_up(rows, kTileRows), count; tiles > 0; --tiles) {
    count = rows / tiles;
    with_constant<kTileRows>(count, [&](auto tile) __attribute__((always_inline)) {
      for (Size group = 0; group < groups; ++group) {
        ahead.fetch_some();
        add_group<A, tile.value>(panel[group], digits + group, stride, sums);
      }
    });
    rows -= count, digits += count * stride, sums += count;
  }
  given = ahead;
}

// This table holds all that depends on a matrix's format.
struct Format {
  Packing packing;
  int groups_in_block;
  bool biased;
  float unit;
  decltype(&decode<Q4_0>) decode_groups;
  decltype(&gemm<ArithmeticOf<Q4_0>>) multiply_panel;
  decltype(&gemv<Q4_0, 1>) multiply_rows[3];
};

template <class D> constexpr Format make_format() {
  Format format{{D::kOffset, D::kScales, D::kSigned, D::kPaired},
                D::kGroups,
                D::kBiased,
                D::kUnit,
                decode<D>,
                gemm<ArithmeticOf<D>>,
                {}};
  if constexpr (kGemvRows > 0)
    format.multiply_rows[0] = gemv<D, 1>, format.multiply_rows[1] = gemv<D, 2>, format.multiply_rows[2] = gemv<D, 3>;
  return format;
}
template <class D> constexpr Format kFormat = make_format<D>();

const Format* format_of(const Matrix& matrix) {
  const Format* format = nullptr;
  with_decoder(matrix, [&](auto kind) { format = &kFormat<typename decltype(kind)::type>; });
  return format;
}

bool takes(const Matrix& matrix, Type token_type, int float_lanes) {
  const Format* format = format_of(matrix);
  if (!format || matrix.a8) return format;
#if defined(X86)  // With scales apart, the GEMV of kernels/digits.h needs fewer instructions.
  if (matrix.gemv && format->packing.paired) return false;
#endif
  if (matrix.gemv) return true;
  // Two or three rows of digits must take fewer instructions than one row of floats. Other types need more rows.
  const bool cheap = kHasDotInstruction || (kTuned && !format->packing.is_signed && format->packing.scales == 1);
  return cheap && token_type == Type::bfloat16 && float_lanes == kLanes;
}

// This is the layout of a workspace. Most tokens take at most three rows of digits, and the rest wait for a next pass.
struct Memory {
  Size groups, most_rows;
  Size sums = sizeof(Panel), residual = sums + most_rows * sizeof(Sums), ends = residual + groups * kGroup * 4;
  Size digits = ends + most_rows * sizeof(Size), bytes = digits + most_rows * groups * sizeof(Digits);
  Memory(const Matrix& matrix, Size tokens) : groups(matrix.columns / kGroup), most_rows(3 * tokens + kMostDigits) {}
};

Size workspace_floats(const Matrix& matrix, Size tokens) { return Memory(matrix, tokens).bytes / 4; }

class Call {
 public:
  Call(const Matmul& p, Workspace& workspace) : p(p), workspace(workspace) {}

  void run() const {
    const Matrix* last = workspace.packed_for;
    const bool packed = last && format_of(*last) == &format && last->columns == matrix.columns &&
                        last->a8 == matrix.a8 && workspace.packed_count == p.token_count &&
                        !std::memcmp(workspace.packed_tokens, p.tokens, p.token_count * sizeof *p.tokens);
    start_fetching();
    if (packed) return multiply(0, p.token_count);
    for (Size first = 0, count; first < p.token_count; first += count) {
      multiply(first, count = pack(first));
      workspace.packed_for = count == p.token_count ? &matrix : nullptr;
    }
    workspace.packed_tokens = p.tokens, workspace.packed_count = p.token_count;
  }

 private:
  template <class T> T* at(Size offset) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(workspace.memory) + offset);
  }

  // The GEMV's lanes lie so many rows apart, since one core needs several distant streams to fill its bus. An odd
  // number keeps them out of each other's cache sets.
  Size spacing() const { return p.count < kLanes ? 0 : (p.count / kLanes - 1) | 1; }

  // The first weights arrive while the tokens are packed.
  void start_fetching() const {
    for (Size at = 0; p.token_count <= kGemvRows && at < kAheadBytes + 4 * kLineBytes; at += kLineBytes)
      for (Size lane = 0; lane < kLanes; ++lane)
        prefetch(row_of(matrix.values, p.expert, p.first + lane * spacing()), at);
  }

  // Packs as many tokens as there is room for, and returns their number. `ends` gets where each one's rows end.
  Size pack(Size first) const {
    const Quantizer quantizer(format.packing, groups, at<float>(memory.residual));
    Size count = 0;
    for (Size rows = 0; first + count < p.token_count && rows + kMostDigits <= memory.most_rows; ends[count++] = rows) {
      const float* token = p.tokens[first + count];
      Digits* to = digits + rows * groups;
      rows += matrix.a8 ? quantizer.round(token, to) : quantizer.expand(token, p.token_type, to);
    }
    return count;
  }

  void multiply(Size first_token, Size tokens) const {
    const Size rows = ends[tokens - 1];
    const bool in_panels = !kTuned || rows > kGemvRows;
    const Size apart = in_panels ? 0 : spacing();
    float* const out = p.out + first_token * p.out_stride;
    Source source(matrix, p.expert, p.first, kLanes, apart);
    for (Size row = 0; row < apart; ++row, source.next_rows(matrix)) {
      format.multiply_rows[rows - 1](source, groups, row * groups, digits, sums);
      for (Size token = 0; token < tokens; ++token) {
        const Floats own = total(token, 0);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) out[token * p.out_stride + lane * apart + row] = own[lane];
      }
    }
    // The GEMV leaves a few rows, which it takes side by side.
    for (Size done = kLanes * apart, count; done < p.count; done += count) {
      count = min(in_panels ? kPanelRows : kLanes, p.count - done);
      if (in_panels) multiply_panels(p.first + done, count, rows);
      else format.multiply_rows[rows - 1](Source(matrix, p.expert, p.first + done, count), groups, 0, digits, sums);
      for (Size token = 0; token < tokens; ++token)
        for (Size v = 0; v * kLanes < count; ++v)
          store(out + token * p.out_stride + done + v * kLanes, total(token, v));
    }
  }

  // Adds up a token's rows of digits, the smallest first.
  INLINE Floats total(Size token, Size vector) const {
    Size row = ends[token] - 1;
    Floats sum = sums[row][vector];
    while (row > (token ? ends[token - 1] : 0)) sum += sums[--row][vector];
    return factor * sum;
  }

  void multiply_panels(Size first, Size count, Size rows) const {
    Panel& panel = *at<Panel>(0);
    const Size next = min(kPanelRows, p.first + p.count - first - count);
    Ahead ahead(row_of(matrix.values, p.expert, first + count), next * matrix.values.row_stride,
                groups * divide_up(rows, kTileRows));
    std::memset(sums, 0, rows * sizeof *sums);
    for (Size group = 0; group < groups; group += kPanelGroups) {
      const Size own = min(kPanelGroups, groups - group);
      for (Size v = 0; v < kPanelVectors; ++v) {
        const Size skipped = min(v * kLanes, count - 1);
        format.decode_groups(matrix, p.expert, first + skipped, count - skipped, group, own, *panel + v);
      }
      format.multiply_panel(panel, own, digits + group, groups, rows, sums, ahead);
    }
  }

  const Matmul& p;
  Workspace& workspace;
  const Matrix& matrix = *p.matrix;
  const Format& format = *format_of(matrix);
  const Memory memory{matrix, p.token_count};
  const Size groups = memory.groups;
  const float factor = format.unit * global_scale(p);
  Sums* const sums = at<Sums>(memory.sums);
  Size* const ends = at<Size>(memory.ends);
  Digits* const digits = at<Digits>(memory.digits);
};

void multiply(const Matmul& p, Workspace& workspace) { Call(p, workspace).run(); }

void dequantize(const Matrix& matrix, Size expert, const Part& part, Size height, float* to, Size stride) {
  const Format& format = *format_of(matrix);
  const Packing packing = format.packing;
  // This undoes `operand`, and takes the offset off.
  const Bytes zero =
      (Bytes)(packing.is_signed ? Dot<true>::operand(Words{}, 0)
                                : Dot<false>::operand(Words{} + packing.offset * 0x01010101u, packing.offset));
  const Size first = part.column / kGroup, end = first + part.columns / kGroup;
  const Size start = first / format.groups_in_block * format.groups_in_block;
  Decoded decoded[kMostPartColumns / kGroup][kPanelVectors];
  for (Size lane = 0; lane < height; lane += kLanes) {
    const Size skipped = min(lane, part.rows - 1);
    format.decode_groups(matrix, expert, part.row + skipped, part.rows - skipped, start,
                         round_up(end, format.groups_in_block) - start, *decoded);
    float* column = to + lane;
    for (Size group = first; group < end; ++group) {
      const Decoded& own = decoded[group - start][0];
      for (int j = 0; j < 8; ++j) {
        const int half = j / 4 * (packing.scales - 1);
        const Words levels = (Words)((Bytes)own.codes[j] - zero);
        const Floats scale = own.scales[half], bias = format.biased ? own.biases[half] : Floats{};
        UNROLL for (int byte = 0; byte < 4; ++byte, column += stride)
            store(column, multiply_add(signed_byte_of(levels, byte), scale, bias));
      }
    }
  }
}

}  // namespace

const IntegerKernels KERNELS = {takes, workspace_floats, multiply, dequantize};

}  // namespace moefuse
