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


def put_stack(experts: nn.Module, name: str, stack: nn.Parameter | PackedStack) -> None:
    """Replace a stack, keeping Transformers' order of parameters. PEFT nests, and so names, its adapters by that."""
    delattr(experts, name)
    held: Any = experts._modules if isinstance(stack, PackedStack) else experts._parameters
    held[name] = stack  # PEFT's `low_cpu_mem_usage` would move a parameter that is registered to the meta device.
    for key in _ORDER:
        if key in experts._parameters:
            experts._parameters[key] = experts._parameters.pop(key)
