"""Launches the three stages. The layer runs these too, and adds its schedule's tiles and its shared expert."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import Rows, activation_format
from ...formats.folding import folds
from ...problem import LoRA, Saved
from ...settings import Options
from ..backward import LowRank, Operand
from ..stages import Down, Partition, Plan, Stages, Up, partition_columns
from ..streams import on_forked_streams
from .adapters import dense_factor, shrink
from .device import Target, target_of
from .gemm import grouped_gemm, sum_slots
from .heuristics import Gemm, Tile, stage_tiles
from .plan import fill_plan
from .projection import Projection
from .quantized_rows import quantize_rows, quantize_slots, quantize_whole_rows


class Shared(NamedTuple):
    """Holds a shared expert, whose tiles join the routed experts' grids."""

    gate_up: Weight
    up: Weight | None
    down: Weight
    h: Rows  # [T, Is]
    scores: Tensor | None  # [T]
    format: str | None  # of its activations


def gather_gemm_activation(
    up: Up, tile: Tile | None = None, shared: Shared | None = None, lora: LoRA | None = None, saved: Saved | None = None
) -> None:
    gated, format = up.activation.gated, activation_format(up.options.precision, up.gate_up)
    tile = tile or next(_tiles(up))
    by_slot = format == "nvfp4" and _has_scale_by_expert(up.gate_up)
    x = quantize_slots(up.x, up.plan, _input_scale(up.gate_up)) if by_slot else _quantized(up.x, format, up.gate_up)
    projection = partial(Projection.of, gated=gated, precision=up.options.precision)
    routed, common = projection(x, up.h, up.gate_up, up.up, up.bias, interleaved=up.interleaved), None
    if shared is not None:
        alike = shared.format in ("fp8", "mxfp4") and folds(shared.gate_up) == folds(up.gate_up)
        own = x if alike else _quantized(up.x, shared.format, shared.gate_up)
        common = projection(own, shared.h, shared.gate_up, shared.up)
    if lora is not None:
        routed = routed.plus(_low_rank(Operand(up.x, up.plan.top_k), lora, up.plan, saved and saved.lora_x))
    if saved is not None:
        routed, common = routed._replace(saved=saved.preact), common and common._replace(saved=saved.shared)

    def launch(partition: Partition, target: Target, most_programs: int | None) -> None:
        grouped_gemm(
            *(routed.partition(partition), common and common.partition(partition), up.plan, tile, target),
            slots_per_row=None if by_slot else up.plan.top_k,
            scatter=False,
            activation=up.activation,
            before_bias=up.weights,
            most_programs=most_programs,
        )

    _side_by_side(launch, up.partitions, up.options, up.x.device)


def gemm_finalize(
    down: Down,
    tile: Tile | None = None,
    shared: Shared | None = None,
    lora: LoRA | None = None,
    saved: Saved | None = None,
) -> None:
    out, plan, h = down.out, down.plan, down.h
    if h.format is None:
        h = _quantized(h.data, activation_format(down.options.precision, down.down), down.down)
    tile = tile or next(_tiles(down))
    parts = out.new_empty(plan.row_of.numel(), out.shape[1])
    projection = partial(Projection.of, precision=down.options.precision)
    routed, common, scores = projection(h, Rows(parts), down.down, bias=down.bias), None, shared and shared.scores
    if lora is not None:
        routed = routed.plus(_low_rank(Operand(h.data), lora, plan, saved and saved.lora_h))
    if shared is not None:
        own = shared.h if shared.h.format else _quantized(shared.h.data, shared.format, shared.down)
        common = projection(own, Rows(out), shared.down)

    def launch(partition: Partition, target: Target, most_programs: int | None) -> None:
        grouped_gemm(
            *(routed.partition(partition), common and common.partition(partition), plan, tile, target),
            slots_per_row=None,
            scatter=True,
            after_bias=down.weights,
            most_programs=most_programs,
        )
        columns = partition_columns(partition, out.shape[1])
        sum_slots(parts, plan, out, columns, target, shared=shared is not None, shared_scores=scores)

    _side_by_side(launch, down.partitions, down.options, out.device)


def _low_rank(operand: Operand, lora: LoRA, plan: Plan, kept: Tensor | None) -> LowRank:
    a, b = (dense_factor(factor, operand.rows.dtype) for factor in (lora.a, lora.b))
    rows = shrink(operand, a, plan, lora.scale, a.dtype)
    if kept is not None:
        torch.index_select(rows, 0, plan.row_of.flatten().clamp(min=0), out=kept)
    return LowRank(rows, b)


def _input_scale(weight: Weight) -> Any:
    return getattr(weight, "input_scale", None)


def _has_scale_by_expert(weight: Weight) -> bool:
    return len(weight.shape) == 3 and _input_scale(weight) is not None and _input_scale(weight).dim() > 0


def _quantized(rows: Tensor, format: str | None, weight: Weight) -> Rows:
    """Quantize in a pass of its own. Rows whose scale is their expert's are instead rounded as they load."""
    if format == "nvfp4" and _has_scale_by_expert(weight):
        return Rows(rows, None, format, _input_scale(weight))
    if format == "fp8" and folds(weight):
        return quantize_whole_rows(rows)
    scale = _input_scale(weight) if format == "nvfp4" else None
    return Rows(rows) if format is None else quantize_rows(rows, format, scale)


def _tiles(stage: Up | Down) -> Iterator[Tile]:
    """Yield a stage's tiles, the heuristics' choice first."""
    if isinstance(stage, Up):
        like, weight, format, epilogue = stage.x, stage.gate_up, None, (stage.h.format, stage.activation.gated)
    else:
        like, weight, format, epilogue = stage.out, stage.down, stage.h.format, (None, False)
    operands = [(format or activation_format(stage.options.precision, weight), weight)]
    gemm = Gemm(operands, like.itemsize, isinstance(weight, QuantizedWeight), *epilogue, like.dtype)
    return stage_tiles(stage.plan.tile_rows, gemm, target_of(like.device).gpu, stage.options.batch_invariant)


def _side_by_side(
    launch: Callable[[Partition, Target, int | None], None],
    partitions: Sequence[Partition],
    options: Options,
    device: torch.device,
) -> None:
    """Call `launch` for each partition on a forked stream, with its part of the SMs. It must not allocate."""
    target, count = target_of(device), partitions[0][1]
    sms = min(target.sms, options.max_sms or target.sms)
    most_programs = None if (sms, count) == (target.sms, 1) else max(1, sms // count)
    if len(partitions) == 1 or device.type != "cuda":
        for partition in partitions:
            launch(partition, target, most_programs)
        return
    without_pdl = target._replace(pdl=False)  # PDL does not cross streams.
    on_forked_streams(lambda index: launch(partitions[index], without_pdl, most_programs), len(partitions), sms)


STAGES = Stages(fill_plan, gather_gemm_activation, gemm_finalize, lambda stage: list(dict.fromkeys(_tiles(stage))))
