"""The `hopper` backend (H100, H200): its schedules and launches. By default a layer meets at most six schedules."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import torch

from ...formats import QuantizedWeight
from ...problem import Problem
from .. import triton
from ..backward import Backward
from . import FEW_TOKENS, CudaBackend, average_rows, formats, gguf, missing_nvrtc, portable, weight_bits, wgmma
from .matrices import Gemms
from .variant import Kernel, Schedule, Variant, declared

ROUTER_TILE = 128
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
W4A8_PREFILL = PACKED_PREFILL._replace(fp8_mma=True, max_stages=5, lead_steps=3)
W4A8_MEDIUM = W4A8_PREFILL._replace(cluster=1)
W4A8_BATCH = W4A8_MEDIUM._replace(tile_tokens=64, max_stages=8)

# Each schedule is the default up to so many rows of an average expert.
DENSE_LADDER = {BATCH: 136, PREFILL: float("inf")}
PACKED_LADDER = {PACKED_SMALL: 12, PACKED_BATCH: 40, PACKED_MEDIUM: 144, PACKED_PREFILL: float("inf")}
W4A8_LADDER = {W4A8_BATCH: 40, W4A8_MEDIUM: 144, W4A8_PREFILL: float("inf")}
FP8_ROWS = 2  # Up to here FP8 MMA gains nothing, so "auto" keeps the activations' 16 bits.


class HopperBackend(CudaBackend):
    target, folder, pdl = "sm_90a", "sm90", True
    logits, router_tile = LOGITS, ROUTER_TILE

    @staticmethod
    @cache
    def unavailable(device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, not on a GPU"
        if torch.version.hip is not None or torch.cuda.get_device_capability(device) != (9, 0):
            return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
        return missing_nvrtc()

    def backward(self, device: torch.device) -> Backward:
        if triton.backend.unavailable(device):
            return portable(device).backward(device)
        from .backward import HopperBackward

        return HopperBackward(self)

    def schedules(self, p: Problem) -> Sequence[Schedule]:
        """Return the default, then others worth timing.

        All but `gemv` and `fp8_mma` give a token the same bits, and all with tiled logits the same routing.
        """
        tokens, precision, invariant = p.x.shape[0], p.options.precision, p.options.batch_invariant
        bits, rows = weight_bits(p), average_rows(p, weight_bits(p))
        fp8_mma = formats.has_fp8_mma(p.gate_up, p.down) and formats.allows_fp8_mma(p)
        busy = invariant or (tokens > FEW_TOKENS and rows > FP8_ROWS)

        if fp8_mma and bits == 4:
            found = _climbed(W4A8_LADDER, rows)
        elif fp8_mma and (precision == "a8" or (precision == "auto" and busy)):
            found = [FP8_PREFILL, FP8_MMA] if rows > 128 and tokens > 2048 else [FP8_MMA, FP8_PREFILL]
        elif tokens <= FEW_TOKENS and p.options.partitions == 1:
            found = [PACKED_DECODE, DECODE] if bits == 4 else [DECODE, PACKED_DECODE]
            if tokens == 1 and not (invariant or Gemms.forward(p).transposed_mask):
                found = [GEMV, found[0]]
            if invariant and p.routing is not None:
                found = [schedule._replace(tiled_logits=True) for schedule in found]
        else:
            found = _for_many_tokens(bits, rows)
        if bits == 4:
            found += [_with_short_steps(p, schedule) for schedule in found]
        if p.options.partitions > 1:  # A partition reads no other's weights, not even into L2.
            found = [schedule._replace(cluster=1, prefetch_mib=0) for schedule in found]
        if p.options.max_sms == 1 or gguf.used_by(p):  # Only TMA can multicast.
            found = [schedule._replace(cluster=1) for schedule in found]
        return list(dict.fromkeys(found))

    def dgrad_schedule(self, p: Problem, gemms: Gemms) -> Schedule:
        bits = 4 if isinstance(gemms.weights(p)[0], QuantizedWeight) else 16
        return _for_many_tokens(bits, average_rows(p, bits))[0]

    def router_tokens(self, p: Problem) -> int:
        split = any(row is not None and row.dtype != p.x.dtype for row in (p.router, p.shared_gate))
        return 2 * ROUTER_TILE if split else ROUTER_TILE

    def logits_grid(self, p: Problem, splits: int, device_sms: int) -> tuple[int, int]:
        """Spread a short batch over idle SMs, 16 tokens at a time: a block's time goes into copies and stores."""
        (columns, fewest), sixteens = self._router_grid(p), -(-len(p.x) // 16)
        share = -(-sixteens // max(fewest, device_sms // (columns * splits)))
        return columns, -(-sixteens // share)

    def pipeline_bytes(self, schedule: Schedule) -> int:
        """Leave room, with few tokens, for the top-k's lists and for `few_logits` to finish on the same SM."""
        return (217 if schedule.few_tokens else 227) * 1024

    def tma_box_widths(self, variant: Variant) -> Sequence[int]:
        packed = min(128, variant.schedule.packed_bytes)
        layouts = [variant.layouts[tensor] for tensor in (0, 0, 1, 2, 2, 3)]
        widths = [
            16 * own.transposed_bits or (packed if own.folded or own.input_bits in (4, 8) else 128) for own in layouts
        ]
        widths = [0 if own.gathered else width for own, width in zip(layouts, widths, strict=True)]
        return () if variant.schedule.gemv else widths

    def declarations(self, variant: Variant) -> Iterable[str]:
        sizes = {"logits_shared_bytes": LOGITS.shared_bytes, "pipeline_bytes": self.pipeline_bytes(variant.schedule)}
        widths = sorted({*range(8, variant.schedule.tile_tokens + 1, 8), ROUTER_TILE})
        return *declared({**sizes, "tma": True}), *wgmma.wrappers(widths, variant.dtype)


def _for_many_tokens(bits: int, rows: float) -> list[Schedule]:
    return _climbed(DENSE_LADDER if bits == 16 else PACKED_LADDER, rows)


def _climbed(ladder: Mapping[Schedule, float], rows: float) -> list[Schedule]:
    found = sorted(ladder, key=lambda schedule: rows > ladder[schedule])
    return [*found, found[0]._replace(cluster=3 - found[0].cluster)]


def _with_short_steps(p: Problem, schedule: Schedule) -> Schedule:
    """Halve BLOCK_K of 4-bit weights, if much of their last K step is padding. That takes stages, though no MMAs."""
    sizes, step = (p.x.shape[1], p.x.shape[1], p.width), 2 * schedule.packed_bytes
    padding = sum(-k % step / k for k in sizes) / len(sizes)
    if schedule.packed_bytes == 128 and not schedule.gemv and padding > 0.05:
        return schedule._replace(packed_bytes=64, max_stages=8)
    return schedule


backend = HopperBackend()
