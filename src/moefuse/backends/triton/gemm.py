"""Runs many tokens as a grouped GEMM over sorted slots, and sums each token's slots."""

import triton
import triton.language as tl
from torch import Tensor

from ...activations import Activation
from ..stages import Plan
from .activations import activate
from .device import Target, pdl_wait, store_rounded
from .heuristics import Tile, shared_tile
from .main_loops import lora_expand, main_loop
from .projection import Projection, bias_of, save, weight_row_indices, window
from .quantized_rows import store_rows

BAND = tl.constexpr(8)  # token tiles that sweep the weights together, so that both operands stay in L2


@triton.jit
def locate(program, row_tiles, column_tiles):
    program = tl.cast(program, tl.int32)  # the interpreter's loops count in Python's ints
    band = program // (BAND * column_tiles) * BAND
    height, place = tl.minimum(row_tiles - band, BAND), program % (BAND * column_tiles)
    return band + place % height, place // height


@triton.jit
def _column_tiles(p, TILE: tl.constexpr):
    return tl.cdiv((p.last - p.first) * p.halves, TILE.columns)


@triton.jit
def _project(
    p, expert, column_tile, sources, targets, row, slot, live, before_bias, after_bias,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Multiply rows `sources` of the input by one tile of an expert's weights, into rows `targets` of the output."""
    acc = main_loop(p, expert, column_tile, sources, live, TILE)
    acc = lora_expand(p, acc, expert, column_tile, row, live)
    if p.scale is not None:
        acc *= p.scale
    if before_bias is not None:
        acc *= tl.load(before_bias, live, 0.0).to(tl.float32)[:, None]
    if p.bias is not None:
        index, exists = weight_row_indices(p, column_tile, TILE.columns)
        acc += bias_of(p, expert, index, exists)[None, :]
    if after_bias is not None:
        acc *= tl.load(after_bias, live, 0.0).to(tl.float32)[:, None]
    if p.saved is not None:
        index, exists = weight_row_indices(p, column_tile, TILE.columns)
        save(p, acc, slot[:, None], index[None, :], live[:, None] & exists[None, :])
    if ACTIVATION is not None:
        acc = activate(acc, ACTIVATION, not p.split)
    first = column_tile * acc.shape[1] + p.first
    if p.out_format == "plain":
        column = first + tl.arange(0, acc.shape[1])[None, :]
        store_rounded(p.out + targets.to(tl.int64)[:, None] * p.N + column, acc, live[:, None] & (column < p.last))
    else:
        store_rows(p.out, p.out_scales, expert, targets, live, first, p.last, acc, p.N, p.out_format)


@triton.jit
def _shared_tile(program, shared, tokens, ACTIVATION: tl.constexpr, TILE: tl.constexpr):
    token_tile, column_tile = locate(program, tl.cdiv(tokens, TILE.rows), _column_tiles(shared, TILE))
    token = token_tile * TILE.rows + tl.arange(0, TILE.rows)
    expert = tl.cast(0, tl.int32)
    _project(shared, expert, column_tile, token, token, token, token, token < tokens, None, None, ACTIVATION, TILE)


@triton.jit
def _routed_tile(
    program, routed, plan, before_bias, after_bias, tiles,
    EXPERTS: tl.constexpr, SUBTILES: tl.constexpr, SLOTS_PER_ROW: tl.constexpr, SCATTER: tl.constexpr,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Compute one tile of a routed expert. Each of the plan's tiles is `SUBTILES` of the GEMM's."""
    subtile, column_tile = locate(program, tiles * SUBTILES, _column_tiles(routed, TILE))
    entry = plan.tiles + 3 * (subtile // SUBTILES)  # read before it is known to be in use, to save a trip to memory
    expert, first, end = tl.load(entry), tl.load(entry + 1) + subtile % SUBTILES * TILE.rows, tl.load(entry + 2)
    if (subtile // SUBTILES < tl.load(plan.bounds + EXPERTS + 1)) & (first < end):
        row = first + tl.arange(0, TILE.rows)
        slot = tl.load(plan.slots + row, row < end, 0)
        _project(
            routed, expert, column_tile,
            row if SLOTS_PER_ROW is None else slot // SLOTS_PER_ROW, slot if SCATTER else row, row, slot, row < end,
            None if before_bias is None else before_bias + slot, None if after_bias is None else after_bias + slot,
            ACTIVATION, TILE,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "most_tiles"])
def _gemm_kernel(
    routed, shared, plan, before_bias, after_bias, tokens, most_tiles,
    EXPERTS: tl.constexpr, SUBTILES: tl.constexpr, SLOTS_PER_ROW: tl.constexpr, SCATTER: tl.constexpr,
    SHARED: tl.constexpr, CAPPED: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
    SHARED_TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Compute the shared expert's tiles, then the plan's. Each has a program, unless the grid is `CAPPED`."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    pdl_wait(PDL)
    if SHARED:
        shared_tiles = tl.cdiv(tokens, TILE.rows) * _column_tiles(shared, TILE)
        if CAPPED:
            for turn in range(program, shared_tiles, programs):
                _shared_tile(turn, shared, tokens, ACTIVATION, SHARED_TILE)
            program = (program + programs - shared_tiles % programs) % programs
        else:
            if program < shared_tiles:
                _shared_tile(program, shared, tokens, ACTIVATION, SHARED_TILE)
                return
            program -= shared_tiles
    if CAPPED:
        tiles = tl.load(plan.bounds + EXPERTS + 1)
        for turn in range(program, tiles * SUBTILES * _column_tiles(routed, TILE), programs):
            _routed_tile(
                turn, routed, plan, before_bias, after_bias, tiles,
                EXPERTS, SUBTILES, SLOTS_PER_ROW, SCATTER, ACTIVATION, TILE,
            )  # fmt: skip
    else:
        _routed_tile(
            program, routed, plan, before_bias, after_bias, most_tiles,
            EXPERTS, SUBTILES, SLOTS_PER_ROW, SCATTER, ACTIVATION, TILE,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    parts, row_of, out, shared_scores, partition,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first, last = partition
    column_tiles = tl.cdiv(last - first, COLUMNS)
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    column = tl.program_id(0) % column_tiles * COLUMNS + first + tl.arange(0, COLUMNS)
    acc = tl.zeros((COLUMNS,), tl.float32)
    pdl_wait(PDL)
    for turn in tl.static_range(TOP_K):
        slot = token * TOP_K + turn
        mask = (column < last) & (tl.load(row_of + slot) >= 0)
        acc += tl.load(parts + slot * HIDDEN + column, mask, 0.0).to(tl.float32)
    if SHARED:
        shared = tl.load(out + token * HIDDEN + column, column < last).to(tl.float32)
        acc += shared if shared_scores is None else shared * tl.load(shared_scores + token)
    store_rounded(out + token * HIDDEN + column, acc, column < last)


def grouped_gemm(
    routed: Projection,
    shared: Projection | None,
    plan: Plan,
    tile: Tile,
    target: Target,
    *,
    slots_per_row: int | None,
    scatter: bool,
    activation: Activation | None = None,
    before_bias: Tensor | None = None,
    after_bias: Tensor | None = None,
    most_programs: int | None = None,
) -> None:
    """Project every slot that has an expert, and every token through `shared`.

    Slot s reads input row `s // slots_per_row`, or with None its sorted row. It writes row s if `scatter`,
    else its sorted row. `before_bias` and `after_bias` hold a factor for each slot.
    """
    tokens, most_tiles, subtiles = len(plan.row_of), len(plan.tiles), -(-plan.tile_rows // tile.rows)
    programs = most_tiles * subtiles * routed.column_tiles(tile.columns)
    own = tile
    if shared is not None:
        if (routed.all_fp8.value or routed.in_pairs.value) and shared.weight is not None:
            own = shared_tile(tile, shared.weight.itemsize)
        programs += triton.cdiv(tokens, tile.rows) * shared.column_tiles(tile.columns)
    if programs:
        _gemm_kernel[(min(programs, most_programs or programs),)](
            *(routed, shared, plan, before_bias, after_bias, tokens, most_tiles, plan.experts, subtiles),
            *(slots_per_row, scatter, shared is not None, most_programs is not None, activation, tile, own),
            **target.launch(tile.warps, tile.stages),
        )


def sum_slots(
    parts: Tensor,
    plan: Plan,
    out: Tensor,
    partition: range,
    target: Target,
    *,
    shared: bool,
    shared_scores: Tensor | None,
) -> None:
    """Add each token's `parts` in slot order. If `shared`, `out` holds the shared expert's output, added last."""
    (tokens, hidden), columns = out.shape, 1024
    if partition:
        _sum_kernel[(tokens * triton.cdiv(len(partition), columns),)](
            *(parts, plan.row_of, out, shared_scores, window(partition, hidden)),
            *(hidden, plan.top_k, shared, columns),
            **target.launch(warps=4),
        )
