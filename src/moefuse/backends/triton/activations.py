"""Applies an `Activation` to a float32 accumulator. Comparisons are written so that a NaN passes through."""

import triton
import triton.language as tl


@triton.jit
def activate(preact, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Activate `[rows, columns]`, to half the columns if gated, with gate and up alternating or in two halves."""
    rows: tl.constexpr = preact.shape[0]
    half: tl.constexpr = preact.shape[1] // 2
    if not ACTIVATION.gated:
        return _function(preact, ACTIVATION)
    else:
        if INTERLEAVED:
            gate, up = preact.reshape(rows, half, 2).split()
        else:
            gate, up = preact.reshape(rows, 2, half).permute(0, 2, 1).split()
        return _function(gate, ACTIVATION) * _factor(up, ACTIVATION)


@triton.jit
def value_and_gradient(gate, up, grad, ACTIVATION: tl.constexpr):
    """Return the activation, and the gradients of gate and up given its own. An ungated one does not read `up`."""
    value, grad_gate = _function(gate, ACTIVATION), grad * _derivative(gate, ACTIVATION)
    if not ACTIVATION.gated:
        return value, grad_gate, grad_gate
    else:
        factor, grad_up = _factor(up, ACTIVATION), grad * value
        if ACTIVATION.up_softcap is not None:
            tanh = _tanh(up / ACTIVATION.up_softcap)
            grad_up *= 1 - tanh * tanh
        if ACTIVATION.limit is not None:
            grad_up = tl.where(tl.abs(up) > ACTIVATION.limit, 0.0, grad_up)
        return value * factor, grad_gate * factor, grad_up


@triton.jit
def _factor(up, ACTIVATION: tl.constexpr):
    if ACTIVATION.limit is not None:
        up = tl.where(up > ACTIVATION.limit, ACTIVATION.limit, up)
        up = tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up)
    if ACTIVATION.up_softcap is not None:
        up = ACTIVATION.up_softcap * _tanh(up / ACTIVATION.up_softcap)
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return up


@triton.jit
def _tanh(z):
    """Near 0, where `2 sigmoid(2z) - 1` cancels, the series is exact to float32."""
    z2 = z * z
    series = z + z * z2 * (-1 / 3 + z2 * (2 / 15 + z2 * (-17 / 315 + z2 * (62 / 2835))))
    return tl.where(z2 < 1 / 16, series, 2 * tl.sigmoid(2 * z) - 1)


@triton.jit
def _derivative(g, ACTIVATION: tl.constexpr):
    if ACTIVATION.gate_softcap is not None:
        sigmoid, tanh = tl.sigmoid(ACTIVATION.alpha * g), _tanh(g / ACTIVATION.gate_softcap)
        derivative = sigmoid * (1 - tanh * tanh + ACTIVATION.alpha * ACTIVATION.gate_softcap * tanh * (1 - sigmoid))
    elif ACTIVATION.function == "silu":
        sigmoid = tl.sigmoid(ACTIVATION.alpha * g)
        derivative = sigmoid * (1 + ACTIVATION.alpha * g * (1 - sigmoid))
    elif ACTIVATION.function == "gelu":
        derivative = 0.5 + 0.5 * tl.erf(0.7071067811865476 * g) + 0.3989422804014327 * g * tl.exp(-0.5 * g * g)
    elif ACTIVATION.function == "gelu_tanh":
        sigmoid = tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
        derivative = sigmoid * (1 + (1 - sigmoid) * g * 1.5957691216057308 * (1 + 3 * 0.044715 * g * g))
    elif ACTIVATION.function == "relu":
        derivative = tl.where(g > 0, 1.0, 0.0)
    else:
        tl.static_assert(ACTIVATION.function == "relu2")
        derivative = tl.where(g < 0, 0.0, 2 * g)
    if ACTIVATION.limit is not None:
        limited = _unlimited(g, ACTIVATION) if ACTIVATION.limit_after else g
        derivative = tl.where(limited > ACTIVATION.limit, 0.0, derivative)
    return derivative


@triton.jit
def _function(g, ACTIVATION: tl.constexpr):
    if ACTIVATION.limit is not None and not ACTIVATION.limit_after:
        g = tl.where(g > ACTIVATION.limit, ACTIVATION.limit, g)
    g = _unlimited(g, ACTIVATION)
    if ACTIVATION.limit_after:
        g = tl.where(g > ACTIVATION.limit, ACTIVATION.limit, g)
    return g


@triton.jit
def _unlimited(g, ACTIVATION: tl.constexpr):
    if ACTIVATION.gate_softcap is not None:
        g = ACTIVATION.gate_softcap * _tanh(g / ACTIVATION.gate_softcap) * tl.sigmoid(ACTIVATION.alpha * g)
    elif ACTIVATION.function == "silu":
        g *= tl.sigmoid(ACTIVATION.alpha * g)
    elif ACTIVATION.function == "gelu":
        g *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * g)
    elif ACTIVATION.function == "gelu_tanh":  # (1 + tanh z) / 2 is sigmoid(2z)
        g *= tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    elif ACTIVATION.function == "relu":
        g = tl.where(g < 0, 0.0, g)
    else:
        tl.static_assert(ACTIVATION.function == "relu2")
        g = tl.where(g < 0, 0.0, g)
        g *= g
    return g
