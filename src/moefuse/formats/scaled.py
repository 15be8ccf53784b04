"""Defines the formats whose weights are `(code − zero) × scale × global_scale`, with those terms that each has."""

from collections.abc import Sequence
from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import as_bytes, check_part, select
from .base import Fields, Format, Packed

BLOCK = 128  # A block of this many rows and columns may share one scale.


class ScaledFormat(Format):
    """Keeps codes and scales in separate tensors. Slicing copies codes and repeats scales, so it changes no weight."""

    parts: tuple[str, ...] = ("data", "scale", "input_scale")
    scale_dtypes: tuple[torch.dtype, ...]
    fixed_group: int | None = None
    default_zero = 0
    has_coarse_scales = False  # If True, a scale may also cover a block or a whole matrix.

    def decode(self, data: Tensor) -> Tensor:
        """Return the codes' values as float32 `[N, K]`."""
        return data.float()

    def decode_scales(self, scale: Tensor) -> Tensor:
        """Return the scales as float32 factors."""
        return scale.float()

    def dequantize(self, w: Packed, dtype: torch.dtype) -> Tensor:
        rows, columns = w.shape
        scale = torch.atleast_2d(self.decode_scales(w.scale)).to(dtype).repeat_interleave(rows_per_scale(w), 0)[:rows]
        if w.global_scale is not None:
            scale = scale * w.global_scale.reshape(-1, 1).repeat_interleave(rows // w.global_scale.numel(), 0)
        values = self.decode(w.data).to(dtype)
        if "zero" in self.parts:
            values -= self.default_zero if w.zero is None else expand_groups(w.zero, w.group_size, columns)
        if columns % w.group_size:
            return values.mul_(expand_groups(scale, w.group_size, columns))
        return values.unflatten(1, (-1, w.group_size)).mul_(scale[..., None]).flatten(1)

    def check(self, w: Packed, group_size: int | None) -> int:
        check_part(f"{w.format} scale", w.scale, self.scale_dtypes, w.device)
        group_size = _group_size_of_scale(self, w, group_size or self.fixed_group)
        stack = tuple(w.shape[:-2])
        per_matrix = [stack] if w.shape[-2] % 2 else [stack, (*stack, 2)]
        if "global_scale" in self.parts:
            check_part(f"{w.format} global_scale", w.global_scale, (torch.float32,), w.device, per_matrix)
        if w.zero is not None:
            check_part("zero", w.zero, (torch.uint8,), w.device, [tuple(w.scale.shape)])
        if w.input_scale is not None:
            check_part("input_scale", w.input_scale, (torch.float32,), w.device, [*per_matrix, ()])
        return group_size

    def select_rows(self, w: Packed, rows: Sequence[int]) -> Fields:
        """If there are two global scales, each half of `rows` must come from the same half."""
        if not _has_groups(w):
            return {"data": select(w.data, -2, rows)}
        covered = rows_per_scale(w)
        scale_rows = [row // covered for row in rows]
        if all(source == scale_rows[place - place % covered] for place, source in enumerate(scale_rows)):
            scale_rows = scale_rows[::covered]  # Each new block lies within an old one.
        zero = None if w.zero is None else select(w.zero, -2, scale_rows)
        return {"data": select(w.data, -2, rows), "scale": select(w.scale, -2, scale_rows), "zero": zero}

    def select_columns(self, w: Packed, columns: range) -> Fields:
        """The columns start and end between bytes, and between groups if the format has only one group size."""
        size, first = w.group_size, columns.start
        data = select(w.data, -1, range(first // self.block_columns, columns.stop // self.block_columns))
        if not _has_groups(w):
            return {"data": data, "group_size": len(columns)}
        if first % size == 0:
            return {"data": data, **_regrouped(w, w.scale, columns[::size])}
        size = len(columns) if first // size == columns[-1] // size else gcd(size, first)
        return {"data": data, **_regrouped(w, _scale_by_row(w), columns[::size])}

    def unify(self, stacks: Sequence[Packed]) -> list[Fields]:
        columns = stacks[0].shape[-1]
        if len({(min(w.group_size, columns), w.scale.shape[1:]) for w in stacks}) == 1:
            return super().unify(stacks)
        size = gcd(*(w.group_size for w in stacks if w.group_size < columns)) or columns
        return [_regrouped(w, _scale_by_row(w), range(0, columns, size)) for w in stacks]

    def join_rows(self, first: Packed, second: Packed) -> Fields:
        columns = first.shape[-1]
        size = gcd(*(w.group_size for w in (first, second) if w.group_size < columns)) or columns
        a, b = ({"data": w.data, **_regrouped(w, _scale_by_row(w), range(0, columns, size))} for w in (first, second))
        rows = [name for name in ("data", "scale", "zero") if a[name] is not None]
        joined: Fields = {
            name: torch.cat([as_bytes(a[name]), as_bytes(b[name])], 1).view(a[name].dtype) for name in rows
        }
        if first.global_scale is not None and second.global_scale is not None:
            joined["global_scale"] = torch.stack([first.global_scale, second.global_scale], 1)
        return joined | {"group_size": size}

    def kind(self, w: Packed) -> str:
        has = [f"{w.scale.dtype} scales", *(["zero points"] if w.zero is not None else [])]
        for name, part in (("global_scale", w.global_scale), ("input_scale", w.input_scale)):
            if part is not None:
                has.append(f"a pair for {name}" if part.dim() == w.data.dim() - 1 else f"one {name}")
        return f"{w.format} with {' and '.join(has)}"

    def grouping(self, w: Packed) -> str:
        return f"{rows_per_scale(w)}x{w.group_size}{'' if w.zero is None else ' with zeros'}"


def rows_per_scale(w: Packed) -> int:
    rows = w.data.shape[-2]
    return rows if not _has_groups(w) else 1 if w.scale.shape[-2] == rows else BLOCK


def has_block_scales(w: Packed) -> bool:
    """Return whether each scale covers 128 × 128 weights."""
    return w.scale is not None and _has_groups(w) and rows_per_scale(w) == BLOCK


def has_two_global_scales(w: Packed) -> bool:
    """Return whether the first half of the rows has one global scale, and the second another."""
    return w.global_scale is not None and w.global_scale.dim() == w.data.dim() - 1


def group_maxima(matrix: Tensor, group_size: int) -> Tensor:
    """Return each group's largest magnitude, `[N, ⌈K/G⌉]`."""
    group_size = min(group_size, matrix.shape[1])
    if short := -matrix.shape[1] % group_size:
        matrix = F.pad(matrix, (0, short))
    groups = matrix.unflatten(1, (-1, group_size))
    return torch.maximum(groups.amax(2).abs(), groups.amin(2).abs())  # Two reads cost less than a matrix of magnitudes.


def divide(tensor: Tensor, divisor: float) -> Tensor:
    """Divide exactly. Given a Python number, a GPU multiplies by its reciprocal, and gets other bits than a CPU."""
    return tensor / tensor.new_full((), divisor)


def expand_groups(per_group: Tensor, group_size: int, columns: int) -> Tensor:
    """Repeat each group's value, so that the result broadcasts to `[N, K]`."""
    return per_group if per_group.shape[1] == 1 else per_group.repeat_interleave(group_size, 1)[:, :columns]


def unscale(matrix: Tensor, scale: Tensor, group_size: int) -> Tensor:
    """Divide each group by its scale, into a new tensor. A scale of zero belongs to a group of zeros, which stays."""
    scale = scale.float().masked_fill(scale == 0, 1)
    if matrix.shape[1] % group_size:
        return matrix / expand_groups(scale, group_size, matrix.shape[1])
    return (matrix.unflatten(1, (-1, group_size)) / scale[..., None]).flatten(1)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack codes from 0 to 15 in pairs. A CPU vectorizes the cast to int8 and work on whole pairs, but not strides."""
    pairs = codes.to(torch.int8, memory_format=torch.contiguous_format, copy=True).view(torch.int16)
    return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], 2).flatten(1)


def _has_groups(w: Packed) -> bool:
    """Return whether there is more than one scale for a whole matrix."""
    return w.scale.dim() == w.data.dim()


def _scale_by_row(w: Packed) -> Tensor:
    scale, covered = w.scale if _has_groups(w) else w.scale[..., None, None], rows_per_scale(w)
    return select(scale, -2, [row // covered for row in range(w.shape[-2])])


def _regrouped(w: Packed, scale: Tensor, starts: range) -> Fields:
    """Return the fields of groups that start at those columns, and each lie within an old group."""
    groups = [column // w.group_size for column in starts]
    zero = None if w.zero is None else select(w.zero, -1, groups)
    return {"scale": select(scale, -1, groups), "zero": zero, "group_size": starts.step}


def _group_size_of_scale(spec: ScaledFormat, w: Packed, group_size: int | None) -> int:
    shape, (*stack, rows, columns) = tuple(w.scale.shape), w.shape
    if spec.fixed_group and columns % spec.fixed_group:
        raise ValueError(f"data holds {columns} columns; expected a multiple of {spec.fixed_group} for {w.format}")
    blocks = (*stack, -(-rows // BLOCK), -(-columns // BLOCK))
    if spec.has_coarse_scales and shape == tuple(stack) and group_size in (None, columns):
        return columns
    if spec.has_coarse_scales and shape == blocks and group_size in (None, BLOCK):
        return BLOCK
    if shape[:-1] == (*stack, rows) and shape[-1] > 0:
        if group_size is None:
            return _inferred_group_size(columns, shape[-1])
        if shape[-1] == -(-columns // group_size):
            return group_size
    groups = "groups" if group_size is None else -(-columns // group_size)
    expected = f"[{', '.join(map(str, (*stack, rows, groups)))}]"
    if group_size is not None:
        expected += f" for {columns} columns in groups of {group_size}"
    elif spec.has_coarse_scales:
        expected += f", {list(blocks)} for blocks, or {stack} for whole matrices"
    raise ValueError(f"scale has shape {list(shape)}; expected {expected}")


def _inferred_group_size(columns: int, groups: int) -> int:
    """Infer equal groups, or a power of two with a short last one. Where both readings fit, neither is chosen."""
    least, power = -(-columns // groups), 1
    while power < least:
        power *= 2
    even, short_last = columns % groups == 0, groups > 1 and power * (groups - 1) < columns
    if even and (not short_last or power == least):
        return least
    if short_last and not even:
        return power
    doubt = f"groups of {least} or of {power}" if even else "no equal groups and no power of two"
    raise ValueError(f"scale has {groups} groups for {columns} columns, which fits {doubt}; expected a group_size")
