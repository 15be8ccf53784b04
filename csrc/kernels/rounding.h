// Activations as integers: how they are rounded, and whether that is fine enough.
#pragma once

#include "simd.h"

#if defined(X86)
namespace moefuse {
namespace {

// Each lane of a step's vectors, as signed integers of that many bits times `unit`. They stay 1/200 short of the
// type's end, so that a signed lower byte may borrow.
template <int kVectors> struct Grid {
  Floats unit, inverse;

  INLINE Grid(const Floats* step, int bits) {
    Ints largest = Ints{} + (22 << 23);  // at least, so that both powers of two are normal
    UNROLL for (int at = 0; at < kVectors; ++at) {
      const Ints own = (Ints)step[at] & 0x7fffffff;
      largest = own > largest ? own : largest;
    }
    const Words exponent = (((Words)largest + 0x18000) >> 23) + 2 - bits;
    unit = (Floats)(exponent << 23), inverse = (Floats)((254 - exponent) << 23);
  }

  INLINE Ints nearest(Floats values) const { return (Ints)X86(cvtps_epi32)(values * inverse); }
};

// One token's root-mean-square rounding error. It is measured against the geometric mean of the elements that are not
// zero, which outliers hardly move.
class Loss {
 public:
  Loss(const Floats* token, Size vectors) {
    Ints exponents = {}, counts = {};
    for (Size at = 0; at < vectors; ++at) exponents += (Ints)token[at] >> 23 & 255, counts -= token[at] != 0;
    count = sum_of_lanes(to_floats(counts));
    const int exponent = count > 0 ? static_cast<int>(sum_of_lanes(to_floats(exponents)) / count + 0.5f) : 0;
    inverse = (Floats)(Ints{} + (static_cast<int>(254 - least(exponent, 253)) << 23));
  }

  template <int kVectors> INLINE void add(const Floats* step, int bits) {
    const Grid<kVectors> grid(step, bits);
    Floats own = {};
    UNROLL for (int at = 0; at < kVectors; ++at) {
      const Floats error = multiply_add(to_floats(grid.nearest(step[at])), -grid.unit, step[at]) * inverse;
      own = multiply_add(error, error, own);
    }
    squares += own;
  }

  // At most 1/32 of a 16-bit type's epsilon, or about a long float32 sum's error. Never with NaN or infinity.
  bool is_negligible(Type type) const {
    const float allowed = type == Type::bfloat16 ? 0x1p-12f : type == Type::float16 ? 0x1p-15f : 0x1p-19f;
    return sum_of_lanes(squares) <= count * allowed * allowed;
  }

 private:
  float count;
  Floats inverse, squares = {};
};

}  // namespace
}  // namespace moefuse
#endif
