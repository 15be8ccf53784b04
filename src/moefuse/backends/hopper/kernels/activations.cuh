// `Activation` and its gradients, in float32. A NaN passes through.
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

inline float up_factor(float up) {
  if constexpr (LIMITED) up = at_least(at_most(up, LIMIT), -LIMIT);
  return UP_OFFSET != 0 ? up + UP_OFFSET : up;
}

inline float activate(float gate, float up) { return activate(gate) * up_factor(up); }

inline float silu_slope(float g) {
  const float s = sigmoid(ALPHA, g);
  return fmaf(ALPHA * g * s, 1 - s, s);
}
inline float gelu_slope(float g) {
  return fmaf(0.3989422804014327f * g, __expf(-0.5f * g * g), fmaf(0.5f, erff(0.7071067811865476f * g), 0.5f));
}
inline float gelu_tanh_slope(float g) {
  const float s = sigmoid(1.5957691216057308f, g * fmaf(0.044715f * g, g, 1));
  return fmaf(g * s * (1 - s), 1.5957691216057308f * fmaf(3 * 0.044715f * g, g, 1), s);
}
inline float relu_slope(float g) { return g > 0; }
inline float relu2_slope(float g) { return 2 * relu(g); }

// The gradient of an input of `activate`, given that of its result.
inline float gate_gradient(float grad, float gate) {
  return LIMITED && gate > LIMIT ? 0 : grad * SLOPE(LIMITED ? at_most(gate, LIMIT) : gate);
}
inline float up_gradient(float grad, float gate, float up) {
  return LIMITED && fabsf(up) > LIMIT ? 0 : grad * activate(gate);
}
