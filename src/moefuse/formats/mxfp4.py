"""Defines MXFP4: e2m1 values, with a power of two for each 32. A scale's byte b means 2^(b − 127), and 255 is NaN."""

import torch
from torch import Tensor

from . import e2m1
from .base import register
from .scaled import ScaledFormat, group_maxima, unscale


def fit_exponents(maxima: Tensor) -> Tensor:
    """Return the bytes that put each maximum in [3.5, 7), so that saturating at 6 costs no more than rounding does."""
    exponents = (maxima.view(torch.int32) + (1 << 21)) >> 23
    return (exponents - 2).clamp(0, 252).to(torch.uint8)  # 6 × 2^125 is the most that float32 holds.


def powers_of(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


@register
class Mxfp4(ScaledFormat):
    name = "mxfp4"
    scale_dtypes = (torch.uint8,)
    block_columns = 2
    fixed_group = 32
    activation_formats = ("fp8", "mxfp4")
    folds_scales = True

    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        scale = fit_exponents(group_maxima(matrix, group_size))
        return {"data": e2m1.encode(unscale(matrix, self.decode_scales(scale), group_size)), "scale": scale}

    def decode(self, data: Tensor) -> Tensor:
        return e2m1.decode(data)

    def decode_scales(self, scale: Tensor) -> Tensor:
        return powers_of(scale)
