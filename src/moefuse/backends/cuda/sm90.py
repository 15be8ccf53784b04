"""The `hopper` backend (H100, H200): its schedules and launches. By default a layer meets at most six schedules."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch

from ...formats import QuantizedWeight
from ...formats.base import FORMATS
from ...problem import Problem
from .. import triton
from ..backward import Backward
from ..base import Capabilities
from . import CudaBackend, formats, portable, wgmma
from .matrices import Gemms
from .variant import THREADS, Grid, Kernel, Schedule, Variant, declared, few_token_splits, logit_count

FEW_TOKENS = 16  # Up to here each block of the second kernel routes for itself, a warp to a token.
ROUTER_TILE = 128
INVARIANT_SPLITS = 4
LOGITS = Kernel("logits", 6 * 2 * ROUTER_TILE * 128)

GEMV = Schedule(few_tokens=True, gemv=True)
DECODE = Schedule(few_tokens=True, packed_bytes=256, lead_steps=1)
BATCH = Schedule(prefetch_mib=24, cluster=2, tile_tokens=80)
PREFILL = Schedule(consumers=2, cluster=2, tile_tokens=160, k_slices=1, packed_bytes=64)

# One consumer cannot dequantize 4-bit weights as fast as they arrive. Their stages are mostly tokens, so tiles are no
# wider than they must be.
PACKED_DECODE = Schedule(few_tokens=True, consumers=2, k_slices=1, max_stages=6, lead_steps=2)
PACKED_SMALL = PACKED_DECODE._replace(few_tokens=False, tile_tokens=32)
PACKED_BATCH = PACKED_SMALL._replace(tile_tokens=64)
PACKED_MEDIUM = PREFILL._replace(cluster=1, lead_steps=2)
PACKED_PREFILL = PACKED_MEDIUM._replace(cluster=2)
FP8_MMA = PREFILL._replace(prefetch_mib=24, cluster=1, tile_tokens=128, fp8_mma=True, lead_steps=2)
FP8_PREFILL = FP8_MMA._replace(cluster=2, group_tiles=16)  # Multicast spares L2, which is as busy as the MMAs.

# Each schedule is the default up to so many rows of an average expert.
DENSE_LADDER = {BATCH: 136, PREFILL: float("inf")}
PACKED_LADDER = {PACKED_SMALL: 12, PACKED_BATCH: 40, PACKED_MEDIUM: 144, PACKED_PREFILL: float("inf")}
FP8_ROWS = 2  # Up to here FP8 MMA gains nothing, so "auto" keeps the activations' 16 bits.


class HopperBackend(CudaBackend):
    target, folder, pdl = "sm_90a", "sm90", True
    capabilities = Capabilities(
        formats=("fp8", "int8", "nvfp4", "mxfp4", "int4"),
        functions=("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        scorings=("softmax", "sigmoid", "sqrt_softplus"),
        precisions={"a8": ("fp8",)},
    )

    @staticmethod
    @cache
    def unavailable(device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, not on a GPU"
        if torch.version.hip is not None or torch.cuda.get_device_capability(device) != (9, 0):
            return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
        try:
            from .nvrtc import nvrtc_version

            version = nvrtc_version()
        except (ImportError, RuntimeError, OSError) as error:
            return f"NVRTC could not be loaded: {error}"
        return None if version >= (12, 4) else f"NVRTC {version[0]}.{version[1]} is older than 12.4"

    def backward(self, device: torch.device) -> Backward:
        if triton.backend.unavailable(device):
            return portable(device).backward(device)
        from .backward import HopperBackward

        return HopperBackward(self)

    def schedules(self, p: Problem) -> Sequence[Schedule]:
        """Return the default, then others worth timing.

        All but `gemv` and `fp8_mma` give a token the same bits, though `few_tokens` gives other logits.
        """
        tokens, precision, invariant = p.x.shape[0], p.options.precision, p.options.batch_invariant
        bits, rows = _weight_bits(p), _average_rows(p, _weight_bits(p))
        fp8_mma = formats.has_fp8_mma(p.gate_up, p.down) and formats.allows_fp8_mma(p)
        busy = invariant or (tokens > FEW_TOKENS and rows > FP8_ROWS)

        if fp8_mma and (precision == "a8" or (precision == "auto" and busy)):
            found = [FP8_PREFILL, FP8_MMA] if rows > 128 and tokens > 2048 else [FP8_MMA, FP8_PREFILL]
        elif tokens <= FEW_TOKENS and p.options.partitions == 1 and not (invariant and p.routing is not None):
            found = [PACKED_DECODE, DECODE] if bits == 4 else [DECODE, PACKED_DECODE]
            if tokens == 1 and not (invariant or Gemms.forward(p).transposed_mask):
                found = [GEMV, found[0]]
        else:
            found = _for_many_tokens(bits, rows)
        if bits == 4:
            found = [_with_fitting_stages(p, schedule) for schedule in found]
        if p.options.partitions > 1:  # A partition reads no other's weights, not even into L2.
            found = [schedule._replace(cluster=1, prefetch_mib=0) for schedule in found]
        if p.options.max_sms == 1:
            found = [schedule._replace(cluster=1) for schedule in found]
        return list(dict.fromkeys(found))

    def dgrad_schedule(self, p: Problem) -> Schedule:
        return _for_many_tokens(16, _average_rows(p, 16))[0]

    def logit_splits(self, p: Problem, schedule: Schedule, device_sms: int) -> int:
        if schedule.few_tokens:
            return few_token_splits(p)
        filling = min(16, device_sms // (-(-len(p.x) // ROUTER_TILE) * -(-logit_count(p) // ROUTER_TILE)))
        return max(1, min(INVARIANT_SPLITS if p.options.batch_invariant else filling, p.x.shape[1] // 256))

    def launches(self, p: Problem, variant: Variant, splits: int, device_sms: int) -> dict[Kernel, Grid]:
        schedule, (tokens, hidden), logits = variant.schedule, p.x.shape, logit_count(p)
        # The GEMV's loads in flight need L1, and the kernel before it must split its SM's memory alike.
        last = Kernel("gemv", carveout=28) if schedule.gemv else Kernel("experts", _pipeline_bytes(schedule))
        row_bytes = formats.activation_bytes(p, variant.layouts, schedule.gemv)
        copies = row_bytes["routed_x"] or row_bytes["shared_x"]
        copying = -(-tokens * -(-hidden // formats.INPUT_GROUP) // 64) if copies else 0  # Blocks run `copy_tokens`.
        if variant.role.dgrad:
            found = {Kernel("adopt_plan"): (1, 1, 1, THREADS)}
        elif p.routing is None:
            found = {Kernel("clear", 0, last.carveout): (max(1, copying), 1, 1, 256)}
        elif schedule.few_tokens:
            found = {Kernel("few_logits", 0, last.carveout): (-(-logits // 8) + -(-copying // splits), splits, 1, 256)}
        else:
            found = {LOGITS: (-(-logits // ROUTER_TILE), -(-tokens // ROUTER_TILE), splits, 256)}
        if not (schedule.few_tokens or variant.role.dgrad):
            warps = max(4, min(16, -(-tokens // device_sms)))  # A warp takes a token, and few spread over all SMs.
            found[Kernel("select")] = -(-tokens // warps), 1, 1, 32 * warps
            found[Kernel("sort")] = -(-tokens * p.top_k // THREADS), 1, 1, THREADS
        return found | {last: (variant.sms // schedule.cluster * schedule.cluster, 1, 1, THREADS)}

    def tma_box_widths(self, variant: Variant) -> Sequence[int]:
        packed = min(128, variant.schedule.packed_bytes)
        widths = [packed if variant.layouts[tensor].input_bits in (4, 8) else 128 for tensor in (0, 0, 1, 2, 2, 3)]
        return () if variant.schedule.gemv else widths

    def declarations(self, variant: Variant) -> Iterable[str]:
        sizes = {"logits_shared_bytes": LOGITS.shared_bytes, "pipeline_bytes": _pipeline_bytes(variant.schedule)}
        widths = sorted({*range(8, variant.schedule.tile_tokens + 1, 8), ROUTER_TILE})
        return *declared(sizes), *wgmma.wrappers(widths, variant.dtype)


def _for_many_tokens(bits: int, rows: float) -> list[Schedule]:
    ladder = DENSE_LADDER if bits == 16 else PACKED_LADDER
    found = sorted(ladder, key=lambda schedule: rows > ladder[schedule])
    return [*found, found[0]._replace(cluster=3 - found[0].cluster)]


def _weight_bits(p: Problem) -> int:
    return min(
        8 // FORMATS[w.format].block_columns if isinstance(w, QuantizedWeight) else 16 for w in (p.gate_up, p.down)
    )


def _average_rows(p: Problem, bits: int) -> float:
    shared = p.shared_width / p.width if bits == 16 else 0  # The shared expert counts as so many.
    return p.x.shape[0] * (p.top_k + shared) / (p.global_experts + shared)


def _with_fitting_stages(p: Problem, schedule: Schedule) -> Schedule:
    """Halve BLOCK_K of 4-bit weights, if the last K step would be mostly padding."""
    sizes, step = (p.x.shape[1], p.x.shape[1], p.width), 2 * schedule.packed_bytes
    padding = sum(-k % step / k for k in sizes) / len(sizes)
    if schedule.packed_bytes == 128 and not schedule.gemv and padding > 0.05:
        return schedule._replace(packed_bytes=64, max_stages=8)
    return schedule


def _pipeline_bytes(schedule: Schedule) -> int:
    """Leave room, with few tokens, for the top-k's lists and for `few_logits` to finish on the same SM."""
    return (217 if schedule.few_tokens else 227) * 1024


backend = HopperBackend()
