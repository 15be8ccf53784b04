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
from .gradients import save_again
from .problem import TENSOR_FIELDS, LoRA, Problem, Routed, Saved, present
from .torch_compat import disable_autocast

_MOST_SIGNATURES = 4096
_ALREADY_CURRENT = nullcontext()
_prepared: dict[Hashable, Forward] = {}
autotuning.on_change(_prepared.clear)


def prepare(problem: Problem, saving: bool = False) -> Forward:
    """Check a problem whose tensors are plain and dense, and return the function that computes it.

    If `saving`, that takes a `Saved` too, and fills it.
    """
    signature = (
        *[
            None
            if t is None
            else layout_of(t)
            if isinstance(t, QuantizedWeight)
            else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in problem.tensors
        ],
        problem[TENSOR_FIELDS:-2],  # all but the adapters
        saving,
    )
    if problem.gate_up_lora is not None or problem.down_lora is not None:
        signature += (_adapter_layout(problem.gate_up_lora), _adapter_layout(problem.down_lora))
    try:
        return _prepared[signature]
    except (KeyError, TypeError):  # what cannot be hashed does not pass the check
        pass
    check_problem(problem)
    if len(_prepared) >= _MOST_SIGNATURES:
        _prepared.clear()
    forward, keep = _prepare_anew(problem, saving)
    if keep:
        _prepared[signature] = forward
    return forward


def _adapter_layout(lora: LoRA | None) -> Hashable:
    if lora is None:
        return None
    return lora.scale, *[None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in lora[:2]]


def _prepare_anew(problem: Problem, saving: bool) -> tuple[Forward, bool]:
    """The function, and whether it may be kept: the autotuner may still want to see such a call."""
    tokens, top_k, device = problem.x.shape[0], problem.top_k, problem.x.device
    name = backends.dispatch(problem.options.backend, device, problem).backend
    backend = present(backends.load(name).for_adapters()) if problem.adapted else backends.load(name)
    step = backend.tokens_per_call(problem)

    def in_chunks(problem: Problem, out: Tensor, routed: Routed | None, *saved: Saved) -> None:
        for start in range(0, tokens, step):
            rows = slice(start, start + step)
            chunk, kept = problem.for_tokens(rows), [own.for_tokens(rows, top_k) for own in saved]
            prepare(chunk, saving)(chunk, out[rows], routed and Routed(*(part[rows] for part in routed)), *kept)

    if not 0 < tokens <= step:
        return in_chunks, True
    with made_current(device):  # the autotuner's tables are of layers without adapters
        schedule, keep = (None, True) if problem.adapted else autotuning.schedule_for(autotuning.Layer(name, problem))
        prepared = backend.prepare(problem, schedule)

    def then_saving(problem: Problem, out: Tensor, routed: Routed | None, saved: Saved) -> None:
        prepared(problem, out, routed)
        with disable_autocast():
            save_again(problem, routed, saved, backend.backward(device))

    forward: Forward = then_saving if saving and not backend.saves(problem) else prepared

    def on_its_device(problem: Problem, out: Tensor, routed: Routed | None, *saved: Saved) -> None:
        with made_current(device):
            forward(problem, out, routed, *saved)

    return on_its_device if device.type == "cuda" and torch.cuda.device_count() > 1 else forward, keep


def backend_for(forced: str, device: torch.device, problem: Problem | None = None) -> Backend:
    return backends.load(backends.dispatch(forced, device, problem).backend)


def made_current(device: torch.device) -> AbstractContextManager:
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _ALREADY_CURRENT
    return torch.cuda.device(device)
