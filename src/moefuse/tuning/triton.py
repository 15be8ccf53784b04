"""Tiles for the Triton kernels. Over all token counts, a layer meets four tiles for each GEMM and three routers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..formats import QuantizedWeight, Weight
from ..problem import Problem

INVARIANT_ROWS = 64  # the one token tile of `batch_invariant`: other heights use other MMA instructions


@dataclass(frozen=True)
class Tile:
    """One program computes `rows` tokens by `columns` weight rows, `depth` of the reduction at a time."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 4
    splits: int = 1  # of the reduction, over programs; only the router's GEMM is split


class Schedule(NamedTuple):
    router: Tile
    up: Tile
    down: Tile

    @property
    def sorts(self) -> bool:
        """Whether slots are grouped by expert. If not, each slot streams its own expert's weights."""
        return self.up.rows > 1


def schedule(problem: Problem, shared_memory: int) -> Schedule:
    p, tokens = problem, problem.x.shape[0]
    hidden, size, invariant = p.x.shape[1], p.x.itemsize, p.options.batch_invariant
    router = _router_tile(512 if invariant else tokens, hidden, p.experts)
    router = _fitted(router, max(size, 0 if p.router is None else p.router.itemsize), shared_memory)
    if not invariant and tokens == 1:
        return Schedule(router, _streaming_tile(p.gate_up), _streaming_tile(p.down))
    rows = INVARIANT_ROWS if invariant else token_tile(tokens, p.top_k, p.global_experts)
    return Schedule(router, *(gemm_tile(rows, depth, size, shared_memory, p.quantized) for depth in (hidden, p.width)))


def token_tile(tokens: int, top_k: int, experts: int) -> int:
    """Tall enough that, under real routing's skew, most experts' weights are read once."""
    average = tokens * top_k / experts
    return 16 if tokens <= 16 or average <= 4 else 64 if average <= 64 else 128


def gemm_tile(rows: int, depth: int, itemsize: int, shared_memory: int, quantized: list[QuantizedWeight]) -> Tile:
    if quantized:  # the widened weights take registers, beside the accumulator
        tile = Tile(rows, 64, 128) if rows == 16 else Tile(rows, 128, 64 if rows == 128 else 128, warps=8, stages=3)
        if any(weight.group_size % 4 and weight.group_size < weight.shape[-1] for weight in quantized):
            shared_memory //= 3  # such groups load a scale for each weight or two, and the pipeline holds those too
    elif rows == 16:
        tile = Tile(rows, 64, 256, stages=3)
    elif rows == 64:
        tile = Tile(rows, 128, 128 if depth >= 2048 else 64)
    else:  # a short reduction wants two programs on an SM, so that one multiplies while the other stores
        tile = Tile(rows, 256, 64, warps=8) if depth > 512 else Tile(rows, 128, 64, warps=8, stages=3)
    return _fitted(tile, itemsize, shared_memory)


def outer_tile(itemsize: int, shared_memory: int) -> Tile:
    """For a weight's gradient, where the reduction runs over slots."""
    return _fitted(Tile(128, 128, 32, warps=8), itemsize, shared_memory)


def _streaming_tile(weight: Weight) -> Tile:
    depth = weight.shape[2]
    if isinstance(weight, QuantizedWeight):  # 32 weights a thread: 16 bytes at four bits
        return Tile(1, 8, 512, stages=1) if depth > 256 else Tile(1, 16, 256, stages=1)
    if weight.stride(1) == 1:
        return Tile(1, 32, 128, stages=3)
    return Tile(1, 4, 1024, stages=1) if depth > 512 else Tile(1, 16, 256)


def _router_tile(tokens: int, hidden: int, experts: int) -> Tile:
    columns = max(16, 1 << (experts - 1).bit_length())
    if tokens <= 64:
        return Tile(16, 16, 256, stages=3, splits=min(8, -(-hidden // 256)))
    if tokens <= 2048:
        return Tile(64, min(columns, 64), 64, splits=min(4, -(-hidden // 256)))
    return Tile(64, min(columns, 128), 64)


def _fitted(tile: Tile, itemsize: int, shared_memory: int) -> Tile:
    """The nearest tile whose pipeline fits the device."""
    if itemsize == 4:
        tile = replace(tile, columns=min(tile.columns, 64), depth=32)
    while (tile.rows + tile.columns) * tile.depth * itemsize * tile.stages > shared_memory:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 2 else replace(tile, depth=tile.depth // 2)
    return tile
