"""Schedules for the Hopper kernels. A layer meets at most four over all token counts."""

from typing import NamedTuple

from ..problem import Problem

FEW_TOKENS = 16  # up to here each block of the second kernel routes for itself, a warp a token
BATCH_ROWS = 144  # while an average expert has no more, memory is the limit, and narrow tiles stream weights best
ROUTER_TILE = 128
INVARIANT_SPLITS = 4


class Schedule(NamedTuple):
    """The kernels' compile-time constants."""

    few_tokens: bool = False
    streams: bool = False  # the one-token kernel, which has no tiles
    warmed_mib: int = 12  # of weights, fetched into L2 while the router decides
    consumers: int = 1  # warpgroups that multiply, 128 weight rows each
    cluster: int = 1  # blocks that share their weight loads
    tile_tokens: int = 16  # the widest token tile; the device picks each tile's width, in steps of 8
    slices: int = 2  # runs of 64 along the reduction in one stage
    stages: int = 4
    lead_steps: int = 4  # a block takes its next ticket this many stages before its tile's loads end
    group_tiles: int = 8  # token tiles that sweep an expert's weights together


STREAM = Schedule(few_tokens=True, streams=True)
DECODE = Schedule(few_tokens=True, lead_steps=1)
BATCH = Schedule(warmed_mib=24, cluster=2, tile_tokens=80)
PREFILL = Schedule(consumers=2, cluster=2, tile_tokens=160, slices=1)


def schedule(p: Problem, transposed: bool) -> Schedule:
    """BATCH and PREFILL give a token the same bits, and so does DECODE, except for the router's logits."""
    tokens, invariant = p.x.shape[0], p.options.batch_invariant
    if tokens == 1 and not (invariant or transposed):
        return STREAM
    if tokens <= FEW_TOKENS and not (invariant and p.routing is not None):
        return DECODE
    shared = p.shared_width / p.width  # in experts
    return BATCH if tokens * (p.top_k + shared) <= BATCH_ROWS * (p.global_experts + shared) else PREFILL


def few_token_splits(hidden: int, logits: int) -> int:
    """Parts of the hidden size for a few tokens' logits: enough to fill the GPU, and few, as every block sums them."""
    return max(1, min(4, 1056 // logits, hidden // 512))


def router_splits(tokens: int, hidden: int, logits: int, processors: int, invariant: bool) -> int:
    blocks = -(-tokens // ROUTER_TILE) * -(-logits // ROUTER_TILE)
    return max(1, min(INVARIANT_SPLITS if invariant else min(8, processors // blocks), hidden // 256))
