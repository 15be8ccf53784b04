"""CUDA C++ kernels that NVRTC builds on first use. Each architecture's module, such as sm90.py, holds a backend."""

import math
from abc import abstractmethod
from importlib.util import find_spec
from typing import Any

import torch

from ...formats import QuantizedWeight
from ...formats.base import FORMATS
from ...problem import Problem, Routed, RouterProblem
from .. import torch as reference
from .. import triton
from ..base import GGUF_FORMATS, SCALED_FORMATS, SCRATCH_BYTES, Backend, Capabilities, Forward
from ..stages import Stages
from . import formats, gguf
from .limits import unsupported
from .lora import MAX_RANK
from .matrices import Gemms
from .variant import THREADS, Architecture, Grid, Kernel, Schedule, Variant, few_token_splits, logit_count

FEW_TOKENS = 16  # Up to here each block of the second kernel routes for itself, a warp to a token.
INVARIANT_SPLITS = 4


class CudaBackend(Backend, Architecture):
    """Holds what all architectures do alike. Routing from given logits and the stages take the portable kernels."""

    logits: Kernel  # It computes the router's logits for many tokens.
    router_tile: int  # One of its blocks takes so many logits.
    carveout = 100  # This is the `experts` kernel's.
    capabilities: Capabilities = Capabilities(
        formats=SCALED_FORMATS + GGUF_FORMATS,
        functions=("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        scorings=("softmax", "sigmoid", "sqrt_softplus"),
        precisions={"a8": ("fp8", "nvfp4", "mxfp4", "int4")},
        features=("up", "replayed_ids", "bias_on", "limit_after", "gate_softcap", "up_softcap"),
    )

    @abstractmethod
    def pipeline_bytes(self, schedule: Schedule) -> int:
        """Return the dynamic shared memory of the `experts` kernel."""

    def architecture(self, device: torch.device) -> Architecture:
        """Return what the kernels are built for on a device that is available."""
        return self

    def compiler(self, device: torch.device) -> str:
        from .nvrtc import nvrtc_version

        return "NVRTC {}.{} for {}".format(*nvrtc_version(), self.architecture(device).target)

    def declines(self, problem: Problem) -> str | None:
        if problem.adapted and not find_spec("triton"):
            return "it needs Triton to lay out an adapter's factors"
        return unsupported(problem, Gemms.forward(problem))

    def tokens_per_call(self, problem: Problem) -> int:
        layouts = formats.layouts_of(Gemms.forward(problem).weights(problem), formats.allows_fp8_mma(problem))
        shrunk = 2 * 2 * MAX_RANK * problem.top_k * problem.adapted
        activations = sum(formats.activation_bytes(problem, layouts, False).values()) + shrunk
        return max(1, min(super().tokens_per_call(problem), SCRATCH_BYTES // activations))

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        from .forward import Call

        return Call(self.architecture(problem.x.device), problem, schedule or self.schedules(problem)[0])

    def saves(self, problem: Problem) -> bool:
        return not any(schedule.fp8_mma for schedule in self.schedules(problem))

    def router_tokens(self, p: Problem) -> int:
        """Return how many tokens a block of `logits` takes."""
        return self.router_tile

    def _router_grid(self, p: Problem) -> tuple[int, int]:
        return -(-logit_count(p) // self.router_tile), -(-len(p.x) // self.router_tokens(p))

    def logits_grid(self, p: Problem, splits: int, device_sms: int) -> tuple[int, int]:
        """Return the blocks of `logits` over the logits and over the tokens."""
        return self._router_grid(p)

    def logit_splits(self, p: Problem, schedule: Schedule, device_sms: int) -> int:
        if schedule.few_tokens and not schedule.tiled_logits:
            return few_token_splits(p)
        filling = min(16, device_sms // math.prod(self._router_grid(p)))
        return max(1, min(INVARIANT_SPLITS if p.options.batch_invariant else filling, p.x.shape[1] // 256))

    def launches(self, p: Problem, variant: Variant, splits: int, device_sms: int) -> dict[Kernel, Grid]:
        schedule, (tokens, hidden), logits = variant.schedule, p.x.shape, logit_count(p)
        # The GEMV's loads in flight need L1, and the kernel before it must split its SM's memory alike.
        experts = Kernel("experts", self.pipeline_bytes(schedule), self.carveout)
        last = Kernel("gemv", carveout=28) if schedule.gemv else experts
        row_bytes = formats.activation_bytes(p, variant.layouts, schedule.gemv)
        folded = variant.layouts[0].folded
        copies = (row_bytes["routed_x"] and not folded) or row_bytes["shared_x"]
        copying = -(-tokens * -(-hidden // formats.INPUT_GROUP) // 64) if copies else 0  # Blocks run `copy_tokens`.
        if variant.role.dgrad:
            found = {Kernel("adopt_plan"): (1, 1, 1, THREADS)}
        elif p.routing is None:
            found = {Kernel("clear", 0, last.carveout): (max(1, copying), 1, 1, 256)}
        elif schedule.few_tokens:
            found = {Kernel("few_logits", 0, last.carveout): (-(-logits // 8) + -(-copying // splits), splits, 1, 256)}
        else:
            found = {self.logits: (*self.logits_grid(p, splits, device_sms), splits, 256)}
        if folded:
            found[Kernel("quantize_tokens")] = min(-(-tokens // 4), 8 * device_sms), 1, 1, 128
        if not (schedule.few_tokens or variant.role.dgrad):
            warps = max(4, min(16, -(-tokens // device_sms)))  # A warp takes a token, and few spread over all SMs.
            found[Kernel("select")] = -(-tokens // warps), 1, 1, 32 * warps
            found[Kernel("sort")] = -(-tokens * p.top_k // THREADS), 1, 1, THREADS
        if folded:
            blocks = min(-(-max(hidden, 2 * p.width) // 64), -(-8 * device_sms // min(p.experts, tokens * p.top_k)))
            found[Kernel("row_gains")] = blocks, p.experts + variant.layouts[2].folded * (p.shared_width > 0), 1, 256
        return found | {last: (variant.sms // schedule.cluster * schedule.cluster, 1, 1, THREADS)}

    def route(self, problem: RouterProblem, routed: Routed) -> None:
        portable(problem.x.device).route(problem, routed)

    def stages(self, device: torch.device) -> Stages:
        return portable(device).stages(device)


def portable(device: torch.device) -> Backend:
    return reference.backend if triton.backend.unavailable(device) else triton.backend


def missing_nvrtc() -> str | None:
    """Return why NVRTC cannot build the kernels, or None."""
    try:
        from .nvrtc import nvrtc_version

        version = nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC could not be loaded: {error}"
    return None if version >= (12, 4) else f"NVRTC {version[0]}.{version[1]} is older than 12.4"


def weight_bits(p: Problem) -> int:
    """Return the bits that the schedules go by. GGUF's formats take as long to dequantize as 4-bit ones."""
    packed = [w for w in (p.gate_up, p.down) if isinstance(w, QuantizedWeight)]
    return min((4 if gguf.holds(w) else 8 // FORMATS[w.format].block_columns for w in packed), default=16)


def average_rows(p: Problem, bits: int) -> float:
    shared = p.shared_width / p.width if bits == 16 else 0  # The shared expert counts as so many.
    return p.x.shape[0] * (p.top_k + shared) / (p.global_experts + shared)
