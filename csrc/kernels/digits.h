// Dequantizing a weight to float32 takes longer than reading it from memory, and integer dot products need fewer
// instructions. So in these GEMV steps a lane's columns become integers under one exponent, and are summed exactly.
#pragma once

#include "rounding.h"
#include "steps.h"

#if defined(X86)
namespace moefuse {
namespace {

// Rounds each lane of a step's vectors to signed integers of that many bits times `unit`. They stay 1/200 short of the
// type's end, so that a signed lower byte may borrow.
template <int kVectors> struct BlockExponent {
  Floats unit, inverse;

  INLINE BlockExponent(const Floats* step, int bits) {
    Ints largest = Ints{} + (22 << 23);  // From here up, both powers of two are normal.
    UNROLL for (int at = 0; at < kVectors; ++at) {
      const Ints own = (Ints)step[at] & 0x7fffffff;
      largest = own > largest ? own : largest;
    }
    const Words exponent = (((Words)largest + 0x18000) >> 23) + 2 - bits;
    unit = (Floats)(exponent << 23), inverse = (Floats)((254 - exponent) << 23);
  }

  INLINE Ints nearest(Floats values) const { return (Ints)X86(cvtps_epi32)(values * inverse); }
};

// Returns the squares of a step's rounding errors, as `error` counts them.
template <int kVectors> INLINE Floats squared_errors(const RoundingError& error, const Floats* step, int bits) {
  const BlockExponent<kVectors> block(step, bits);
  Floats squares = {};
  UNROLL for (int at = 0; at < kVectors; ++at) {
    const Floats left = multiply_add(to_floats(block.nearest(step[at])), -block.unit, step[at]) * error.inverse;
    squares = multiply_add(left, left, squares);
  }
  return squares;
}

// This step is for four-bit weights. An integer has 22 bits, in three digits. Each token takes the cheapest form that
// rounds it finely enough: the upper two digits, all three, or floats. With two the lowest is zero, so reading it all
// the same changes no bit.
template <class F> struct DigitStep : FloatStep<F> {
  static constexpr int kWords = F::kRunWords, kVectors = 8 * kWords, kDigits = 3, kPlaces[kDigits] = {0, 6, 14};
  static constexpr int kMostDigits = kDigits, kBits = 22;
  // A packed step is [word][even or odd columns][digit], then these.
  static constexpr int kUnitAt = 2 * kWords * kDigits, kOffsetsAt = kUnitAt + 1, kTotalAt = kOffsetsAt + kDigits;
  // The codes' offset comes off each digit's sum first, unless that fits 16 bits with it. Then it comes off the whole,
  // as an integer or, since two digits' sums are exact in float32, as a float.
  static constexpr bool kOffsetWaits = 4 * kWords * F::kLargestCode * 128 < 1 << 15;
  using Shorts = Vector<std::uint16_t, 2 * kLanes>;

  static_assert(kTotalAt + F::kHasZero <= kVectors);

  static int pack(Floats* columns, Size steps, Type type) {
    FloatStep<F>::pack(columns, steps, type);
    const RoundingError error(columns, steps * kVectors);
    for (int digits = type == Type::float32 ? 3 : 2; digits <= kDigits; ++digits) {
      const int lowest_place = kPlaces[kDigits - digits];
      Floats squares = {};
      for (Size step = 0; step < steps; ++step)
        squares += squared_errors<kVectors>(error, columns + step * kVectors, kBits - lowest_place);
      if (!error.is_negligible(squares, type)) continue;
      for (Size step = 0; step < steps; ++step) to_digits(columns + step * kVectors, lowest_place);
      return digits;
    }
    return 0;
  }

  template <int kRead, int kTokens>
  static INLINE void add(Floats (&accumulators)[kTokens], const char* weights, const Floats* tokens, Size stride,
                         Floats scale, Floats zero) {
    if constexpr (kRead == 0) FloatStep<F>::template add<0>(accumulators, weights, tokens, stride, scale, zero);
    else add_digits<kRead>(accumulators, weights, tokens, stride, scale, zero);
  }

 private:
  // The 16-bit sums may wrap on the way. Less their offsets they end within ±16 × 12 × 128.
  template <int kRead, int kTokens>
  static INLINE void add_digits(Floats (&accumulators)[kTokens], const char* weights, const Floats* tokens, Size stride,
                                Floats scale, Floats zero) {
    constexpr bool kFloatOffset = kOffsetWaits && kRead == 2 && !F::kHasZero;
    Words words[kWords];
    FloatStep<F>::load_runs(weights, words);
    Shorts pairs[kTokens][kDigits];
    UNROLL for (int half = 0; half < 2 * kWords; ++half) {
      Register codes = (Register)(words[half / 2] >> 4 * (half % 2) & 0x0f0f0f0f);
      if constexpr (F::kHasCodes)
        codes = X86(shuffle_epi8)((Register)from_fours([](int) { return load<Vector<std::uint32_t, 4>>(F::kCodes); }),
                                  codes);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        const Floats* token = tokens + t * stride;
        UNROLL for (int d = kDigits - kRead; d < kDigits; ++d) {
          const Shorts before = half ? pairs[t][d] : kOffsetWaits ? Shorts{} : (Shorts)token[kOffsetsAt + d];
          pairs[t][d] = materialized(before + maddubs(codes, token[half * kDigits + d]));
        }
      }
    }
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Floats* token = tokens + t * stride;
      Words whole = kOffsetWaits && !kFloatOffset ? (Words)token[kOffsetsAt] : Words{};
      UNROLL for (int d = kDigits - kRead; d < kDigits; ++d) whole +=
          (Words)X86(madd_epi16)((Register)pairs[t][d], X86(set1_epi16)(1 << kPlaces[d]));
      Floats own = to_floats((Ints)whole);
      if constexpr (F::kHasZero) own = multiply_add(-zero, token[kTotalAt], own);
      own = kFloatOffset ? multiply_add(own, token[kUnitAt], token[kOffsetsAt + 1]) : own * token[kUnitAt];
      accumulators[t] = multiply_add(own, scale, accumulators[t]);
    }
  }

