"""Holds one layer's cached experts on the device, and copies others in from the host."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..formats import QuantizedWeight
from ..formats.base import parts_of
from ..formats.weight import replace
from .directory import COUNTERS, HITS, MISSES, Directory, new_state
from .pinning import bytes_of, laid_out_like, pinned

STACKS = ("gate_up", "up", "down", "gate_up_bias", "down_bias")  # These have a slice for each expert.
BANKS = 2  # A long batch fills some of the slots while it multiplies others.


def stacks_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stacks among a problem's fields or a call's keywords."""
    if isinstance(pair := fields["gate_up"], tuple):
        fields = {**fields, "gate_up": pair[0], "up": pair[1]}
    return {name: fields[name] for name in STACKS if fields.get(name) is not None}


def tensors_of(stacks: Mapping[str, Any]) -> list[Tensor]:
    """Return the stacks' tensors that have a slice for each expert."""
    each = [parts_of(stack).values() if isinstance(stack, QuantizedWeight) else (stack,) for stack in stacks.values()]
    return [tensor for tensors in each for tensor in tensors if tensor.dim()]


def expert_bytes(stacks: Mapping[str, Any]) -> list[int]:
    return [tensor.nbytes // len(tensor) for tensor in tensors_of(stacks)]


class Store:
    """Has `slots` places for experts. `stacks` are those as weights, and `expert_map` says where each expert is."""

    def __init__(self, host: Mapping[str, Any], memory: list[Tensor]) -> None:
        self.parts = [laid_out_like(tensor, own) for tensor, own in zip(tensors_of(host), memory, strict=True)]
        self.experts, self.slots, self.device = host["down"].shape[0], len(self.parts[0]), memory[0].device
        self.state = torch.tensor(new_state(self.experts, self.slots), device=self.device)
        self.expert_map, self._layout = self.state[: self.experts], _layout_of(host)
        self._versions: list[tuple[int, int]] = []
        self.follow(host)

    def follow(self, host: Mapping[str, Any]) -> None:
        """Empty the cache if the host's weights have been changed or replaced."""
        tensors = tensors_of(host)
        versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
        if versions == self._versions:
            return
        if _layout_of(host) != self._layout or not all(tensor.is_cpu for tensor in tensors):
            raise RuntimeError(
                "an offloaded layer's experts were moved, cast or reshaped; expected moefuse.offload again"
            )
        with torch.inference_mode(False), torch.no_grad():
            self._bind(host, tensors)
        self._versions = versions

    def _bind(self, host: Mapping[str, Any], tensors: list[Tensor]) -> None:
        self._held = [tensor.detach() for tensor in tensors]  # While they live, no other tensor has their addresses.
        self._sources, self._admit = self._held, None
        if self.device.type == "cuda":
            from .kernel import Admit

            self._sources = [pinned(tensor) for tensor in self._held]
            self._admit = Admit(self.state, *([bytes_of(t) for t in own] for own in (self._sources, self.parts)))
        parts, self.stacks = iter(self.parts), dict[str, Any]()
        for name, stack in host.items():
            if isinstance(stack, QuantizedWeight):
                own = {key: next(parts) if t.dim() else t.to(self.device) for key, t in parts_of(stack).items()}
                self.stacks[name] = replace(stack, **own)
            else:
                self.stacks[name] = next(parts)
        edges = pairwise(sorted({self.slots * bank // BANKS for bank in range(BANKS + 1)}))
        self.banks = [(range(*own), {n: stack[slice(*own)] for n, stack in self.stacks.items()}) for own in edges]
        self.state[: -len(COUNTERS)] = self.state.new_tensor(new_state(self.experts, self.slots)[: -len(COUNTERS)])

    def counts(self) -> tuple[int, int]:
        """Return the hits and the misses so far. This waits for the device."""
        counters = self.state[-len(COUNTERS) :].tolist()
        return counters[HITS], counters[MISSES]

    def admit(self, ids: Tensor) -> None:
        """Bring in the experts that `ids` name, which must all fit. On a GPU this does not wait for the device."""
        if self._admit is not None:
            return self._admit(ids)
        directory = self.directory(ids.flatten().tolist())
        self.copy(directory.admit(directory.misses))
        directory.write()

    def directory(self, ids: Iterable[int]) -> Directory:
        """Read the directory for a call with these ids. This waits for the device."""
        used = (expert for expert in ids if 0 <= expert < self.experts)
        return Directory(self.state, self.state.tolist(), self.experts, used)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """Copy experts to slots on the current stream. Neighbours that go to neighbouring slots take one copy."""
        starts = [i for i, (expert, slot) in enumerate(pairs) if not i or pairs[i - 1] != (expert - 1, slot - 1)]
        for first, end in zip(starts, [*starts[1:], len(pairs)], strict=False):
            (expert, slot), count = pairs[first], end - first
            for source, target in zip(self._sources, self.parts, strict=True):
                target[slot : slot + count].copy_(source[expert : expert + count], non_blocking=True)

    def copy_aside(self, pairs: list[tuple[int, int]]) -> Any:
        """Copy after the current stream's work so far, beside its later work. On a GPU, return an event for the end."""
        if self.device.type != "cuda":
            return self.copy(pairs)
        (stream := _copy_stream(self.device)).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.copy(pairs)
        return stream.record_event()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _layout_of(stacks: Mapping[str, Any]) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors_of(stacks)]
