"""Hold a quantized stack in the place of an experts module's parameter."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...formats.module import HeldWeight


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

    def get_extra_state(self) -> dict[str, Any]:
        """Return the format. Being no tensor, it also stops any model from saving the stack as ordinary weights."""
        return {"format": self.format, "group_size": self.group_size}

    def set_extra_state(self, state: Any) -> None:
        if state != self.get_extra_state():
            raise ValueError(f"the state dict's experts are {state}; expected {self.get_extra_state()}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        return super()._apply(fn, recurse)
