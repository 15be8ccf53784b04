"""Run a problem: straight on its backend where nothing watches, else through `torch.library` operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import check_lora_types, check_out, check_problem
from .execution import prepare
from .formats.weight import QuantizedWeight, Weight, parts_of, tensors_in
from .operators import call_operator, empty_routed
from .operators.route import route_directly, route_operator
from .operators.schemas import routing_fields
from .problem import Problem, Routed
from .routing import Routing
from .settings import Options
from .torch_compat import in_dispatch_mode, in_forward_ad, in_functorch

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run_layer(problem: Problem, keep_routing: bool, out: Tensor | None = None) -> tuple[Tensor, Routed | None]:
    """Check a problem and compute it: the output (`out` if given) and, if asked, the router's decisions."""
    tensors = problem.tensors
    if problem.gate_up_lora is not None or problem.down_lora is not None:
        check_lora_types(problem)
        tensors += problem.factors
    if _is_watched(tensors if out is None else (*tensors, out)):
        check_problem(problem)
        check_out(out, problem.x)
        y, decided = call_operator(problem, _may_need_gradients(tensors))
        return y if out is None else out.copy_(y), decided if keep_routing else None
    forward, routed = prepare(problem), empty_routed(problem) if keep_routing else None
    if out is not None:
        check_out(out, problem.x)
        if out.is_contiguous() and not _overlaps(out, tensors):
            forward(problem, out, routed)
            torch.autograd.graph.increment_version(out)
            return out, routed
    y = torch.empty_like(problem.x, memory_format=torch.contiguous_format)
    forward(problem, y, routed)
    return y if out is None else out.copy_(y), routed


def run_route(logits: Tensor, selection_bias: Tensor | None, routing: Routing, options: Options) -> tuple[Tensor, ...]:
    call = route_operator if _is_watched((logits, selection_bias)) else route_directly
    return call(logits, selection_bias, *routing_fields(routing), options.backend, options.batch_invariant)


def _is_watched(tensors: Sequence[Any]) -> bool:
    """Whether autograd, a compiler, `vmap` or a tensor subclass must see this call. An operator costs 14 µs or more."""
    if torch.compiler.is_compiling() or in_dispatch_mode() or in_functorch():
        return True
    if in_forward_ad():
        return True
    if not _are_plain(tensors, torch.is_grad_enabled()):
        return True
    return tensors[0] is not None and getattr(tensors[0], "is_meta", True)


def _are_plain(tensors: Sequence[Any], grad: bool) -> bool:
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) in _PLAIN_TYPES:
            if tensor.layout != torch.strided or (grad and tensor.requires_grad):
                return False
        elif not (isinstance(tensor, QuantizedWeight) and _are_plain(parts_of(tensor), grad)):
            return False
    return True


def _may_need_gradients(tensors: Sequence[Any]) -> bool:
    """Under `vmap`, a tensor does not show whether the one that it wraps requires them."""
    if not torch.is_grad_enabled():
        return False
    return any(t.requires_grad for t in tensors_in(*tensors)) or in_functorch()


def _overlaps(out: Tensor, tensors: Sequence[Weight | None]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return any(
        _overlaps(out, parts_of(t)) if isinstance(t, QuantizedWeight) else t.untyped_storage().data_ptr() == storage
        for t in tensors
        if t is not None
    )
