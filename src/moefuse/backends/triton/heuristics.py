"""Chooses the forward tiles. Over all token counts, a layer meets four tiles for each GEMM and three routers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...formats import QuantizedWeight, Weight
from ...formats.activation import ACTIVATION_FORMATS, GROUPS
from ...formats.scaled import BLOCK
from ...problem import Problem, RouterProblem, present
from ..stages import INVARIANT_ROWS, token_tile

FP8_ROWS = 2  # Up to so many rows of an average expert FP8 tensor cores gain nothing, so "auto" keeps 16 bits.
_OTHER_HEIGHTS = {16: (32, 64), 64: (32, 128), 128: (64,)}


@dataclass(frozen=True)
class Tile:
    """Gives a program `rows` tokens by `columns` weight rows. Tuning caches know these fields by their order."""

    rows: int
    columns: int
    block_k: int
    warps: int = 4
    stages: int = 4
    split_k: int = 1  # Only the router's GEMM is split over programs.
    tma: bool = False  # The backward pass then loads by TMA the operands that are not gathered, if their layout allows.


class Schedule(NamedTuple):
    up: Tile
    down: Tile
    fp8_mma: bool = False  # The precision "auto" then means "a8".

    @property
    def sorts(self) -> bool:
        """Return whether slots are grouped by expert. If not, each slot is a GEMV of its own."""
        return self.up.rows > 1


class Gpu(NamedTuple):
    shared_memory: int  # bytes for one program
    fp8: str  # the e4m3 that its tensor cores take: "fn", AMD's "fnuz", or "none"
    tma: bool = False
    fp4: tuple[str, ...] = ()  # the four-bit formats that its tensor cores take
    ptx: bool = False  # Kernels take the paths that are made for NVIDIA's instructions, which the interpreter imitates.
    mma_sync: bool = False  # Its tensor cores read both operands from registers, which leaves fewer to the accumulator.


class Gemm(NamedTuple):
    """Describes what one launch multiplies."""

    operands: list[tuple[str | None, Weight]]  # the rows' format and the weight: routed, then any shared expert's
    itemsize: int  # of plain rows
    dequantizes: bool  # whether to leave registers for dequantized weights
    out_format: str | None = None
    gated: bool = False
    dtype: torch.dtype | None = None  # It is that of plain rows, if the weights are not transposed.

    def in_pairs(self, gpu: Gpu) -> bool:
        """Return whether all quantized weights take the dequantization that needs the fewest registers."""
        packed = [weight for _, weight in self.operands if isinstance(weight, QuantizedWeight)]
        return gpu.ptx and bool(packed) and not self.scales_rows and all(in_pairs(w, self.dtype) for w in packed)

    @property
    def least_columns(self) -> int:
        """Return the width at which a program holds a whole group of the output's scales."""
        return GROUPS.get(self.out_format or "", 16) * (2 if self.gated else 1)

    @property
    def scales_rows(self) -> bool:
        return any(format for format, _ in self.operands)

    def operand_size(self, gpu: Gpu) -> int:
        """Return the bytes of the widest operand that reaches the tensor cores."""
        fp8_size = 2 if gpu.fp8 == "none" else 1
        return max(
            fp8_size if all_fp8(*pair) else 2 if all_fp4(*pair) else 4 if pair[0] else self.itemsize
            for pair in self.operands
        )


def all_fp8(format: str | None, weight: Weight) -> bool:
    """Return whether the rows and the weight are FP8, and no group of the rows spans two of the weight's."""
    if not (format == "fp8" and isinstance(weight, QuantizedWeight) and weight.format == "fp8"):
        return False
    return weight.group_size % BLOCK == 0 or weight.group_size >= weight.shape[-1]


def all_fp4(format: str | None, weight: Weight) -> bool:
    return format in ACTIVATION_FORMATS["a4"] and isinstance(weight, QuantizedWeight) and weight.format == format


def in_pairs(weight: Weight, dtype: torch.dtype | None) -> bool:
    """Return whether `load_pairs` can read a weight for rows of that dtype. Its scales must be exact in bfloat16."""
    if not isinstance(weight, QuantizedWeight) or dtype != torch.bfloat16:
        return False
    exact = weight.format in ("nvfp4", "mxfp4") or (weight.format == "int4" and weight.scale.dtype == dtype)
    *outer, inner = weight.data.stride()
    in_words = inner == 1 and not any(size % 4 for size in (*outer, weight.data.shape[-1], weight.data.data_ptr()))
    return exact and in_words and weight.group_size % 2 == 0


