"""Computes the layers that have other code around or inside their experts, from several fused calls.

The router, the routed experts and the shared expert each run on the fastest backend, and autograd joins them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .activations import Activation, as_activation, gate_and_up
from .backends.streams import begin_branch
from .checks import FLOATS, check_problem, check_router, check_shared, check_tensor, check_weight
from .formats import Weight
from .formats.activation import ACTIVATION_FORMATS
from .ops import run_layer, run_router
from .ops.grouped import grouped_linear
from .problem import GroupedLinear, LoRA, Problem, Routed, RouterProblem, present
from .reference import local_ids
from .routing import Routing

_GATE = Routing(1, scoring="sigmoid")  # A shared expert's gate is a router with one choice.


class Extras(NamedTuple):
    """Holds what a layer has beyond a `Problem`. Each function is any differentiable torch code, or a module."""

    activation: Callable[..., Tensor] | None = None  # It takes (gate, up), or one tensor if the experts are ungated.
    latent_in: Callable[[Tensor], Tensor] | None = None  # It turns x into the routed experts' input.
    latent_out: Callable[[Tensor], Tensor] | None = None  # It takes their weighted sum.
    expert_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # It takes their outputs [T, k, H], and local ids.
    identity_experts: int = 0  # The router has this many more rows, for experts that return their input.
    offloaded: Any = None  # `moefuse.offload` gives a layer this, which runs experts that are on the host.


class Chain:
    """Applies functions in turn, as `nn.Sequential` does, at less cost to build."""

    def __init__(self, *steps: Callable[[Tensor], Tensor]) -> None:
        self.steps = steps

    def __call__(self, rows: Tensor) -> Tensor:
        for step in self.steps:
            rows = step(rows)
        return rows


def stand_in(gate_up: Any, down: Any) -> Activation:
    """Return an activation that gives a problem the shapes of one whose activation is a function."""
    ungated = getattr(gate_up, "shape", ())[1:2] == getattr(down, "shape", ())[2:3]
    return as_activation("silu" if ungated else "swiglu")


def checked_experts(p: Problem, extras: Extras) -> Problem:
    """Check the layer without running its functions. Return its routed experts, with inputs that have no values."""
    for name, function in zip(Extras._fields[:4], extras[:4], strict=True):
        if function is not None and not callable(function):
            raise TypeError(f"{name} is a {type(function).__name__}; expected a function, a module or None")
    if type(extras.identity_experts) is not int or extras.identity_experts < 0:
        raise ValueError(f"identity_experts is {extras.identity_experts!r}; expected an int of at least 0")
    if extras.activation is not None and p.options.precision in ACTIVATION_FORMATS:
        raise ValueError(f"precision is {p.options.precision!r}; expected 'auto' or 'a16' with an activation function")
    check_weight("down", p.down, ("E", "H", "I"), FLOATS, None)
    p = p if extras.offloaded is None else extras.offloaded.stand_in(p)
    check_tensor("x", p.x, ("T", "H" if extras.latent_in else p.down.shape[1]), FLOATS, p.down.device)
    check_shared(p, (p.x.dtype,))
    tokens = p.x.shape[0]
    if p.routing is not None:
        check_router(p, p.experts + extras.identity_experts)
        choices = p.x.new_empty(1, dtype=torch.int32).expand(tokens, p.top_k)
        p = p.routed_experts(choices.view(torch.float32), choices)
    check_problem(experts := p.replace(x=p.x.new_empty(p.down.shape[1]).expand(tokens, -1)))
    return experts


def run_composite(p: Problem, extras: Extras) -> tuple[Tensor, Routed | None]:
    checked_experts(p, extras)
    # In a graph, branches hide each other's launch latencies. Eagerly they would only cost host time.
    captured = p.x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    forks = captured and not torch.is_grad_enabled()
    shared = None if p.shared_down is None else begin_branch(lambda: _shared_expert(p, extras), forks)
    routing = begin_branch(lambda: _route(p), forks and extras.latent_in is not None)
    x = p.x if extras.latent_in is None else _project("latent_in", extras.latent_in, p.x, p.down.shape[1], p)
    routed = routing()
    experts = p.replace(x=x) if routed is None else p.routed_experts(routed.weights, routed.ids, x=x)
    y = _experts(experts, extras)
    if extras.identity_experts:
        weights = present(experts.weights).masked_fill(present(experts.ids) < p.experts, 0)
        y = torch.addcmul(y, x, _sum_slots(weights)[:, None]).to(y.dtype)
    if extras.latent_out is not None:
        y = _project("latent_out", extras.latent_out, y, p.x.shape[1], p)
    elif y.shape != p.x.shape:
        raise ValueError(f"the experts give {y.shape[1]} columns and x has {p.x.shape[1]}; expected a latent_out")
    return y if shared is None else y + shared(), routed


def _route(p: Problem) -> Routed | None:
    tensors = p.router, p.router_bias, p.selection_bias, p.replayed_ids
    return None if p.routing is None else run_router(RouterProblem(p.x, p.routing, p.options, *tensors))


def _shared_expert(p: Problem, extras: Extras) -> Tensor:
    gate = None if p.shared_gate is None else run_router(RouterProblem(p.x, _GATE, p.options, p.shared_gate[None]))
    return _experts(p.shared_expert(None if gate is None else gate.weights), Extras(extras.activation))


def _experts(p: Problem, extras: Extras) -> Tensor:
    def run(p: Problem) -> Tensor:
        return run_layer(p, False)[0] if extras.offloaded is None else extras.offloaded(p, extras.activation)

    in_one_call = extras.activation is None or extras.offloaded is not None
    if in_one_call and extras.expert_norm is None:
        return run(p)
    ids, weights = local_ids(present(p.ids), p.expert_map, p.experts).int(), present(p.weights)
    weights = weights.masked_fill(ids < 0, 0).float()
    on_input = weights if p.weight_on_input else torch.ones_like(weights)
    if in_one_call:  # Each slot runs as a token of its own, which leaves the outputs apart.
        slots = p.replace(x=p.x.repeat_interleave(p.top_k, 0), weights=on_input.view(-1, 1), ids=ids.view(-1, 1))
        outputs = run(slots.replace(expert_map=None))
    else:
        outputs = _between_gemms(p, present(extras.activation), on_input, ids)
    outputs = outputs.unflatten(0, ids.shape)
    if extras.expert_norm is not None:
        outputs = _checked("expert_norm", extras.expert_norm(outputs, ids.clamp(min=0)), outputs.shape)
    return _sum_slots(outputs * ((ids >= 0).float() if p.weight_on_input else weights)[..., None]).to(p.x.dtype)


def _between_gemms(p: Problem, activation: Callable[..., Tensor], on_input: Tensor, ids: Tensor) -> Tensor:
    """Return each slot's output, from two grouped GEMMs with the activation between them."""

    def gemm(rows: Tensor, weight: Weight, by_token: bool = False) -> Tensor:
        return grouped_linear(GroupedLinear(rows, weight, ids, p.options, by_token))

    def adapted(total: Tensor, rows: Tensor, lora: LoRA | None, by_token: bool = False) -> Tensor:
        if lora is None:
            return total
        return total + gemm(lora.scale * gemm(rows, lora.a.to(rows.dtype), by_token), lora.b.to(rows.dtype))

    def biased(total: Tensor, bias: Tensor | None) -> Tensor:
        return (total if bias is None else total + bias[ids.flatten().clamp(min=0)]).to(p.x.dtype)

    preact = gemm(p.x, p.gate_up, True)
    preact = adapted(
        preact if p.up is None else torch.cat([preact, gemm(p.x, p.up, True)], 1), p.x, p.gate_up_lora, True
    )
    preact = biased(preact * on_input.view(-1, 1) if p.weight_on_input else preact, p.gate_up_bias)
    try:
        h = activation(*gate_and_up(preact, p.interleaved)) if p.activation.gated else activation(preact)
    except TypeError as error:
        expected = f"a name or an Activation, or a function of {'(gate, up)' if p.activation.gated else 'one tensor'}"
        raise TypeError(f"activation is a {type(activation).__name__}; expected {expected}. {error}") from error
    h = _checked("activation", h, (preact.shape[0], p.width)).to(p.x.dtype)
    return biased(adapted(gemm(h, p.down), h, p.down_lora), p.down_bias)


