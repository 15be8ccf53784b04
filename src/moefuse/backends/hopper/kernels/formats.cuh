// How each weight format becomes the tensor cores' operand. Weights are read as checkpoints store them.
//
// A packed format widens one 32-bit word of a row at a time, with instructions that work on two elements at once.
// Pair i of the result holds the word's values i and i + VALUES / 2. An instance holds two groups' scales.
#pragma once
#include "numbers.cuh"
#include "variant.cuh"  // written by source.py: the layer's sizes, types and options, and the schedule

constexpr bool BF16 = same<Element, Bfloat16>;
constexpr int MANTISSA = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
constexpr u32 BOTH = 0x10001, SIGNS = 0x8000 * BOTH;

// Codes are moved into the foot of an element's range, and the scale lifts them out. Where that lift would overflow
// bfloat16 it stops this many binades short, and the float32 sums make them up.
constexpr int SHORT = BF16 ? 32 : 0;

constexpr float two_to(int n) { return n == 0 ? 1 : n > 0 ? 2 * two_to(n - 1) : two_to(n + 1) / 2; }
template <int N> constexpr u32 PAIR_OF_TWO_TO = u32(N + BIAS << MANTISSA) * BOTH;

inline u32 times(u32 a, u32 b) { return multiply_pairs<Element>(a, b); }
inline u32 times_plus(u32 a, u32 b, u32 c) { return multiply_add_pairs<Element>(a, b, c); }
template <int N> u32 times_two_to(u32 pair) {
  if constexpr (N > BIAS) return times_two_to<N - BIAS>(times_two_to<BIAS>(pair));
  else return N == 0 ? pair : times(pair, PAIR_OF_TWO_TO<N>);
}

// Two groups' scales or zero points. Those that fit lie in the halves of one word.
template <class T> struct Two {
  u32 halves;
};
template <> struct Two<float> {
  float low, high;
};
inline Two<float> two(float low, float high) { return {low, high}; }
inline Two<Absent> two(Absent, Absent) { return {}; }
inline Two<u8> two(u8 low, u8 high) { return {low + high * 0x10000u}; }
template <class T> Two<T> two(T low, T high) { return {low.bits + high.bits * 0x10000u}; }

// Times 2^N, as elements. The 8-bit kinds have no sign.
template <int N, class Scale> u32 scale_pair(Two<Scale> s) {
  const auto narrowed = [](float2 wide) { return pack<Element>(wide.x * two_to(N), wide.y * two_to(N)); };
  if constexpr (!given<Scale>) return PAIR_OF_TWO_TO<N>;
  else if constexpr (same<Scale, Element>) return times_two_to<N>(s.halves);
  else if constexpr (same<Scale, E4m3>) return times_two_to<N + BIAS - 7>(s.halves << MANTISSA - 3);
  else if constexpr (same<Scale, E8m0> && BF16) return times_two_to<N>(s.halves << MANTISSA);
  else if constexpr (same<Scale, E8m0>) return narrowed(unpack<Bfloat16>(s.halves << 7));
  else if constexpr (same<Scale, float>) return narrowed({s.low, s.high});
  else return narrowed(unpack<Scale>(s.halves));
}

// With GROUP 0 a row has one scale, which joins the sums as their `Factor`, like NVFP4's global scale.
template <int BITS_, int GROUP_, class Stored, class Zero_ = Absent> struct Packing {
  static constexpr int BITS = BITS_, VALUES = 32 / BITS, GROUP = GROUP_, SHORTFALL = 0;
  static constexpr bool WIDENED = BITS < 16, FP8_INPUT = false, BLOCKS = false;
  using Scale = Either<(GROUP > 0), Stored, Absent>;
  using Factor = Either<(GROUP > 0), Absent, Stored>;
  using Zero = Zero_;
};

struct Dense : Packing<16, 0, Absent> {
  template <class... Nothing> Dense(Nothing...) {}
  void widen(u32 word, int, u32* pairs) const { pairs[0] = word; }
};

