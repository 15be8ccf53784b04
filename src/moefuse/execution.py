"""Run a problem on real tensors. Checks, dispatch and launch sizes follow from a call's signature and are worked out
once for each, since a decode step is shorter than they are."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from . import autotuning, backends
from .backends.base import Backend, Forward
from .checks import check_problem
from .formats.weight import QuantizedWeight, layout_of
from .problem import TENSOR_FIELDS, Problem, Routed

_MOST_SIGNATURES = 4096
_ALREADY_CURRENT = nullcontext()
_prepared: dict[Hashable, Forward] = {}
autotuning.on_change(_prepared.clear)


def prepare(problem: Problem) -> Forward:
    """Check a problem whose tensors are plain and dense, and return the function that computes it."""
    signature = (
        *[
            None
            if t is None
            else layout_of(t)
            if isinstance(t, QuantizedWeight)
            else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in problem.tensors
        ],
        *problem[TENSOR_FIELDS:],
    )
    try:
        return _prepared[signature]
    except (KeyError, TypeError):  # what cannot be hashed does not pass the check
        pass
    check_problem(problem)
    if len(_prepared) >= _MOST_SIGNATURES:
        _prepared.clear()
    forward, keep = _prepare_anew(problem)
    if keep:
        _prepared[signature] = forward
    return forward


def _prepare_anew(problem: Problem) -> tuple[Forward, bool]:
    """The function, and whether it may be kept: the autotuner may still want to see such a call."""
    tokens, device = problem.x.shape[0], problem.x.device
    name = backends.dispatch(problem.options.backend, device, problem).backend
    backend = backends.load(name)
    step = backend.tokens_per_call(problem)

    def in_chunks(problem: Problem, out: Tensor, routed: Routed | None) -> None:
        for start in range(0, tokens, step):
            rows = slice(start, start + step)
            chunk = problem.for_tokens(rows)
            prepare(chunk)(chunk, out[rows], routed and Routed(*(part[rows] for part in routed)))

    if not 0 < tokens <= step:
        return in_chunks, True
    with made_current(device):
        schedule, keep = autotuning.schedule_for(autotuning.Layer(name, problem))
        forward = backend.prepare(problem, schedule)

    def on_its_device(problem: Problem, out: Tensor, routed: Routed | None) -> None:
        with made_current(device):
            forward(problem, out, routed)

    return on_its_device if device.type == "cuda" and torch.cuda.device_count() > 1 else forward, keep


def backend_for(forced: str, device: torch.device, problem: Problem | None = None) -> Backend:
    return backends.load(backends.dispatch(forced, device, problem).backend)


def made_current(device: torch.device) -> AbstractContextManager:
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _ALREADY_CURRENT
    return torch.cuda.device(device)
