"""Runs one offloaded layer's routed experts, in the way that suits the call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..formats.slicing import repeat_first
from ..ops.signature import Skeleton
from ..problem import Problem, present
from ..settings import options
from ..tensors import made_current
from ..torch_compat import uncompiled
from . import waves
from .store import Store, stacks_in
from .waves import run_cached

DECODE_TOKENS = 16  # Up to here a batch never waits for the host, even if it must then run in chunks.
WAIT_SECONDS = 1e-3  # The CPU's help must save a call this much, since waiting for the ids drains the launch queue.
_rehearsing = ContextVar("rehearsing", default=False)


@contextmanager
def as_in_a_graph() -> Iterator[None]:
    """Make offloaded layers run as they will when captured, without the host's help, for a graph's warm-up."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


class OffloadedExperts:
    """Stands between a layer and `fused_experts`. `misses` is "copy", "cpu" or "auto"."""

    def __init__(self, store: Store, top_k: int, misses: str) -> None:
        self.store, self.top_k, self.device = store, top_k, store.device
        self.copied = 0.0 if misses == "cpu" else 1.0  # So much of a decoding step's misses is copied.
        self.always_cpu = misses == "cpu"

    @uncompiled
    def stand_in(self, p: Problem) -> Problem:
        """Return the problem as if all of its experts were on the device, for checks."""
        self.store.follow(stacks_in(vars(p)))
        stacks = dict(self.store.stacks)
        if torch.is_autocast_enabled(self.device.type):
            stacks |= {n: w[:1].to(p.x.dtype) for n, w in stacks.items() if isinstance(w, Tensor) and "bias" not in n}
        return p.replace(**{name: repeat_first(stack, p.experts) for name, stack in stacks.items()})

    @uncompiled
    def __call__(self, p: Problem, function: Any) -> Tensor:
        """Compute a checked problem whose stacks are on the host. `function` is its activation, if it is one."""
        if p.expert_map is not None:
            raise ValueError("expert_map was given; expected None, since the layer is offloaded")
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in p.trainable.values())
        if trains and function is not None:
            raise ValueError("an offloaded layer whose activation is a function has no gradients; expected no_grad()")
        with made_current(self.device):
            if not trains:
                return self.forward(p, function)
            skeleton = Skeleton(p)
            return _Differentiable.apply(self, p, skeleton, *skeleton.tensors(p))

    def forward(self, p: Problem, function: Any) -> Tensor:
        store, count = self.store, present(p.ids).numel()
        if not count:
            return torch.zeros_like(p.x)
        decodes = count <= DECODE_TOKENS * self.top_k
        capturing = _rehearsing.get() or (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        exact = p.options.batch_invariant or p.adapted or function is not None or capturing
        if not exact and (self.always_cpu or (decodes and self.copied < 1)):
            return self._with_cpu(p)
        if min(count, store.experts) <= store.slots:
            return self._fitting(p, function)
        if not (decodes or capturing) or not (step := store.slots // p.top_k):
            return self._fitting(p, function) if (y := waves.forward(store, p, function)) is None else y
        return torch.cat([self._fitting(p.for_tokens(slice(t, t + step)), function) for t in range(0, len(p.x), step)])

    def _fitting(self, p: Problem, function: Any) -> Tensor:
        store, ids = self.store, present(p.ids)
        store.admit(ids)
        if not p.options.batch_invariant or store.slots == store.experts:
            return run_cached(p, store.stacks, store.expert_map, function)
        # A longer batch would run in waves, so this one must round as they do.
        slots = p.replace(
            x=p.x.repeat_interleave(p.top_k, 0), weights=present(p.weights).reshape(-1, 1), ids=ids.reshape(-1, 1)
        )
        parts = run_cached(slots, store.stacks, store.expert_map, function)
        return waves.sum_rows(parts, torch.arange(len(parts), device=parts.device).view(ids.shape))

    def _with_cpu(self, p: Problem) -> Tensor:
        """Let the device multiply what it has or is sent, while the CPU multiplies the rest."""
        store = self.store
        x, weights, ids = (present(tensor).cpu() for tensor in (p.x, p.weights, p.ids))
        directory = store.directory(ids.flatten().tolist())
        sent = directory.admit(directory.misses[: round(self.copied * len(directory.misses))])
        left = directory.misses[len(sent) :]
        store.copy(sent)
        directory.write()
        y = run_cached(p, store.stacks, store.expert_map, None)
        if not left:
            return y
        # The cache learns behind the device's work: it fills its empty slots, or else takes one expert a call.
        store.copy(directory.admit(left[: directory.empty_slots() or int(not sent)]))
        directory.write()
        own = torch.full((store.experts,), -1, device="cpu").index_put_(
            (chosen := torch.tensor(left, device="cpu"),), chosen
        )
        with options(backend="auto" if self.device.type == "cuda" else p.options.backend):
            rest = run_cached(p.replace(x=x, weights=weights, ids=ids), stacks_in(vars(p)), own, None)
        return y + rest.to(y, non_blocking=True)

    @torch.no_grad()
    def measure(self, p: Problem) -> float:
        """Time a copy against the CPU's kernels, and return the part of the misses that should be copied."""
        timed = []
        for expert in range(min(4, p.experts)):
            start = time.perf_counter()
            self.store.copy([(expert, 0)])
            torch.cuda.synchronize(self.device)
            middle = time.perf_counter()
            with options(backend="auto", precision="auto"):
                run_cached(p, stacks_in(vars(p)), torch.tensor([expert], device="cpu"), None)
            timed.append((middle - start, time.perf_counter() - middle))
        copy, cpu = map(min, zip(*timed, strict=True))
        misses = self.top_k * (1 - self.store.slots / self.store.experts)
        return cpu / (copy + cpu) if misses * copy * copy / (copy + cpu) > WAIT_SECONDS else 1.0


class _Differentiable(torch.autograd.Function):
    """Saves only the inputs, since the cache will hold other experts by the time of the backward pass."""

    @staticmethod
    def forward(ctx: Any, layer: OffloadedExperts, p: Problem, skeleton: Skeleton, *tensors: Tensor) -> Tensor:
        ctx.store, ctx.skeleton = layer.store, skeleton
        ctx.autocast = p.x.device.type, p.x.dtype, torch.is_autocast_enabled(p.x.device.type)
        ctx.save_for_backward(*tensors)
        return layer.forward(p, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Any:  # type: ignore[override]
        skeleton, p = ctx.skeleton, ctx.skeleton.problem(ctx.saved_tensors)
        needed = zip(skeleton.paths, skeleton.trainable, ctx.needs_input_grad[3:], strict=True)
        wanted = [path for path, trainable, needs in needed if trainable and needs]
        if not len(p.x):
            grads = {path: torch.zeros_like(p.trainable[path]) for path in wanted}
        else:
            with made_current(p.x.device), torch.autocast(*ctx.autocast):
                grads = waves.backward(ctx.store, p, grad_y, wanted)
        return None, None, None, *map(grads.get, skeleton.paths)
