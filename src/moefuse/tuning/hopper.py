"""Schedules for the Hopper kernels. A layer meets three over all token counts."""

from typing import NamedTuple

FEW_TOKENS = 16  # up to here each block of the experts kernel routes for itself, a warp a token
ROUTER_TILE = 128
INVARIANT_SPLITS = 4


class Schedule(NamedTuple):
    """Compile-time constants of the experts kernel."""

    few_tokens: bool
    consumers: int  # warpgroups that multiply, 128 weight rows each
    tile_tokens: int  # the widest token tile; the device picks each tile's width, in steps of 8
    slices: int  # runs of 64 along the reduction in one stage
    stages: int
    cluster: int = 1  # blocks that share their weight loads
    streams: bool = False
    stream_loads: int = 16
    most_spans: int = 2
    share_kib: int = 16384
    warmed_mib: int = 12  # of weights, fetched into L2 while the router decides
    lead_steps: int = 4  # a block takes its next ticket this many stages before its tile's loads end
    lag_waves: int = 1000  # how far a group's down tiles trail its up tiles, in waves of up tiles
    group_tiles: int = 8  # token tiles that sweep an expert's weights together


DECODE = Schedule(True, consumers=1, tile_tokens=16, slices=2, stages=4, lead_steps=1)
STREAM = DECODE._replace(streams=True)
BATCH = Schedule(False, consumers=1, tile_tokens=80, slices=2, stages=4, warmed_mib=24)
PREFILL = Schedule(False, consumers=2, tile_tokens=160, slices=1, stages=4, cluster=2)


def schedule(tokens: int, top_k: int, experts: int, invariant: bool, routes: bool, transposed: bool) -> Schedule:
    """All give a token the same bits, except that DECODE sums the router's logits in another order."""
    if not (invariant or transposed) and tokens == 1:
        return STREAM
    if tokens <= FEW_TOKENS and not (invariant and routes):
        return DECODE
    return BATCH if tokens <= 256 and tokens * top_k <= 64 * experts else PREFILL


def few_token_splits(hidden: int, logits: int) -> int:
    """Parts of the hidden size for DECODE's router: enough to fill the GPU, and few, as every block adds them up."""
    return max(1, min(4, 1056 // logits, hidden // 512))


def router_splits(tokens: int, hidden: int, logits: int, processors: int, invariant: bool) -> int:
    blocks = -(-tokens // ROUTER_TILE) * -(-logits // ROUTER_TILE)
    return max(1, min(INVARIANT_SPLITS if invariant else min(8, processors // blocks), hidden // 256))
