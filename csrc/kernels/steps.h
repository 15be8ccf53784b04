// One step of the streaming kernel: a vector of words from one row, times kLanes × kParts columns of a token.
// `arrange` puts those columns in the form that `add` reads, which takes kParts vectors.
#pragma once

#include "formats.h"

namespace moefuse {
namespace {

// parts[j] gets every kParts-th of the columns, from the j-th: the order in which a format widens them.
template <int kParts> INLINE void deal(Floats (&parts)[kParts]) {
  UNROLL for (int round = 1; round < kParts; round *= 2) {
    Floats dealt[kParts];
    UNROLL for (int pair = 0; pair < kParts / 2; ++pair) {
      dealt[pair] = alternate<0>(parts[2 * pair], parts[2 * pair + 1], EachLane{});
      dealt[kParts / 2 + pair] = alternate<1>(parts[2 * pair], parts[2 * pair + 1], EachLane{});
    }
    UNROLL for (int j = 0; j < kParts; ++j) parts[j] = dealt[j];
  }
}

template <class F, class = void> struct Step {
  static INLINE void arrange(Floats (&columns)[F::kParts]) { deal(columns); }

  static INLINE Floats add(Floats sum, Words words, const Floats* token, Floats scale, Floats zero) {
    const auto weight = [&](int j) { return F::kHasZero ? F::part(words, j) - zero : F::part(words, j); };
    Floats own = F::kScaled ? weight(0) * token[0] : multiply_add(weight(0), token[0], sum);
    UNROLL for (int j = 1; j < F::kParts; ++j) own = multiply_add(weight(j), token[j], own);
    return F::kScaled ? multiply_add(own, scale, sum) : own;
  }
};

#if defined(X86)
// Widening nibbles takes longer than reading them from memory, and byte products need fewer instructions. So a lane's
// eight columns become 22-bit integers under one exponent, in three digits of base 128, and are summed exactly.
template <class F> struct Step<F, std::enable_if_t<F::kParts == 8>> {
  static constexpr int kDigits = 3, kUnitAt = 6, kOffsetAt = 7;  // vectors 0 to 5 are each digit's even and odd columns

  static INLINE void arrange(Floats (&columns)[8]) {
    deal(columns);
    Words exponent = Words{} + 22;  // at least, so that both powers of two below are normal
    UNROLL for (const Floats column : columns) {
      const Words own = (Words)column >> 23 & 255;
      exponent = own > exponent ? own : exponent;
    }
    const Floats factor = (Floats)((274 - exponent) << 23), unit = (Floats)((exponent - 20) << 23) * F::kStep;
    Words digits[2 * kDigits] = {}, total = {};
    UNROLL for (int j = 0; j < 8; ++j) {
      const Ints nearest = (Ints)X86(cvtps_epi32)(columns[j] * factor), most = Ints{} + ((1 << 21) - 1);
      const Words whole = (Words)(nearest < most ? nearest : most);
      total += whole;
      UNROLL for (int digit = 0; digit < kDigits; ++digit) digits[2 * digit + j % 2] |=
          (whole >> 7 * digit & (digit == kDigits - 1 ? 255u : 127u)) << 8 * (j / 2);
    }
    UNROLL for (int at = 0; at < 2 * kDigits; ++at) columns[at] = (Floats)digits[at];
    columns[kUnitAt] = exponent == 255 ? splat(__builtin_nanf("")) : unit;
    columns[kOffsetAt] = (Floats)(-total * F::kOffset);
  }

  static INLINE Floats add(Floats sum, Words words, const Floats* token, Floats scale, Floats zero) {
    Register even = (Register)(words & 0x0f0f0f0f), odd = (Register)(words >> 4 & 0x0f0f0f0f);
    if constexpr (F::kHasCodes) {
      const auto codes = (Register)from_fours([](int) { return load<Vector<std::uint32_t, 4>>(F::kCodes); });
      even = X86(shuffle_epi8)(codes, even), odd = X86(shuffle_epi8)(codes, odd);
    }
    Words whole = (Words)token[kOffsetAt];
    UNROLL for (int digit = 0; digit < kDigits; ++digit) {
      const Register pairs = X86(add_epi16)(X86(maddubs_epi16)(even, (Register)token[2 * digit]),
                                            X86(maddubs_epi16)(odd, (Register)token[2 * digit + 1]));
      whole += (Words)X86(madd_epi16)(pairs, X86(set1_epi16)(1 << 7 * digit));
    }
    Floats own = to_floats((Ints)whole);
    if constexpr (F::kHasZero) own = multiply_add(zero, to_floats((Ints)token[kOffsetAt]) * (1.0f / F::kOffset), own);
    return multiply_add(own * token[kUnitAt], scale, sum);
  }
};
#endif

}  // namespace
}  // namespace moefuse
