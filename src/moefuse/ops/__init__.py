"""Runs a problem: straight on its backend where nothing watches, and otherwise through `torch.library` operators."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_lora_types, check_out, check_problem
from ..formats.base import parts_of
from ..formats.weight import QuantizedWeight, tensors_in
from ..problem import TENSORS, Problem, Routed, RouterProblem, tensors_of
from ..torch_compat import in_dispatch_mode, in_forward_ad, in_functorch
from . import released  # noqa: F401 (it registers operators)
from .codec import encode
from .eager import EagerLayer
from .flops import count_flops
from .library import call_operator
from .prepared import prepare
from .router import route_directly, router_operator

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run_layer(problem: Problem, keep_routing: bool, out: Tensor | None = None) -> tuple[Tensor, Routed | None]:
    """Check a problem and compute it. Return the output (`out` if given) and, if asked, the router's decisions."""
    tensors = [getattr(problem, name) for name in TENSORS] if torch.compiler.is_compiling() else tensors_of(problem)
    if problem.gate_up_lora is not None or problem.down_lora is not None:
        check_lora_types(problem)
        tensors = (*tensors, *problem.factors.values())
    if is_watched(tensors if out is None else (*tensors, out)):
        decided: Routed | None
        if is_watched(tensors, grad=False):
            check_problem(problem)
            check_out(out, problem.x)
            y, decided = call_operator(problem, _may_need_gradients(tensors))
        else:
            saving = prepare(problem, True)
            check_out(out, problem.x)
            result = EagerLayer.apply(problem, *saving, keep_routing, *saving.skeleton.tensors(problem))
            y, decided = (result[0], Routed(*result[1:])) if isinstance(result, tuple) else (result, None)
        return y if out is None else out.copy_(y), decided if keep_routing else None
    forward, routed = prepare(problem), Routed.empty(problem) if keep_routing else None
    if out is not None:
        check_out(out, problem.x)
        if out.is_contiguous() and not _overlaps(out, tensors):
            forward(problem, out, routed)
            torch.autograd.graph.increment_version(out)
            return out, routed
    y = torch.empty_like(problem.x, memory_format=torch.contiguous_format)
    forward(problem, y, routed)
    return y if out is None else out.copy_(y), routed


def run_router(p: RouterProblem) -> Routed:
    """Compute a checked router problem. Where x is the logits, those returned have no columns."""
    if is_watched((p.x, p.router, p.router_bias, p.selection_bias, p.replayed_ids)):
        count_flops()
        return Routed(*router_operator(*encode(p)))
    return route_directly(p)


def is_watched(tensors: Sequence[Any], grad: bool = True) -> bool:
    """Return whether a compiler, `vmap`, a tensor subclass or, if `grad`, autograd must see this call."""
    if torch.compiler.is_compiling() or in_dispatch_mode() or in_functorch():
        return True
    if in_forward_ad():
        return True
    if not _are_plain(tensors, grad and torch.is_grad_enabled()):
        return True
    return tensors[0] is not None and getattr(tensors[0], "is_meta", True)


def _are_plain(tensors: Iterable[Any], grad: bool) -> bool:
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) in _PLAIN_TYPES:
            if tensor.layout != torch.strided or (grad and tensor.requires_grad):
                return False
        elif not (isinstance(tensor, QuantizedWeight) and _are_plain(parts_of(tensor).values(), grad)):
            return False
    return True


def _may_need_gradients(tensors: Sequence[Any]) -> bool:
    if not torch.is_grad_enabled():
        return False
    # Under `vmap`, a tensor does not show whether the one that it wraps requires a gradient.
    return any(t.requires_grad for t in tensors_in(*tensors)) or in_functorch()


def _overlaps(out: Tensor, tensors: Sequence[Any]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return any(tensor.untyped_storage().data_ptr() == storage for tensor in tensors_in(*tensors))