def _sum_slots(terms: Tensor) -> Tensor:
    """Add along dimension 1 in slot order. Torch's own sum picks its order by the batch's size."""
    return sum(terms.unbind(1)[1:], terms[:, 0])


def _project(name: str, function: Callable[[Tensor], Tensor], rows: Tensor, columns: int, p: Problem) -> Tensor:
    result = _invariantly(function, rows, p) if p.options.batch_invariant else function(rows)
    return _checked(name, result, (rows.shape[0], columns)).to(p.x.dtype)


def _invariantly(function: Callable[[Tensor], Tensor], rows: Tensor, p: Problem) -> Tensor:
    """Run the `nn.Linear`s on our kernels, since BLAS rounds a row according to its batch."""
    if type(function) is nn.Sequential or type(function) is Chain:
        for module in function.steps if isinstance(function, Chain) else function:
            rows = _invariantly(module, rows, p)
        return rows
    if type(function) is not nn.Linear:
        return function(rows)
    ids = rows.new_zeros(rows.shape[0], 1, dtype=torch.int32)
    result = grouped_linear(GroupedLinear(rows, function.weight.to(rows.dtype)[None], ids, p.options))
    return result if function.bias is None else result + function.bias


def _checked(name: str, result: Any, shape: tuple[int, ...]) -> Tensor:
    check_tensor(f"the result of {name}", result, tuple(shape), FLOATS, None)
    return result
