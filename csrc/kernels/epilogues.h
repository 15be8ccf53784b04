// The activation follows the first GEMM, and the weighted sum follows the second.
#pragma once

#include "numbers.h"

namespace moefuse {
namespace {

// All of these keep a NaN.
INLINE Floats at_most(Floats values, float limit) { return values > limit ? splat(limit) : values; }
INLINE Floats at_least(Floats values, float limit) { return values < limit ? splat(limit) : values; }

template <int kCount> INLINE Floats polynomial(Floats x, const float (&highest_first)[kCount]) {
  Floats sum = splat(highest_first[0]);
  UNROLL for (int at = 1; at < kCount; ++at) sum = multiply_add(sum, x, splat(highest_first[at]));
  return sum;
}

// Computes e^x for x ≤ 0, as 2^n · e^r with |r| ≤ ln 2 / 2. What would be subnormal is zero.
INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  const Floats series = polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// Computes cap · tanh(x / cap). Near zero the exponential would cancel, so a series takes over.
INLINE Floats softcap(Floats x, float cap) {
  const Floats z = x / cap, small = exp_of_negative(-2 * magnitude(z)), size = cap * (1 - small) / (1 + small);
  const Floats series = polynomial(z * z, {-1382.f / 155925, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return magnitude(z) < 0.4f ? x * series : x < 0 ? -size : size;
}

// Computes the normal distribution function, to 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1 / multiply_add(magnitude(x), splat(0.2316419f), splat(1));
  const Floats series = polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0.f});
  const Floats tail = 0.39894228f * exp_of_negative(-0.5f * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}

INLINE Floats apply(const Activation& activation, Floats g) {
  switch (activation.function) {
    case Function::silu:
      return (activation.gate_softcap ? softcap(g, activation.gate_softcap) : g) * sigmoid(activation.alpha * g);
    case Function::gelu:
      return g * normal_cdf(g);
    case Function::gelu_tanh:  // (1 + tanh z) / 2 is sigmoid(2z).
      return g * sigmoid(1.59576912f * g * multiply_add(0.044715f * g, g, splat(1)));
    case Function::relu:
      return at_least(g, 0);
    case Function::relu2:
      return at_least(g, 0) * at_least(g, 0);
  }
  __builtin_trap();
}

void activate(const Activation& given, const PreActivation& pre_activation, Size count, float* h) {
  const Activation activation = given;  // No store to h can change a copy.
  const PreActivation p = pre_activation;
  const auto input = [&](const float* values, const float* bias, Size at) {
    const Floats scaled = p.factor * load<Floats>(values + at);
    return bias ? scaled + load<Floats>(bias + at) : scaled;
  };
  for (Size at = 0; at < count; at += kLanes) {
    Floats gate, up = {};
    if (p.interleaved) {
      const Floats low = input(p.gate, p.gate_bias, 2 * at), high = input(p.gate, p.gate_bias, 2 * at + kLanes);
      gate = alternate<0>(low, high, EachLane{}), up = alternate<1>(low, high, EachLane{});
    } else {
      gate = input(p.gate, p.gate_bias, at);
      if (activation.gated) up = input(p.up, p.up_bias, at);
    }
    Floats value = apply(activation, activation.limit_after ? gate : at_most(gate, activation.limit));
    if (activation.limit_after) value = at_most(value, activation.limit);
    up = at_least(at_most(up, activation.limit), -activation.limit);
    if (activation.gated)
      value *= (activation.up_softcap ? softcap(up, activation.up_softcap) : up) + activation.up_offset;
    store(h + at, with_float_type(p.rounding, [&](auto tag) { return rounded<tag.type>(value); }));
  }
}

void round_in_place(Type type, float factor, Size count, float* values) {
  for (Size at = 0; at < count; at += kLanes)
    store(values + at,
          with_float_type(type, [&](auto tag) { return rounded<tag.type>(factor * load<Floats>(values + at)); }));
}

void sum(const Term* terms, Size term_count, Size count, Type type, char* out) {
  for (Size at = 0; at < count; at += kLanes) {
    Floats total = {};
    for (const Term* term = terms; term != terms + term_count; ++term) {
      Floats values = load<Floats>(term->values + at);
      if (term->bias) {
        values += with_float_type(term->bias_type, [&](auto tag) {
          return load_floats<tag.type>(term->bias + at * tag.bytes, (count - at) * tag.bytes);
        });
      }
      total = multiply_add(values, splat(term->weight), total);
    }
    with_float_type(type, [&](auto tag) {
      const auto result = downcast<tag.type>(total);
      if (at + kLanes <= count) store(out + at * tag.bytes, result);
      else std::memcpy(out + at * tag.bytes, &result, (count - at) * tag.bytes);
    });
  }
}

}  // namespace
}  // namespace moefuse
