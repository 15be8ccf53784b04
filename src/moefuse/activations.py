"""Defines the nonlinearity between an expert's two GEMMs, and its derivative."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
Elementwise = Callable[..., Tensor]


class _Definition(NamedTuple):
    function: Elementwise
    backward: Elementwise | None
    has_alpha: bool
    gated: bool


ACTIVATIONS: dict[str, _Definition] = {}


def register(
    *, gated: str = "", ungated: str = "", backward: Elementwise | None = None, has_alpha: bool = False
) -> Callable[[Elementwise], Elementwise]:
    """Name the activations of a function of the gate. They then run everywhere, on the reference backend at least.

    `backward(grad, gate)` gives the gate's gradient, which is otherwise autograd's. Both take `alpha` if it has one.
    """

    def add(function: Elementwise) -> Elementwise:
        for name in filter(None, (gated, ungated)):
            ACTIVATIONS[name] = _Definition(function, backward, has_alpha, name == gated)
        return function

    return add


@register(
    gated="swiglu", ungated="silu", backward=lambda dy, g, alpha: aten.silu_backward(dy, alpha * g), has_alpha=True
)
def silu(gate: Tensor, alpha: float) -> Tensor:
    return F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)


@register(gated="geglu", ungated="gelu", backward=aten.gelu_backward)
def gelu(gate: Tensor) -> Tensor:
    return F.gelu(gate)


@register(gated="geglu_tanh", backward=partial(aten.gelu_backward, approximate="tanh"))
def gelu_tanh(gate: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh")


@register(gated="reglu", ungated="relu", backward=lambda grad, gate: grad * (gate > 0))
def relu(gate: Tensor) -> Tensor:
    return gate.relu()


@register(ungated="relu2", backward=lambda grad, gate: 2 * grad * gate.relu())
def relu2(gate: Tensor) -> Tensor:
    return gate.relu().square()


@dataclass(frozen=True)
class Activation:
    """Computes `function(min(gate, limit)) · (clamp(up, ±limit) + up_offset)`, or if ungated the first factor alone.

    `alpha` steepens the sigmoid of `"swiglu"` and `"silu"`: `g · sigmoid(alpha · g)`.
    `limit_after` applies the gate's limit to the function's result instead.
    A soft cap c turns v into `c · tanh(v / c)`. `gate_softcap` caps SiLU's linear factor, and `up_softcap` caps up.
    """

    name: str
    _: KW_ONLY
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    limit_after: bool = False
    gate_softcap: float | None = None
    up_softcap: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in ACTIVATIONS:
            raise ValueError(f"activation is {self.name!r}; expected one of {', '.join(ACTIVATIONS)}")
        caps = (("gate_softcap", self.gate_softcap), ("up_softcap", self.up_softcap))
        for name, number in (("limit", self.limit), ("alpha", self.alpha), ("up_offset", self.up_offset), *caps):
            if not isinstance(number, int | float) and (name in ("alpha", "up_offset") or number is not None):
                raise TypeError(f"{name} is {number!r}; expected a float")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit is {self.limit}; expected a positive number or None")
        if not (abs(self.alpha) < math.inf and abs(self.up_offset) < math.inf):
            raise ValueError(f"alpha is {self.alpha} and up_offset is {self.up_offset}; expected finite numbers")
        if self.alpha != 1 and not ACTIVATIONS[self.name].has_alpha:
            raise ValueError(f"alpha is {self.alpha}, but only swiglu and silu have one, not {self.name}")
        for name, cap in caps:
            if cap is not None and not 0 < cap < math.inf:
                raise ValueError(f"{name} is {cap}; expected a positive finite number or None")
        if self.gate_softcap is not None and self.function != "silu":
            raise ValueError(f"gate_softcap is {self.gate_softcap}, but only swiglu and silu have one, not {self.name}")
        if self.up_softcap is not None and not self.gated:
            raise ValueError(f"up_softcap is {self.up_softcap}, but {self.name} is ungated and has no up half")
        if not isinstance(self.limit_after, bool):
            raise TypeError(f"limit_after is {self.limit_after!r}; expected True or False")
        if self.limit_after and self.limit is None:
            raise ValueError("limit_after is True; expected a limit with it")
        if self.up_offset != 0 and not self.gated:
            raise ValueError(f"up_offset is {self.up_offset}, but {self.name} is ungated and has no up half")

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.name].gated

    @property
    def function(self) -> str:
        """Return the name of the function that is applied to the gate."""
        return ACTIVATIONS[self.name].function.__name__

    curve = function

    def __call__(self, projected: Tensor, interleaved: bool = False) -> Tensor:
        """Activate the first GEMM's output: `[..., 2I]` if gated, else `[..., I]`."""
        if not self.gated:
            return self._gate_factor(projected)
        gate, up = gate_and_up(projected, interleaved)
        return self._gate_factor(gate) * self._up_factor(up)

    def backward(self, grad: Tensor, projected: Tensor, interleaved: bool = False) -> Tensor:
        """Return the gradient of `projected`, given that of the result."""
        if not self.gated:
            return self._gate_backward(grad, projected)
        gate, up = gate_and_up(projected, interleaved)
        grad_gate, grad_up = self._gate_backward(grad * self._up_factor(up), gate), grad * self._gate_factor(gate)
        if self.up_softcap is not None:
            grad_up = grad_up / (up / self.up_softcap).cosh().square()
        if self.limit is not None:
            grad_up = grad_up * (up.abs() <= self.limit)
        return torch.stack([grad_gate, grad_up], -1 if interleaved else -2).flatten(-2)

    def _gate_factor(self, gate: Tensor) -> Tensor:
        function, _, has_alpha, _ = ACTIVATIONS[self.name]
        if self.limit is not None and not self.limit_after:
            gate = _clamp(gate, None, self.limit)
        if self.gate_softcap is None:
            value = function(gate, *[self.alpha] * has_alpha)
        else:
            value = _softcap(gate, self.gate_softcap) * torch.sigmoid(self.alpha * gate)
        return _clamp(value, None, self.limit) if self.limit_after else value

    def _gate_backward(self, grad: Tensor, gate: Tensor) -> Tensor:
        _, backward, has_alpha, _ = ACTIVATIONS[self.name]
        if backward is None or self.limit_after or self.gate_softcap is not None:
            return torch.func.vjp(self._gate_factor, gate)[1](grad)[0]
        grad = backward(grad, gate, *[self.alpha] * has_alpha)
        return grad if self.limit is None else grad.masked_fill(gate > self.limit, 0)

    def _up_factor(self, up: Tensor) -> Tensor:
        up = up if self.limit is None else _clamp(up, -self.limit, self.limit)
        up = up if self.up_softcap is None else _softcap(up, self.up_softcap)
        return up + self.up_offset if self.up_offset else up


def _clamp(values: Tensor, low: float | None, high: float | None) -> Tensor:
    """Clamp with a slope of 1 at the limits, as the kernels do. torch's own slope there is 0 from 2.14 on."""
    clamped = values.clamp(low, high)
    return torch.where(clamped == values, values, clamped) if values.requires_grad else clamped


def _softcap(values: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(values / cap)


def gate_and_up(projected: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (projected[..., 0::2], projected[..., 1::2]) if interleaved else projected.chunk(2, -1)


_PLAIN = {name: Activation(name) for name in ACTIVATIONS}


def as_activation(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"activation is a {type(activation).__name__}; expected a name, an Activation or a function")
    return _PLAIN[activation] if activation in _PLAIN else Activation(activation)
