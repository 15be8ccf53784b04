"""A quantised stack in the place of an experts module's parameter."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from ...formats.module import HeldWeight


class PackedStack(HeldWeight):
    """Always `[E, out, in]`. It keeps what is needed to make the parameter again."""

    def __init__(self, weight: QuantizedWeight, replaced: Tensor, transposed: bool) -> None:
        super().__init__(weight)
        self.dtype = replaced.dtype  # of the activations; it follows the model's
        self.transposed, self.trainable = transposed, replaced.requires_grad

    @property
    def mT(self) -> Self:
        """Asked only of a stack whose parameter was `[E, in, out]`, to get it this way round."""
        return self

    def unpacked(self) -> nn.Parameter:
        wide = self.dequantize(self.dtype)
        return nn.Parameter(wide.mT.contiguous() if self.transposed else wide, self.trainable)

    def get_extra_state(self) -> dict[str, Any]:
        """As this is no tensor, it also stops any model around the stack from saving it as ordinary weights."""
        return {"format": self.format, "group_size": self.group_size}

    def set_extra_state(self, state: Any) -> None:
        if state != self.get_extra_state():
            raise ValueError(f"the state dict's experts are {state}; expected {self.get_extra_state()}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        return super()._apply(fn, recurse)
