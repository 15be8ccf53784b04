"""Runs the stages in plain torch on any device. They wait for it, and compute partitions in turn."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ... import reference
from ...formats import Weight
from ...formats.activation import (
    GROUPS,
    Rows,
    activation_format,
    fake_quantize,
    quantize_rows,
    swizzled_offsets,
    values_of,
)
from ...formats.scaled import BLOCK
from ...formats.slicing import select_rows
from ...problem import present
from ...settings import Options
from ...tensors import as_bytes
from ..stages import Down, Partition, Plan, Stages, Up, fill_plan, partition_columns


def gather_gemm_activation(up: Up, schedule: None = None) -> None:
    width, top_k = up.h.columns, up.plan.top_k
    for expert, rows, slots in _groups(up.plan, up.options):
        x, matrix = gemm_operands(Rows(up.x[slots // top_k]), up.gate_up[expert], up.options)
        for block, owned in _blocks(up.partitions, width, up.h.format):
            index = list(block)
            if up.activation.gated:
                step, offset = (2, 1) if up.interleaved else (1, width)
                index = [step * column + half for half in (0, offset) for column in block]
            preact = _linear(x, matrix, index)
            if up.weights is not None:
                preact *= up.weights.view(-1, 1)[slots]
            if up.bias is not None:
                preact += up.bias[expert, index]
            _store(up.h, expert, rows, owned, _within(up.activation(preact), block, owned))


def gemm_finalize(down: Down, schedule: None = None) -> None:
    (tokens, top_k), hidden = down.plan.row_of.shape, down.out.shape[1]
    parts = down.out.new_zeros(tokens * top_k, hidden, dtype=torch.float32)
    for expert, rows, slots in _groups(down.plan, down.options):
        h, matrix = gemm_operands(rows_at(down.h, expert, rows), down.down[expert], down.options)
        for block, owned in _blocks(down.partitions, hidden):
            part = _linear(h, matrix, list(block))
            if down.bias is not None:
                part += down.bias[expert, _slice(block)]
            if down.weights is not None:
                part *= down.weights.view(-1, 1)[slots]
            parts[slots, _slice(owned)] = _within(part, block, owned)
    for partition in down.partitions:
        columns = _slice(partition_columns(partition, hidden))
        down.out[:, columns] = sum(parts.view(tokens, top_k, hidden)[..., columns].unbind(1))


def _groups(plan: Plan, options: Options) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield runs of one expert's rows, with their slots. BLAS rounds a row according to its neighbors."""
    for expert, first, end in plan.tiles[: int(plan.bounds[-1])].tolist():
        for rows in torch.arange(first, end, device=plan.slots.device).split(1 if options.batch_invariant else end):
            yield expert, rows, plan.slots[rows].long()


def _blocks(partitions: Sequence[Partition], columns: int, format: str | None = None) -> Iterator[tuple[range, range]]:
    """Yield fixed blocks of columns and a partition's part of each. Computing whole blocks keeps cuts bitwise equal."""
    for own in filter(None, (partition_columns(partition, columns, format) for partition in partitions)):
        for first in range(own.start // BLOCK * BLOCK, own.stop, BLOCK):
            end = min(first + BLOCK, columns)
            yield range(first, end), range(max(first, own.start), min(end, own.stop))


def _slice(columns: range, per_element: int = 1) -> slice:
    return slice(columns.start // per_element, -(-columns.stop // per_element))


def _within(values: Tensor, block: range, owned: range) -> Tensor:
    return values[:, owned.start - block.start : owned.stop - block.start]


def gemm_operands(rows: Rows, matrix: Weight, options: Options) -> tuple[Tensor, Weight]:
    """Return rows and a matrix as the precision rounds them. Rows that come quantized stay as they are."""
    format = activation_format(options.precision, matrix)
    values = rows.data if rows.format is None else values_of(rows)
    if rows.format is None and format is not None:
        values = fake_quantize(values, format, matrix)
    return values, reference.gemm_weight(matrix, format) if rows.format in (None, format) else matrix


def _linear(rows: Tensor, matrix: Weight, index: list[int]) -> Tensor:
    return reference.linear(reference.in_whole_tiles(rows), select_rows(matrix, index))[: len(rows)]


def _store(h: Rows, expert: int, rows: Tensor, columns: range, values: Tensor) -> None:
    if h.format is None:
        h.data[rows, _slice(columns)] = values.to(h.data.dtype)
        return
    new = quantize_rows(values, h.format, _global_scale(h, expert))
    as_bytes(h.data)[rows, _slice(columns, h.columns // h.data.shape[1])] = as_bytes(new.data)
    as_bytes(present(h.scale)).view(-1)[_scale_offsets(h, rows, columns)] = as_bytes(present(new.scale))


def rows_at(h: Rows, expert: int, rows: Tensor) -> Rows:
    """Return some rows of one expert, with row-major scales."""
    if h.scale is None:
        return Rows(h.data[rows])
    scale = as_bytes(h.scale).view(-1)[_scale_offsets(h, rows, range(h.columns))].view(h.scale.dtype)
    return Rows(as_bytes(h.data)[rows].view(h.data.dtype), scale, h.format, _global_scale(h, expert))


def _global_scale(h: Rows, expert: int) -> Tensor | None:
    if h.global_scale is None:
        return h.data.new_ones((), dtype=torch.float32) if present(h.scale).dtype == torch.float8_e4m3fn else None
    return h.global_scale[expert] if h.global_scale.dim() else h.global_scale


def _scale_offsets(h: Rows, rows: Tensor, columns: range) -> Tensor:
    group = GROUPS[present(h.format)]
    groups = -(-h.columns // group)
    row, column = rows[:, None], torch.arange(groups, device=rows.device)[_slice(columns, group)]
    return swizzled_offsets(row, column, groups) if h.swizzled else row * groups + column


STAGES = Stages(fill_plan, gather_gemm_activation, gemm_finalize)
