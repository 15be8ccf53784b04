"""Cuts and joins weights, dense or quantized, without changing any weight's value. Results are copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensors import as_bytes, select
from .base import FORMATS, parts_of
from .weight import QuantizedWeight, Weight, map_parts, replace


def clone(w: Weight) -> Weight:
    return map_parts(w, torch.clone) if isinstance(w, QuantizedWeight) else w.clone()


def repeat_first(stack: Weight, experts: int) -> Weight:
    """Return a view, all of whose experts are the first."""

    def repeated(part: Tensor) -> Tensor:
        return part[:1].expand(experts, *part.shape[1:]) if part.dim() else part

    return map_parts(stack, repeated) if isinstance(stack, QuantizedWeight) else repeated(stack)


def select_rows(w: Weight, rows: Sequence[int]) -> Weight:
    if isinstance(w, QuantizedWeight):
        return replace(w, **FORMATS[w.format].select_rows(w, rows))
    return select(w, -2, rows)


def select_columns(w: Weight, columns: range) -> Weight:
    if isinstance(w, QuantizedWeight):
        return replace(w, **FORMATS[w.format].select_columns(w, columns))
    return select(w, -1, columns)


def concatenate(stacks: Sequence[Any]) -> Weight:
    """Return one stack from several, whose matrices have the same shape and `kind_of`."""
    if not isinstance(stacks[0], QuantizedWeight):
        return torch.cat(list(stacks))
    stacks = [replace(w, **changes) for w, changes in zip(stacks, FORMATS[stacks[0].format].unify(stacks), strict=True)]
    parts = {}
    for name, first in parts_of(stacks[0]).items():
        each = [part if (part := getattr(w, name)).dim() else part.expand(w.shape[0]) for w in stacks]
        parts[name] = torch.cat([as_bytes(part) for part in each]).view(first.dtype)
    return replace(stacks[0], **parts)


def join_rows(first: Any, second: Any) -> Weight:
    """Return a stack whose matrices have the rows of `first` and then those of `second`, which is of the same kind."""
    if not isinstance(first, QuantizedWeight):
        return torch.cat([first, second], 1)
    return replace(first, **FORMATS[first.format].join_rows(first, second))


def repack(w: QuantizedWeight) -> QuantizedWeight:
    """Return the same weights laid out as the kernels read them fastest. Parts that already are stay shared."""
    return replace(w, **FORMATS[w.format].repack(w))


def kind_of(w: Weight) -> str:
    """Describe what weights must have in common to share a stack."""
    return FORMATS[w.format].kind(w) if isinstance(w, QuantizedWeight) else "not quantized"
