"""Chooses tiles for dgrad, wgrad and adapters."""

from dataclasses import replace

from ...formats import QuantizedWeight, Weight
from .heuristics import Gemm, Gpu, Tile, fitted, for_itemsize, stage_tile

DOWN_DGRAD = Tile(128, 128, 64, 8, 3, tma=True)  # Two programs share an SM: one multiplies while the other stores.
GATE_UP_DGRAD = Tile(128, 256, 64, 8, 4, tma=True)


def dgrad_tile(best: Tile, rows: int, weight: Weight, itemsize: int, gpu: Gpu) -> Tile:
    """Return `best` for tall tiles of 16-bit weights on a GPU that has TMA, and otherwise a forward tile."""
    packed = isinstance(weight, QuantizedWeight)
    if gpu.tma and rows == best.rows and itemsize == 2 and not packed:
        return fitted(best, itemsize, gpu.shared_memory)
    tile = stage_tile(rows, Gemm([(None, weight)], itemsize, packed), gpu)
    return replace(tile, columns=min(tile.columns, 128))


def wgrad_tile(rows: float, n: int, k: int, itemsize: int, out_itemsize: int, gpu: Gpu) -> Tile:
    """Return a tile for the gradient of `[n, k]` matrices, where an average expert has that many rows."""
    if min(n, k) <= 64:
        tile = Tile(_covering(n, 64), _covering(k, 64), 128, 4, 3)
    elif gpu.tma and itemsize == out_itemsize == 2:
        tile = Tile(128, 256, 64, 8, 4, tma=True) if rows > 1024 else Tile(128, 128, 64, 4, 3, tma=True)
    else:
        tile = Tile(128, 128, 32, 8, 3)
    return fitted(for_itemsize(tile, itemsize), itemsize, gpu.shared_memory)


def shrink_tile(rows: int, rank: int, itemsize: int, gpu: Gpu) -> Tile:
    """Return a tile for the LoRA shrink, which is bound by reading its input."""
    tile = Tile(min(rows, 64), _covering(rank, 64), 128, stages=3)
    return fitted(for_itemsize(tile, itemsize), itemsize, gpu.shared_memory)


def shrink_gemv_tile(k: int) -> Tile:
    """Return a tile for one token's shrink: a program reads one row of the weight in one trip to memory."""
    return Tile(1, 1, _covering(k, 4096), stages=1)


def copy_block(shape: tuple[int, ...], experts_innermost: bool) -> tuple[int, int, int]:
    """Return a block for copying a factor that reads and writes whole cache lines, in either order of its axes."""
    experts, columns = _covering(shape[0], 64) if experts_innermost else 1, _covering(shape[2], 64)
    return experts, _covering(shape[1], 4096 // (experts * columns)), columns


def _covering(size: int, most: int) -> int:
    return min(most, max(16, 1 << (size - 1).bit_length()))
