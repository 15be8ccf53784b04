"""Prepares problems on real tensors. Checks, dispatch and launch sizes follow from a call's signature and are worked
out once for each, since a decode step is shorter than they are."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import autotuning, backends
from ..backends.base import Forward
from ..checks import check_problem
from ..problem import Problem, Routed, Saved
from ..tensors import made_current
from ..torch_compat import disable_autocast
from . import first_use
from .backward import recompute_saved
from .signature import Skeleton, signature_of

_MOST_SIGNATURES = 4096
_prepared: dict[Hashable, Forward] = {}
autotuning.on_change(_prepared.clear)


class Saving(NamedTuple):
    """Holds the forward pass of a call that wants gradients."""

    forward: Forward
    skeleton: Skeleton

    def __call__(self, *arguments: Any) -> None:
        self.forward(*arguments)


def prepare(problem: Problem, saving: bool = False) -> Any:
    """Check a problem whose tensors are plain and dense, and return the function that computes it.

    If `saving`, that is a `Saving`, which takes a `Saved` too and fills it.
    """
    signature = signature_of(problem), saving
    try:
        return _prepared[signature]
    except (KeyError, TypeError):  # What cannot be hashed does not pass the check.
        pass
    check_problem(problem)
    if len(_prepared) >= _MOST_SIGNATURES:
        _prepared.clear()
    forward, keep = _prepare_anew(problem, saving)
    if saving:
        forward = Saving(forward, Skeleton(problem))  # type: ignore[assignment]
    if keep:
        _prepared[signature] = forward
    return forward


def _prepare_anew(problem: Problem, saving: bool) -> tuple[Forward, bool]:
    """Return the function, and whether it may be kept: the autotuner may still want to see such a call."""
    tokens, top_k, device = problem.x.shape[0], problem.top_k, problem.x.device
    choice = backends.dispatch(problem.options.backend, device, problem)
    name, backend = choice.backend, backends.load(choice.backend)
    step = backend.tokens_per_call(problem)

    def in_chunks(problem: Problem, out: Tensor, routed: Routed | None, *saved: Saved) -> None:
        for start in range(0, tokens, step):
            rows = slice(start, start + step)
            chunk, kept = problem.for_tokens(rows), [own.for_tokens(rows, top_k) for own in saved]
            prepare(chunk, saving)(chunk, out[rows], routed and Routed(*(part[rows] for part in routed)), *kept)

    if not 0 < tokens <= step:
        return in_chunks, True
    with made_current(device):  # The autotuner's tables are of layers without adapters.
        schedule, keep = (None, True) if problem.adapted else autotuning.schedule_for(autotuning.Layer(name, problem))
        fault = first_use.fault_of(name, problem, schedule, saving) if first_use.applies(name, device) else ""
        if fault:
            backends.withdraw(name, device, fault)
            _prepared.clear()
            return _prepare_anew(problem, saving)
        backends.log_fallback(choice, problem)
        prepared, keep = backend.prepare(problem, schedule), keep and fault is not None

    def then_saving(problem: Problem, out: Tensor, routed: Routed | None, saved: Saved) -> None:
        prepared(problem, out, routed)
        with disable_autocast():
            recompute_saved(problem, routed, saved)

    forward: Forward = then_saving if saving and not backend.saves(problem) else prepared

    def on_its_device(problem: Problem, out: Tensor, routed: Routed | None, *saved: Saved) -> None:
        with made_current(device):
            forward(problem, out, routed, *saved)

    return on_its_device if device.type == "cuda" and torch.cuda.device_count() > 1 else forward, keep
