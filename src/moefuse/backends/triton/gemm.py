"""The schedule for many tokens: a grouped GEMM over sorted slots, and the sum over each token's slots."""

import triton
import triton.language as tl
from torch import Tensor

from ...activations import Activation
from ...tuning.triton import Tile
from .activations import activate
from .device import accumulator, await_inputs, dot, rounded, store_rounded, target_of
from .formats import load_tile
from .plan import Choice, Plan, expert_of
from .projection import Projection, bias_of, rows_of, weight_rows

BAND = tl.constexpr(8)  # token tiles that sweep the weights together, so that both operands stay in L2


@triton.jit
def _locate(program, row_tiles, column_tiles):
    band = program // (BAND * column_tiles) * BAND
    height, place = tl.minimum(row_tiles - band, BAND), program % (BAND * column_tiles)
    return band + place % height, place // height


@triton.jit
def _dense_product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    starts, exists = weight_rows(p, expert, column_tile, TILE.columns)
    k = tl.arange(0, TILE.depth)
    rows = p.rows + sources.to(tl.int64)[:, None] * p.K + k[None, :]
    weights = starts[None, :] + k[:, None].to(tl.int64) * p.stride_k
    total = accumulator(TILE.rows, TILE.columns)
    for done in range(0, p.K, TILE.depth):
        row_mask, weight_mask = live[:, None], exists[None, :]
        if p.K % TILE.depth != 0:
            row_mask, weight_mask = row_mask & (k[None, :] < p.K - done), weight_mask & (k[:, None] < p.K - done)
        total = dot(tl.load(rows, row_mask, 0.0), tl.load(weights, weight_mask, 0.0), total)
        rows, weights = rows + TILE.depth, weights + TILE.depth * p.stride_k
    return total


@triton.jit
def _packed_product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """The weights are the left operand, which is the one that Hopper's tensor cores take from registers."""
    index, exists = rows_of(p, column_tile, TILE.columns)
    k = tl.arange(0, TILE.depth)
    rows = p.rows + sources.to(tl.int64)[None, :] * p.K + k[:, None]
    total = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.depth):
        row_mask = live[None, :]
        if p.K % TILE.depth != 0:
            row_mask &= k[:, None] < p.K - done
        if p.transposed:
            weights = load_tile(p.packed, expert, done + k, k < p.K - done, column_tile * TILE.columns, TILE.columns).T
        else:
            weights = load_tile(p.packed, expert, index, exists, done, TILE.depth)
        total = dot(rounded(weights, p.rows.dtype.element_ty), tl.load(rows, row_mask, 0.0), total)
        rows += TILE.depth
    return total.T


