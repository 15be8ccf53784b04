"""Cuts a rank's share out of an adapter."""

from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_tensor
from ..placement import Placement
from ..problem import LoRA
from .collectives import completing_gradients
from .ranks import Ranks
from .sharding import Cut


def own_adapter(name: str, lora: Any, hidden: int, placement: Placement, cut: Cut, ranks: Ranks, tokens: str) -> LoRA:
    """Return the factors for this rank's stack `name`, from those of all experts or of this rank's alone."""
    if not isinstance(lora, LoRA):
        raise TypeError(f"{name}_lora is a {type(lora).__name__}; expected a LoRA or None")
    held, factors = placement.local_experts, {}
    rows, columns = (hidden, cut.width) if name == "down" else (cut.height, hidden)
    for key, factor, sizes in (("a", lora.a, ("r", columns)), ("b", lora.b, (rows, "r"))):
        if hasattr(factor, "full_tensor"):
            raise TypeError(f"{name}_lora.{key} is a DTensor; expected a plain tensor, as FSDP2 gives a forward pass")
        check_tensor(f"{name}_lora.{key}", factor, ("E", *sizes), FLOATS, None)
        if len(factor) not in (placement.experts, len(held)):
            expected = f"all {placement.experts}, or this rank's {len(held)}"
            raise ValueError(f"{name}_lora.{key} has {len(factor)} experts; expected {expected}")
        # As the router's does, a whole factor's gradient comes out complete only with replicated tokens.
        whole = len(factor) == placement.experts
        if tokens == "replicated" or not whole:
            factor = completing_gradients(ranks.everyone if whole else ranks.width, {key: factor})[key]
        factors[key] = _select(factor, 0, held)
    a, b = factors.values()
    a, b = (_select(a, 2, cut.columns), b) if name == "down" else (a, _select(b, 1, cut.rows))
    if placement.shared:  # An adapter leaves the shared expert alone.
        a, b = (torch.cat([factor, factor.new_zeros(placement.shared, *factor.shape[1:])]) for factor in (a, b))
    return LoRA(a, b, lora.scale)


def _select(factor: Tensor, dim: int, indices: Any) -> Tensor:
    """Keep those rising indices, by slices: a tensor of indices would have to be copied from the host."""
    if len(indices) == factor.shape[dim]:
        return factor
    kept = set(indices)
    starts, stops = ([index for index in indices if index + step not in kept] for step in (-1, 1))
    return torch.cat([factor.narrow(dim, a, b + 1 - a) for a, b in zip(starts, stops, strict=True)], dim)
