"""Moves a model's experts to pinned host memory and the rest to the device, and shares a budget among its layers."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import checked_device
from ..composite import stand_in
from ..layer import MoE
from ..problem import Problem
from .layer import OffloadedExperts
from .pinning import pinned
from .store import Store, expert_bytes, stacks_in, tensors_of

_UNITS = {
    "": 1,
    **{unit: 1000 ** (i + 1) for i, unit in enumerate("kmgt")},
    **{f"{unit}i": 1024 ** (i + 1) for i, unit in enumerate("kmgt")},
}


class Holder(NamedTuple):
    """Describes a module that holds one layer's routed experts, and passes its `offloaded` attribute to each call."""

    module: nn.Module
    arguments: Callable[[], dict[str, Any]]  # It gives the live keywords of `fused_experts`.
    top_k: int


class Cache:
    """Reports on a model's cached experts. Reading a count waits for the device."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self.slots = [store.slots for store in stores]  # Each layer's cache holds so many experts.
        self.nbytes = sum(part.nbytes for store in stores for part in store.parts)

    @property
    def hits(self) -> int:
        """Return how many (call, expert) pairs so far found the expert on the device."""
        return sum(store.counts()[0] for store in self._stores)

    @property
    def misses(self) -> int:
        """Return how many (call, expert) pairs so far did not."""
        return sum(store.counts()[1] for store in self._stores)

    def __repr__(self) -> str:
        experts = sum(store.experts for store in self._stores)
        held = f"{sum(self.slots)} of {experts} experts in {self.nbytes:,} bytes"
        return f"Cache({held}, {self.hits} hits, {self.misses} misses)"


def budget_bytes(budget: Any) -> int:
    """Return the bytes that a number, or a text such as "6GiB" or "500 MB", stands for."""
    if isinstance(budget, str):
        if match := re.fullmatch(r"\s*(\d{1,20}(?:\.\d{0,20})?)\s*([kmgt]i?)?b?\s*", budget.lower()):
            return int(float(match[1]) * _UNITS[match[2] or ""])
    elif isinstance(budget, bool) or not isinstance(budget, int | float):
        raise TypeError(f'budget is {budget!r}; expected a number of bytes, or a size such as "6GiB"')
    elif 0 <= budget < math.inf:
        return int(budget)
    raise ValueError(f'budget is {budget!r}; expected a number of bytes, or a size such as "6GiB"')


def holders_in(model: nn.Module) -> list[Holder]:
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if any(layer.placement is not None for layer in layers):
        raise ValueError("a layer holds one rank's experts; expected whole layers to offload")
    return [Holder(layer, layer._arguments, layer.routing.top_k) for layer in layers]


def install(model: nn.Module, holders: Sequence[Holder], device: Any, budget: Any, misses: str) -> Cache:
    """Offload the holders' experts. If that fails, every tensor is where it was."""
    device, budget = checked_device(device), budget_bytes(budget)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; expected a GPU, or the CPU")
    if misses not in ("auto", "copy", "cpu"):
        raise ValueError(f"misses is {misses!r}; expected 'auto', 'copy' or 'cpu'")
    if not holders:
        raise ValueError(f"{type(model).__name__} has no MoE layer; expected experts to offload")
    places = {name: tensor.device for name, tensor in _named_tensors(model)}
    if away := [name for name, place in places.items() if place.type == "meta"]:
        raise ValueError(f"{away[0]} is on the meta device; expected a model whose weights are loaded")
    slots = _slots_within(budget, holders)
    try:
        with torch.inference_mode(False), torch.no_grad():
            hosted = _to_host(holders, device)
            stores = _stores_for(holders, slots, device)
            model._apply(lambda tensor: tensor if tensor.data_ptr() in hosted else tensor.to(device))
    except BaseException:
        for name, tensor in _named_tensors(model):
            tensor.data = tensor.data.to(places[name], copy=tensor.is_cpu and tensor.is_pinned())
        raise
    copied: dict[Any, float] = {}
    for holder, store in zip(holders, stores, strict=True):
        layer = vars(holder.module)["offloaded"] = OffloadedExperts(store, holder.top_k, misses)
        if misses == "auto" and device.type == "cuda":
            if (kind := (*expert_bytes(store.stacks), holder.top_k)) not in copied:
                copied[kind] = layer.measure(_one_token(stacks_in(holder.arguments())))
            layer.copied = copied[kind]
    return Cache(stores)