@triton.jit
def _project(
    p,
    expert,
    column_tile,
    sources,
    targets,
    live,
    before_bias,
    after_bias,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """Rows `sources` of the input, times one tile of an expert's weights, into rows `targets` of the output."""
    if p.weight is not None:
        total = _dense_product(p, expert, column_tile, sources, live, TILE)
    else:
        total = _packed_product(p, expert, column_tile, sources, live, TILE)

    if before_bias is not None:
        total *= tl.load(before_bias, live, 0.0).to(tl.float32)[:, None]
    if p.bias is not None:
        index, exists = rows_of(p, column_tile, TILE.columns)
        total += bias_of(p, expert, index, exists)[None, :]
    if after_bias is not None:
        total *= tl.load(after_bias, live, 0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION, not p.split)
    column = column_tile * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    store_rounded(p.out + targets.to(tl.int64)[:, None] * p.N + column, total, live[:, None] & (column < p.N))


@triton.jit(do_not_specialize=["tokens", "most_tiles"])
def _gemm_kernel(
    routed, shared, plan, before_bias, after_bias, tokens, most_tiles,
    EXPERTS: tl.constexpr, SLOTS_PER_ROW: tl.constexpr, SCATTER: tl.constexpr, SHARED: tl.constexpr,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The shared expert's tiles come first in the grid, then the plan's."""
    program, lane = tl.program_id(0), tl.arange(0, TILE.rows)
    await_inputs(CHAINED)
    if SHARED:
        token_tiles, shared_columns = tl.cdiv(tokens, TILE.rows), tl.cdiv(shared.halves * shared.N, TILE.columns)
        if program < token_tiles * shared_columns:
            token_tile, shared_column = _locate(program, token_tiles, shared_columns)
            token = token_tile * TILE.rows + lane
            only = tl.cast(0, tl.int32)
            _project(shared, only, shared_column, token, token, token < tokens, None, None, ACTIVATION, TILE)
            return
        program -= token_tiles * shared_columns

    tile, column_tile = _locate(program, most_tiles, tl.cdiv(routed.halves * routed.N, TILE.columns))
    entry = plan.tiles + 3 * tile  # read before it is known to be in use, to save a trip to memory
    expert, row, end = tl.load(entry), tl.load(entry + 1) + lane, tl.load(entry + 2)
    if tile < tl.load(plan.starts + EXPERTS + 1):
        slot = tl.load(plan.slots + row, row < end, 0)
        _project(
            routed, expert, column_tile,
            row if SLOTS_PER_ROW is None else slot // SLOTS_PER_ROW, slot if SCATTER else row, row < end,
            None if before_bias is None else before_bias + slot, None if after_bias is None else after_bias + slot,
            ACTIVATION, TILE,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    parts, choice, out, shared_scores,
    HIDDEN: tl.constexpr, SHARED: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    column_tiles: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    await_inputs(CHAINED)
    for turn in tl.static_range(choice.top_k):
        slot = token * choice.top_k + turn
        mask = (column < HIDDEN) & (expert_of(choice, slot, True) >= 0)
        total += tl.load(parts + slot * HIDDEN + column, mask, 0.0).to(tl.float32)
    if SHARED:
        shared = tl.load(out + token * HIDDEN + column, column < HIDDEN).to(tl.float32)
        total += shared if shared_scores is None else shared * tl.load(shared_scores + token)
    store_rounded(out + token * HIDDEN + column, total, column < HIDDEN)


def grouped_gemm(
    routed: Projection,
    shared: Projection | None,
    plan: Plan,
    tile: Tile,
    *,
    slots_per_row: int | None,
    scatter: bool,
    activation: Activation | None = None,
    before_bias: Tensor | None = None,
    after_bias: Tensor | None = None,
) -> None:
    """Project every slot that has an expert, and every token through `shared`.

    Slot s reads input row `s // slots_per_row`, or with None its sorted row. It writes row s if `scatter`,
    else its sorted row. `before_bias` and `after_bias` hold a factor for each slot.
    """
    tokens, most_tiles = 0 if shared is None else len(shared.rows), len(plan.tiles)
    programs = most_tiles * routed.column_tiles(tile.columns)
    if shared is not None:
        programs += triton.cdiv(tokens, tile.rows) * shared.column_tiles(tile.columns)
    _gemm_kernel[(programs,)](
        *(routed, shared, plan, before_bias, after_bias, tokens, most_tiles),
        *(len(plan.starts) - 2, slots_per_row, scatter, shared is not None, activation, tile),
        **target_of(routed.rows.device).launch(tile.warps, tile.stages),
    )


def sum_slots(parts: Tensor, choice: Choice, out: Tensor, *, shared: bool, shared_scores: Tensor | None) -> None:
    """Add each token's `parts` in slot order. If `shared`, `out` holds the shared expert's output, added last."""
    (tokens, hidden), columns = out.shape, 1024
    launch = target_of(out.device).launch(warps=4)
    grid = (tokens * triton.cdiv(hidden, columns),)
    _sum_kernel[grid](parts, choice, out, shared_scores, hidden, shared, columns, **launch)
