// `Activation` in float32. A NaN passes through.
#pragma once
#include "arguments.cuh"

// Of `slope * z`. A constant slope costs nothing.
inline float sigmoid(float slope, float z) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.4426950408889634f * slope * z));
  return reciprocal(1 + power);
}

// Beside FP8 products, one special function in place of two is exact enough, and they are what the epilogue waits for.
inline float silu(float g) {
  if (!FP8_PRODUCTS) return g * sigmoid(ALPHA, g);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(ALPHA * (0.5f * g)));
  return fmaf(0.5f * g, tanh, 0.5f * g);
}
inline float gelu(float g) { return g * fmaf(0.5f, erff(0.7071067811865476f * g), 0.5f); }
inline float gelu_tanh(float g) { return g * sigmoid(1.5957691216057308f, g * fmaf(0.044715f * g, g, 1)); }
inline float relu(float g) { return at_least(g, 0); }
inline float relu2(float g) { return relu(g) * relu(g); }

inline float activate(float g) { return CURVE(LIMITED ? at_most(g, LIMIT) : g); }

inline float activate(float gate, float up) {
  if constexpr (LIMITED) up = at_least(at_most(up, LIMIT), -LIMIT);
  return activate(gate) * (UP_OFFSET != 0 ? up + UP_OFFSET : up);
}
