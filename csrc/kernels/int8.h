// Dequantizing a weight to float32 takes longer than reading it from memory, and integer dot products need fewer
// instructions. So in this GEMV step a lane's columns become integers under one exponent, and are summed exactly.
#pragma once

#include "rounding.h"
#include "steps.h"

#if defined(X86)
namespace moefuse {
namespace {

// Rounds each lane of a step's vectors to signed integers of that many bits times `unit`.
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

// This int8 step has one scale. It takes 16-bit integers if they round the token finely enough, and floats if not.
struct ShortStep : ByteStep<Int8> {
  static constexpr bool kHasIntegers = true;
  static constexpr int kBits = 16, kUnitAt = kVectors / 2;

  static bool pack(Floats* columns, Size steps, Type type) {
    if (type == Type::float32) return false;
    Floats pairs[kVectors];  // Neighbouring columns share a lane.
    const auto read = [&](Size step) {
      std::memcpy(pairs, columns + step * kVectors, sizeof pairs);
      UNROLL for (int at = 0; at < kVectors; at += 2) deinterleave<2>(pairs + at);
    };
    const RoundingError error(columns, steps * kVectors);
    Floats squares = {};
    for (Size step = 0; step < steps; ++step) {
      read(step);
      const BlockExponent<kVectors> block(pairs, kBits);
      Floats own = {};
      UNROLL for (int at = 0; at < kVectors; ++at) {
        const Floats left = multiply_add(to_floats(block.nearest(pairs[at])), -block.unit, pairs[at]) * error.inverse;
        own = multiply_add(left, left, own);
      }
      squares += own;
    }
    if (!error.is_negligible(squares, type)) return false;
    for (Size step = 0; step < steps; ++step) {
      read(step);
      const BlockExponent<kVectors> block(pairs, kBits);
      UNROLL for (int at = 0; at < kUnitAt; ++at) columns[step * kVectors + at] =
          (Floats)(((Words)block.nearest(pairs[2 * at]) & 0xffff) | (Words)block.nearest(pairs[2 * at + 1]) << 16);
      columns[step * kVectors + kUnitAt] = block.unit;
    }
    return true;
  }

  template <bool kIntegers, int kTokens>
  static INLINE void add(Floats (&accumulators)[kTokens], const char* weights, const Floats* tokens, Size stride,
                         Floats scale, Floats zero) {
    if constexpr (!kIntegers) {
      ByteStep::add<false>(accumulators, weights, tokens, stride, scale, zero);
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
