"""Describes a problem without its values: as a key for caches, and as a skeleton to put other tensors in."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from ..formats.base import parts_of
from ..formats.weight import QuantizedWeight, Weight
from ..problem import ADAPTERS, SETTINGS, TENSORS, TRAINABLE, LoRA, Problem, settings_of, tensors_of
from ..tensors import span_bytes

_LOW_ADDRESS = 2**36  # A freed tensor's address is its offset, which is below this. Few others are.


def signature_of(p: Problem) -> Hashable:
    """Return all that checks, dispatch and launch sizes depend on. A setting of a wrong type may not hash."""
    layouts = [t if t is None else _layout(t) for t in tensors_of(p)]
    if p.gate_up_lora is not None or p.down_lora is not None:
        loras = [getattr(p, name) for name in ADAPTERS]
        layouts += [
            lora and (lora.scale, *[t if t is None else _layout(t) for t in (lora.a, lora.b)]) for lora in loras
        ]
    return *layouts, settings_of(p)


def _layout(t: Weight) -> Hashable:
    if isinstance(t, QuantizedWeight):
        return t.format, t.group_size, *[(name, _layout(part)) for name, part in parts_of(t).items()]
    if (address := t.data_ptr()) < _LOW_ADDRESS and t.numel():
        needed, held = t.storage_offset() * t.itemsize + span_bytes(t), t.untyped_storage().nbytes()
        if held < needed:
            raise RuntimeError(
                f"a tensor of shape {list(t.shape)} needs {needed} bytes, but its storage has {held}: it has been freed"
            )
    return t.shape, t.stride(), t.dtype, t.device, address % 16


class Skeleton:
    """Takes the tensors out of the problems of one signature, for autograd to save, and puts them back."""

    def __init__(self, p: Problem) -> None:
        self.fields = {name: getattr(p, name) for name in SETTINGS}
        self.scales = {name: lora.scale for name in ADAPTERS if (lora := getattr(p, name)) is not None}
        self.packed: dict[str, tuple[dict[str, Any], list[str]]] = {}
        paths = list(p.factors)
        for name in TENSORS:
            if isinstance(weight := getattr(p, name), QuantizedWeight):
                self.packed[name] = {"format": weight.format, "group_size": weight.group_size}, list(parts_of(weight))
                paths += [f"{name}.{part}" for part in parts_of(weight)]
            elif weight is not None and name != "selection_bias":  # A trainer may update that before backward.
                paths.append(name)
        self.paths, self.tensors = tuple(paths), attrgetter(*paths)
        self.trainable = tuple(path in TRAINABLE for path in paths)

    def problem(self, tensors: Sequence[Tensor]) -> Problem:
        fields: dict[str, Any] = dict(zip(self.paths, tensors, strict=True))
        for name, scale in self.scales.items():
            fields[name] = LoRA(fields.pop(f"{name}.a"), fields.pop(f"{name}.b"), scale)
        for name, (settings, parts) in self.packed.items():  # The forward pass has checked them.
            fields[name] = weight = object.__new__(QuantizedWeight)
            vars(weight).update(settings, **{part: fields.pop(f"{name}.{part}") for part in parts})
        return Problem(**fields, **self.fields)
