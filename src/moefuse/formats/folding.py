"""Specifies W4A8: FP8 tensor cores take 4-bit weights as FP8 values, with their groups' scales folded in."""

import torch
from torch import Tensor

from .base import FORMATS
from .weight import QuantizedWeight, Weight, replace


def folds(weight: Weight | None) -> bool:
    """Return whether the precision "a8" folds this weight's scales into its values."""
    return isinstance(weight, QuantizedWeight) and FORMATS[weight.format].folds_scales


def folded(matrix: Weight) -> Weight:
    """Return a matrix as "a8" multiplies by it. One that folds is rounded to e4m3's four significant bits."""
    if not (isinstance(matrix, QuantizedWeight) and folds(matrix)):
        return matrix
    if (whole := matrix.global_scale) is None:
        return four_significant_bits(matrix.dequantize(torch.float32))
    values = replace(matrix, global_scale=torch.ones_like(whole)).dequantize(torch.float32)
    return four_significant_bits(values) * whole.reshape(-1, 1).repeat_interleave(len(values) // whole.numel(), 0)


def four_significant_bits(values: Tensor) -> Tensor:
    """Round to nearest, with ties to even."""
    mantissa, exponent = values.frexp()
    return ((mantissa * 16).round() / 16).ldexp(exponent)
