"""Schedules for the Hopper kernels. By default a layer meets at most six over all token counts."""

from typing import NamedTuple

from ...formats import QuantizedWeight
from ...formats.base import FORMATS
from ...problem import Problem

FEW_TOKENS = 16  # up to here each block of the second kernel routes for itself, a warp a token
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
    slices: int = 2  # runs of 64 along the reduction in one stage of 16-bit weights
    packed_bytes: int = 128  # of each row in one stage of weights that are widened
    fp8_products: bool = False
    most_stages: int = 4  # fewer where they do not fit
    lead_steps: int = 4  # a block takes its next ticket this many stages before its tile's loads end
    group_tiles: int = 8  # token tiles that sweep an expert's weights together


STREAM = Schedule(few_tokens=True, streams=True)
DECODE = Schedule(few_tokens=True, packed_bytes=256, lead_steps=1)
BATCH = Schedule(warmed_mib=24, cluster=2, tile_tokens=80)
PREFILL = Schedule(consumers=2, cluster=2, tile_tokens=160, slices=1, packed_bytes=64)

# One consumer cannot widen 4-bit weights as fast as they arrive. Their stages are mostly tokens, so tiles are no wider
# than they must be.
PACKED_DECODE = Schedule(few_tokens=True, consumers=2, slices=1, most_stages=6, lead_steps=2)
PACKED_NARROW = PACKED_DECODE._replace(few_tokens=False, tile_tokens=32)
PACKED_BATCH = PACKED_NARROW._replace(tile_tokens=64)
PACKED_MEDIUM = PREFILL._replace(cluster=1, lead_steps=2)
PACKED_PREFILL = PACKED_MEDIUM._replace(cluster=2)
FP8_PRODUCTS = PREFILL._replace(warmed_mib=24, cluster=1, tile_tokens=128, fp8_products=True, lead_steps=2)
FP8_PREFILL = FP8_PRODUCTS._replace(cluster=2, group_tiles=16)  # spares L2, which is as busy as the tensor cores

# Each with the most rows of an average expert that it is the default for.
DENSE_LADDER = {BATCH: 136, PREFILL: float("inf")}
PACKED_LADDER = {PACKED_NARROW: 12, PACKED_BATCH: 40, PACKED_MEDIUM: 144, PACKED_PREFILL: float("inf")}
FP8_ROWS = 2  # up to here FP8 products gain nothing, so "auto" keeps the activations' 16 bits


def schedules(p: Problem, transposed: bool, has_fp8_products: bool) -> list[Schedule]:
    """The default, then others that are worth timing. All but `streams` and `fp8_products` give a token the same
    bits, though `few_tokens` gives other logits."""
    tokens, precision, invariant = p.x.shape[0], p.options.precision, p.options.batch_invariant
    bits, rows = _weight_bits(p), _average_rows(p)
    busy = invariant or (tokens > FEW_TOKENS and rows > FP8_ROWS)

    if has_fp8_products and (precision == "a8" or (precision == "auto" and busy)):
        found = [FP8_PREFILL, FP8_PRODUCTS] if rows > 128 and tokens > 2048 else [FP8_PRODUCTS, FP8_PREFILL]
    elif tokens <= FEW_TOKENS and p.options.partitions == 1 and not (invariant and p.routing is not None):
        found = [PACKED_DECODE, DECODE] if bits == 4 else [DECODE, PACKED_DECODE]
        if tokens == 1 and not (invariant or transposed):
            found = [STREAM, found[0]]
    else:
        found = for_many_tokens(p)
    if bits == 4:
        found = [_with_fitting_stages(p, schedule) for schedule in found]
    if p.options.partitions > 1:  # a share reads no other's weights, not even into L2
        found = [schedule._replace(cluster=1, warmed_mib=0) for schedule in found]
    if p.options.max_sms == 1:
        found = [schedule._replace(cluster=1) for schedule in found]
    return list(dict.fromkeys(found))


def for_many_tokens(p: Problem) -> list[Schedule]:
    ladder, rows = DENSE_LADDER if _weight_bits(p) == 16 else PACKED_LADDER, _average_rows(p)
    found = sorted(ladder, key=lambda schedule: rows > ladder[schedule])
    return [*found, found[0]._replace(cluster=3 - found[0].cluster)]


def _weight_bits(p: Problem) -> int:
    return min(
        8 // FORMATS[w.format].block_columns if isinstance(w, QuantizedWeight) else 16 for w in (p.gate_up, p.down)
    )


def _average_rows(p: Problem) -> float:
    shared = p.shared_width / p.width if _weight_bits(p) == 16 else 0  # in experts
    return p.x.shape[0] * (p.top_k + shared) / (p.global_experts + shared)


def _with_fitting_stages(p: Problem, schedule: Schedule) -> Schedule:
    """For 4-bit weights: half as long, if the last one would be mostly padding."""
    depths, step = (p.x.shape[1], p.x.shape[1], p.width), 2 * schedule.packed_bytes
    padding = sum(-depth % step / depth for depth in depths) / len(depths)
    if schedule.packed_bytes == 128 and not schedule.streams and padding > 0.05:
        return schedule._replace(packed_bytes=64, most_stages=8)
    return schedule


def select_warps(tokens: int, processors: int) -> int:
    """For each block of the top-k kernel, a warp a token: few tokens spread over all SMs."""
    return max(4, min(16, -(-tokens // processors)))


def few_token_splits(hidden: int, logits: int) -> int:
    """Parts of the hidden size for a few tokens' logits: enough to fill the GPU, and few, as every block sums them."""
    return max(1, min(4, 1056 // logits, hidden // 512))


def router_splits(tokens: int, hidden: int, logits: int, processors: int, invariant: bool) -> int:
    blocks = -(-tokens // ROUTER_TILE) * -(-logits // ROUTER_TILE)
    return max(1, min(INVARIANT_SPLITS if invariant else min(16, processors // blocks), hidden // 256))
