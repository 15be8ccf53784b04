// This says whether activations that became integers were rounded finely enough.
#pragma once

#include "simd.h"

namespace moefuse {
namespace {

// Measures one token's root-mean-square rounding error against the geometric mean of its nonzero elements,
// which outliers hardly move.
struct RoundingError {
  float count;
  Floats inverse;  // Each error is multiplied by this before it is squared.

  RoundingError(const Floats* token, Size vectors) {
    Ints exponents = {}, counts = {};
    for (Size at = 0; at < vectors; ++at) exponents += (Ints)token[at] >> 23 & 255, counts -= token[at] != 0;
    count = sum_of_lanes(to_floats(counts));
    const int exponent = count > 0 ? static_cast<int>(sum_of_lanes(to_floats(exponents)) / count + 0.5f) : 0;
    inverse = (Floats)(Ints{} + (static_cast<int>(254 - min(exponent, 253)) << 23));
  }

  // It may be 1/32 of a 16-bit type's epsilon, or about a long float32 sum's error. NaN is neither of these two.
  bool is_negligible(Floats squares, Type type) const { return sum_of_lanes(squares) <= most(type); }
  bool is_large(Floats squares, Type type) const { return sum_of_lanes(squares) > most(type); }

 private:
  float most(Type type) const {
    const float allowed = type == Type::bfloat16 ? 0x1p-12f : type == Type::float16 ? 0x1p-15f : 0x1p-19f;
    return count * allowed * allowed;
  }
};

}  // namespace
}  // namespace moefuse
