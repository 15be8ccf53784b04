// Quantizes weights to INT4 in one pass, with the bits that formats/int4.py gives in a dozen.
#pragma once

#include "numbers.h"

namespace moefuse {
namespace {

// Gives every lane the largest of them.
template <int kDistance = kLanes / 2, std::size_t... kLane>
INLINE Ints largest_lane(Ints v, std::index_sequence<kLane...> each) {
  if constexpr (kDistance == 0) {
    return v;
  } else {
    const Ints other = __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
    return largest_lane<kDistance / 2>(other > v ? other : v, each);
  }
}

// Returns whether every weight was finite. Scales have the weights' type, or are bfloat16 beside float32.
inline bool quantize_int4(Type type, const char* weights, Size groups, char* codes, char* scales) {
  return with_float_type(type, [&](auto tag) {
    constexpr Type kScaleType = tag.type == Type::float16 ? Type::float16 : Type::bfloat16;
    constexpr int kVectors = kInt4Group / kLanes;
    constexpr float kWhole = 0x1.8p23f;  // A sum with this has no fraction, and the integer in its low bits.
    for (Size group = 0; group < groups; ++group) {
      Floats values[kVectors];
      Ints sizes = {};
      UNROLL for (int at = 0; at < kVectors; ++at) {
        values[at] = load_floats<tag.type>(weights + (group * kVectors + at) * kLanes * tag.bytes, kVectorBytes);
        const Ints size = (Ints)values[at] & 0x7fffffff;
        sizes = size > sizes ? size : sizes;
      }
      sizes = largest_lane(sizes, EachLane{});
      if (sizes[0] >= 0x7f800000) return false;
      const Floats scale = rounded<kScaleType>((Floats)sizes / 7.5f), divisor = scale == 0 ? splat(1) : scale;
      store<std::uint16_t>(scales + 2 * group, downcast<kScaleType>(scale)[0]);
      UNROLL for (int at = 0; at < kVectors; ++at) {
        Ints own = (Ints)(values[at] / divisor + kWhole) - (Ints)splat(kWhole) + 8;
        own = own < 0 ? Ints{} : own > 15 ? Ints{} + 15 : own;
        const auto pairs = (Vector<std::uint64_t, kLanes / 2>)own;
        store(codes + (group * kVectors + at) * kLanes / 2,
              __builtin_convertvector(pairs | pairs >> 28, Vector<std::uint8_t, kLanes / 2>));
      }
    }
    return true;
  });
}

}  // namespace
}  // namespace moefuse
