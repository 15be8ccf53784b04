"""Cut and join quantised weights. Codes are copied and scales repeated, so no weight's value changes."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .base import BLOCK, as_bytes
from .weight import FORMATS, PARTS, QuantizedWeight, from_parts, mapped, parts_of, rows_per_scale


def copied(w: QuantizedWeight) -> QuantizedWeight:
    return mapped(w, torch.clone)


def first_repeated(stack: QuantizedWeight, experts: int) -> QuantizedWeight:
    """A view, all of whose experts are the first."""
    return mapped(stack, lambda part: part[:1].expand(experts, *part.shape[1:]) if part.dim() else part)


def in_blocks(w: QuantizedWeight) -> bool:
    return _has_groups(w) and rows_per_scale(w) == BLOCK


def rows_of(w: QuantizedWeight, rows: Sequence[int]) -> QuantizedWeight:
    """Those rows of each matrix. If there are two global scales, each half must come from the same half."""
    if not _has_groups(w):
        return _replaced(w, data=_taken(w.data, -2, rows))
    covered = rows_per_scale(w)
    scale_rows = [row // covered for row in rows]
    if all(source == scale_rows[place - place % covered] for place, source in enumerate(scale_rows)):
        scale_rows = scale_rows[::covered]  # each new block lies within an old one
    return _replaced(w, data=_taken(w.data, -2, rows), **_group_parts(w, -2, scale_rows))


def columns_of(w: QuantizedWeight, columns: range) -> QuantizedWeight:
    """They must start and end between bytes, and between groups if the format has only one group size."""
    per_byte, size, first = FORMATS[w.format].per_byte, w.group_size, columns.start
    data = _taken(w.data, -1, range(first // per_byte, columns.stop // per_byte))
    if not _has_groups(w):
        return _replaced(w, len(columns), data=data)
    if first % size:
        w, size = _by_row(w), len(columns) if first // size == columns[-1] // size else gcd(size, first)
    return _replaced(w, size, data=data, **_group_parts(w, -1, [column // w.group_size for column in columns[::size]]))


def joined(stacks: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One stack from several, whose matrices have the same shape and `kind_of`."""
    columns = stacks[0].shape[-1]
    if len({(min(w.group_size, columns), w.scale.shape[1:]) for w in stacks}) > 1:
        size = gcd(*(w.group_size for w in stacks if w.group_size < columns)) or columns
        stacks = [_regrouped(w, size) for w in stacks]

    def concatenated(parts: Sequence[Any]) -> Tensor | None:
        if parts[0] is None:
            return None
        each = [part if part.dim() else part.expand(w.shape[0]) for w, part in zip(stacks, parts, strict=True)]
        return torch.cat([as_bytes(part) for part in each]).view(parts[0].dtype)

    parts = map(concatenated, zip(*map(parts_of, stacks), strict=True))
    return from_parts(stacks[0].format, stacks[0].group_size, *parts)


def kind_of(w: QuantizedWeight) -> str:
    """What weights must have in common to share a stack."""
    has = [f"{w.scale.dtype} scales", *(["zero points"] if w.zero is not None else [])]
    for name, part in (("global_scale", w.global_scale), ("input_scale", w.input_scale)):
        if part is not None:
            has.append(f"a pair for {name}" if part.dim() == w.data.dim() - 1 else f"one {name}")
    return f"{w.format} with {' and '.join(has)}"


def _has_groups(w: QuantizedWeight) -> bool:
    """Rather than one scale for a whole matrix."""
    return w.scale.dim() == w.data.dim()


def _by_row(w: QuantizedWeight) -> QuantizedWeight:
    if (covered := rows_per_scale(w)) == 1 and _has_groups(w):
        return w
    scale = w.scale if _has_groups(w) else w.scale[..., None, None]
    return _replaced(w, scale=_taken(scale, -2, [row // covered for row in range(w.shape[-2])]))


def _regrouped(w: QuantizedWeight, size: int) -> QuantizedWeight:
    """By row, in groups that each lie within an old one."""
    w = _by_row(w)
    return _replaced(w, size, **_group_parts(w, -1, [first // w.group_size for first in range(0, w.shape[-1], size)]))


def _group_parts(w: QuantizedWeight, dim: int, index: Sequence[int]) -> dict[str, Any]:
    return {name: _taken(part, dim, index) for name, part in (("scale", w.scale), ("zero", w.zero)) if part is not None}


def _taken(part: Tensor, dim: int, index: Sequence[int]) -> Tensor:
    return as_bytes(part).index_select(dim, torch.tensor(index, device=part.device)).view(part.dtype)


def _replaced(w: QuantizedWeight, group_size: int | None = None, **parts: Tensor) -> QuantizedWeight:
    return from_parts(w.format, group_size or w.group_size, *(parts.get(name, getattr(w, name)) for name in PARTS))
