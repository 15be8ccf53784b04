"""Quantizes activations to 8 or 4 bits. A row's codes depend on that row alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import e2m1, fp8, mxfp4
from .base import FORMATS
from .folding import folds, four_significant_bits
from .scaled import BLOCK, divide, expand_groups, group_maxima
from .weight import QuantizedWeight, Weight

ACTIVATION_FORMATS = {"a8": ("fp8", "int8"), "a4": ("nvfp4", "mxfp4")}  # The weights' formats choose one.
GROUPS = {"fp8": BLOCK, "int8": 32, "nvfp4": 16, "mxfp4": 32}  # This many columns share a scale.
_BYTES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class Rows(NamedTuple):
    """Holds `[M, K]` activations: plain, or `data × scale × global_scale` in a format."""

    data: Tensor  # fp8: float8_e4m3fn [M, K]. int8: int8 [M, K]. Four bits: uint8 [M, K/2]
    # [M, ⌈K/group⌉]. Eight bits: float32. nvfp4: float8_e4m3fn, or bfloat16 if unbounded. mxfp4: uint8
    scale: Tensor | None = None
    format: str | None = None
    global_scale: Tensor | None = None  # nvfp4 only: shaped as an `input_scale`
    swizzled: bool = False  # `scale` is flat, in tiles of 128 rows by 4

    @property
    def columns(self) -> int:
        return self.data.shape[-1] * (2 if self.data.dtype == torch.uint8 else 1)


def empty_rows(
    like: Tensor, rows: int, columns: int, format: str | None, global_scale: Tensor | None = None, bounded: bool = True
) -> Rows:
    if format is None:
        return Rows(like.new_empty(rows, columns))
    shape = (rows, -(-columns // GROUPS[format]))
    if format in _BYTES:
        data, scale_dtype = like.new_empty(rows, columns, dtype=_BYTES[format]), torch.float32
    else:
        data = like.new_empty(rows, columns // 2, dtype=torch.uint8)
        scale_dtype = torch.uint8 if format == "mxfp4" else torch.float8_e4m3fn if bounded else torch.bfloat16
    return Rows(data, like.new_empty(shape, dtype=scale_dtype), format, global_scale)


def swizzled_offsets(row: Tensor, group: Tensor, groups: int) -> Tensor:
    """Locate scales in tiles of 128 rows by 4, as Blackwell's tensor cores read them. 4 divides `groups`."""
    return (row // 128 * (groups // 4) + group // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4


def activation_format(precision: str, *weights: Weight | None) -> str | None:
    """Return the format of an expert's activations: one of the precision's that all its weights can multiply."""
    for format in ACTIVATION_FORMATS.get(precision, ()):
        if all(isinstance(w, QuantizedWeight) and format in FORMATS[w.format].activation_formats for w in weights):
            return format
    return None


def shared_activation_format(precision: str, routed: tuple[Weight, ...], *shared: Weight | None) -> str | None:
    """Return a shared expert's. One that is held in other formats than the routed experts keeps x's dtype."""
    held = [getattr(weight, "format", None) for weight in routed]
    return activation_format(precision, *shared) if all(getattr(w, "format", None) in held for w in shared) else None


def to_fp8(rows: Tensor, by_row: bool = False) -> Rows:
    """Quantize with a scale for each group. `by_row` gives all groups of a row the same."""
    maxima = group_maxima(rows, BLOCK).clamp(min=1e-10)
    scale = divide(maxima.amax(1, keepdim=True).expand_as(maxima) if by_row else maxima, fp8.LARGEST)
    data = (rows / expand_groups(scale, BLOCK, rows.shape[1])).clamp(-fp8.LARGEST, fp8.LARGEST)
    return Rows(data.to(torch.float8_e4m3fn), scale, "fp8")


def to_int8(rows: Tensor) -> Rows:
    """Quantize to integers within ±127. A scale is a normal float32, or NaN if its group is not finite."""
    scale = divide(group_maxima(rows, GROUPS["int8"]).clamp(min=2.0**-119), 127)
    scale = scale.masked_fill(scale.isinf(), torch.nan)
    data = (rows / expand_groups(scale, GROUPS["int8"], rows.shape[1])).nan_to_num().round()
    return Rows(data.to(torch.int8), scale, "int8")


def to_nvfp4(rows: Tensor, global_scale: Tensor | None) -> Rows:
    """Quantize with one matrix's global scale. Without one, block scales have four significant bits at any exponent.

    That is what the best power of two would give, and unlike the batch's largest value it ties no token to another.
    """
    scale = divide(group_maxima(rows, GROUPS["nvfp4"]), e2m1.LARGEST)
    scale = scale.masked_fill(scale.isinf(), torch.nan)  # e2m1 has no code for what is not finite
    if global_scale is None:
        scale = four_significant_bits(scale.clamp(min=2.0**-120)).bfloat16()
    else:
        scale = (scale / _factor(global_scale)).clamp(2**-9, fp8.LARGEST).to(torch.float8_e4m3fn)
    steps = expand_groups(scale.float() * _factor(global_scale), GROUPS["nvfp4"], rows.shape[1])
    return Rows(e2m1.encode((rows / steps).nan_to_num()), scale, "nvfp4", global_scale)


def to_mxfp4(rows: Tensor) -> Rows:
    """Quantize as weights are. A group that is not finite gets the scale that means NaN."""
    maxima = group_maxima(rows, GROUPS["mxfp4"])
    scale = mxfp4.fit_exponents(maxima).masked_fill(~maxima.isfinite(), 255)
    steps = expand_groups(mxfp4.powers_of(scale), GROUPS["mxfp4"], rows.shape[1])
    return Rows(e2m1.encode((rows / steps).nan_to_num()), scale, "mxfp4")


def quantize_rows(rows: Tensor, format: str, global_scale: Tensor | None) -> Rows:
    """Quantize float32 rows. Only nvfp4 reads the global scale."""
    if format == "nvfp4":
        return to_nvfp4(rows, global_scale)
    return {"fp8": to_fp8, "int8": to_int8, "mxfp4": to_mxfp4}[format](rows)


def values_of(rows: Rows) -> Tensor:
    """Return float32 `[M, K]`, from row-major scales and one matrix's global scale."""
    if rows.format is None or rows.scale is None:
        return rows.data.float()
    values = rows.data.float() if rows.format in _BYTES else e2m1.decode(rows.data)
    scale = mxfp4.powers_of(rows.scale) if rows.format == "mxfp4" else rows.scale.float()
    return values * expand_groups(scale * _factor(rows.global_scale), GROUPS[rows.format], values.shape[1])


def fake_quantize(rows: Tensor, format: str, weight: Weight) -> Tensor:
    """Round one matrix's input to `format`, in float32 or wider. The gradient passes straight through."""
    wide, global_scale = rows.detach().float(), getattr(weight, "input_scale", None)
    quantized = to_fp8(wide, folds(weight)) if format == "fp8" else quantize_rows(wide, format, global_scale)
    return values_of(quantized) + (rows - rows.detach())


def _factor(global_scale: Tensor | None) -> Tensor | float:
    """Return the larger of a pair, since gate and up read the same rows. Zero is an expert never calibrated."""
    if global_scale is None:
        return 1.0
    largest = global_scale.max()
    return largest.masked_fill(largest == 0, 1)
