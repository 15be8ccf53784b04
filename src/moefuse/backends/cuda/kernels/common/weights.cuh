// Where each weight matrix lies, and in which format.
#include "common/gguf.cuh"

// matrices.py lists them in this order. Without a gate, GATE and UP are the same.
enum Matrix { GATE, UP, DOWN, SHARED_GATE, SHARED_UP, SHARED_DOWN, MATRICES };

// Gate and up are rows of one tensor, which has one format and one set of scales.
constexpr int TENSORS = 4;
constexpr int tensor_of(Matrix matrix) { return matrix / 3 * 2 + matrix % 3 / 2; }

template <int TENSOR, class A, class B, class C, class D>
using Nth = Either<(TENSOR < 2), Either<TENSOR == 0, A, B>, Either<TENSOR == 2, C, D>>;
template <Matrix MATRIX> using FormatOf = Nth<tensor_of(MATRIX), FORMATS>;

constexpr Matrix DGRAD_MATRIX = DOWN_DGRAD ? GATE : DOWN;  // A dgrad runs this one alone.
constexpr bool SHARED = SHARED_WIDTH > 0;
constexpr int k_of(Matrix matrix) { return matrix == DOWN ? WIDTH : matrix == SHARED_DOWN ? SHARED_WIDTH : HIDDEN; }
constexpr int outputs_of(Matrix matrix) { return matrix % 3 == 2 ? HIDDEN : matrix < DOWN ? WIDTH : SHARED_WIDTH; }
constexpr int rows_of(Matrix matrix) { return outputs_of(matrix) * (GATED && matrix % 3 != 2 ? 2 : 1); }

template <Matrix MATRIX> constexpr int row_bytes() {
  using Format = FormatOf<MATRIX>;
  if constexpr (Format::GGUF) return k_of(MATRIX) / Format::COLUMNS * Format::BYTES;
  else return k_of(MATRIX) * Format::BITS / 8;
}

// Returns a matrix's LoRA rank, or 0. The shared expert has no LoRA.
constexpr int rank_of(Matrix matrix) { return matrix == GATE ? GATE_UP_RANK : matrix == DOWN ? DOWN_RANK : 0; }
constexpr int LORA_MATRICES = (GATE_UP_RANK > 0) << GATE | (DOWN_RANK > 0) << DOWN;
constexpr bool HAS_LORA = LORA_MATRICES != 0;

// Returns the tensor's row for an output of the gate (half 0) or of up (half 1).
constexpr int gated_row(Matrix matrix, int output, int half) {
  return INTERLEAVED && matrix < DOWN ? 2 * output + half : half * outputs_of(matrix) + output;
}

// Strides are in 16-bit units, whatever the format. A run is a row, or a column if the matrix is transposed.
constexpr i64 expert_stride(Matrix matrix) { return matrix == DOWN ? DOWN_STRIDE : matrix < DOWN ? GATE_UP_STRIDE : 0; }
constexpr i64 run_stride(Matrix matrix) {
  constexpr i64 strides[MATRICES] = {RUN_STRIDES};
  return strides[matrix];
}

// The quantization parameters of a tensor, which hold a format's `Scale`, `Zero` and `Factor`.
enum Param { SCALE_PARAM, ZERO_PARAM, FACTOR_PARAM, PARAMS };
static_assert(sizeof(Arguments::matrices) == 8 * MATRICES && sizeof(Arguments::params) == 8 * TENSORS * PARAMS);

// Strides and alignment are in bytes. Each `rows_sharing` neighbouring weight rows have the same entries.
struct ParamStrides {
  i64 expert_stride;
  int row_stride, rows_sharing, alignment;
};
constexpr ParamStrides param_strides(Matrix matrix, Param param) {
  constexpr ParamStrides strides[TENSORS][PARAMS] = {PARAM_STRIDES};
  return strides[tensor_of(matrix)][param];
}

inline const Element* run_at(const Arguments& a, Matrix matrix, int expert, int run) {
  return a.matrices[matrix] + expert * expert_stride(matrix) + run * run_stride(matrix);
}
template <Matrix MATRIX, Param PARAM> const char* params_at(const Arguments& a, int expert, u32 row) {
  constexpr ParamStrides STRIDES = param_strides(MATRIX, PARAM);
  return a.params[tensor_of(MATRIX) * PARAMS + PARAM] + expert * STRIDES.expert_stride +
         i64(row / STRIDES.rows_sharing) * STRIDES.row_stride;
}

template <class T> T load_entry(const char* row, int index = 0) {
  if constexpr (given<T>) return reinterpret_cast<const T*>(row)[index];
  else return {};
}

// Returns what a row's accumulators are multiplied by.
template <class Format> float factor_from(typename Format::Factor stored) {
  constexpr float RESTORED = two_to(Format::DEFERRED);
  return given<typename Format::Factor> ? to_float(stored) * RESTORED : RESTORED;
}

// `with_matrix` and `with_format` pass a run-time choice to `work` as its argument's type. Equal types share a branch.
template <auto CHOICE> struct Chosen {
  static constexpr auto VALUE = CHOICE;
};
template <class Format> struct Formatted {
  using Type = Format;
};

template <class Format> constexpr int matrices_in() {
  const auto bit = [](Matrix matrix, bool has) { return has && (SHARED || matrix <= DOWN) ? 1 << matrix : 0; };
  return bit(GATE, same<Format, FormatOf<GATE>>) | bit(DOWN, same<Format, FormatOf<DOWN>>) |
         bit(SHARED_GATE, same<Format, FormatOf<SHARED_GATE>>) | bit(SHARED_DOWN, same<Format, FormatOf<SHARED_DOWN>>);
}
constexpr int UP_MATRICES = 1 << GATE | SHARED << SHARED_GATE, DOWN_MATRICES = 1 << DOWN | SHARED << SHARED_DOWN;
constexpr bool HAS_GGUF =
    FormatOf<GATE>::GGUF || FormatOf<DOWN>::GGUF || FormatOf<SHARED_GATE>::GGUF || FormatOf<SHARED_DOWN>::GGUF;
constexpr bool W8A8 = FormatOf<GATE>::FP8_INPUT;
constexpr Matrix first_of(int matrices) { return matrices & 1 ? GATE : Matrix(1 + first_of(matrices >> 1)); }

// AMONG has a bit for each matrix that `matrix` can be.
template <int AMONG, class Work> __forceinline__ auto with_matrix(Matrix matrix, Work work) {
  constexpr int OTHERS = AMONG & AMONG - 1;
  if constexpr (OTHERS != 0)
    if (constexpr Matrix FIRST = first_of(AMONG); matrix != FIRST) return with_matrix<OTHERS>(matrix, work);
  return work(Chosen<first_of(AMONG)>{});
}

template <int AMONG = UP_MATRICES | DOWN_MATRICES, class Work>
__forceinline__ auto with_format(Matrix matrix, Work work) {
  using Format = FormatOf<first_of(AMONG)>;
  constexpr int OTHERS = AMONG & ~matrices_in<Format>();
  if constexpr (OTHERS != 0)
    if (OTHERS >> matrix & 1) return with_format<OTHERS>(matrix, work);
  return work(Formatted<Format>{});
}
