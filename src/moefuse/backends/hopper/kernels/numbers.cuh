// Element types. NVRTC is given no CUDA headers, so conversions are PTX.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct Bfloat16 {
  unsigned short bits;
};
struct Float16 {
  unsigned short bits;
};
struct Absent {};  // the element type of an optional tensor that was not given

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool given = !same<T, Absent>;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int lesser(int a, int b) { return a < b ? a : b; }

inline float widen(float value) { return value; }
inline float widen(Absent) { return 0; }
inline float widen(Bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
inline float widen(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Zero where the tensor is absent.
template <class T> float load_float(const T* values, i64 index) {
  if constexpr (given<T>) return widen(values[index]);
  return 0;
}

template <class T> float2 unpack(u32 pair) {
  return {widen(T{(unsigned short)pair}), widen(T{(unsigned short)(pair >> 16)})};
}

template <class T> u32 pack(float low, float high) {
  u32 pair;
  if constexpr (same<T, Bfloat16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T> T narrow(float value) { return {(unsigned short)pack<T>(value, 0)}; }
