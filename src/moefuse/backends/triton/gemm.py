"""The schedule for many tokens: a grouped GEMM over sorted slots, and the sum over each token's slots."""

import triton
import triton.language as tl
from torch import Tensor

from ...activations import Activation
from ..stages import Plan
from .activations import activate
from .device import Target, await_inputs, store_rounded
from .heuristics import Tile
from .multiply import plus_low_rank, product
from .projection import Projection, bias_of, rows_of, save, window
from .rows import store_rows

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
    """Rows `sources` of the input, times one tile of an expert's weights, into rows `targets` of the output."""
    total = product(p, expert, column_tile, sources, live, TILE)
    total = plus_low_rank(p, total, expert, column_tile, row, live)
    if p.scale is not None:
        total *= p.scale
    if before_bias is not None:
        total *= tl.load(before_bias, live, 0.0).to(tl.float32)[:, None]
    if p.bias is not None:
        index, exists = rows_of(p, column_tile, TILE.columns)
        total += bias_of(p, expert, index, exists)[None, :]
    if after_bias is not None:
        total *= tl.load(after_bias, live, 0.0).to(tl.float32)[:, None]
    if p.saved is not None:
        index, exists = rows_of(p, column_tile, TILE.columns)
        save(p, total, slot[:, None], index[None, :], live[:, None] & exists[None, :])
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION, not p.split)
    first = column_tile * total.shape[1] + p.first
    if p.out_format == "plain":
        column = first + tl.arange(0, total.shape[1])[None, :]
        store_rounded(p.out + targets.to(tl.int64)[:, None] * p.N + column, total, live[:, None] & (column < p.last))
    else:
        store_rows(p.out, p.out_scales, expert, targets, live, first, p.last, total, p.N, p.out_format)


@triton.jit
def _shared_tile(program, shared, tokens, ACTIVATION: tl.constexpr, TILE: tl.constexpr):
    token_tile, column_tile = locate(program, tl.cdiv(tokens, TILE.rows), _column_tiles(shared, TILE))
    token = token_tile * TILE.rows + tl.arange(0, TILE.rows)
    expert = tl.cast(0, tl.int32)
    _project(shared, expert, column_tile, token, token, token, token, token < tokens, None, None, ACTIVATION, TILE)


@triton.jit
def _routed_tile(
    program, routed, plan, before_bias, after_bias, tiles,
    EXPERTS: tl.constexpr, PIECES: tl.constexpr, SLOTS_PER_ROW: tl.constexpr, SCATTER: tl.constexpr,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each of the plan's tiles is `PIECES` of the GEMM's."""
    piece, column_tile = locate(program, tiles * PIECES, _column_tiles(routed, TILE))
    entry = plan.tiles + 3 * (piece // PIECES)  # read before it is known to be in use, to save a trip to memory
    expert, first, end = tl.load(entry), tl.load(entry + 1) + piece % PIECES * TILE.rows, tl.load(entry + 2)
    if (piece // PIECES < tl.load(plan.bounds + EXPERTS + 1)) & (first < end):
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
    EXPERTS: tl.constexpr, PIECES: tl.constexpr, SLOTS_PER_ROW: tl.constexpr, SCATTER: tl.constexpr,
    SHARED: tl.constexpr, CAPPED: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The shared expert's tiles come first, then the plan's. Each has a program, unless the grid is `CAPPED`."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    await_inputs(CHAINED)
    if SHARED:
        shared_tiles = tl.cdiv(tokens, TILE.rows) * _column_tiles(shared, TILE)
        if CAPPED:
            for turn in range(program, shared_tiles, programs):
                _shared_tile(turn, shared, tokens, ACTIVATION, TILE)
            program = (program + programs - shared_tiles % programs) % programs
        else:
            if program < shared_tiles:
                _shared_tile(program, shared, tokens, ACTIVATION, TILE)
                return
            program -= shared_tiles
    if CAPPED:
        tiles = tl.load(plan.bounds + EXPERTS + 1)
        for turn in range(program, tiles * PIECES * _column_tiles(routed, TILE), programs):
            _routed_tile(
                turn, routed, plan, before_bias, after_bias, tiles,
                EXPERTS, PIECES, SLOTS_PER_ROW, SCATTER, ACTIVATION, TILE,
            )  # fmt: skip
    else:
        _routed_tile(
            program, routed, plan, before_bias, after_bias, most_tiles,
            EXPERTS, PIECES, SLOTS_PER_ROW, SCATTER, ACTIVATION, TILE,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    parts, row_of, out, shared_scores, share,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    first, last = share
    column_tiles = tl.cdiv(last - first, COLUMNS)
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    column = tl.program_id(0) % column_tiles * COLUMNS + first + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    await_inputs(CHAINED)
    for turn in tl.static_range(TOP_K):
        slot = token * TOP_K + turn
        mask = (column < last) & (tl.load(row_of + slot) >= 0)
        total += tl.load(parts + slot * HIDDEN + column, mask, 0.0).to(tl.float32)
    if SHARED:
        shared = tl.load(out + token * HIDDEN + column, column < last).to(tl.float32)
        total += shared if shared_scores is None else shared * tl.load(shared_scores + token)
    store_rounded(out + token * HIDDEN + column, total, column < last)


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
    tokens, most_tiles, pieces = len(plan.row_of), len(plan.tiles), -(-plan.tile_rows // tile.rows)
    programs = most_tiles * pieces * routed.column_tiles(tile.columns)
    if shared is not None:
        programs += triton.cdiv(tokens, tile.rows) * shared.column_tiles(tile.columns)
    if programs:
        _gemm_kernel[(min(programs, most_programs or programs),)](
            *(routed, shared, plan, before_bias, after_bias, tokens, most_tiles, plan.experts, pieces),
            *(slots_per_row, scatter, shared is not None, most_programs is not None, activation, tile),
            **target.launch(tile.warps, tile.stages),
        )


def sum_slots(
    parts: Tensor, plan: Plan, out: Tensor, share: range, target: Target, *, shared: bool, shared_scores: Tensor | None
) -> None:
    """Add each token's `parts` in slot order. If `shared`, `out` holds the shared expert's output, added last."""
    (tokens, hidden), columns = out.shape, 1024
    if share:
        _sum_kernel[(tokens * triton.cdiv(len(share), columns),)](
            *(parts, plan.row_of, out, shared_scores, window(share, hidden)),
            *(hidden, plan.row_of.shape[1], shared, columns),
            **target.launch(warps=4),
        )
