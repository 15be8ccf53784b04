// Weight formats. A 32-bit word holds kParts neighbouring columns of one row, and `part` widens one of them in each
// lane. A weight is (part − zero) × kUnit × scale. Both kernels know no more of a format than this.
#pragma once

#include "numbers.h"

namespace moefuse {
namespace {

template <int kColumns, bool kHasScale> struct Format {
  static constexpr int kParts = kColumns;
  static constexpr bool kScaled = kHasScale, kHasZero = false;
  static constexpr float kUnit = 1;
  static constexpr Size bytes(Size columns) { return columns * 4 / kParts; }
};

struct Float32 : Format<1, false> {
  static INLINE Floats part(Words words, int) { return (Floats)words; }
};

struct Bfloat16 : Format<2, false> {
  static INLINE Floats part(Words words, int index) { return (Floats)(index ? words & 0xffff0000 : words << 16); }
};

struct Float16 : Format<2, false> {
  static INLINE Floats part(Words words, int index) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // both parts share these two shuffles
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, order), 0xd8);
    return _mm256_cvtph_ps(index ? _mm256_extracti128_si256(sorted, 1) : _mm256_castsi256_si128(sorted));
#else
    return from_float16(__builtin_convertvector(words >> 16 * index, Halves));
#endif
  }
};

struct Fp8 : Format<4, true> {
  static constexpr float kUnit = 256;
  static INLINE Floats part(Words words, int index) {
    const auto pairs = (Vector<std::uint16_t, 2 * kLanes>)words;
    return Float16::part((Words)e4m3_as_float16(index % 2 ? pairs : pairs << 8), index / 2);
  }
};

struct Int8 : Format<4, true> {
  static INLINE Floats part(Words words, int index) { return to_floats((Ints)(words << (24 - 8 * index)) >> 24); }
};

// Four-bit formats also say what a nibble's value is as an integer: (kCodes[nibble] − kOffset) × kStep.

struct Int4 : Format<8, true> {
  static constexpr bool kHasCodes = false;  // a nibble is its own
  static constexpr int kOffset = 8;
  static constexpr float kStep = 1;
  static INLINE Floats part(Words words, int index) { return to_floats((Ints)(words >> 4 * index & 15) - kOffset); }
};

struct Int4WithZero : Int4 {
  static constexpr bool kHasZero = true;
};

struct Fp4 : Format<8, true> {
  static constexpr bool kHasCodes = true;
  static constexpr std::uint8_t kCodes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static constexpr int kOffset = 12;
  static constexpr float kStep = 0.5f;
  static INLINE Floats part(Words words, int index) {
    const Words code = words >> 4 * index;
#if defined(X86)
    static constexpr float kValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    if constexpr (kLanes == 16) return look_up(load<Floats>(kValues), code);
    // Shifting the sign into place brings three more bits along, which the table cancels.
    const Words table = load<Words>(kValues) ^ Words{0, 1, 2, 3, 4, 5, 6, 7} << 28;
    return (Floats)((Words)look_up((Floats)table, code) ^ code << 28);
#else
    const Words size = code & 7, bits = size < 2 ? -size & 0x3f000000 : (size << 22) + 0x3f000000;
    return (Floats)(bits | (code & 8) << 28);
#endif
  }
};

template <class Body> INLINE void with_format(const Matrix& matrix, Body body) {
  switch (matrix.values.type) {
    case Type::bfloat16:
      return body(Bfloat16{});
    case Type::float16:
      return body(Float16{});
    case Type::e4m3:
      return body(Fp8{});
    case Type::int8:
      return body(Int8{});
    case Type::e2m1:
      return body(Fp4{});
    case Type::int4:
      return matrix.zero.data ? body(Int4WithZero{}) : body(Int4{});
    default:
      return body(Float32{});
  }
}

INLINE const char* row_of(const Array& array, Size expert, Size row) {
  return array.data + expert * array.expert_stride + row * array.row_stride;
}

// What multiplies all of a row: the format's unit and the global scale.
template <class F> INLINE float row_factor(const Matrix& matrix, Size expert, Size row) {
  if (!F::kScaled || !matrix.global_scale.data) return F::kUnit;
  return F::kUnit * load<float>(row_of(matrix.global_scale, expert, 2 * row >= matrix.rows));
}

// Some groups' scales, and their zero points less the offset that `part` has taken off already. Writes whole vectors.
template <class F>
INLINE void widen_groups(const Matrix& matrix, Size expert, Size row, Size first, Size count, float* scales,
                         float* zeros) {
  const Size scale_row = matrix.rows_per_scale == 1 ? row : row / matrix.rows_per_scale;
  const char* from = row_of(matrix.scale, expert, scale_row) + first * matrix.scale.column_stride;
  widen(matrix.scale.type, from, count, scales);
  if constexpr (F::kHasZero) {
    const char* points = row_of(matrix.zero, expert, row) + first;
    for (Size at = 0; at < count; at += kLanes)
      store(zeros + at, load_floats<Type::uint8>(points + at, count - at) - float{F::kOffset});
  }
}

}  // namespace
}  // namespace moefuse