// FP8 weights on the FP8 tensor cores. Activations are rounded to FP8 too, with a scale for each INPUT_GROUP of a row.
constexpr int INPUT_GROUP = 128;
// With BLOCKS, each 64 weight rows of a tile have one scale for each such group.
template <bool BLOCKS_> struct NativeFp8 : Packing<8, 0, Either<BLOCKS_, Absent, float>> {
  static constexpr bool WIDENED = false, FP8_INPUT = true, BLOCKS = BLOCKS_;
};

template <int GROUP> struct Fp8 : Packing<8, GROUP, float> {
  static constexpr int SHORTFALL = SHORT;
  u32 scales;

  template <class Scale> Fp8(Two<Scale> s, Two<Absent>) : scales(scale_pair<BIAS - 7 - SHORT>(s)) {}
  void widen(u32 word, int group, u32* pairs) const {
    constexpr u32 KEPT = SIGNS | (0x7F << MANTISSA - 3) * BOTH;
    pairs[0] = times(sign_extended<0>(word) << MANTISSA - 3 & KEPT, twice(scales, group));
    pairs[1] = times(sign_extended<1>(word) << MANTISSA - 3 & KEPT, twice(scales, group));
  }
};

template <int GROUP, class Scale> struct E2m1 : Packing<4, GROUP, Scale> {
  static constexpr int SHORTFALL = SHORT;
  u32 scales;

  E2m1(Two<Scale> s, Two<Absent>) : scales(scale_pair<(BF16 ? BIAS - 1 - SHORT : 0)>(s)) {}
  void widen(u32 word, int group, u32* pairs) const {
    constexpr u32 KEPT = SIGNS | (7 << MANTISSA - 1) * BOTH;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int place = i % 2 * 4;
      const u32 codes = word >> i / 2 * 8 & (15 << place) * BOTH;
      // One copy of the code gives the sign and one the magnitude. In bfloat16 they do not overlap, so one product
      // makes both.
      const u32 values = BF16 ? codes * (0x1040 >> place) & KEPT
                              : times_two_to<BIAS - 1>((codes << 12 - place | codes << 9 - place) & KEPT);
      pairs[i] = times(values, twice(scales, group));
    }
  }
};

struct Nvfp4 : E2m1<16, E4m3> {
  using E2m1::E2m1;
  using Factor = float;
};
using Mxfp4 = E2m1<32, E8m0>;

// An unsigned code is already a subnormal element. Int8 is made unsigned by adding 128.
template <int BITS, int GROUP, class Stored, class Zero = Absent> struct Integers : Packing<BITS, GROUP, Stored, Zero> {
  // A power of two times a scale is exact, so that such a zero point can be subtracted after scaling.
  static constexpr bool FUSED = BF16 && !given<Zero>;
  static constexpr int SHORTFALL = FUSED ? SHORT : BF16 ? MANTISSA - 1 : 0;
  u32 scales, lifts[2], offsets;

  template <class Scale> Integers(Two<Scale> s, Two<Zero> zeros) {
    scales = scale_pair<MANTISSA - 1 + (FUSED ? BIAS : 0) - SHORTFALL>(s);
    lifts[0] = FUSED ? scales : PAIR_OF_TWO_TO<BIAS>;
    lifts[1] = FUSED ? times_two_to<-4>(scales) : PAIR_OF_TWO_TO<BIAS - 4>;
    offsets = given<Zero> ? times(zeros.halves, lifts[0] | SIGNS) : times(lifts[0], (1 << BITS - 1) * BOTH | SIGNS);
  }
  void widen(u32 word, int group, u32* pairs) const {
    constexpr int PER_BYTE = 8 / BITS;
    if constexpr (BITS == 8) word ^= 0x80808080;
#pragma unroll
    for (int i = 0; i < 2 * PER_BYTE; i++) {
      const u32 codes = word >> i / PER_BYTE * 8 & ((1 << BITS) - 1 << i % PER_BYTE * 4) * BOTH;
      pairs[i] = times_plus(codes, twice(lifts[i % PER_BYTE], group), twice(offsets, group));
      if constexpr (!FUSED) pairs[i] = times(pairs[i], twice(scales, group));
    }
  }
};

template <int GROUP, class Scale> using Int8 = Integers<8, GROUP, Scale>;
template <int GROUP, class Scale, class Zero> using Int4 = Integers<4, GROUP, Scale, Zero>;