def schedules(problem: Problem, gpu: Gpu) -> Iterator[Schedule]:
    """Yield the heuristics' choice, then its neighbors. Some may come twice. Tuning caches may name any of them."""
    p, tokens, options, gemms = problem, problem.x.shape[0], problem.options, _gemms_of(problem)
    whole_gpu = options.partitions == 1 and options.max_sms is None
    if tokens == 1 and whole_gpu and not (options.batch_invariant or gemms[0].scales_rows):
        tiles = (_gemv_tile(p.gate_up), _gemv_tile(p.down))
        for n, k in ((1, 1), (2, 1), (0.5, 1), (2, 0.5), (0.5, 2)):
            first, second = (replace(t, columns=int(t.columns * n), block_k=int(t.block_k * k)) for t in tiles)
            yield Schedule(first, second)
        yield Schedule(stage_tile(16, gemms[0], gpu), stage_tile(16, gemms[1], gpu))
        return
    rows = token_tile(tokens, p.top_k, p.global_experts)
    short = tokens * p.top_k <= 16 * p.global_experts and not options.batch_invariant
    if gains_from_fp8(p, gpu):
        up, down = _gemms_of(in_fp8(p))
        for height in (rows, *_OTHER_HEIGHTS[rows]):
            yield Schedule(_special_tile(height, up, gpu), _special_tile(height, down, gpu), fp8_mma=True)
    elif rows == 64 and short and gemms[0].in_pairs(gpu):
        yield Schedule(_special_tile(32, gemms[0], gpu), _special_tile(32, gemms[1], gpu))
    yield from map(Schedule, *(stage_tiles(rows, gemm, gpu, options.batch_invariant) for gemm in gemms))


def gains_from_fp8(p: Problem, gpu: Gpu) -> bool:
    """Return whether the precision "auto" takes FP8 tensor cores."""
    if p.options.precision != "auto" or p.options.batch_invariant or p.adapted or gpu.fp8 == "none":
        return False
    busy = p.x.shape[0] > 16 and p.x.shape[0] * p.top_k > FP8_ROWS * p.global_experts
    return busy and p.x.itemsize == 2 and all_fp8("fp8", p.gate_up) and all_fp8("fp8", p.down)


def in_fp8(p: Problem) -> Problem:
    return p.replace(options=p.options._replace(precision="a8"))


def stage_tiles(rows: int, gemm: Gemm, gpu: Gpu, batch_invariant: bool) -> Iterator[Tile]:
    """Yield the heuristics' choice and its neighbors for one GEMM whose `token_tile` is `rows`."""
    tile = stage_tile(INVARIANT_ROWS if batch_invariant else rows, gemm, gpu)
    if batch_invariant:  # only the pipeline's length leaves every instruction as it is
        for stages in (tile.stages, tile.stages - 1, tile.stages + 1):
            longer = replace(tile, stages=max(stages, 2))
            yield longer if fitted(longer, gemm.operand_size(gpu), _pipeline_bytes(gemm, gpu)) == longer else tile
        return
    for tile_of in (_special_tile, stage_tile):
        yield from (tile_of(height, gemm, gpu) for height in (rows, *_OTHER_HEIGHTS[rows]))
    for factors in ((0.5, 1, 1), (2, 1, 1), (1, 0.5, 1.5), (1, 2, 0.75), (2, 0.5, 1)):
        yield _varied(tile, gemm, gpu, *factors)


