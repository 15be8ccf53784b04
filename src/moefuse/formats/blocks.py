"""Defines what GGUF's formats share. A row is a sequence of blocks, and a block holds its own scales.

A weight is `d × scale × level − dmin × minimum`. `d` and `dmin` are a block's float16 numbers. In the formats with
blocks of 256, each group of 16 or 32 weights has a small integer `scale`, and perhaps a `minimum`; elsewhere they are
1 and −1. The level is what the weight's code stands for.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from .base import Format, Packed
from .scaled import divide


@dataclass(frozen=True)
class Field:
    """Describes a block's bytes that hold `bits` bits of each of `count` integers, from bit `shift` up.

    Each `run` bytes hold consecutive integers in their lowest bits, then the next `run` in their next bits, and so on.
    """

    name: str  # It is "codes", or "factors" for all groups' scales and then their minimums.
    count: int
    bits: int
    run: int = 1
    shift: int = 0

    @property
    def bytes(self) -> int:
        return self.count * self.bits // 8

    def unpack(self, data: Tensor) -> Tensor:
        """Return `[blocks, count]` from uint8 `[blocks, bytes]`."""
        if self.bits == 8:
            return data ^ 128  # Whole bytes are signed, and this counts them from their lowest value.
        runs = data.unflatten(1, (-1, self.run))
        planes = torch.stack([runs >> shift & (2**self.bits - 1) for shift in range(0, 8, self.bits)], 2)
        return planes.flatten(1) << self.shift

    def pack(self, values: Tensor) -> Tensor:
        """Return uint8 `[blocks, bytes]` from `[blocks, count]`."""
        if self.bits == 8:
            return values ^ 128
        planes = (values >> self.shift & (2**self.bits - 1)).unflatten(1, (-1, 8 // self.bits, self.run))
        shifted = [plane << self.bits * index for index, plane in enumerate(planes.unbind(2))]
        return torch.stack(shifted).sum(0, dtype=torch.uint8).flatten(1)


@dataclass(frozen=True)
class Half(Field):
    """Describes the float16 `d` or `dmin`."""

    count: int = 1
    bits: int = 16

    def unpack(self, data: Tensor) -> Tensor:
        return data.clone(memory_format=torch.contiguous_format).view(torch.float16).float()

    def pack(self, values: Tensor) -> Tensor:
        return values.half().view(torch.uint8)


class BlockFormat(Format):
    """Reads and writes a block by its `layout`. `data` is a GGUF tensor's bytes, `[E, N, bytes of a row]`."""

    layout: tuple[Field, ...]  # The fields are in the order of their bytes.
    levels: Sequence[int]  # These are what the codes stand for.
    scale_levels: range | None = None  # These are what a group's scale and minimum stand for.
    group = 32
    activation_formats = ("int8",)

    def __init__(self) -> None:
        self.block_bytes = sum(field.bytes for field in self.layout)
        self.block_columns = max(field.count for field in self.layout)
        self.has_minimum = any(field.name == "dmin" for field in self.layout)

    def placed(self, name: str) -> list[tuple[int, Field]]:
        """Return the first byte and the field, for each that has this name. The lowest bits come first."""
        starts = accumulate((field.bytes for field in self.layout), initial=0)
        found = [(at, field) for at, field in zip(starts, self.layout, strict=False) if field.name == name]
        return sorted(found, key=lambda own: own[1].shift)

    def level_table(self) -> tuple[int, int, int]:
        """Return a first level, and two signed 64-bit integers whose bytes count from it. A range has 0 for both."""
        if isinstance(self.levels, range):
            return self.levels[0], 0, 0
        low, high = struct.unpack("<2q", bytes(level + 128 for level in self.levels))
        return -128, low, high

    def dequantize(self, matrix: Packed, dtype: torch.dtype) -> Tensor:
        fields: dict[str, Tensor] = {}
        stored = matrix.data.reshape(-1, self.block_bytes).split([field.bytes for field in self.layout], 1)
        for field, data in zip(self.layout, stored, strict=True):
            values = field.unpack(data)
            fields[field.name] = fields[field.name] | values if field.name in fields else values
        scale, bias = (term.to(dtype)[..., None] for term in self._terms(fields))
        weights = _decode(fields["codes"], self.levels).to(dtype).unflatten(1, (-1, self.group)).mul_(scale)
        return (weights.add_(bias) if self.has_minimum else weights).view(matrix.shape)

    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        """Fit each group's range to the levels, and round to nearest. No search refines the scales."""
        groups = matrix.reshape(-1, self.block_columns // self.group, self.group)
        fields = self.fit(groups)
        if not matrix.is_meta and not all(field.isfinite().all() for field in fields.values()):
            raise ValueError(
                f"weight reaches {matrix.abs().max():.3g}; expected what {self.name}'s float16 scales hold"
            )
        scale, bias = (term[..., None] for term in self._terms(fields))
        fields["codes"] = _encode(_quotient(groups - bias, scale), self.levels).flatten(1)
        return {"data": torch.cat([field.pack(fields[field.name]) for field in self.layout], 1).view(len(matrix), -1)}

    def fit(self, groups: Tensor) -> dict[str, Tensor]:
        """Return all fields but the codes, for weights `[blocks, groups, group]`."""
        if self.has_minimum:  # A group's minimum can only be subtracted.
            lowest = groups.amin(2) if self.scale_levels is None else groups.amin(2).clamp(max=0)
            terms = {"d": divide(groups.amax(2) - lowest, self.levels[-1]), "dmin": lowest}
        else:  # The largest weight takes the lowest level, which has no positive twin.
            terms = {"d": divide(_extreme(groups)[..., 0], self.levels[0])}
        if (levels := self.scale_levels) is None:
            return {name: term.half().float() for name, term in terms.items()}
        terms = {name: -term if name == "dmin" else term for name, term in terms.items()}
        units = {name: divide(_extreme(term), levels[0] or levels[-1]).half().float() for name, term in terms.items()}
        return {**units, "factors": torch.cat([_encode(_quotient(terms[n], units[n]), levels) for n in terms], 1)}

    def _terms(self, fields: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return what multiplies each group's levels, and what is then added. Both are exact in float32."""
        d, dmin = fields["d"], fields.get("dmin", torch.zeros_like(fields["d"]))
        if self.scale_levels is None:
            return d, dmin
        factors, groups = _decode(fields["factors"], self.scale_levels), self.block_columns // self.group
        return d * factors[:, :groups], -dmin * factors[:, -groups:]


def _extreme(values: Tensor) -> Tensor:
    """Return the value of the largest magnitude along the last dimension."""
    lowest, highest = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


def _quotient(values: Tensor, scale: Tensor) -> Tensor:
    return values / scale.masked_fill(scale == 0, 1)


def _decode(codes: Tensor, levels: Sequence[int]) -> Tensor:
    if isinstance(levels, range):
        return codes.float().add_(levels.start)
    return torch.tensor(levels, dtype=torch.float32, device=codes.device)[codes.int()]


def _encode(values: Tensor, levels: Sequence[int]) -> Tensor:
    """Return the codes of the nearest levels."""
    if isinstance(levels, range):
        return (values.round().clamp_(levels[0], levels[-1]) - levels.start).to(torch.uint8)
    rising, codes = values.new_tensor(levels).sort(stable=True)
    return codes.to(torch.uint8)[torch.bucketize(values, (rising[:-1] + rising[1:]) / 2)]
