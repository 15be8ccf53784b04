"""A quantised weight as a module holds it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .weight import PARTS, QuantizedWeight, parts_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _buffer(name: str) -> Any:
    """A call reads each part several times, and `Module.__getattr__` takes ten times as long as this."""

    def get(module: nn.Module) -> Tensor | None:
        try:
            return module._buffers[name]
        except KeyError:
            raise AttributeError(name) from None  # `Module.__getattr__` then looks elsewhere

    return property(get)


class HeldWeight(nn.Module, QuantizedWeight):  # type: ignore[misc]
    """Its tensors are buffers, named as `QuantizedWeight`'s arguments. Their dtypes belong to the format, and stay."""

    data, scale, global_scale, zero, input_scale = map(_buffer, PARTS)

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.format, self.group_size = weight.format, weight.group_size
        for name, part in zip(PARTS, parts_of(weight), strict=True):
            self.register_buffer(name, None if part is None else part.detach())

    __repr__ = QuantizedWeight.__repr__

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_bits(part: Tensor) -> Tensor:
            bits = part.view(_INTEGERS[part.itemsize])  # which `.to(dtype)` passes over, though `.type` does not
            moved = fn(bits)
            return moved.view(part.dtype) if moved.dtype == bits.dtype else part.to(moved.device)

        return super()._apply(keeping_bits, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """Loads all of its tensors or none. A copy would cast another format's codes, silently."""
        errors, faults = arguments[-1], []
        for name, held in self.named_buffers():
            given = state_dict.get(prefix + name, held)
            if isinstance(given, Tensor) and (given.dtype, given.shape) != (held.dtype, held.shape):
                expected = f"{held.dtype} {list(held.shape)} for this {self.format} weight"
                faults.append(f"{prefix}{name} is {given.dtype} {list(given.shape)}; expected {expected}")
        errors.extend(faults)
        if not faults:
            super()._load_from_state_dict(state_dict, prefix, *arguments)
