"""Encodes the four-bit float of NVFP4 and MXFP4: a sign bit and the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

import torch
from torch import Tensor

from .scaled import pack_nibbles, unpack_nibbles

LARGEST = 6.0


def encode(values: Tensor) -> Tensor:
    """Return packed codes, rounded to nearest with ties to even, and saturating."""
    size = values.abs()
    codes = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return pack_nibbles(codes.clamp(max=7) + 8 * values.signbit())


def decode(data: Tensor) -> Tensor:
    """Return float32 values. An e2m1's bits, placed lowest in a float16's exponent, mean its value over 2¹⁴."""
    bits = unpack_nibbles(data).to(torch.int16).bitwise_left_shift_(12).bitwise_right_shift_(3).bitwise_and_(~0x7000)
    return bits.view(torch.float16).float().mul_(2**14)
