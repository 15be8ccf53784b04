// A token becomes rows of int8 digits, with a scale for each group of 32 columns. Under a8 it is one row. Otherwise
// each row quantizes what those before it left, until that is negligible, and the rows' results are added.
#pragma once

#include "../kernels/rounding.h"
#include "decoders.h"

namespace moefuse {
namespace {

constexpr Size kMostDigits = 8;  // What they leave is under 2^-63 of a group's largest element.

// This is one group of one row of digits. Where a group has one scale in the weights, the first half is all of it.
struct Digits {
  std::int8_t values[kGroup];
  float scale;
  std::int32_t start[2];  // An accumulator starts from this, which takes the codes' offset off.
  float total[2];         // The sum of the scaled values multiplies the bias.
};

// The arithmetic depends on no more of a decoder than this, so formats share the GEMM's inner loops.
template <int kScalesInGroup, bool kHasBias, bool kSignedCodes> struct Arithmetic {
  static constexpr int kScales = kScalesInGroup;
  static constexpr bool kBiased = kHasBias, kSigned = kSignedCodes;
};
template <class D> using ArithmeticOf = Arithmetic<D::kScales, D::kBiased, D::kSigned>;

// Each of these adds four products to every lane. `operand` gives the form in which it takes a decoder's codes.
#if defined(__AVX512VNNI__)
constexpr bool kHasDotInstruction = true;
template <bool kSigned> struct Dot {
  using Accumulator = Ints;
  static INLINE Words operand(Words codes, int) { return kSigned ? codes ^ 0x80808080 : codes; }
  static INLINE std::int32_t start(int offset, int low, int high) { return -(kSigned ? 128 : offset) * (low + high); }
  static INLINE Ints add(Ints sum, Words codes, Words digits) {
    return (Ints)X86(dpbusd_epi32)((Register)sum, (Register)codes, (Register)digits);
  }
  static INLINE Ints finish(Ints sum) { return sum; }
};
#elif defined(X86)
constexpr bool kHasDotInstruction = false;
// Two 16-bit sums make a lane. They may wrap on the way, and end within ±16 × 16 × 127.
template <bool kSigned> struct Dot {
  using Accumulator = Words;
  static INLINE Words operand(Words codes, int) { return codes; }
  static INLINE std::int32_t start(int offset, int low, int high) {
    return kSigned ? 0 : (-offset * low & 0xffff) | static_cast<std::uint32_t>(-offset * high) << 16;
  }
  static INLINE Words add(Words sum, Words codes, Words digits) {
    const Register a = (Register)codes, b = (Register)digits;
    if (!kSigned) return (Words)X86(add_epi16)((Register)sum, X86(maddubs_epi16)(a, b));
    return sum + (Words)widened(X86(maddubs_epi16)(X86(abs_epi8)(a), X86(sign_epi8)(b, a)));
  }
  static INLINE Ints finish(Words sum) { return kSigned ? (Ints)sum : widened((Register)sum); }
  static INLINE Ints widened(Register pairs) { return (Ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1)); }
};
#else
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasDotInstruction = true;
#else
constexpr bool kHasDotInstruction = false;
#endif
template <bool> struct Dot {
  using Accumulator = Ints;
  static INLINE Words operand(Words codes, int offset) { return (Words)((Bytes)codes - std::uint8_t(offset)); }
  static INLINE std::int32_t start(int, int, int) { return 0; }
  static INLINE Ints add(Ints sum, Words codes, Words digits) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)digits);
#else
    const auto even = [](Words bytes) { return (Shorts)(bytes << 8) >> 8; };
    const Words pairs = (Words)(even(codes) * even(digits) + ((Shorts)codes >> 8) * ((Shorts)digits >> 8));
    return sum + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
  }
  static INLINE Ints finish(Ints sum) { return sum; }
};
#endif

// Adds one group's products to `sums[row of digits][vector of weights]`. Every kernel adds through this, so they all
// give the same bits. `weights[v]` has a decoder's `scale(half)` and `bias(half)`, and its codes as `operand(j)`.
template <class A, int kRows, int kVectors, class Weights>
INLINE void add_group(const Weights* weights, const Digits* digits, Size stride, Floats (*sums)[kVectors]) {
  using D = Dot<A::kSigned>;
  UNROLL for (int half = 0; half < A::kScales; ++half) {
    typename D::Accumulator own[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) own[r][v] =
          (typename D::Accumulator)(Ints{} + digits[r * stride].start[half]);
    }
    UNROLL for (int j = half * 4; j < half * 4 + 8 / A::kScales; ++j) {
      Words codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = materialized(weights[v].operand(j));
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words four = Words{} + load<std::uint32_t>(digits[r * stride].values + 4 * j);
        UNROLL for (int v = 0; v < kVectors; ++v) own[r][v] = materialized(D::add(own[r][v], codes[v], four));
      }
    }
    Floats scale[kVectors], bias[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) scale[v] = weights[v].scale(half),
                                              bias[v] = A::kBiased ? weights[v].bias(half) : Floats{};
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Digits& row = digits[r * stride];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats sum = multiply_add(to_floats(D::finish(own[r][v])), scale[v] * row.scale, sums[r][v]);
        sums[r][v] = A::kBiased ? multiply_add(bias[v], splat(row.total[half]), sum) : sum;
      }
    }
  }
}