def _slots_within(budget: int, holders: Sequence[Holder]) -> list[int]:
    """Give each layer what one token needs, and then slot after slot to the layer with the least part cached."""
    stacks = [stacks_in(holder.arguments()) for holder in holders]
    experts, sizes = [own["down"].shape[0] for own in stacks], [sum(expert_bytes(own)) for own in stacks]
    slots = [min(holder.top_k, most) for holder, most in zip(holders, experts, strict=True)]
    if (left := budget - (least := sum(count * size for count, size in zip(slots, sizes, strict=True)))) < 0:
        raise ValueError(
            f"budget is {budget:,} bytes; expected at least {least:,} ({math.ceil(least / 2**20)}MiB), "
            "which holds one token's experts in every layer"
        )
    further = (
        (count / experts[layer], layer) for layer in range(len(slots)) for count in range(slots[layer], experts[layer])
    )
    for _, layer in sorted(further):
        if sizes[layer] <= left:
            slots[layer], left = slots[layer] + 1, left - sizes[layer]
    return slots


def _to_host(holders: Sequence[Holder], device: torch.device) -> set[int]:
    """Move one tensor at a time, so that the host never holds the experts twice. Return their addresses."""
    tensors: list[Tensor] = []
    for holder in holders:
        addresses = {tensor.data_ptr() for tensor in tensors_of(stacks_in(holder.arguments()))}
        tensors += [t for _, t in _named_tensors(holder.module) if t.dim() and t.data_ptr() in addresses]
    try:
        for tensor in tensors:
            tensor.data = pinned(tensor.data) if device.type == "cuda" else tensor.data.cpu()
            if tensor.grad is not None:
                tensor.grad = tensor.grad.cpu()
    except (MemoryError, OSError) as error:
        raise MemoryError(
            f"cannot pin {sum(tensor.nbytes for tensor in tensors):,} bytes of host memory for the experts ({error}); "
            "expected that much to be free and within `ulimit -l`, or experts that are quantized to fewer bits"
        ) from error
    return {t.data_ptr() for tensor in tensors for t in (tensor, tensor.grad) if t is not None}


def _stores_for(holders: Sequence[Holder], slots: list[int], device: torch.device) -> list[Store]:
    """Carve all slots out of one allocation, which torch rounds up only once. Larger alignments come first."""
    stacks = [stacks_in(holder.arguments()) for holder in holders]
    sizes = {(i, j): slots[i] * size for i, own in enumerate(stacks) for j, size in enumerate(expert_bytes(own))}
    order = sorted(sizes, key=lambda part: -math.gcd(sizes[part], 1024))
    try:
        arena = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        free = torch.cuda.mem_get_info(device)[0]
        raise ValueError(
            f"budget takes {sum(sizes.values()):,} bytes; expected less than the {free:,} that are free on {device}"
        ) from error
    memory = dict(zip(order, arena.split([sizes[part] for part in order]), strict=True))
    return [Store(own, [memory[i, j] for j in range(len(expert_bytes(own)))]) for i, own in enumerate(stacks)]


def _one_token(stacks: dict[str, Any]) -> Problem:
    down, ids = stacks["down"], torch.zeros(1, 1, dtype=torch.int32, device="cpu")
    x = torch.ones(1, down.shape[1], dtype=down.dtype if isinstance(down, Tensor) else torch.bfloat16, device="cpu")
    activation = stand_in(None if "up" in stacks else stacks["gate_up"], down)
    return Problem(x=x, weights=ids + 1.0, ids=ids, activation=activation, **stacks)


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return list(chain(model.named_parameters(), model.named_buffers()))
