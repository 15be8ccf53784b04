"""Computes wgrad, the weights' half of the backward pass: a GEMM whose K runs over an expert's slots, in order."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from ..backward import Operand
from ..stages import Plan
from .backward_heuristics import wgrad_tile
from .device import accumulator, dot, fits_tma, pdl_wait, rounded, store_rounded, target_of, tensor_map
from .gemm import locate

MOST_RAGGED_ROWS = 2**30


@triton.jit
def _load_block(
    rows, rows_map, first, end, done, row, slot, start, WIDTH: tl.constexpr, SHARING: tl.constexpr, BLOCK: tl.constexpr
):
    """Load `[block_k, BLOCK]` of an operand from column `start`, with zeros after the expert's last row."""
    if rows_map is not None:
        return load_ragged(rows_map, first, end - first, [done, start])
    else:
        column = start + tl.arange(0, BLOCK)[None, :]
        source = (row if SHARING is None else slot // SHARING).to(tl.int64)[:, None]
        mask = (row < end)[:, None]
        if WIDTH % BLOCK != 0:
            mask &= column < WIDTH
        return tl.load(rows + source * WIDTH + column, mask, 0.0)


@triton.jit
def _wgrad_kernel(
    left, left_map, right, right_map, out, out_map, factors, plan,
    N: tl.constexpr, K: tl.constexpr, LEFT_SHARING: tl.constexpr, RIGHT_SHARING: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Compute one tile of one expert's matrix. With no split-K, the result is deterministic."""
    n_tiles: tl.constexpr = (N + TILE.rows - 1) // TILE.rows
    k_tiles: tl.constexpr = (K + TILE.columns - 1) // TILE.columns
    tiles: tl.constexpr = n_tiles * k_tiles
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if (k_tiles == 1 and LEFT_SHARING is not None) or (n_tiles == 1 and RIGHT_SHARING is not None):
        experts = tl.num_programs(0) // tiles  # all take the same columns of the tokens at once, which fit L2
        expert, tile = tl.program_id(0) % experts, tl.program_id(0) // experts
    pdl_wait(PDL)
    first, end = tl.load(plan.bounds + expert), tl.load(plan.bounds + expert + 1)
    steps = tl.maximum(tl.cdiv(end - first, TILE.block_k), 1)  # an idle expert takes one step, over zeros
    tl.assume(steps > 0)
    n_tile, k_tile = locate(tile, n_tiles, k_tiles)
    n, k = n_tile * TILE.rows, k_tile * TILE.columns
    acc = accumulator(TILE.rows, TILE.columns)
    for step in range(steps):
        done = step * TILE.block_k
        row = first + done + tl.arange(0, TILE.block_k)
        slot = tl.load(plan.slots + row, row < end, 0)
        lefts = _load_block(left, left_map, first, end, done, row, slot, n, N, LEFT_SHARING, TILE.rows)
        rights = _load_block(right, right_map, first, end, done, row, slot, k, K, RIGHT_SHARING, TILE.columns)
        if factors is not None:
            factor = tl.load(factors + slot, row < end, 0.0).to(tl.float32)
            lefts = rounded(lefts.to(tl.float32) * factor[:, None], lefts.dtype)
        acc = dot(lefts.T, rights, acc)
    if out_map is not None:
        out_map.store([expert, n, k], rounded(acc, out.dtype.element_ty).reshape(1, TILE.rows, TILE.columns))
    else:
        ns, ks = n + tl.arange(0, TILE.rows)[:, None], k + tl.arange(0, TILE.columns)[None, :]
        store_rounded(out + (expert.to(tl.int64) * N + ns) * K + ks, acc, (ns < N) & (ks < K))


def grouped_wgrad(left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
    (experts, n, k), target = out.shape, target_of(out.device)
    tile = wgrad_tile(plan.rows / experts, n, k, left.rows.itemsize, out.itemsize, target.gpu)

    def ragged_map(operand: Operand, block: int):
        usable = tile.tma and operand.sharing is None and plan.rows < MOST_RAGGED_ROWS and fits_tma(operand.rows)
        return create_ragged_descriptor(operand.rows, [tile.block_k, block]) if usable else None

    out_map = tensor_map(out, (1, tile.rows, tile.columns)) if tile.tma else None
    # NVIDIA's compiler shares the stages out between loading slots and loading their rows.
    indirect = target.nvidia and any(given is not None for given in (left.sharing, right.sharing, factors))
    tiles = triton.cdiv(n, tile.rows) * triton.cdiv(k, tile.columns)
    _wgrad_kernel[(experts * tiles,)](
        *(left.rows, ragged_map(left, tile.rows), right.rows, ragged_map(right, tile.columns), out, out_map, factors),
        *(plan, n, k, left.sharing, right.sharing, tile),
        **target.launch(tile.warps, 2 * tile.stages - 1 if indirect else tile.stages),
    )
