"""Encodes the four-bit float of NVFP4 and MXFP4: a sign bit and the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

import torch
from torch import Tensor

from .scaled import pack_nibbles, unpack_nibbles

LARGEST = 6.0


def encode(values: Tensor) -> Tensor:
    """Return packed codes, rounded to nearest with ties to even, and saturating."""
    size = values.abs()
    # The steps double at 2 and at 4, so the code is the least of three lines.
    codes = (size * 2).round_().clamp_max_(size.round().add_(2)).clamp_max_(size.div_(2).round_().add_(4).clamp_max_(7))
    return pack_nibbles(codes.add_(values.signbit(), alpha=8).nan_to_num_(0))


def decode(data: Tensor) -> Tensor:
    """Return float32 values. An e2m1's bits, placed lowest in a float16's exponent, mean its value over 2¹⁴."""
    bits = unpack_nibbles(data).to(torch.int16).bitwise_left_shift_(12).bitwise_right_shift_(3).bitwise_and_(~0x7000)
    return bits.view(torch.float16).float().mul_(2**14)
