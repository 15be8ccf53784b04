"""Tiles for the Triton kernels of the backward pass and of adapters."""

from dataclasses import asdict, dataclass

from ...formats import QuantizedWeight, Weight
from .heuristics import Gemm, Gpu, Tile, fitted, narrowed, stage_tile


@dataclass(frozen=True)
class BackwardTile(Tile):
    tma: bool = False  # for the operands that are not gathered, where their layout allows
    sweep: int = 1  # tiles for a program. Over rows by slot, more than 1 means as many programs as run at once.


def down_tile(rows: int, weight: Weight, itemsize: int, gpu: Gpu) -> BackwardTile:
    """Its epilogue is long, so two programs share an SM: one multiplies while the other stores."""
    return _transposed_tile(BackwardTile(128, 128, 64, 8, 3, tma=True), rows, weight, itemsize, gpu)


def gate_up_tile(rows: int, weight: Weight, itemsize: int, gpu: Gpu) -> BackwardTile:
    return _transposed_tile(BackwardTile(128, 256, 64, 8, 4, tma=True), rows, weight, itemsize, gpu)


def outer_tile(rows: float, n: int, k: int, itemsize: int, out_itemsize: int, gpu: Gpu) -> BackwardTile:
    """For the gradient of `[n, k]` matrices, where an average expert has that many rows."""
    if min(n, k) <= 64:
        tile = BackwardTile(_covering(n, 64), _covering(k, 64), 128, 4, 3)
    elif gpu.tma and itemsize == out_itemsize == 2:
        tile = BackwardTile(128, 256, 64, 8, 4, tma=True) if rows > 1024 else BackwardTile(128, 128, 64, 4, 3, tma=True)
    else:
        tile = BackwardTile(128, 128, 32, 8, 3)
    return fitted(narrowed(tile, itemsize), itemsize, gpu.shared_memory)


def narrow_tile(rows: int, rank: int, itemsize: int, gpu: Gpu) -> Tile:
    """For weights of `rank` rows. It only streams its input."""
    return fitted(
        narrowed(Tile(min(rows, 64), _covering(rank, 64), 128, stages=3), itemsize), itemsize, gpu.shared_memory
    )


def narrow_streaming_tile(depth: int) -> Tile:
    """For one token: a program for each row of the weight, which it reads in one trip to memory."""
    return Tile(1, 1, _covering(depth, 4096), stages=1)


def copy_block(shape: tuple[int, ...], experts_innermost: bool) -> tuple[int, int, int]:
    """For a dense copy of an adapter's factor: it reads and writes whole lines, in whichever order the factor lies."""
    experts, columns = _covering(shape[0], 64) if experts_innermost else 1, _covering(shape[2], 64)
    return experts, _covering(shape[1], 4096 // (experts * columns)), columns


def _transposed_tile(best: BackwardTile, rows: int, weight: Weight, itemsize: int, gpu: Gpu) -> BackwardTile:
    """`best` is for tall tiles of 16-bit weights, on GPUs that have TMA."""
    packed = isinstance(weight, QuantizedWeight)
    if gpu.tma and rows == best.rows and itemsize == 2 and not packed:
        return fitted(best, itemsize, gpu.shared_memory)
    tile = asdict(stage_tile(rows, Gemm([(None, weight)], itemsize, packed), gpu))
    return BackwardTile(**{**tile, "columns": min(tile["columns"], 128)})


def _covering(size: int, most: int) -> int:
    return min(most, max(16, 1 << (size - 1).bit_length()))
