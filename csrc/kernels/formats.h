// In every format a 32-bit word holds kParts neighbouring columns of one row, and `part` converts one of them in each
// lane. A weight is (part − zero) × kUnit × scale. Both kernels know no more of a format than this.
#pragma once

#include "numbers.h"

namespace moefuse {
namespace {

template <int kColumns, bool kHasScale> struct Format {
  static constexpr int kParts = kColumns;
  static constexpr int kRunWords = kHasScale ? 4 : 2;  // A lane's words in one GEMV step share a scale.
  static constexpr bool kScaled = kHasScale, kHasZero = false, kRowsShareScales = false;
  static constexpr float kUnit = 1;
  static constexpr Size bytes(Size columns) { return columns * 4 / kParts; }

  static INLINE Floats scales(Type type, const char* from, Size bytes) {
    return with_float_type(type,
                           [&](auto tag) __attribute__((always_inline)) { return load_floats<tag.type>(from, bytes); });
  }
};

struct Float32 : Format<1, false> {
  static INLINE Floats part(Words words, int) { return (Floats)words; }
};

struct Bfloat16 : Format<2, false> {
  static INLINE Floats part(Words words, int index) { return (Floats)(index ? words & 0xffff0000 : words << 16); }
};

struct Float16 : Format<2, false> {
  static INLINE Floats part(Words words, int index) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // Both parts share these two shuffles.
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
  static constexpr bool kRowsShareScales = true;
  static constexpr float kUnit = 256;
  static INLINE Floats part(Words words, int index) {
    const auto pairs = (Vector<std::uint16_t, 2 * kLanes>)words;
    const auto extended = (Vector<std::int16_t, 2 * kLanes>)(index % 2 ? pairs : pairs << 8) >> 8;
    return Float16::part((Words)e4m3_as_float16(extended), index / 2);
  }
  static INLINE Floats scales(Type, const char* from, Size bytes) { return load_up_to<Floats>(from, bytes); }
};

struct Int8 : Format<4, true> {
  static INLINE Floats part(Words words, int index) { return to_floats((Ints)(words << (24 - 8 * index)) >> 24); }
};

// Four-bit formats also say what a nibble's value is as an integer: (kCodes[nibble] − kOffset) × kStep.

struct Int4 : Format<8, true> {
  static constexpr bool kHasCodes = false;  // A nibble is its own code.
  static constexpr int kOffset = 8, kLargestCode = 15;
  static constexpr float kStep = 1;
  static INLINE Floats part(Words words, int index) { return to_floats((Ints)(words >> 4 * index & 15) - kOffset); }
};

struct Int4WithZero : Int4 {
  static constexpr bool kHasZero = true;
};

struct Fp4 : Format<8, true> {
  static constexpr bool kHasCodes = true;
  static constexpr const std::int8_t* kCodes = kE2m1Codes;
  static constexpr int kOffset = 12, kLargestCode = 24;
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

struct Mxfp4 : Fp4 {
  static INLINE Floats scales(Type, const char* from, Size bytes) { return load_floats<Type::e8m0>(from, bytes); }
};

struct Nvfp4 : Fp4 {
  static constexpr int kRunWords = 2;
  static constexpr float kUnit = 256;
  static INLINE Floats scales(Type, const char* from, Size bytes) { return load_floats<Type::e4m3>(from, bytes); }
};

template <class Body> INLINE void with_format(const Matrix& matrix, Body body) {
  const Type type = matrix.values.type;
  if (type == Type::float32) return body(Float32{});
  if (type == Type::bfloat16) return body(Bfloat16{});
  if (type == Type::float16) return body(Float16{});
  if (type == Type::e4m3) return body(Fp8{});
  if (type == Type::int8) return body(Int8{});
  if (type == Type::e2m1 && matrix.scale.type == Type::e4m3) return body(Nvfp4{});
  if (type == Type::e2m1 && matrix.scale.type == Type::e8m0) return body(Mxfp4{});
  if (type == Type::int4) return matrix.zero.data ? body(Int4WithZero{}) : body(Int4{});
  __builtin_trap();  // The backend's capabilities let no other format through.
}

// Reads one row's scales and zero points, kLanes groups at a time. Lanes past the row's end hold anything.
template <class F> class Groups {
 public:
  Groups() = default;

  INLINE Groups(const Matrix& matrix, Size expert, Size row) {
    if constexpr (F::kScaled)
      scale = row_of(matrix.scale, expert, F::kRowsShareScales ? row / matrix.rows_per_scale : row);
    if constexpr (F::kHasZero) zero = row_of(matrix.zero, expert, row);
  }

  // Says whether a whole vector may be read from that group on.
  INLINE bool has_room(const Matrix& matrix, Size first) const {
    const auto fits = [&](const Array& array, const char* row) {
      return first * array.column_stride + kVectorBytes <= array.data + array.bytes - row;
    };
    return (!F::kScaled || fits(matrix.scale, scale)) && (!F::kHasZero || fits(matrix.zero, zero));
  }

  INLINE Floats scales(const Matrix& matrix, Size first, bool room = false) const {
    const char* from = scale + first * matrix.scale.column_stride;
    return F::scales(matrix.scale.type, from, room ? kVectorBytes : matrix.scale.data + matrix.scale.bytes - from);
  }

  // The offset that `part` has taken off already is subtracted.
  INLINE Floats zeros(const Matrix& matrix, Size first, bool room = false) const {
    const Size bytes = room ? kLanes : matrix.zero.data + matrix.zero.bytes - (zero + first);
    return load_floats<Type::uint8>(zero + first, bytes) - float{F::kOffset};
  }

  INLINE void prefetch_ahead(Size bytes) const {
    if constexpr (F::kScaled) prefetch(scale, bytes);
    if constexpr (F::kHasZero) prefetch(zero, bytes);
  }

 private:
  const char *scale = nullptr, *zero = nullptr;
};

}  // namespace
}  // namespace moefuse