  template <class V> static INLINE Shorts maddubs(Register codes, V digits) {
    return (Shorts)X86(maddubs_epi16)(codes, (Register)digits);
  }

  static void to_digits(Floats* step, int lowest_place) {
    const BlockExponent<kVectors> block(step, kBits - lowest_place);
    Words total = {};
    Shorts offsets[kDigits] = {};
    for (int w = 0; w < kWords; ++w) {
      Words digits[2][kDigits] = {};
      UNROLL for (int j = 0; j < 8; ++j) {
        const Words whole = (Words)block.nearest(step[8 * w + j]) << lowest_place, upper = whole >> kPlaces[1];
        const Words own[kDigits] = {whole & 63, upper & 255, (upper + 128) >> 8 & 255};  // One may borrow.
        total += whole;
        UNROLL for (int d = 0; d < kDigits; ++d) digits[j % 2][d] |= own[d] << 8 * (j / 2);
      }
      std::memcpy(step + 2 * kDigits * w, digits, sizeof digits);
      const Register offset = X86(set1_epi8)(F::kOffset);
      UNROLL for (int d = 0; d < kDigits; ++d) offsets[d] -=
          maddubs(offset, digits[0][d]) + maddubs(offset, digits[1][d]);
    }
    step[kUnitAt] = block.unit * (F::kStep / (1 << lowest_place));
    if constexpr (F::kHasZero) step[kTotalAt] = to_floats((Ints)total);
    if constexpr (kOffsetWaits) {
      const Ints offset = (Ints)total * -F::kOffset;
      step[kOffsetsAt] = (Floats)offset, step[kOffsetsAt + 1] = to_floats(offset) * step[kUnitAt];
    } else {
      std::memcpy(step + kOffsetsAt, offsets, sizeof offsets);
    }
  }
};

// This int8 step has one scale. It takes 16-bit integers if they round the token finely enough, and floats if not.
struct ShortStep : ByteStep<Int8> {
  static constexpr int kMostDigits = 2, kBits = 16, kUnitAt = kVectors / 2;

  static int pack(Floats* columns, Size steps, Type type) {
    if (type == Type::float32) return 0;
    Floats pairs[kVectors];  // Neighbouring columns share a lane.
    const auto read = [&](Size step) {
      std::memcpy(pairs, columns + step * kVectors, sizeof pairs);
      UNROLL for (int at = 0; at < kVectors; at += 2) deinterleave<2>(pairs + at);
    };
    const RoundingError error(columns, steps * kVectors);
    Floats squares = {};
    for (Size step = 0; step < steps; ++step) read(step), squares += squared_errors<kVectors>(error, pairs, kBits);
    if (!error.is_negligible(squares, type)) return 0;
    for (Size step = 0; step < steps; ++step) {
      read(step);
      const BlockExponent<kVectors> block(pairs, kBits);
      UNROLL for (int at = 0; at < kUnitAt; ++at) columns[step * kVectors + at] =
          (Floats)(((Words)block.nearest(pairs[2 * at]) & 0xffff) | (Words)block.nearest(pairs[2 * at + 1]) << 16);
      columns[step * kVectors + kUnitAt] = block.unit;
    }
    return kMostDigits;
  }

  template <int kRead, int kTokens>
  static INLINE void add(Floats (&accumulators)[kTokens], const char* weights, const Floats* tokens, Size stride,
                         Floats scale, Floats zero) {
    if constexpr (kRead == 0) {
      ByteStep::add<0>(accumulators, weights, tokens, stride, scale, zero);
    } else {
      Ints whole[kTokens] = {};
      UNROLL for (int at = 0; at < kUnitAt; ++at) {
        const Register codes = X86(cvtepi8_epi16)(load<HalfRegister>(weights + at * sizeof(HalfRegister)));
        UNROLL for (int t = 0; t < kTokens; ++t) whole[t] =
            materialized(whole[t] + (Ints)X86(madd_epi16)(codes, (Register)tokens[t * stride + at]));
      }
      UNROLL for (int t = 0; t < kTokens; ++t) accumulators[t] =
          multiply_add(to_floats(whole[t]) * tokens[t * stride + kUnitAt], scale, accumulators[t]);
    }
  }
};

}  // namespace
}  // namespace moefuse
#endif
