// Element types and conversions. NVRTC is given no CUDA headers, so conversions are PTX.

// Functions on the way to an MMA are inlined by force: a call would spill the accumulators and serialize wgmma.
#define INLINED_LAMBDA __attribute__((always_inline))

#define offsetof(Type, member) __INTADDR__(&((Type*)0)->member)  // NVRTC has no <cstddef>.

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct Bfloat16 {
  unsigned short bits;
};
struct Float16 {
  unsigned short bits;
};
struct E4m3 {
  u8 bits;
};
struct E8m0 {
  u8 bits;
};
struct Absent {};  // The element type of an optional tensor that was not given.

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool given = !same<T, Absent>;

template <class T> constexpr bool is_bfloat16() {
  static_assert(same<T, Bfloat16> || same<T, Float16>);
  return same<T, Bfloat16>;
}

template <bool FIRST, class A, class B> struct Pick {
  using Type = A;
};
template <class A, class B> struct Pick<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Pick<FIRST, A, B>::Type;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a < b ? b : a; }
constexpr int lowest_bit(int bits) { return bits & -bits; }  // Of several offsets' union, it is their alignment.

inline float to_float(float value) { return value; }
inline float to_float(Absent) { return 0; }
inline float to_float(Bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
inline float to_float(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
inline float to_float(E8m0 value) { return __uint_as_float(u32(value.bits) << 23); }  // It reads 2^-127 as 0.
// These two need sm_89.
inline u32 cvt_f16x2_e4m3x2(unsigned short codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
inline float to_float(E4m3 value) { return to_float(Float16{(unsigned short)cvt_f16x2_e4m3x2(value.bits)}); }

// These load read-only memory, so that the compiler may hoist the load.
inline float load_constant(const float* value) { return __ldg(value); }
template <class T> T load_constant(const T* value) { return {__ldg(&value->bits)}; }

// Returns zero if the tensor is absent.
template <class T> float load_float(const T* values, i64 index) {
  if constexpr (given<T>) return to_float(values[index]);
  return 0;
}

template <class T> float2 unpack(u32 pair) {
  return {to_float(T{(unsigned short)pair}), to_float(T{(unsigned short)(pair >> 16)})};
}

template <class T> u32 pack(float low, float high) {
  u32 pair;
  if constexpr (is_bfloat16<T>()) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// These two convert eight neighbouring elements.
template <class T> void unpack(float* values, uint4 packed) {
  const u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; i++) values[2 * i] = unpack<T>(pairs[i]).x, values[2 * i + 1] = unpack<T>(pairs[i]).y;
}
template <class T> uint4 pack(const float* v) {
  return {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])};
}

template <class T> T from_float(float value) { return {(unsigned short)pack<T>(value, 0)}; }

// These two propagate a NaN.
inline float min_nan(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}
inline float max_nan(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

inline float rcp_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
// Divides with a division's rounding, given the divisor's `inverse`.
inline float quotient(float dividend, float divisor, float inverse) {
  const float near = dividend * inverse;
  return fmaf(fmaf(-near, divisor, dividend), inverse, near);
}

// The first value goes to the lowest byte. The conversion saturates.
inline u32 cvt_e4m3x4(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// The same from two pairs of float16.
inline u32 cvt_e4m3x4(u32 low, u32 high) {
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %0; cvt.rn.satfinite.e4m3x2.f16x2 high, %1;"
      "mov.b32 %0, {low, high};}"
      : "+r"(low)
      : "r"(high));
  return low;
}

// These work on packed pairs of 16-bit elements, and keep subnormals.
template <class T> u32 fma_x2(u32 a, u32 b, u32 c) {
  if constexpr (is_bfloat16<T>()) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
template <class T> u32 mul_x2(u32 a, u32 b) {
  if constexpr (is_bfloat16<T>() && __CUDA_ARCH__ < 900) return fma_x2<T>(a, b, 0x80008000);  // It adds -0.
  else if constexpr (is_bfloat16<T>()) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

inline u32 max_u16x2(u32 a, u32 b) {
  if constexpr (__CUDA_ARCH__ < 900) return max(a, b) & 0xFFFF0000 | max(a & 0xFFFF, b & 0xFFFF);
  else asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Broadcasts one half of a pair. Written so, it becomes a free operand modifier of the instruction that reads it.
constexpr int OWN_HALVES = -1;  // This leaves the pair as it is.
inline u32 broadcast_half(u32 pair, int half) {
  if (half == OWN_HALVES) return pair;
  if (half) asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  else asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  return pair;
}

// Takes the bits of `set` where `mask` has them, and otherwise those of `clear`. The compiler would split the select.
inline u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xCA;" : "+r"(mask) : "r"(set), "r"(clear));
  return mask;
}

// Sign-extends bytes FIRST and FIRST + 2 to two 16-bit integers.
template <int FIRST> u32 sign_extended(u32 word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(0xA280 + FIRST * 0x1111));
  return word;
}
