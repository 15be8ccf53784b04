// One step of the streaming kernel: kWords vectors of words from one row, times as many columns of a token.
// `arrange` puts those columns in the form that `add` reads, in as many vectors as they came in.
#pragma once

#include "formats.h"

namespace moefuse {
namespace {

// Afterwards each lane holds a run of neighbouring words, one in each vector, so that one scale serves them all.
template <int kWords> INLINE void gather_runs(Words (&words)[kWords]) {
  if constexpr (kWords == 4) {
    transpose_fours(words);
  } else {
    const Words even = alternate_in_fours<0>(words[0], words[1], EachLane{});
    words[1] = alternate_in_fours<1>(words[0], words[1], EachLane{}), words[0] = even;
  }
}

// parts[j] gets every kParts-th of the columns, from the j-th: the order in which a format widens them.
template <int kParts> INLINE void deal(Floats* parts) {
  UNROLL for (int round = 1; round < kParts; round *= 2) {
    Floats dealt[kParts];
    UNROLL for (int pair = 0; pair < kParts / 2; ++pair) {
      dealt[pair] = alternate<0>(parts[2 * pair], parts[2 * pair + 1], EachLane{});
      dealt[kParts / 2 + pair] = alternate<1>(parts[2 * pair], parts[2 * pair + 1], EachLane{});
    }
    UNROLL for (int j = 0; j < kParts; ++j) parts[j] = dealt[j];
  }
}

template <class F> struct FloatStep {
  static constexpr int kWords = F::kRunWords, kVectors = kWords * F::kParts;

  static void arrange(Floats* columns) {
    for (int w = 0; w < kWords; ++w) deal<F::kParts>(columns + w * F::kParts);
    for (int j = 0; F::kScaled && j < F::kParts; ++j) {
      Words same_part[kWords];
      UNROLL for (int w = 0; w < kWords; ++w) same_part[w] = (Words)columns[w * F::kParts + j];
      gather_runs(same_part);
      UNROLL for (int w = 0; w < kWords; ++w) columns[w * F::kParts + j] = (Floats)same_part[w];
    }
  }

  template <int kTokens>
  static INLINE void add(Floats (&sums)[kTokens], const Words (&words)[kWords], const Floats* tokens, Size stride,
                         Floats scale, Floats zero) {
    Floats own[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) own[t] = F::kScaled ? Floats{} : sums[t];
    UNROLL for (int at = 0; at < kVectors; ++at) {
      const Floats part = F::part(words[at / F::kParts], at % F::kParts), weight = F::kHasZero ? part - zero : part;
      UNROLL for (int t = 0; t < kTokens; ++t) own[t] = settled(multiply_add(weight, tokens[t * stride + at], own[t]));
    }
    UNROLL for (int t = 0; t < kTokens; ++t) sums[t] = F::kScaled ? multiply_add(own[t], scale, sums[t]) : own[t];
  }
};

template <class F, class = void> struct Step : FloatStep<F> {};

#if defined(X86)
// Widening nibbles takes longer than reading them from memory, and byte products need fewer instructions. So a lane's
// run of columns becomes 22-bit integers under one exponent, in three digits of base 128, and is summed exactly.
template <class F> struct Step<F, std::enable_if_t<F::kParts == 8>> {
  static constexpr int kWords = F::kRunWords, kVectors = 8 * kWords, kDigits = 3;
  // An arranged step is [word][even or odd columns][digit], then these.
  static constexpr int kUnitAt = 2 * kWords * kDigits, kOffsetsAt = kUnitAt + 1, kTotalAt = kOffsetsAt + kDigits;
  using Shorts = Vector<std::uint16_t, 2 * kLanes>;

  static_assert(kTotalAt + F::kHasZero <= kVectors);

  // Of neighbouring pairs.
  template <class V> static INLINE Shorts products(Register codes, V digits) {
    return (Shorts)X86(maddubs_epi16)(codes, (Register)digits);
  }

  static void arrange(Floats* columns) {
    FloatStep<F>::arrange(columns);
    Words exponent = Words{} + 22;  // at least, so that both powers of two below are normal
    for (int at = 0; at < kVectors; ++at) {
      const Words own = (Words)columns[at] >> 23 & 255;
      exponent = own > exponent ? own : exponent;
    }
    const Floats factor = (Floats)((274 - exponent) << 23), unit = (Floats)((exponent - 20) << 23) * F::kStep;
    Words total = {};
    Shorts offsets[kDigits] = {};
    for (int w = 0; w < kWords; ++w) {
      Words digits[2][kDigits] = {};
      UNROLL for (int j = 0; j < 8; ++j) {
        const Ints nearest = (Ints)X86(cvtps_epi32)(columns[8 * w + j] * factor), most = Ints{} + ((1 << 21) - 1);
        const Words whole = (Words)(nearest < most ? nearest : most);
        total += whole;
        UNROLL for (int digit = 0; digit < kDigits; ++digit) digits[j % 2][digit] |=
            (whole >> 7 * digit & (digit == kDigits - 1 ? 255u : 127u)) << 8 * (j / 2);
      }
      std::memcpy(columns + 2 * kDigits * w, digits, sizeof digits);
      const Register offset = X86(set1_epi8)(F::kOffset);
      UNROLL for (int d = 0; d < kDigits; ++d) offsets[d] -=
          products(offset, digits[0][d]) + products(offset, digits[1][d]);
    }
    columns[kUnitAt] = exponent == 255 ? splat(__builtin_nanf("")) : unit;
    if constexpr (F::kHasZero) columns[kTotalAt] = to_floats((Ints)total);
    std::memcpy(columns + kOffsetsAt, offsets, sizeof offsets);
  }

  // The 16-bit sums may wrap on the way. With their offsets they end within ±16 × 12 × 128.
  template <int kTokens>
  static INLINE void add(Floats (&sums)[kTokens], const Words (&words)[kWords], const Floats* tokens, Size stride,
                         Floats scale, Floats zero) {
    Shorts pairs[kTokens][kDigits];
    UNROLL for (int half = 0; half < 2 * kWords; ++half) {
      Register codes = (Register)(words[half / 2] >> 4 * (half % 2) & 0x0f0f0f0f);
      if constexpr (F::kHasCodes)
        codes = X86(shuffle_epi8)((Register)from_fours([](int) { return load<Vector<std::uint32_t, 4>>(F::kCodes); }),
                                  codes);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        const Floats* token = tokens + t * stride;
        UNROLL for (int d = 0; d < kDigits; ++d) {
          const Shorts before = half ? pairs[t][d] : (Shorts)token[kOffsetsAt + d];
          pairs[t][d] = settled(before + products(codes, token[half * kDigits + d]));
        }
      }
    }
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Floats* token = tokens + t * stride;
      Words whole = {};
      UNROLL for (int d = 0; d < kDigits; ++d) whole +=
          (Words)X86(madd_epi16)((Register)pairs[t][d], X86(set1_epi16)(1 << 7 * d));
      Floats own = to_floats((Ints)whole);
      if constexpr (F::kHasZero) own = multiply_add(-zero, token[kTotalAt], own);
      sums[t] = multiply_add(own * token[kUnitAt], scale, sums[t]);
    }
  }
};
#endif

}  // namespace
}  // namespace moefuse
