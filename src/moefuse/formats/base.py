"""What a format offers, and the steps that formats share. A matrix is `[N, K]`, in groups of G along K."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # rows and columns of a block that shares one scale


class Format(ABC):
    """A weight is `(value − zero) × (scale × global_scale)`, with those of the four that its format has."""

    data_dtype: torch.dtype
    scale_dtypes: tuple[torch.dtype, ...]
    per_byte = 1
    fixed_group: int | None = None
    default_zero: int | None = None  # None if there are no zero points
    has_global_scale = False
    has_coarse_scales = False  # one for a block or a whole matrix, as well as one for a row's group

    @abstractmethod
    def quantize(self, matrix: Tensor, group_size: int | None, source: torch.dtype) -> dict[str, Tensor]:
        """The tensors of a `QuantizedWeight`, for a float32 matrix that was widened from `source`."""

    def default_group(self, columns: int) -> int | None:
        """The group size that `quantize` takes if it is given none."""
        return self.fixed_group

    def values(self, data: Tensor) -> Tensor:
        """float32 `[N, K]`."""
        return data.float()

    def scales(self, scale: Tensor) -> Tensor:
        """As float32 factors."""
        return scale.float()


def group_maxima(matrix: Tensor, group_size: int) -> Tensor:
    """Each group's largest magnitude, `[N, ⌈K/G⌉]`."""
    group_size = min(group_size, matrix.shape[1])
    return F.pad(matrix.abs(), (0, -matrix.shape[1] % group_size)).unflatten(1, (-1, group_size)).amax(2)


def over(tensor: Tensor, divisor: float) -> Tensor:
    """A true division. Given a Python number, a GPU multiplies by its reciprocal, and gets other bits than a CPU."""
    return tensor / tensor.new_full((), divisor)


def spread(per_group: Tensor, group_size: int, columns: int) -> Tensor:
    """Something that broadcasts to `[N, K]`, from a value for each group."""
    return per_group if per_group.shape[1] == 1 else per_group.repeat_interleave(group_size, 1)[:, :columns]


def divided(matrix: Tensor, scale: Tensor, group_size: int) -> Tensor:
    """A scale of zero belongs to a group of zeros, which stays as it is."""
    return matrix / spread(scale.float().masked_fill(scale == 0, 1), group_size, matrix.shape[1])


def as_bytes(tensor: Tensor) -> Tensor:
    """uint8 if its elements are single bytes, since not every device can index or join float8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def pack_nibbles(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], 2).flatten(1)
