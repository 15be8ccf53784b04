"""The `mma` backend, for compute capability 8.0 and later: what it is built for, and its schedules."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from ...problem import Problem
from ..backward import Backward
from . import FEW_TOKENS, CudaBackend, average_rows, formats, gguf, missing_nvrtc, portable, weight_bits
from .matrices import Gemms
from .variant import Kernel, Schedule, Variant, declared

SHARED_BYTES = 99 * 1024  # A block of sm_86, sm_89 or sm_120 can have no more.
SHORTLIST_BYTES = 4096  # With few tokens the top-k's lists take their part of that.
FEW_CHOICES = 16  # With a larger top-k, a block's own plan might leave no room for two stages.
MAX_GRID_Y = 2**16 - 1
PTX_TARGETS = ("compute_80", "compute_89")

GEMV = Schedule(few_tokens=True, gemv=True)
DECODE = Schedule(few_tokens=True, k_slices=1, max_stages=8, lead_steps=2)
SMALL = DECODE._replace(few_tokens=False, consumers=2, tile_tokens=32, packed_bytes=64)
# With more tokens the accumulators would spill: before sm_90 no warp can have more than 128 registers.
LARGE = SMALL._replace(tile_tokens=64, lead_steps=3, group_tiles=16)
FP8_SMALL, FP8_LARGE = (schedule._replace(fp8_mma=True) for schedule in (SMALL, LARGE))
SMALL_ROWS = 20  # `SMALL` is the default up to so many rows of an average expert.
TRITON_ROWS = 48  # With more, Triton wins on an H100 wherever no weight is dequantized.


class Gpu(NamedTuple):
    sms: int
    l2_bytes: int

    @staticmethod
    @cache
    def of(device: torch.device) -> "Gpu":
        properties = torch.cuda.get_device_properties(device)
        return Gpu(properties.multi_processor_count, properties.L2_cache_size)


class MmaBackend(CudaBackend):
    """Runs on mma.sync. An instance builds for one target, and `architecture` gives that of a device."""

    folder, logits, router_tile = "sm80", Kernel("logits", 4 * 2 * 64 * 128), 64
    carveout = 44  # The driver raises it until a block fits. What is left of L1 keeps the lines of scales.
    capabilities = CudaBackend.capabilities._replace(precisions={"a8": ("fp8",)})

    def __init__(self, target: str) -> None:
        number = int(target.partition("_")[2].rstrip("a"))
        self.target, self.pdl, self.fp8_cores = target, number >= 90, number >= 89

    @staticmethod
    @cache
    def unavailable(device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, not on a GPU"
        if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
            return f"{torch.cuda.get_device_name(device)} is not an NVIDIA GPU of compute capability 8.0 or later"
        if reason := missing_nvrtc():
            return reason
        from .nvrtc import known_architectures

        number = _architecture_number(device)
        return None if number in known_architectures() else f"this NVRTC is too old for sm_{number}"

    def architecture(self, device: torch.device) -> "MmaBackend":
        return built_for(target_of(_architecture_number(device)))

    def backward(self, device: torch.device) -> Backward:
        return portable(device).backward(device)

    def declines(self, problem: Problem) -> str | None:
        if problem.options.precision == "a8" and not self.architecture(problem.x.device).fp8_cores:
            return "precision='a8' needs compute capability 8.9"
        return super().declines(problem)

    def slower_than_triton(self, problem: Problem) -> str | None:
        bits, invariant = weight_bits(problem), problem.options.batch_invariant
        many = average_rows(problem, bits) > TRITON_ROWS
        if bits == 16 and invariant:
            return "Triton is faster on long batches of 16-bit weights, and batch_invariant keeps to one backend"
        if bits == 16 and many:
            return f"Triton is faster on 16-bit weights, from {TRITON_ROWS} rows for an average expert"
        if many and not invariant and _may_take_fp8_mma(problem, self.architecture(problem.x.device).fp8_cores):
            return f"Triton is faster on FP8 tensor cores, from {TRITON_ROWS} rows for an average expert"
        return None

    def tokens_per_call(self, problem: Problem) -> int:
        return min(super().tokens_per_call(problem), MAX_GRID_Y * self.router_tile)

    def schedules(self, p: Problem) -> Sequence[Schedule]:
        return schedules(p, Gpu.of(p.x.device), self.architecture(p.x.device).fp8_cores)

    def pipeline_bytes(self, schedule: Schedule) -> int:
        return SHARED_BYTES - SHORTLIST_BYTES * schedule.few_tokens

    def declarations(self, variant: Variant) -> Iterable[str]:
        pipeline_bytes = self.pipeline_bytes(variant.schedule)
        return declared(
            {"logits_shared_bytes": self.logits.shared_bytes, "pipeline_bytes": pipeline_bytes, "tma": False}
        )


def target_of(number: int) -> str:
    """Return NVRTC's target for a device of architecture `number`, such as 86: its own, or `$MOEFUSE_MMA_PTX`."""
    target = os.environ.get("MOEFUSE_MMA_PTX")
    allowed = [ptx for ptx in PTX_TARGETS if int(ptx[-2:]) <= number]
    if target and target not in allowed:
        raise ValueError(f"MOEFUSE_MMA_PTX is {target!r}; on sm_{number} expected {' or '.join(allowed)}")
    return target or f"sm_{number}{'a' if number >= 90 else ''}"


