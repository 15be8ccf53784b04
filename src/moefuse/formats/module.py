"""Holds a quantized weight as a module's state."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..torch_compat import in_dispatch_mode, in_functorch
from .base import FORMATS, parts_of
from .weight import NAMED_PARTS, QuantizedWeight, replace

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _part(name: str) -> Any:
    """Return a property for a part. A call reads it several times, and `Module.__getattr__` is ten times slower."""

    def get(module: "HeldWeight") -> Tensor | None:
        try:
            buffer = module._buffers[name]
        except KeyError:
            raise AttributeError(name) from None  # `Module.__getattr__` then looks elsewhere
        return module._typed(name, buffer) if name in module._float8 else buffer

    return property(get)


class HeldWeight(nn.Module, QuantizedWeight):  # type: ignore[misc]
    """Holds a weight's parts as buffers of the same names. Their dtypes belong to the format, and survive casts.

    A float8 part's buffer is its bytes, since gloo cannot send float8 and DDP sends every buffer. Its attribute and
    its entry in `state_dict()` are float8 views of those bytes.
    """

    data, scale, global_scale, zero, input_scale = map(_part, NAMED_PARTS)

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.format, self.group_size = weight.format, weight.group_size
        self._float8: dict[str, torch.dtype] = {}
        self._views: dict[str, tuple[Tensor, int, Tensor]] = {}  # Each has its buffer, that one's address, and a view.
        for name in dict.fromkeys((*NAMED_PARTS, *FORMATS[weight.format].parts)):
            part = getattr(weight, name)
            self.register_buffer(name, None if part is None else part.detach())
        self._hold_bytes()

    __repr__ = QuantizedWeight.__repr__

    def forward(self) -> QuantizedWeight:
        """Return the parts as a plain weight. Accelerate loads a module's offloaded buffers only while it is called."""
        weight = replace(self)
        self._views.clear()
        return weight

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_views": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_float8": {}, "_views": {}, **state})
        self._hold_bytes()

    def _hold_bytes(self) -> None:
        self._views = {}
        for name in NAMED_PARTS:
            if (part := self._buffers[name]) is not None and part.is_floating_point() and part.itemsize == 1:
                self._float8[name], self._buffers[name] = part.dtype, part.view(torch.uint8)

    def _typed(self, name: str, buffer: Any) -> Tensor:
        """View a buffer as its float8. The view is kept, as making one costs more than all else that a call reads."""
        if torch.compiler.is_compiling():
            return buffer.view(self._float8[name])
        kept = self._views.get(name)
        if kept is not None and kept[0] is buffer and kept[1] == buffer.data_ptr():  # FSDP assigns to `buffer.data`.
            return kept[2]
        view = buffer.view(self._float8[name])
        if type(buffer) is Tensor and not (in_functorch() or in_dispatch_mode()):
            self._views[name] = buffer, buffer.data_ptr(), view
        return view

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_bits(part: Tensor) -> Tensor:
            bits = part.view(_INTEGERS[part.itemsize])  # which `.to(dtype)` passes over, though `.type` does not
            moved = fn(bits)
            return moved.view(part.dtype) if moved.dtype == bits.dtype else part.to(moved.device)

        self._hold_bytes()
        return super()._apply(keeping_bits, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # which asks for the buffers themselves
            destination.update({prefix + n: destination[prefix + n].view(dtype) for n, dtype in self._float8.items()})
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]].update(format=self.format, group_size=self.group_size)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *arguments: Any) -> None:  # type: ignore[override]
        """Load all of its tensors or none. A copy would cast another format's codes, silently."""
        errors, faults = arguments[-1], []
        self._hold_bytes()
        for name, held in parts_of(self).items():
            given = state_dict.get(prefix + name)
            if not isinstance(given, Tensor):
                continue
            stored = torch.uint8 if name in self._float8 else held.dtype
            if given.dtype in (held.dtype, stored) and given.shape == held.shape:
                state_dict[prefix + name] = given if given.dtype == stored else given.view(stored)
            else:
                expected = f"{held.dtype} {list(held.shape)} for this {self.format} weight"
                faults.append(f"{prefix}{name} is {given.dtype} {list(given.shape)}; expected {expected}")
        stated = state_dict.pop(f"{prefix}_extra_state", metadata)  # Version 0.1 kept the format among the tensors.
        for name in () if faults else ("format", "group_size"):
            if stated.get(name, own := getattr(self, name)) != own:
                faults.append(f"{prefix[:-1]} has the {name} {stated[name]!r}; expected {own!r}")
        errors.extend(faults)
        if not faults:
            super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
        self._views.clear()


def onloaded(weight: Any) -> Any:
    """Return a weight as it is, unless it is a module whose call Accelerate has hooked to load its buffers."""
    if type(weight) is tuple:
        return tuple(map(onloaded, weight))
    return weight() if isinstance(weight, HeldWeight) and "forward" in weight.__dict__ else weight
