// Streaming steps in integers. Widening a quantized weight to float32 takes longer than reading it from memory, and
// integer products need fewer instructions. So a lane's columns become integers under one exponent, and are summed
// exactly.
#pragma once

#include "rounding.h"
#include "steps.h"

#if defined(X86)
namespace moefuse {
namespace {

// For four bits. An integer has 22 bits, in three digits. Each token takes the cheapest form that rounds it finely
// enough: the upper two digits, all three, or floats. With two the lowest is zero, so reading it all the same changes
// no bit.
template <class F> struct DigitStep : FloatStep<F> {
  static constexpr int kWords = F::kRunWords, kVectors = 8 * kWords, kDigits = 3, kPlaces[kDigits] = {0, 6, 14};
  static constexpr int kMostDigits = kDigits, kBits = 22;
  // An arranged step is [word][even or odd columns][digit], then these.
  static constexpr int kUnitAt = 2 * kWords * kDigits, kOffsetsAt = kUnitAt + 1, kTotalAt = kOffsetsAt + kDigits;
  // The codes' offset comes off each digit's sum first, unless that fits 16 bits with it. Then it comes off the whole,
  // as an integer or, since two digits' sums are exact in float32, as a float.
  static constexpr bool kOffsetWaits = 4 * kWords * F::kLargestCode * 128 < 1 << 15;
  using Shorts = Vector<std::uint16_t, 2 * kLanes>;

  static_assert(kTotalAt + F::kHasZero <= kVectors);

  static int arrange(Floats* columns, Size steps, Type type) {
    FloatStep<F>::arrange(columns, steps, type);
    const Loss none(columns, steps * kVectors);
    for (int digits = type == Type::float32 ? 3 : 2; digits <= kDigits; ++digits) {
      const int lowest_place = kPlaces[kDigits - digits];
      Loss loss = none;
      for (Size step = 0; step < steps; ++step) loss.add<kVectors>(columns + step * kVectors, kBits - lowest_place);
      if (!loss.is_negligible(type)) continue;
      for (Size step = 0; step < steps; ++step) to_digits(columns + step * kVectors, lowest_place);
      return digits;
    }
    return 0;
  }

  template <int kRead, int kTokens>
  static INLINE void add(Floats (&sums)[kTokens], const char* weights, const Floats* tokens, Size stride, Floats scale,
                         Floats zero) {
    if constexpr (kRead == 0) FloatStep<F>::template add<0>(sums, weights, tokens, stride, scale, zero);
    else add_digits<kRead>(sums, weights, tokens, stride, scale, zero);
  }

 private:
  // The 16-bit sums may wrap on the way. Less their offsets they end within ±16 × 12 × 128.
  template <int kRead, int kTokens>
  static INLINE void add_digits(Floats (&sums)[kTokens], const char* weights, const Floats* tokens, Size stride,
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
          pairs[t][d] = settled(before + products(codes, token[half * kDigits + d]));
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
      sums[t] = multiply_add(own, scale, sums[t]);
    }
  }

  // Of neighbouring pairs.
  template <class V> static INLINE Shorts products(Register codes, V digits) {
    return (Shorts)X86(maddubs_epi16)(codes, (Register)digits);
  }

  static void to_digits(Floats* step, int lowest_place) {
    const Grid<kVectors> grid(step, kBits - lowest_place);
    Words total = {};
    Shorts offsets[kDigits] = {};
    for (int w = 0; w < kWords; ++w) {
      Words digits[2][kDigits] = {};
      UNROLL for (int j = 0; j < 8; ++j) {
        const Words whole = (Words)grid.nearest(step[8 * w + j]) << lowest_place, upper = whole >> kPlaces[1];
        const Words own[kDigits] = {whole & 63, upper & 255, (upper + 128) >> 8 & 255};  // signed, so one may borrow
        total += whole;
        UNROLL for (int d = 0; d < kDigits; ++d) digits[j % 2][d] |= own[d] << 8 * (j / 2);
      }
      std::memcpy(step + 2 * kDigits * w, digits, sizeof digits);
      const Register offset = X86(set1_epi8)(F::kOffset);
      UNROLL for (int d = 0; d < kDigits; ++d) offsets[d] -=
          products(offset, digits[0][d]) + products(offset, digits[1][d]);
    }
    step[kUnitAt] = grid.unit * (F::kStep / (1 << lowest_place));
    if constexpr (F::kHasZero) step[kTotalAt] = to_floats((Ints)total);
    if constexpr (kOffsetWaits) {
      const Ints offset = (Ints)total * -F::kOffset;
      step[kOffsetsAt] = (Floats)offset, step[kOffsetsAt + 1] = to_floats(offset) * step[kUnitAt];
    } else {
      std::memcpy(step + kOffsetsAt, offsets, sizeof offsets);
    }
  }
};

// For int8, where a whole step has one scale: 16-bit integers if they round the token finely enough, or else floats.
struct ShortStep : ByteStep<Int8> {
  static constexpr int kMostDigits = 2, kBits = 16, kUnitAt = kVectors / 2;

  static int arrange(Floats* columns, Size steps, Type type) {
    if (type == Type::float32) return 0;
    Floats pairs[kVectors];  // neighbouring columns share a lane
    const auto read = [&](Size step) {
      std::memcpy(pairs, columns + step * kVectors, sizeof pairs);
      UNROLL for (int at = 0; at < kVectors; at += 2) deal<2>(pairs + at);
    };
    Loss loss(columns, steps * kVectors);
    for (Size step = 0; step < steps; ++step) read(step), loss.add<kVectors>(pairs, kBits);
    if (!loss.is_negligible(type)) return 0;
    for (Size step = 0; step < steps; ++step) {
      read(step);
      const Grid<kVectors> grid(pairs, kBits);
      UNROLL for (int at = 0; at < kUnitAt; ++at) columns[step * kVectors + at] =
          (Floats)(((Words)grid.nearest(pairs[2 * at]) & 0xffff) | (Words)grid.nearest(pairs[2 * at + 1]) << 16);
      columns[step * kVectors + kUnitAt] = grid.unit;
    }
    return kMostDigits;
  }

  template <int kRead, int kTokens>
  static INLINE void add(Floats (&sums)[kTokens], const char* weights, const Floats* tokens, Size stride, Floats scale,
                         Floats zero) {
    if constexpr (kRead == 0) {
      ByteStep::add<0>(sums, weights, tokens, stride, scale, zero);
    } else {
      Ints whole[kTokens] = {};
      UNROLL for (int at = 0; at < kUnitAt; ++at) {
        const Register codes = X86(cvtepi8_epi16)(load<HalfRegister>(weights + at * sizeof(HalfRegister)));
        UNROLL for (int t = 0; t < kTokens; ++t) whole[t] =
            settled(whole[t] + (Ints)X86(madd_epi16)(codes, (Register)tokens[t * stride + at]));
      }
      UNROLL for (int t = 0; t < kTokens; ++t) sums[t] =
          multiply_add(to_floats(whole[t]) * tokens[t * stride + kUnitAt], scale, sums[t]);
    }
  }
};

}  // namespace
}  // namespace moefuse
#endif
