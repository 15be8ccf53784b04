"""Define the interface of a quantization scheme, and the steps that schemes share."""

import warnings
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.scaled import BLOCK, unpack_nibbles
from ..matrix_parts import StoredMatrix
from .patterns import Expressions, Wildcards
from .section import Section

Size = tuple[int, ...]  # a logical [N, K] or [E, N, K]


class Scheme(ABC):
    """A scheme is asked only about quantized matrices, so it may lack what other parts of a model use."""

    exclusion_keys: tuple[str, ...] = ("modules_to_not_convert",)
    reads_transposed = False  # matrices of a family that stores them [in, out]
    always_out_in = False  # it stores them [out, in] even then

    def __init__(self, section: Section) -> None:
        self.section = section

    def of(self, module: str) -> "Scheme":
        """Return the scheme that stores this module, where a checkpoint mixes several."""
        return self

    def exclusion(self, module: str) -> str | None:
        """Return the config's entry that leaves this module unquantized, if there is one."""
        for key, entries in self._exclusions.items():
            if (entry := entries.find(module)) is not None:
                return f"{entry!r} in {self.section.path}.{key}"
        return None

    def matcher(self, key: str, entries: list[str]) -> Wildcards | Expressions:
        """Read the list under a key in this scheme's syntax."""
        return Wildcards(entries)

    @cached_property
    def _exclusions(self) -> dict[str, Wildcards | Expressions]:
        return {key: self.matcher(key, self.section.names(key)) for key in self.exclusion_keys if key in self.section}

    @abstractmethod
    def size(self, stored: StoredMatrix, dims: int) -> Size:
        """Return the logical size that the matrix's tensors imply, for a config that gives none."""

    @abstractmethod
    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        """Read the matrix. The result may share the stored tensors' storage."""


def fp8_in_blocks(data: Tensor, scale: Tensor, block: tuple[int, int], input_scale: Tensor | None) -> QuantizedWeight:
    """Make a block-scaled FP8 weight. Blocks of another size than the format's become groups of a row."""
    scale = scale if block == (BLOCK, BLOCK) else by_row(scale, block[0], data.shape[-2])
    return QuantizedWeight("fp8", data, scale.float(), group_size=block[1], input_scale=input_scale)


def block_grid(size: Size, block: tuple[int, int]) -> Size:
    """Count the blocks that cover a matrix. Those at its edges may be short."""
    return (*size[:-2], -(-size[-2] // block[0]), -(-size[-1] // block[1]))


def by_row(scale: Tensor, block_rows: int, rows: int) -> Tensor:
    if block_rows == 1:
        return scale
    return scale.index_select(-2, torch.arange(rows, device=scale.device) // min(block_rows, rows))


def bytes_of(words: Tensor) -> Tensor:
    """View int32 `[..., W]` as uint8 `[..., 4W]`, lowest byte first."""
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def fields_of(words: Tensor, bits: int) -> Tensor:
    """Unpack int32 `[..., W]` to a uint8 for each field of 4 or 8 bits, lowest first."""
    packed = bytes_of(words)
    return packed if bits == 8 else unpack_nibbles(packed.flatten(0, -2)).view(*words.shape[:-1], -1)


def to_int8(codes: Tensor) -> Tensor:
    """Convert uint8 codes that are offset by 128 to int8."""
    return (codes ^ 128).view(torch.int8)


def check_g_idx(stored: StoredMatrix, part: str, size: Size, group_size: int) -> None:
    """Raise unless each column's group is the one that its position gives."""
    groups = stored.read(part, size[-1:], (torch.int32, torch.int64))
    if (groups != torch.arange(size[-1], device=groups.device) // group_size).any():
        raise ValueError(
            f"{stored.name(part)} reorders the columns (activation ordering); "
            f"expected column k in group k // {group_size}"
        )


def int4(
    stored: StoredMatrix,
    data: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    group_size: int,
    input_scale: Tensor | None = None,
) -> QuantizedWeight:
    """Make an int4 weight, whose scales have 16 bits. Float32 scales are rounded, if float16 has the range."""
    if scale.dtype == torch.float32:
        error = (scale.half() - scale).abs().max()
        if not error <= scale.abs().max() * 2**-10:
            raise ValueError(
                f"{stored.module} has float32 scales beyond float16's range; expected 16-bit ones for int4"
            )
        if error > 0:
            warnings.warn("the checkpoint's float32 scales are rounded to float16, as int4 needs", stacklevel=1)
        scale = scale.half()
    return QuantizedWeight("int4", data, scale, zero=zero, group_size=group_size, input_scale=input_scale)
