"""A contest sets up the contenders on one layer, and measures their time, error and memory."""

import statistics
import traceback
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from .cases import BATCH_TOKENS, DECODE_TOKENS, SHAPES
from .layer import Forward, Layer
from .results import Case, Measurement, spread
from .roofline import roofline_us
from .timing import capture, time_in_turns

Step = Callable[[Tensor], list[Tensor]]
Replay = Callable[[], list[list[Tensor]]]
EAGER_ONLY = ("liger",)  # Liger synchronizes with the host, so it cannot be captured.


def step_of(layer: Layer, forward: Forward, upstream: Tensor) -> Step:
    """Return a forward pass or a training step, whose results line up with those of `layer.reference`."""
    if not layer.train:
        return torch.no_grad()(lambda x: [forward(x)])
    leaves = layer.parameters()
    if isinstance(forward, torch.nn.Module):
        leaves = {name: getattr(forward, name) for name in leaves}

    def step(x: Tensor) -> list[Tensor]:
        x = x.detach().requires_grad_()
        dx, router, gate_up, down, *_ = torch.autograd.grad(forward(x), [x, *leaves.values()], upstream)
        return [dx, router, gate_up[layer.checked_expert], down[layer.checked_expert]]

    return step


def _run_batches(step: Step, batches: list[Tensor], flush_l2: Callable[[], object]) -> list[list[Tensor]]:
    return [(flush_l2(), step(x))[1] for x in batches]


def _worst_error(replay: Replay, truth: list[Tensor]) -> float:
    """Return the largest relative L2 error of any result on any batch, or NaN if one is NaN."""
    parts = [part for results in replay() for part in results]
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(parts, truth, strict=True)]).max())


def _last_error() -> str:
    return traceback.format_exc(-2)[-400:].strip()


class Contest:
    """A contest holds one seeded layer and each contender's forward pass on it.

    A contender that raises is recorded as failed, and the others go on.
    """

    def __init__(self, name: str, mode: str, makers: Mapping[str, Callable[[Layer], Forward]], device: str = "cuda"):
        torch.manual_seed(0)
        self.name, self.mode = name, mode
        self.layer = layer = Layer(SHAPES[name], mode, device)
        self.forwards: dict[str, Forward] = {}
        self.declined: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.retained = 0  # moefuse keeps this many bytes between calls. The peers are not charged for theirs.
        torch.nn.functional.linear(layer.router, layer.router)  # cuBLAS allocates its workspace now, at nobody's cost.
        for weight in layer.parameters().values() if layer.train else []:
            weight.requires_grad_()
        for contender, make in makers.items():
            try:
                before = torch.cuda.memory_allocated()
                self.forwards[contender] = make(layer)
                if contender == "moefuse":  # One repacked copy of quantized weights is free.
                    repacked = 0 if layer.format == "bf16" else 1.05 * layer.shape.experts * layer.bytes_per_expert()
                    self.retained = max(0, int(torch.cuda.memory_allocated() - before - repacked))
            except NotImplementedError as reason:
                self.declined[contender] = str(reason)
            except Exception:
                self.failed[contender] = _last_error()

    def measure(self, tokens: int, rates: dict[str, float], eager: bool = False) -> Case:
        """Time every contender at one number of tokens, and then check what the timed calls compute."""
        layer, decode = self.layer, tokens <= DECODE_TOKENS
        torch.manual_seed(tokens)
        batches = [layer.tokens(tokens) for _ in range(8 if decode else 4 if tokens <= BATCH_TOKENS else 1)]
        fresh, upstream = [layer.tokens(tokens) for _ in batches], torch.randn_like(batches[0])
        roofline = roofline_us(layer, fresh, rates)
        # Between two short calls, a 128 MiB read stands for the rest of a model: it flushes L2 and keeps them apart.
        flush_l2 = torch.ones(2**25, device=layer.device).sum if decode else lambda: None

        replays: dict[str, Replay] = {}
        mib, failed = {}, dict(self.failed)
        for name, forward in self.forwards.items():
            try:
                step = step_of(layer, forward, upstream)
                mib[name] = self._peak_mib(name, step, batches[0])
                calls = partial(_run_batches, step, batches, flush_l2)
                replays[name] = calls if eager or name in EAGER_ONLY else capture(calls)
            except Exception:
                failed[name] = _last_error()
        for x, new in zip(batches, fresh, strict=True):  # A graph that froze its routing now gives a wrong result.
            x.copy_(new)

        rounds = time_in_turns(replays, capture(lambda: [flush_l2() for _ in batches]) if decode else None)
        truth = [part for x in batches for part in layer.reference(x, upstream)]
        measured = {}
        for name, replay in replays.items():
            us = [time / len(batches) for time in rounds[name]]
            measured[name] = Measurement(statistics.median(us), spread(us), _worst_error(replay, truth), mib[name], us)
        return Case(self.name, self.mode, tokens, roofline, measured, self.declined, failed)

    def _peak_mib(self, name: str, step: Step, x: Tensor) -> float:
        """Warm a step up, and return the peak memory of its second call."""
        before = torch.cuda.memory_allocated()
        step(x)
        if name == "moefuse":
            self.retained += torch.cuda.memory_allocated() - before
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(x)
        return (torch.cuda.max_memory_allocated() - before + (self.retained if name == "moefuse" else 0)) / 2**20
