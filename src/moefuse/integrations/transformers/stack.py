"""Hold a quantized stack in the place of an experts module's parameter."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...formats.module import HeldWeight

_ORDER = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias", "down_proj", "down_proj_bias")


class PackedStack(HeldWeight):
    """This quantized stack is always `[E, out, in]`. It keeps what is needed to make the parameter again."""

    def __init__(self, weight: QuantizedWeight, replaced: Tensor, transposed: bool) -> None:
        super().__init__(weight)
        self.dtype = replaced.dtype  # of the activations; it follows the model's
        self.transposed, self.trainable = transposed, replaced.requires_grad

    @property
    def mT(self) -> Self:
        """Return the stack itself. Callers transpose a parameter that was `[E, in, out]`, and this already is."""
        return self

    def unpacked(self) -> nn.Parameter:
        weight = self.dequantize(self.dtype)
        return nn.Parameter(weight.mT.contiguous() if self.transposed else weight, self.trainable)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        return super()._apply(fn, recurse)


class PackedPair(PackedStack):
    """Stands for `gate_up` where a file holds the gate's stack and the up projection's apart.

    While it does, the experts' bias has the gate's rows first too.
    """

    def __init__(
        self, gate: QuantizedWeight, up: QuantizedWeight, replaced: Tensor, transposed: bool, interleaved: bool
    ) -> None:
        super().__init__(gate, replaced, transposed)
        self._buffers.update(dict.fromkeys(self._buffers))  # The halves hold every part.
        self.gate, self.up = HeldWeight(gate), HeldWeight(up)
        self.interleaved = interleaved  # The model's own stack and its adapters alternate the halves' rows.

    @property
    def halves(self) -> tuple[Any, Any]:
        return self._modules["gate"], self._modules["up"]

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns = self.gate.shape
        return torch.Size([experts, 2 * rows, columns])

    @property
    def device(self) -> torch.device:
        return self.gate.device

    @property
    def nbytes(self) -> int:
        return self.gate.nbytes + self.up.nbytes

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return torch.stack([half.dequantize(dtype) for half in self.halves], 1 + self.interleaved).flatten(1, 2)

    def by_halves(self, rows: Tensor) -> Tensor:
        """Reorder `[E, 2I, ...]` from the model's order of rows to the gate's and then the up projection's."""
        return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if self.interleaved else rows


def put_stack(experts: nn.Module, name: str, stack: nn.Parameter | PackedStack) -> None:
    """Replace a stack, keeping Transformers' order of parameters. PEFT nests, and so names, its adapters by that."""
    was, now = (isinstance(own, PackedPair) and own.interleaved for own in (getattr(experts, name), stack))
    if was != now and (bias := experts._parameters.get(f"{name}_bias")) is not None:
        bias.data = bias.data.unflatten(1, (2, -1) if was else (-1, 2)).mT.flatten(1)
    delattr(experts, name)
    held: Any = experts._modules if isinstance(stack, PackedStack) else experts._parameters
    held[name] = stack  # PEFT's `low_cpu_mem_usage` would move a parameter that is registered to the meta device.
    for key in _ORDER:
        if key in experts._parameters:
            experts._parameters[key] = experts._parameters.pop(key)