// The digits' layout depends on no more of a decoder than this.
struct Packing {
  int offset, scales;
  bool is_signed, paired;
};

class Quantizer {
  static constexpr int kVectors = kGroup / kLanes;
  using Sixteen = Vector<std::int8_t, 16>;

 public:
  // `residual` has room for a token.
  Quantizer(Packing packing, Size groups, float* residual) : packing(packing), groups(groups), residual(residual) {}

  // Quantizes as `to_int8` in formats/activation.py does.
  Size round(const float* token, Digits* to) const { return row<Step::a8>(token, to, Floats{}), 1; }

  // Returns the number of rows. The first has powers of two as scales, so that short significands need no second.
  Size expand(const float* token, Type type, Digits* to) const {
    const RoundingError error(reinterpret_cast<const Floats*>(token), groups * kVectors);
    Size rows = 1;
    for (Floats squares = row<Step::first>(token, to, error.inverse);
         rows < kMostDigits && error.is_large(squares, type);)
      squares = row<Step::further>(residual, to + rows++ * groups, error.inverse);
    return rows;
  }

 private:
  enum class Step { a8, first, further };

  // Returns the squares of what is left, times `gain`.
  template <Step kStep> Floats row(const float* from, Digits* to, Floats gain) const {
    constexpr float kRounder = 0x1.8p23f;  // A sum with this has the nearest integer in its lowest bits.
    const Quantizer self = *this;          // No store can change a copy.
    Floats squares = {};
    for (Size at = 0; at < self.groups * kGroup; at += kGroup, ++to) {
      Floats values[kVectors], own = {};
      Ints largest = {}, rounded[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = load<Floats>(from + at + v * kLanes);
        largest = larger(largest, (Ints)values[v] & 0x7fffffff);
      }
      largest = largest_lane(largest, EachLane{});
      const bool zeros = largest[0] == 0;  // Their scale is 0, since a tiny one would make slow subnormal products.
      largest = larger(largest, Ints{} + (8 << 23));  // From 2^-119 up, a scale is normal.
      const Floats power = (Floats)((((Words)largest + 0x10000) & 0x7f800000) - (6 << 23));
      const Floats scale = kStep == Step::first ? power : (Floats)largest / 127;
      const Floats inverse = kStep == Step::first ? (Floats)((254u << 23) - (Words)power) : 127 / (Floats)largest;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats shifted = (kStep == Step::a8 ? values[v] / scale : values[v] * inverse) + kRounder;
        rounded[v] = (Ints)((Words)shifted - (Words)splat(kRounder));
        if (kStep == Step::a8) continue;
        const Floats left = multiply_add(kRounder - shifted, scale, values[v]);
        store(self.residual + at + v * kLanes, left);
        own = multiply_add(left * gain, left * gain, own);
      }
      squares += own;
      self.write(rounded, zeros ? 0 : largest[0] < 0x7f800000 ? scale[0] : __builtin_nanf(""), *to);
    }
    return squares;
  }

  static INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

  template <int kDistance = kLanes / 2, std::size_t... kLane>
  static INLINE Ints largest_lane(Ints v, std::index_sequence<kLane...> each) {
    if constexpr (kDistance == 0) return v;
    else return largest_lane<kDistance / 2>(larger(v, __builtin_shufflevector(v, v, (kLane ^ kDistance)...)), each);
  }

  INLINE void write(const Ints (&rounded)[kVectors], float scale, Digits& to) const {
    Sixteen halves[2];
#if defined(X86) && !defined(__AVX512F__)
    const auto shorts = [&](int v) { return X86(packs_epi32)((Register)rounded[v], (Register)rounded[v + 1]); };
    const Register bytes =
        X86(permutevar8x32_epi32)(X86(packs_epi16)(shorts(0), shorts(2)), (Register)Ints{0, 4, 1, 5, 2, 6, 3, 7});
    halves[0] = (Sixteen)_mm256_castsi256_si128(bytes), halves[1] = (Sixteen)_mm256_extracti128_si256(bytes, 1);
#else
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(reinterpret_cast<char*>(halves) + v * kLanes, __builtin_convertvector(rounded[v], Vector<std::int8_t>));
#endif
    Vector<std::int16_t, 8> pairs[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      Sixteen own = halves[half];
      if (packing.paired) own = __builtin_shufflevector(own, own, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
      store(to.values + 16 * half, own);
      pairs[half] =
          ((Vector<std::int16_t, 8>)((Vector<std::uint16_t, 8>)own << 8) >> 8) + ((Vector<std::int16_t, 8>)own >> 8);
    }
    to.scale = scale;
    const auto sum_up = [&](int half, auto sums) __attribute__((always_inline)) {
      sums += __builtin_shufflevector(sums, sums, 4, 5, 6, 7, 0, 1, 2, 3);
      sums += __builtin_shufflevector(sums, sums, 2, 3, 0, 1, 6, 7, 4, 5);
      const int low = sums[0], high = sums[1];
      to.start[half] =
          packing.is_signed ? Dot<true>::start(0, low, high) : Dot<false>::start(packing.offset, low, high);
      to.total[half] = scale * (low + high);
    };
    if (packing.scales == 1) sum_up(0, pairs[0] + pairs[1]);
    else sum_up(0, pairs[0]), sum_up(1, pairs[1]);
  }

  Packing packing;
  Size groups;
  float* residual;
};

}  // namespace
}  // namespace moefuse
