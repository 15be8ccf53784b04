// This kernel attends from one position. The queries that share a key head go together, so the cache is read once.
#pragma once

#include "epilogues.h"

namespace moefuse {
namespace {

constexpr Size kCachedPositions = 32;  // So many values stay in the L1 cache while each query weighs them.

template <Type kType> INLINE Floats cached(const Attend& p, const char* rows, Size position, Size column) {
  return load_floats<kType>(rows + (position * p.size + column) * Tag<kType>::bytes, kVectorBytes);
}

template <Type kType> void score_keys(const Attend p) {
  for (Size first = 0; first < p.length; first += 4) {
    for (Size query = 0; query < p.query_count; ++query) {
      Floats sums[4] = {};
      for (Size column = 0; column < p.size; column += kLanes) {
        const Floats own = load<Floats>(p.queries + query * p.size + column);
        UNROLL for (int at = 0; at < 4; ++at) sums[at] =
            multiply_add(own, cached<kType>(p, p.keys, min(first + at, p.length - 1), column), sums[at]);
      }
      store(p.scores + query * p.scores_stride + first, p.scale * sums_of_lanes(sums));
    }
  }
}

// A query that may see no position gets zeros, as in torch.
void softmax(float* scores, Size length, const bool* mask) {
  const Size padded = round_up(length, kLanes);
  float largest = -__FLT_MAX__;
  for (Size at = 0; at < padded; ++at) {
    if (at >= length || (mask && !mask[at])) scores[at] = -__builtin_inff();
    largest = scores[at] > largest ? scores[at] : largest;
  }
  Floats totals = {};
  for (Size at = 0; at < padded; at += kLanes) {
    const Floats own = exp_of_negative(load<Floats>(scores + at) - largest);
    store(scores + at, own), totals += own;
  }
  const float total = sum_of_lanes(totals), inverse = total == 0 ? 0 : 1 / total;
  for (Size at = 0; at < padded; at += kLanes) store(scores + at, load<Floats>(scores + at) * inverse);
}

template <Type kType> void mix_values(const Attend p) {
  for (Size first = 0; first < p.length; first += kCachedPositions) {
    for (Size query = 0; query < p.query_count; ++query) {
      for (Size column = 0; column < p.size; column += 4 * kLanes) {
        with_constant<4>(min(4, (p.size - column) / kLanes), [&](auto vectors) {
          float* out = p.out + query * p.size + column;
          Floats sums[vectors.value] = {};
          for (Size at = first; at < min(first + kCachedPositions, p.length); ++at) {
            const Floats weight = splat(p.scores[query * p.scores_stride + at]);
            UNROLL for (int v = 0; v < vectors.value; ++v) sums[v] =
                multiply_add(weight, cached<kType>(p, p.values, at, column + v * kLanes), sums[v]);
          }
          UNROLL for (int v = 0; v < vectors.value; ++v)
              store(out + v * kLanes, first ? load<Floats>(out + v * kLanes) + sums[v] : sums[v]);
        });
      }
    }
  }
}

void attend(const Attend& p) {
  with_float_type(p.type, [&](auto tag) { score_keys<tag.type>(p); });
  for (Size query = 0; query < p.query_count; ++query) softmax(p.scores + query * p.scores_stride, p.length, p.mask);
  with_float_type(p.type, [&](auto tag) { mix_values<tag.type>(p); });
}

}  // namespace
}  // namespace moefuse
