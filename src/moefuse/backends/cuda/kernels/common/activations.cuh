// The activation functions and their derivatives, in float32. NaNs propagate.
#include "common/arguments.cuh"

// Returns sigmoid(gain * z). A constant gain folds into the exponent's multiplier.
inline float sigmoid(float gain, float z) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.4426950408889634f * gain * z));
  return rcp_approx(1 + power);
}

// With FP8 MMA the epilogue is bound by the special function unit, and one tanh in place of ex2 and rcp is exact
// enough.
inline float silu(float g) {
  if (!FP8_MMA) return g * sigmoid(ALPHA, g);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(ALPHA * (0.5f * g)));
  return fmaf(0.5f * g, tanh, 0.5f * g);
}
inline float gelu(float g) { return g * fmaf(0.5f, erff(0.7071067811865476f * g), 0.5f); }
inline float gelu_tanh(float g) { return g * sigmoid(1.5957691216057308f, g * fmaf(0.044715f * g, g, 1)); }
inline float relu(float g) { return max_nan(g, 0); }
inline float relu2(float g) { return relu(g) * relu(g); }

// The approximate tanh has 11 bits, which is enough before a rounding to bfloat16.
inline float tanh_of(float z) {
  if constexpr (!BF16) return tanhf(z);
  asm("tanh.approx.f32 %0, %0;" : "+f"(z));
  return z;
}
// A cap of 0 stands for none.
inline float softcap(float value, float cap) { return cap > 0 ? cap * tanh_of(value * (1 / cap)) : value; }
inline float softcap_derivative(float value, float cap) {
  const float tanh = cap > 0 ? tanh_of(value * (1 / cap)) : 0;
  return fmaf(-tanh, tanh, 1);
}

inline float unlimited(float g) {
  return GATE_SOFTCAP > 0 ? softcap(g, GATE_SOFTCAP) * sigmoid(ALPHA, g) : ACTIVATION(g);
}

inline float activate(float g) {
  return LIMIT_AFTER ? min_nan(unlimited(g), LIMIT) : unlimited(LIMITED ? min_nan(g, LIMIT) : g);
}

inline float up_factor(float up) {
  if constexpr (LIMITED) up = max_nan(min_nan(up, LIMIT), -LIMIT);
  up = softcap(up, UP_SOFTCAP);
  return UP_OFFSET != 0 ? up + UP_OFFSET : up;
}

inline float activate(float gate, float up) { return activate(gate) * up_factor(up); }

inline float silu_derivative(float g) {
  const float s = sigmoid(ALPHA, g);
  return fmaf(ALPHA * g * s, 1 - s, s);
}
inline float gelu_derivative(float g) {
  return fmaf(0.3989422804014327f * g, __expf(-0.5f * g * g), fmaf(0.5f, erff(0.7071067811865476f * g), 0.5f));
}
inline float gelu_tanh_derivative(float g) {
  const float s = sigmoid(1.5957691216057308f, g * fmaf(0.044715f * g, g, 1));
  return fmaf(g * s * (1 - s), 1.5957691216057308f * fmaf(3 * 0.044715f * g, g, 1), s);
}
inline float relu_derivative(float g) { return g > 0; }
inline float relu2_derivative(float g) { return 2 * relu(g); }

// These two return the gradient of an input of `activate`, given that of its output.
inline float gate_gradient(float grad, float gate) {
  if (LIMITED && (LIMIT_AFTER ? unlimited(gate) : gate) > LIMIT) return 0;
  if constexpr (GATE_SOFTCAP == 0) return grad * DERIVATIVE(gate);
  const float s = sigmoid(ALPHA, gate);
  return grad * s * fmaf(ALPHA * softcap(gate, GATE_SOFTCAP), 1 - s, softcap_derivative(gate, GATE_SOFTCAP));
}
inline float up_gradient(float grad, float gate, float up) {
  if constexpr (UP_SOFTCAP > 0) grad *= softcap_derivative(up, UP_SOFTCAP);
  return LIMITED && fabsf(up) > LIMIT ? 0 : grad * activate(gate);
}
