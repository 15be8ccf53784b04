// Vectors are as wide as the instruction set's. These are the few operations that the compiler's extensions lack.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "../kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// The namespace is unnamed, so that the linker never mixes up two instruction sets' copies of a function.
namespace moefuse {
namespace {

#if defined(__AVX512F__)
#define X86(operation) _mm512_##operation
constexpr int kLanes = 16;
using Register = __m512i;
using HalfRegister = __m256i;
#elif defined(__AVX2__)
#define X86(operation) _mm256_##operation
constexpr int kLanes = 8;
using Register = __m256i;
using HalfRegister = __m128i;
#else
constexpr int kLanes = 4;
#endif

constexpr int kVectorBytes = 4 * kLanes, kLineBytes = 64;

template <class Element, int kCount> struct VectorOf {
  typedef Element type __attribute__((vector_size(kCount * sizeof(Element))));
};
template <class Element, int kCount = kLanes> using Vector = typename VectorOf<Element, kCount>::type;
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;
using Halves = Vector<std::uint16_t>;
using EachLane = std::make_index_sequence<kLanes>;

constexpr Size min(Size a, Size b) { return a < b ? a : b; }
constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

template <int kValue> using Constant = std::integral_constant<int, kValue>;

template <class T> using Kind = std::enable_if<true, T>;  // This passes a type as a value.

// Calls `body(Constant<count>)`, for a count from 1 to kMost.
template <int kMost, class Body> INLINE void with_constant(Size count, Body body) {
  if (count == kMost) body(Constant<kMost>{});
  else if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

template <class V> INLINE V load(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <std::size_t... kLane> INLINE Ints counting(std::index_sequence<kLane...>) { return Ints{kLane...}; }

template <class V> __attribute__((noinline, cold)) V load_padded(const void* from, Size bytes) {
  char padded[sizeof(V)] = {};
  if (bytes > 0) std::memcpy(padded, from, bytes);
  return load<V>(padded);
}

// Reads no more than `bytes`, and fills up with zeros.
template <class V> INLINE V load_up_to(const void* from, Size bytes) {
  if (__builtin_expect(bytes >= Size{sizeof(V)}, 1)) return load<V>(from);
#if defined(__AVX2__)
  if constexpr (sizeof(V) == kVectorBytes) {
    if (bytes % 4 == 0) {
      const Ints lanes = counting(EachLane{}), words = Ints{} + static_cast<int>(bytes / 4);
#if defined(__AVX512F__)
      return (V)_mm512_maskz_loadu_epi32(_mm512_cmplt_epi32_mask((Register)lanes, (Register)words), from);
#else
      return (V)_mm256_maskload_epi32(static_cast<const int*>(from), (Register)(lanes < words));
#endif
    }
  }
#endif
  return load_padded<V>(from, bytes);
}

template <class V> INLINE void store(void* to, V vector) { std::memcpy(to, &vector, sizeof vector); }

// The address need not lie in any array.
INLINE void prefetch(const char* base, Size offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset));
}

// Makes the compiler finish an accumulator here. It would rather form all the terms first, and run out of registers.
template <class V> INLINE V materialized(V value) {
#if defined(X86)
  asm("" : "+v"(value));
#endif
  return value;
}

// Makes the compiler read the address anew, and not spill what it read before to the stack.
INLINE const Floats* laundered(const Floats* address) {
  asm volatile("" : "+r"(address));
  return address;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// The build forbids the compiler to fuse on its own, so every copy of a loop rounds alike.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(X86)
  return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Returns table[index % kLanes] in each lane.
INLINE Floats look_up(Floats table, Words index) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((Register)index, table);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(table, (Register)index);
#else
  return Floats{table[index[0] % 4], table[index[1] % 4], table[index[2] % 4], table[index[3] % 4]};
#endif
}

template <std::size_t... kLane> INLINE Floats every(Size stride, const float* from, std::index_sequence<kLane...>) {
  return Floats{from[kLane * stride]...};
}

// Returns every second element of a, then of b.
template <int kFirst, class V, std::size_t... kLane> INLINE auto alternate(V a, V b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
}

template <class V, std::size_t... kLane> INLINE auto joined(V low, V high, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(low, high, kLane...);
}

template <class V, std::size_t... kLane> INLINE auto sum_of_halves(V v, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(v, v, kLane...) + __builtin_shufflevector(v, v, (kLane + sizeof...(kLane))...);
}

// Within each four lanes, takes every second one of a, then of b.
template <int kFirst, std::size_t... kLane>
INLINE Words alternate_in_fours(Words a, Words b, std::index_sequence<kLane...>) {
  return (Words)__builtin_shufflevector((Floats)a, (Floats)b,
                                        (kLane / 2 % 2 * kLanes + kLane / 4 * 4 + kLane % 2 * 2 + kFirst)...);
}

// Within each four lanes, takes runs of kRun from a and b in turn, from their lower or upper two lanes.
template <int kRun, int kUpper, std::size_t... kLane>
INLINE Words zip(Words a, Words b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(
      a, b, (kLane / kRun % 2 * kLanes + kLane / 4 * 4 + 2 * kUpper + (kRun == 1 ? kLane / 2 : kLane) % 2)...);
}

// Transposes each 4×4 block.
INLINE void transpose_fours(Words (&v)[4]) {
  const EachLane each;
  const Words a = zip<1, 0>(v[0], v[1], each), b = zip<1, 1>(v[0], v[1], each);
  const Words c = zip<1, 0>(v[2], v[3], each), d = zip<1, 1>(v[2], v[3], each);
  v[0] = zip<2, 0>(a, c, each), v[1] = zip<2, 1>(a, c, each), v[2] = zip<2, 0>(b, d, each),
  v[3] = zip<2, 1>(b, d, each);
}

template <class V> INLINE Vector<float, 4> sum_of_fours(V v) {
  if constexpr (sizeof v == 16) return v;
  else return sum_of_fours(sum_of_halves(v, std::make_index_sequence<sizeof v / 8>{}));
}

// Sums each vector's lanes, in the same order for each.
INLINE Vector<float, 4> sums_of_lanes(const Floats (&v)[4]) {
  const auto in_pairs = [](Floats a, Floats b) {
    return (Floats)alternate_in_fours<0>((Words)a, (Words)b, EachLane{}) +
           (Floats)alternate_in_fours<1>((Words)a, (Words)b, EachLane{});
  };
  return sum_of_fours(in_pairs(in_pairs(v[0], v[1]), in_pairs(v[2], v[3])));
}

INLINE float sum_of_lanes(Floats v) { return sums_of_lanes({v, v, v, v})[0]; }

// Builds one vector from the 16-byte vectors `quad(first)`, `quad(first + 1)` and so on.
template <int kCount = kLanes, class Piece> INLINE Vector<std::uint32_t, kCount> from_fours(Piece quad, int first = 0) {
  if constexpr (kCount == 4) {
    return quad(first);
  } else {
    const auto low = from_fours<kCount / 2>(quad, first), high = from_fours<kCount / 2>(quad, first + kCount / 8);
#if defined(__AVX2__)  // vinserti128 can read memory, and then needs no shuffle unit.
    if constexpr (kCount == 8) return (Vector<std::uint32_t, 8>)_mm256_set_m128i((__m128i)high, (__m128i)low);
    else
#endif
      return joined(low, high, std::make_index_sequence<kCount>{});
  }
}

}  // namespace
}  // namespace moefuse
