// These functions upcast runs of numbers to float32, and downcast them from it.
#pragma once

#include "simd.h"

namespace moefuse {
namespace {

template <Type kType> struct Tag {
  static constexpr Type type = kType;
  static constexpr Size bytes = kType == Type::float32 ? 4 : kType == Type::bfloat16 || kType == Type::float16 ? 2 : 1;
};

template <class Body> INLINE auto with_float_type(Type type, Body body) {
  if (__builtin_expect(type == Type::bfloat16, 1)) return body(Tag<Type::bfloat16>{});
  if (type == Type::float16) return body(Tag<Type::float16>{});
  if (type != Type::float32) __builtin_trap();
  return body(Tag<Type::float32>{});
}

// Each is twice an e2m1 value, plus 12.
constexpr std::int8_t kE2m1Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE Words zero_extended(Halves halves) {
#if defined(X86)
  return (Words)X86(cvtepu16_epi32)((HalfRegister)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

INLINE Floats from_float16(Halves halves) {
#if defined(X86)
  return X86(cvtph_ps)((HalfRegister)halves);
#else  // This avoids arithmetic on subnormal numbers, which is slow.
  const Words bits = zero_extended(halves), size = bits & 0x7fff;
  const Words normal = (size << 13) + (size >= 0x7c00 ? Words{} + (224u << 23) : Words{} + (112u << 23));
  return (Floats)((size < 0x400 ? (Words)(to_floats((Ints)size) * 0x1p-24f) : normal) | (bits & 0x8000) << 16);
#endif
}

// Converts e4m3, with its sign extended to 16 bits, to the float16 of 1/256 its value.
template <class V> INLINE auto e4m3_as_float16(V extended) {
  const auto bits = (Vector<std::uint16_t, sizeof(V) / 2>)extended << 7;
  return bits ^ ((bits + 0x80) & 0x4000);  // This clears the second sign bit, unless a NaN carries into it.
}

INLINE auto load_signed_bytes(const char* from, Size bytes) {
#if defined(__AVX512F__)
  return _mm256_cvtepi8_epi16(load_up_to<__m128i>(from, bytes));
#elif defined(__AVX2__)
  return _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_up_to<long long>(from, bytes)));
#else
  return __builtin_convertvector(load_up_to<Vector<std::int8_t> >(from, bytes), Vector<std::int16_t>);
#endif
}

// Loads kLanes bytes, each into a lane of its own.
INLINE Words load_bytes(const char* from, Size bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32(load_up_to<__m128i>(from, bytes));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_up_to<long long>(from, bytes)));
#else
  return __builtin_convertvector(load_up_to<Vector<std::uint8_t> >(from, bytes), Words);
#endif
}

// Loads the first kLanes numbers in that many bytes, and zero bits for missing ones. e4m3 comes at 1/256 of its value.
template <Type kType> INLINE Floats load_floats(const char* from, Size bytes) {
  if constexpr (kType == Type::float32) {
    return load_up_to<Floats>(from, bytes);
  } else if constexpr (kType == Type::bfloat16) {
    return (Floats)(zero_extended(load_up_to<Halves>(from, bytes)) << 16);
  } else if constexpr (kType == Type::float16) {
    return from_float16(load_up_to<Halves>(from, bytes));
  } else if constexpr (kType == Type::e4m3) {
    return from_float16(e4m3_as_float16(load_signed_bytes(from, bytes)));
  } else if constexpr (kType == Type::e8m0) {  // 0 is the subnormal 2^-127, and 255 is NaN.
    const Ints bits = (Ints)load_bytes(from, bytes) << 23, smallest = Ints{} + (1 << 22);
    return (Floats)((bits > smallest ? bits : smallest) | (bits == 255 << 23));
#if defined(__AVX512F__)
  } else if constexpr (kType == Type::int8) {
    return to_floats((Ints)_mm512_cvtepi8_epi32(load_up_to<__m128i>(from, bytes)));
#elif defined(__AVX2__)
  } else if constexpr (kType == Type::int8) {
    return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_up_to<long long>(from, bytes))));
#endif
  } else {
    static_assert(kType == Type::uint8);
    return to_floats((Ints)load_bytes(from, bytes));
  }
}

INLINE const char* row_of(const Array& array, Size expert, Size row) {
  return array.data + expert * array.expert_stride + row * array.row_stride;
}

// No matmul spans a matrix's two halves, which may each have their own.
INLINE float global_scale(const Matmul& p) {
  const Matrix& matrix = *p.matrix;
  return matrix.global_scale.data ? load<float>(row_of(matrix.global_scale, p.expert, 2 * p.first >= matrix.rows)) : 1;
}

// Writes whole vectors.
inline void upcast(Type type, const char* from, Size count, float* to) {
  with_float_type(type, [&](auto tag) {
    for (Size at = 0; at < count; at += kLanes)
      store(to + at, load_floats<tag.type>(from + at * tag.bytes, (count - at) * tag.bytes));
  });
}

// Rounds to nearest, with ties to even.
template <Type kType> INLINE auto downcast(Floats values) {
  [[maybe_unused]] const Words bits = (Words)values;
  if constexpr (kType == Type::float32) {
    return values;
  } else if constexpr (kType == Type::bfloat16) {
    const Words nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(values == values ? nearest : Words{} + 0x7fc0, Halves);
  } else {
#if defined(X86)
    return (Halves)X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
#else
    const Words size = bits & 0x7fffffff;
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;  // The sum's last place is 2^-24.
    const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words half = size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : beyond;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
#endif
  }
}

template <Type kType> INLINE Floats rounded(Floats values) {
  const auto result = downcast<kType>(values);
  return load_floats<kType>(reinterpret_cast<const char*>(&result), sizeof result);
}

}  // namespace
}  // namespace moefuse
