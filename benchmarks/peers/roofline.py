"""The roofline is the time that a layer's memory traffic or its FLOPs take at the card's measured peak rates."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .layer import Layer
from .timing import elapsed_us


def peak_rates() -> dict[str, float]:
    """Measure the bytes, bfloat16 FLOPs and FP8 FLOPs per microsecond that the card reaches on random data."""

    def rested_us(job: Callable[[], object]) -> float:
        time.sleep(0.3)  # A hot card lowers its clock.
        return elapsed_us(job, 10)

    with torch.device("cuda"):
        a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16)
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones(())
        big = torch.randn(2**29)
        jobs: dict[str, tuple[int, Callable[[], object]]] = {
            "bytes": (big.nbytes, big.sum),
            "bf16": (2 * 8192**3, lambda: a @ b.T),
            "fp8": (2 * 8192**3, lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16)),
        }
        return {name: work / min(rested_us(job) for _ in range(4)) for name, (work, job) in jobs.items()}


def roofline_us(layer: Layer, batches: Sequence[Tensor], rates: dict[str, float]) -> float:
    """Return the roofline of one call, for the mean work of batches of one size.

    Only the experts that a batch touches are read. Training counts as three passes: forward, dgrad and wgrad.
    """
    s, tokens = layer.shape, len(batches[0])
    touched = statistics.mean(len(layer.logits(x).topk(s.top_k).indices.unique()) for x in batches)
    dense = s.experts * s.hidden + 3 * s.shared_experts * s.width * s.hidden  # These weights are always bfloat16.
    memory = (touched * layer.bytes_per_expert() + 2 * dense + 2 * batches[0].nbytes) / rates["bytes"]
    routed_rate = rates["fp8" if layer.format == "fp8" or layer.a8 else "bf16"]
    compute = 6 * tokens * s.top_k * s.width * s.hidden / routed_rate + 2 * tokens * dense / rates["bf16"]
    return (3 if layer.train else 1) * max(memory, compute)
