// One step of the GEMV multiplies kWords vectors of words from one row by as many columns of a token.
// `pack` puts a token's steps in the form that `add` reads, in as many vectors as they came in. It gives the
// number of digits (see digits.h), or 0 for floats.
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

// parts[j] gets every kParts-th of the columns, from the j-th: the order in which a format dequantizes them.
template <int kParts> INLINE void deinterleave(Floats* parts) {
  UNROLL for (int round = 1; round < kParts; round *= 2) {
    Floats sorted[kParts];
    UNROLL for (int pair = 0; pair < kParts / 2; ++pair) {
      sorted[pair] = alternate<0>(parts[2 * pair], parts[2 * pair + 1], EachLane{});
      sorted[kParts / 2 + pair] = alternate<1>(parts[2 * pair], parts[2 * pair + 1], EachLane{});
    }
    UNROLL for (int j = 0; j < kParts; ++j) parts[j] = sorted[j];
  }
}

template <class F> struct FloatStep {
  static constexpr int kWords = F::kRunWords, kVectors = kWords * F::kParts;
  static constexpr Size kSharingColumns = kVectors;  // So many must have one scale.
  static constexpr int kMostDigits = 0;

  static int pack(Floats* columns, Size steps, Type) {
    for (; steps > 0; --steps, columns += kVectors) {
      for (int w = 0; w < kWords; ++w) deinterleave<F::kParts>(columns + w * F::kParts);
      for (int j = 0; F::kScaled && j < F::kParts; ++j) {
        Words same_part[kWords];
        UNROLL for (int w = 0; w < kWords; ++w) same_part[w] = (Words)columns[w * F::kParts + j];
        gather_runs(same_part);
        UNROLL for (int w = 0; w < kWords; ++w) columns[w * F::kParts + j] = (Floats)same_part[w];
      }
    }
    return 0;
  }

  static INLINE void load_runs(const char* weights, Words (&words)[kWords]) {
    UNROLL for (int w = 0; w < kWords; ++w) words[w] = materialized(load<Words>(weights + w * kVectorBytes));
    if constexpr (F::kScaled) gather_runs(words);
  }

  template <int, int kTokens>
  static INLINE void add(Floats (&accumulators)[kTokens], const char* weights, const Floats* tokens, Size stride,
                         Floats scale, Floats zero) {
    Words words[kWords];
    load_runs(weights, words);
    Floats own[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) own[t] = F::kScaled ? Floats{} : accumulators[t];
    UNROLL for (int at = 0; at < kVectors; ++at) {
      const Floats part = F::part(words[at / F::kParts], at % F::kParts), weight = F::kHasZero ? part - zero : part;
      UNROLL for (int t = 0; t < kTokens; ++t) own[t] =
          materialized(multiply_add(weight, tokens[t * stride + at], own[t]));
    }
    UNROLL for (int t = 0; t < kTokens; ++t) accumulators[t] =
        F::kScaled ? multiply_add(own[t], scale, accumulators[t]) : own[t];
  }
};

#if defined(X86)
// This eight-bit step has one scale. Columns may then change lanes, as they do in the upcasting instructions.
template <class F> struct ByteStep {
  static constexpr Size kSharingColumns = 128;
  static constexpr int kWords = kSharingColumns / kVectorBytes, kVectors = 4 * kWords;
  static constexpr int kMostDigits = 0;
  static constexpr bool kIsFp8 = std::is_same_v<F, Fp8>;

  static int pack(Floats* columns, Size steps, Type) {
    for (Size w = 0; kIsFp8 && w < steps * kWords; ++w, columns += 4) {  // Even codes come before odd ones.
      deinterleave<2>(columns), deinterleave<2>(columns + 2);
      const Floats odd = columns[1];
      columns[1] = columns[2], columns[2] = odd;
    }
    return 0;
  }

  template <int, int kTokens>
  static INLINE void add(Floats (&accumulators)[kTokens], const char* weights, const Floats* tokens, Size stride,
                         Floats scale, Floats) {
    Floats own[kTokens][2] = {};  // One accumulator would wait for its own latency.
    const auto add_part = [&](int at, Floats part) __attribute__((always_inline)) {
      UNROLL for (int t = 0; t < kTokens; ++t) own[t][at % 2] =
          materialized(multiply_add(part, tokens[t * stride + at], own[t][at % 2]));
    };
    if constexpr (kIsFp8) {
      Register largest = {};  // The sign is set, which makes a NaN 255.
      Words halves[2 * kWords];
      UNROLL for (int w = 0; w < kWords; ++w) {
        const Words codes = materialized(load<Words>(weights + w * kVectorBytes));
        largest = X86(max_epu8)(largest, (Register)(codes | 0x80808080));
        // 128 times a code is its float16, but for a second sign bit.
        UNROLL for (int odd = 0; odd < 2; ++odd) halves[2 * w + odd] =
            (Words)X86(maddubs_epi16)(X86(set1_epi16)(odd ? -0x8000 : 0x80), (Register)codes) & 0xbfffbfff;
      }
      asm("" : "+m"(halves));  // From memory they are upcast with no shuffle.
      UNROLL for (int at = 0; at < kVectors; ++at)
          add_part(at, from_float16(load<Halves>(reinterpret_cast<const char*>(halves) + at * sizeof(Halves))));
      scale = (Floats)((Ints)scale | ((Ints)((Vector<std::uint8_t, kVectorBytes>)largest == 255) != 0));
    } else {
      UNROLL for (int at = 0; at < kVectors; ++at) add_part(at, load_floats<Type::int8>(weights + at * kLanes, kLanes));
    }
    UNROLL for (int t = 0; t < kTokens; ++t) accumulators[t] =
        multiply_add(own[t][0] + own[t][1], scale, accumulators[t]);
  }
};
#endif

}  // namespace
}  // namespace moefuse
