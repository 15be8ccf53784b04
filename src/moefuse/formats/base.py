"""Defines what a weight format offers. A matrix is `[N, K]`, and is quantized in groups along K."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..tensors import as_bytes, check_part, select

Fields = dict[str, Any]  # These are keyword arguments of a `QuantizedWeight`: some parts, and perhaps `group_size`.
FORMATS: dict[str, "Format"] = {}


class Packed:
    """Holds the fields of a `QuantizedWeight`. A part that its format lacks is None."""

    format: str
    group_size: int
    data: Tensor
    scale: Any = None
    global_scale: Tensor | None = None
    zero: Tensor | None = None
    input_scale: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """Return the shape of the dequantized weights."""
        (*leading, stored), spec = self.data.shape, FORMATS[self.format]
        return torch.Size([*leading, stored // spec.block_bytes * spec.block_columns])

    @property
    def device(self) -> torch.device:
        return self.data.device


def parts_of(weight: Packed) -> dict[str, Tensor]:
    """Return the tensors that a weight has, by name."""
    parts = {name: getattr(weight, name) for name in FORMATS[weight.format].parts}  # Dynamo fails on `:=` here.
    return {name: part for name, part in parts.items() if part is not None}


class Format(ABC):
    """Owns a format's tensors: their checks, quantization, dequantization, slicing and repacking.

    The defaults suit a format whose rows are sequences of blocks, so that each part is `[..., N, blocks × something]`.
    """

    name: str
    parts: tuple[str, ...] = ("data",)
    data_dtype = torch.uint8
    block_columns = 1  # A row stores this many weights
    block_bytes = 1  # in this many bytes of `data`.
    activation_formats: tuple[str, ...] = ("fp8",)  # These may multiply it, besides x's own dtype.
    folds_scales = False  # Under "a8" its scales are folded into FP8 values, and a row of activations has one scale.

    @abstractmethod
    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        """Return the parts of a float32 matrix that was upcast from `source`. `group_size` is 0 for the default."""

    @abstractmethod
    def dequantize(self, matrix: Packed, dtype: torch.dtype) -> Tensor:
        """Return one matrix's weights in float32 or float64."""

    @property
    def fixed_group(self) -> int | None:
        """Return the only group size that the format has, or None if that is free."""
        return self.block_columns

    def default_group(self, columns: int) -> int | None:
        """Return the group size that `quantize` takes if it is given none."""
        return self.fixed_group

    def check(self, w: Packed, group_size: int | None) -> int:
        """Check the parts besides `data`, and return the group size, which is inferred if it is None."""
        for name in self.parts[1:]:
            part = getattr(w, name)
            shape = (*w.data.shape[:-1], *getattr(part, "shape", ())[-1:])
            check_part(f"{self.name} {name}", part, (getattr(part, "dtype", self.data_dtype),), w.device, [shape])
        return self.block_columns

    def select_rows(self, w: Packed, rows: Sequence[int]) -> Fields:
        """Return the fields that change when those rows of each matrix are kept."""
        return {name: select(part, -2, rows) for name, part in parts_of(w).items()}

    def select_columns(self, w: Packed, columns: range) -> Fields:
        """Return the fields that change when those columns are kept. They start and end between blocks."""
        start, stop, total = columns.start, columns.stop, w.shape[-1]
        return {
            name: select(part, -1, range(start * part.shape[-1] // total, stop * part.shape[-1] // total))
            for name, part in parts_of(w).items()
        }

    def unify(self, stacks: Sequence[Packed]) -> list[Fields]:
        """Return the changes after which stacks of one `kind` and matrix shape can be concatenated part by part."""
        return [{} for _ in stacks]

    def join_rows(self, first: Packed, second: Packed) -> Fields:
        """Return the fields of a stack whose matrices have the rows of `first`, and then those of `second`."""
        pairs = {name: (part, getattr(second, name)) for name, part in parts_of(first).items()}
        return {name: torch.cat([as_bytes(a), as_bytes(b)], 1).view(a.dtype) for name, (a, b) in pairs.items()}

    def repack(self, w: Packed) -> Fields:
        """Return the changes that lay the same weights out as the kernels read them fastest."""
        return {name: as_bytes(part).contiguous().view(part.dtype) for name, part in parts_of(w).items()}

    def kind(self, w: Packed) -> str:
        """Describe what weights must have in common to share a stack."""
        return self.name

    def grouping(self, w: Packed) -> str:
        """Describe which weights share a scale. Tuning caches keep this text."""
        return f"1x{w.group_size}"


_Format = TypeVar("_Format", bound=type[Format])


def register(format: _Format) -> _Format:
    """Make a format known by its name. It then runs everywhere, on the reference backend at least."""
    FORMATS[format.name] = format()
    return format
