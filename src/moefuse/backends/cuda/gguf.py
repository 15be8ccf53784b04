"""Describes GGUF's formats to the kernels' gguf.cuh."""

import math
from functools import cache
from typing import Any

from ...formats import QuantizedWeight, Weight
from ...formats.base import FORMATS
from ...formats.blocks import BlockFormat
from ...problem import Problem


def holds(weight: Weight) -> bool:
    """Return whether a weight is in one of GGUF's formats."""
    return isinstance(weight, QuantizedWeight) and isinstance(FORMATS[weight.format], BlockFormat)


def used_by(p: Problem) -> bool:
    return any(map(holds, p.quantized))


def stride_step(weight: Weight) -> int:
    """Return what a weight's strides must be multiples of, in 16-bit units. Rows of blocks are as aligned as blocks."""
    spec = FORMATS[weight.format] if isinstance(weight, QuantizedWeight) else None
    return max(1, math.gcd(16, spec.block_bytes) // 2) if isinstance(spec, BlockFormat) else 8


@cache
def type_of(format: str) -> str:
    """Return the format's `Gguf` type in C++."""
    spec: Any = FORMATS[format]

    def fields(name: str, count: int) -> list[str]:
        found = [f"Field<{at}, {own.bits}, {own.run}, {own.shift}>" for at, own in spec.placed(name)]
        return (found + ["Field<>"] * count)[:count]

    sizes = spec.block_bytes, spec.block_columns, spec.group
    places = *fields("d", 1), *fields("dmin", 1), *fields("codes", 2), *fields("factors", 2)
    first_factor = 0 if spec.scale_levels is None else spec.scale_levels.start
    return f"Gguf<{', '.join(map(str, (*sizes, *places, first_factor, *spec.level_table())))}>"