def schedules(p: Problem, gpu: Gpu, fp8_cores: bool = False) -> list[Schedule]:
    """Return the default, then others worth timing.

    All but `gemv` and `fp8_mma` give a token the same bits, and all with tiled logits the same routing.
    """
    tokens, options = p.x.shape[0], p.options
    busy = not options.batch_invariant and tokens > FEW_TOKENS and average_rows(p, 8) > SMALL_ROWS
    if _may_take_fp8_mma(p, fp8_cores) and (busy or options.precision == "a8"):
        found = [FP8_LARGE, FP8_SMALL] if busy else [FP8_SMALL, FP8_LARGE]
    elif tokens <= FEW_TOKENS and p.top_k <= FEW_CHOICES and options.partitions == 1:
        best = DECODE._replace(tiled_logits=options.batch_invariant and p.routing is not None)
        found = [best, best._replace(consumers=2, packed_bytes=64)]
        if tokens == 1 and not (options.batch_invariant or Gemms.forward(p).transposed_mask):
            found = [GEMV, best]
    elif average_rows(p, weight_bits(p)) > SMALL_ROWS:
        found = [LARGE, LARGE._replace(consumers=1), SMALL]
    else:
        # Tiles of 128 weight rows keep more SMs busy. They also leave room for more stages of 16-bit weights.
        narrow = SMALL._replace(consumers=1, packed_bytes=128)
        wide_tiles = min(tokens * p.top_k, p.experts) * -(-p.gate_up.shape[1] // 256)
        gains = weight_bits(p) == 16 or 2 * wide_tiles <= min(gpu.sms, options.max_sms or gpu.sms)
        found = [narrow, SMALL, LARGE] if gains else [SMALL, narrow, LARGE]
    if gguf.used_by(p):  # Two stages of the widest blocks fit only so.
        found = list(dict.fromkeys(schedule._replace(consumers=1, packed_bytes=64) for schedule in found))
    # A partition reads no other's weights, not even into L2.
    prefetch_mib = min(DECODE.prefetch_mib, gpu.l2_bytes // 2**22) if options.partitions == 1 else 0
    return [schedule._replace(prefetch_mib=prefetch_mib) for schedule in found]


def _may_take_fp8_mma(p: Problem, fp8_cores: bool) -> bool:
    return fp8_cores and formats.has_fp8_mma(p.gate_up, p.down) and formats.allows_fp8_mma(p)


def _architecture_number(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


built_for = cache(MmaBackend)
backend = built_for("sm_80")