def stage_tile(rows: int, gemm: Gemm, gpu: Gpu) -> Tile:
    """Return one GEMM's tile, at most `rows` tall."""
    size, k = gemm.operand_size(gpu), gemm.operands[0][1].shape[-1]
    if size == 1:
        tile = Tile(rows, 64 if rows == 16 else 128, BLOCK, warps=8 if rows == 128 else 4)
    elif size == 2 and all_fp4(*gemm.operands[0]):  # FP4 tensor cores take 128 weight rows
        tile = Tile(rows, 128, 128 if gemm.operands[0][0] in gpu.fp4 else 64, warps=8 if rows == 128 else 4, stages=3)
    elif gemm.scales_rows:
        tile = Tile(min(rows, 64), 64, 64, stages=3)
    elif gemm.dequantizes:  # the dequantized weights take registers, beside the accumulator
        tile = Tile(rows, 64, 128) if rows == 16 else Tile(rows, 128, 64 if rows == 128 else 128, warps=8, stages=3)
    elif rows == 16:
        tile = Tile(rows, 64, 256, stages=3)
    elif rows <= 64:
        tile = Tile(rows, 128, 128 if k >= 2048 else 64)
    else:  # a short K wants two programs on an SM, so that one multiplies while the other stores
        tile = Tile(rows, 256, 64, warps=8) if k > 512 else Tile(rows, 128, 64, warps=8, stages=3)
    tile = for_itemsize(tile, size)
    if tile.columns < gemm.least_columns:
        tile = Tile(min(rows, 64), gemm.least_columns, min(tile.block_k, BLOCK // size), warps=8)
    return fitted(tile, size, _pipeline_bytes(gemm, gpu))


def _special_tile(rows: int, gemm: Gemm, gpu: Gpu) -> Tile:
    """Return `stage_tile`, or a better one for the two loops that leave more registers to the accumulator."""
    quantized = gemm._replace(operands=[pair for pair in gemm.operands if isinstance(pair[1], QuantizedWeight)])
    if gemm.in_pairs(gpu):  # Several programs share an SM, so that one dequantizes while another multiplies.
        tile = Tile(rows, 64 if rows <= 32 else 128, 64 if rows == 128 else 128, stages=3 if rows == 64 else 4)
        return fitted(replace(tile, warps=8) if gpu.mma_sync and rows > 32 else tile, 2, _pipeline_bytes(gemm, gpu))
    if not all_fp8(*gemm.operands[0]) or quantized.operand_size(gpu) > 1:
        return stage_tile(rows, gemm, gpu)
    if gpu.mma_sync:
        return stage_tile(rows, quantized, gpu)
    wide = gemm.least_columns > 128
    if rows < 64 or (rows == 128 and (wide or gemm.operands[0][1].shape[-1] > 512)):
        tile = Tile(rows, 256, BLOCK, warps=8)
    else:
        tile = Tile(rows, 256, BLOCK, stages=2) if wide else Tile(rows, 128, BLOCK, stages=3)
    return fitted(tile, 1, gpu.shared_memory - 4096)  # The rows' scales take the rest.


def shared_tile(tile: Tile, itemsize: int) -> Tile:
    """Return the tile of a dense shared expert beside FP8 operands or `in_pairs` weights.

    Its stages have about the bytes of theirs. Larger ones would leave room for fewer programs on an SM.
    """
    return replace(tile, block_k=max(16, tile.block_k // itemsize))


def router_tile(problem: Problem | RouterProblem, gpu: Gpu) -> Tile:
    tokens, hidden = problem.x.shape
    columns = max(16, 1 << (problem.experts - 1).bit_length())
    if problem.options.batch_invariant or 64 < tokens <= 2048:
        tile = Tile(64, min(columns, 64), 64, split_k=min(4, -(-hidden // 256)))
    elif tokens <= 64:
        tile = Tile(16, 16, 256, stages=3, split_k=min(8, -(-hidden // 256)))
    else:
        tile = Tile(64, min(columns, 128), 64)
    size = max(problem.x.itemsize, present(problem.router).itemsize)
    return fitted(for_itemsize(tile, size), size, gpu.shared_memory)


def _gemms_of(p: Problem) -> tuple[Gemm, Gemm]:
    experts = [(p.gate_up, p.down)]
    if p.shared_down is not None:
        experts.append((present(p.shared_gate_up), p.shared_down))
    formats = p.activation_formats[: len(experts)]
    ups, downs = (list(zip(formats, weights, strict=True)) for weights in zip(*experts, strict=True))
    size, dequantizes = p.x.itemsize, bool(p.quantized)
    up = Gemm(ups, size, dequantizes, formats[0], p.activation.gated, p.x.dtype)
    return up, Gemm(downs, size, dequantizes, dtype=p.x.dtype)


def _varied(tile: Tile, gemm: Gemm, gpu: Gpu, columns: float, block_k: float, stages: float) -> Tile:
    """Scale a tile by these factors, as far as registers and shared memory allow."""
    accumulators = 2**14 if gemm.scales_rows else 2**15
    width = max(min(int(tile.columns * columns), 256, accumulators // tile.rows), gemm.least_columns)
    step = max(32, min(int(tile.block_k * block_k), BLOCK if gemm.scales_rows else 256))
    warps = 8 if 2 * tile.rows * width >= accumulators else tile.warps
    changed = Tile(tile.rows, width, step, warps, max(2, round(tile.stages * stages)))
    return fitted(changed, gemm.operand_size(gpu), _pipeline_bytes(gemm, gpu))


def _pipeline_bytes(gemm: Gemm, gpu: Gpu) -> int:
    """Return the shared memory for operands. Odd groups load a scale for each weight or two, which takes room."""
    weights = (weight for _, weight in gemm.operands if isinstance(weight, QuantizedWeight))
    return gpu.shared_memory // (3 if any(w.group_size % 4 and w.group_size < w.shape[-1] for w in weights) else 1)


def _gemv_tile(weight: Weight) -> Tile:
    k = weight.shape[2]
    if isinstance(weight, QuantizedWeight):  # 32 weights a thread: 16 bytes at four bits
        return Tile(1, 8, 512, stages=1) if k > 256 else Tile(1, 16, 256, stages=1)
    if weight.stride(1) == 1:
        return Tile(1, 32, 128, stages=3)
    return Tile(1, 4, 1024, stages=1) if k > 512 else Tile(1, 16, 256)


def for_itemsize(tile: Tile, itemsize: int) -> Tile:
    return replace(tile, columns=min(tile.columns, 64), block_k=32) if itemsize == 4 else tile


def fitted(tile: Tile, itemsize: int, shared_memory: int) -> Tile:
    """Return the nearest tile whose pipeline fits the device."""
    while (tile.rows + tile.columns) * tile.block_k * itemsize * tile.stages > shared_memory:
        if tile.stages == 1:
            break
        shorter = tile.stages > 2 or tile.block_k == 16
        tile = replace(tile, stages=tile.stages - 1) if shorter else replace(tile, block_k=tile.block_k // 2)
    return tile
