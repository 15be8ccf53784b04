"""The nonlinearity between an expert's two GEMMs, and its derivative."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# Each curve as (value at g, upstream gradient times the slope at g). Only silu reads alpha.
_CURVES: dict[str, tuple[Callable[[Tensor, float], Tensor], Callable[[Tensor, Tensor, float], Tensor]]] = {
    "silu": (
        lambda g, alpha: F.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g),
        lambda grad, g, alpha: aten.silu_backward(grad, alpha * g),
    ),
    "gelu": (lambda g, _: F.gelu(g), lambda grad, g, _: aten.gelu_backward(grad, g)),
    "gelu_tanh": (
        lambda g, _: F.gelu(g, approximate="tanh"),
        lambda grad, g, _: aten.gelu_backward(grad, g, approximate="tanh"),
    ),
    "relu": (lambda g, _: g.relu(), lambda grad, g, _: grad * (g > 0)),
    "relu2": (lambda g, _: g.relu().square(), lambda grad, g, _: 2 * grad * g.relu()),
}
_GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}
NAMES = (*_GATED, "relu2", "gelu", "relu", "silu")


@dataclass(frozen=True)
class Activation:
    """`curve(min(gate, limit)) · (clamp(up, ±limit) + up_offset)`; an ungated one is the first factor alone.

    `alpha` steepens the sigmoid of `"swiglu"` and `"silu"`: `g · sigmoid(alpha · g)`.
    """

    name: str
    _: KW_ONLY
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"activation is {self.name!r}; expected one of {', '.join(NAMES)}")
        for name, number in (("limit", self.limit), ("alpha", self.alpha), ("up_offset", self.up_offset)):
            if not isinstance(number, int | float) and (name != "limit" or number is not None):
                raise TypeError(f"{name} is {number!r}; expected a float")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit is {self.limit}; expected a positive number or None")
        if not (abs(self.alpha) < math.inf and abs(self.up_offset) < math.inf):
            raise ValueError(f"alpha is {self.alpha} and up_offset is {self.up_offset}; expected finite numbers")
        if self.alpha != 1 and self.curve != "silu":
            raise ValueError(f"alpha is {self.alpha}, but only swiglu and silu have one, not {self.name}")
        if self.up_offset != 0 and not self.gated:
            raise ValueError(f"up_offset is {self.up_offset}, but {self.name} is ungated and has no up half")

    @property
    def gated(self) -> bool:
        return self.name in _GATED

    @property
    def curve(self) -> str:
        """The function of one variable that is applied to the gate."""
        return _GATED.get(self.name, self.name)

    def __call__(self, projected: Tensor, interleaved: bool = False) -> Tensor:
        """Activate the first GEMM's output: `[..., 2I]` if gated, else `[..., I]`."""
        if not self.gated:
            return self._curve_of(projected)
        gate, up = _halves(projected, interleaved)
        return self._curve_of(gate) * self._factor_of(up)

    def backward(self, grad: Tensor, projected: Tensor, interleaved: bool = False) -> Tensor:
        """The gradient of `projected`, given that of the result."""
        if not self.gated:
            return self._curve_backward(grad, projected)
        gate, up = _halves(projected, interleaved)
        grad_gate, grad_up = self._curve_backward(grad * self._factor_of(up), gate), grad * self._curve_of(gate)
        if self.limit is not None:
            grad_up = grad_up * (up.abs() <= self.limit)
        return torch.stack([grad_gate, grad_up], -1 if interleaved else -2).flatten(-2)

    def _curve_of(self, gate: Tensor) -> Tensor:
        return _CURVES[self.curve][0](gate if self.limit is None else gate.clamp(max=self.limit), self.alpha)

    def _curve_backward(self, grad: Tensor, gate: Tensor) -> Tensor:
        grad = _CURVES[self.curve][1](grad, gate, self.alpha)
        return grad if self.limit is None else grad.masked_fill(gate > self.limit, 0)

    def _factor_of(self, up: Tensor) -> Tensor:
        up = up if self.limit is None else up.clamp(-self.limit, self.limit)
        return up + self.up_offset if self.up_offset else up


def _halves(projected: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (projected[..., 0::2], projected[..., 1::2]) if interleaved else projected.chunk(2, -1)


_PLAIN = {name: Activation(name) for name in NAMES}


def as_activation(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"activation is a {type(activation).__name__}; expected a name or an Activation")
    return _PLAIN[activation] if activation in _PLAIN else Activation(activation)
