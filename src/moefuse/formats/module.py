"""Holds a quantized weight as a module's state."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .base import FORMATS
from .weight import NAMED_PARTS, QuantizedWeight

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _buffer(name: str) -> Any:
    """Return a property for a buffer. A call reads it several times, and `Module.__getattr__` is ten times slower."""

    def get(module: nn.Module) -> Tensor | None:
        try:
            return module._buffers[name]
        except KeyError:
            raise AttributeError(name) from None  # `Module.__getattr__` then looks elsewhere

    return property(get)


class HeldWeight(nn.Module, QuantizedWeight):  # type: ignore[misc]
    """Holds a weight's parts as buffers of the same names. Their dtypes belong to the format, and survive casts."""

    data, scale, global_scale, zero, input_scale = map(_buffer, NAMED_PARTS)

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.format, self.group_size = weight.format, weight.group_size
        for name in dict.fromkeys((*NAMED_PARTS, *FORMATS[weight.format].parts)):
            part = getattr(weight, name)
            self.register_buffer(name, None if part is None else part.detach())

    __repr__ = QuantizedWeight.__repr__

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_bits(part: Tensor) -> Tensor:
            bits = part.view(_INTEGERS[part.itemsize])  # `.to(dtype)` passes over integers; `.type` does not.
            moved = fn(bits)
            return moved.view(part.dtype) if moved.dtype == bits.dtype else part.to(moved.device)

        return super()._apply(keeping_bits, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """Load all of its tensors or none. A copy would cast another format's codes, silently."""
        errors, faults = arguments[-1], []
        for name, held in self.named_buffers():
            given = state_dict.get(prefix + name, held)
            if isinstance(given, Tensor) and (given.dtype, given.shape) != (held.dtype, held.shape):
                expected = f"{held.dtype} {list(held.shape)} for this {self.format} weight"
                faults.append(f"{prefix}{name} is {given.dtype} {list(given.shape)}; expected {expected}")
        errors.extend(faults)
        if not faults:
            super()._load_from_state_dict(state_dict, prefix, *arguments)
