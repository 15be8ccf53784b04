"""Defines GGUF's MXFP4: the values of `mxfp4`, in blocks of an exponent byte and 32 codes. No exponent means NaN."""

import torch
from torch import Tensor

from .base import register
from .blocks import BlockFormat, Field
from .mxfp4 import fit_exponents


class _Exponent(Field):
    """Holds a byte b that makes `d` 2^(b − 128), since the levels are twice e2m1's values."""

    def unpack(self, data: Tensor) -> Tensor:
        return _halved_powers(data)

    def pack(self, values: Tensor) -> Tensor:
        return (values.frexp().exponent + 127).to(torch.uint8)


def _halved_powers(exponents: Tensor) -> Tensor:
    bits = exponents.int()
    return torch.where(bits < 2, (bits + 1) << 21, (bits - 1) << 23).view(torch.float32)


@register
class GgufMxfp4(BlockFormat):
    name = "gguf_mxfp4"
    layout = (_Exponent("d", 1, bits=8), Field("codes", 32, bits=4, run=16))
    levels = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

    def fit(self, groups: Tensor) -> dict[str, Tensor]:
        return {"d": _halved_powers(fit_exponents(groups.abs().amax(2)))}
