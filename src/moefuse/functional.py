"""Offers the layer and its two halves as functions of tensors."""

from typing import Any

import torch
from torch import Tensor

from .activations import Activation, as_activation
from .checks import FLOATS, INTEGERS, check_pairs, check_problem, check_routing, check_tensor, check_weight
from .formats import Weight
from .ops import run_layer, run_router
from .problem import QUANTIZABLE, LoRA, Problem, Routed, RouterProblem
from .routing import Routing, balance_of, count_tokens
from .settings import current_options
from .torch_compat import any_autocast_enabled

_NOT_KEYWORDS = frozenset(("weights", "ids", "expert_map", "shared_up", "options"))  # Any other field of a problem is.
_GEMM_OPERANDS = ("x", "shared_up", *QUANTIZABLE)


def route(logits: Tensor, routing: Routing, *, selection_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each token's float32 weights and int32 ids, `[T, k]` and best first, from logits `[T, E]`.

    `selection_bias` `[E]` changes which experts are chosen, never their weights.
    """
    check_tensor("logits", logits, ("T", "E"), FLOATS, None)
    check_routing(routing, logits.shape[1], selection_bias, logits.device)
    check_pairs("logits", logits.shape[0], routing.top_k)
    return run_router(RouterProblem(logits, routing, current_options(), selection_bias=selection_bias))[1:]


def route_tokens(
    x: Tensor, router: Tensor, routing: Routing, router_bias: Tensor | None = None, selection_bias: Tensor | None = None
) -> Routed:
    """Run the router alone on x `[T, H]`, for the layers that are built above `fused_experts`."""
    check_tensor("router", router, ("E", x.shape[1]), FLOATS, x.device)
    check_routing(routing, router.shape[0], selection_bias, x.device)
    if router_bias is not None:
        check_tensor("router_bias", router_bias, (router.shape[0],), FLOATS, x.device)
    return run_router(RouterProblem(x, routing, current_options(), router, router_bias, selection_bias))


def load_balancing_loss(logits: Tensor, counts: Tensor, routing: Routing) -> Tensor:
    """Return `E · Σ_e (e's fraction of the slots) · (e's mean fraction of a token's scores)`, which is 1 when balanced.

    `logits` `[T, E]` and `counts` `[E]` are those of `return_routing`. The float32 result has the logits' gradient.
    """
    check_tensor("logits", logits, ("T", "E"), FLOATS, None)
    check_routing(routing, logits.shape[1], None, logits.device)
    check_tensor("counts", counts, (logits.shape[1],), (*INTEGERS, *FLOATS), logits.device)
    return balance_of(logits, counts, routing.scoring)


def fused_experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """Compute `y[t] = Σ_j weights[t, j] · expert(ids[t, j])(x[t])`, for x `[T, H]`.

    An id that is out of range, before or after `expert_map`, contributes nothing. `out` may be x itself.
    """
    problem = _autocast(
        Problem(
            x=x,
            gate_up=gate_up,
            down=down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            weights=weights,
            ids=ids,
            expert_map=expert_map,
            interleaved=interleaved,
            weight_on_input=weight_on_input,
            activation=as_activation(activation),
            options=current_options(),
            gate_up_lora=gate_up_lora,
            down_lora=down_lora,
        )
    )
    return run_layer(problem, False, out)[0]


def fused_moe(
    x: Tensor,
    router: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    return_routing: bool = False,
    counts: bool = True,
    **layer: Any,
) -> Any:
    """Compute the whole layer on x `[..., H]`, from weights that the caller owns.

    `layer` takes the keywords of `MoE.from_weights`, `gate_up_lora` and `down_lora`.
    `shared_gate_up` may also be a pair `(gate, up)`.
    With `return_routing`, gives `y, (logits, weights, ids, counts)` over the flattened tokens.
    `counts=False` puts None in the last place, and saves its launches.
    """
    problem = _layer_problem(x, router=router, gate_up=gate_up, down=down, **layer)
    y, routed = run_layer(problem, return_routing)
    y = y if x.dim() == 2 else y.view(x.shape)
    return y if routed is None else (y, (*routed, count_tokens(routed.ids, problem.experts) if counts else None))


def layer_problem(x: Tensor, **layer: Any) -> Problem:
    """Return the checked record of one call of the whole layer."""
    problem = _layer_problem(x, **layer)
    check_problem(problem)
    return problem


def _layer_problem(
    x: Tensor, *, routing: Routing, activation: str | Activation = "swiglu", shared_gate_up: Any = None, **layer: Any
) -> Problem:
    if routing is None:
        raise TypeError("routing is None; expected a Routing")
    if not _NOT_KEYWORDS.isdisjoint(layer):
        raise TypeError(f"fused_moe() got an unexpected keyword argument {min(_NOT_KEYWORDS & layer.keys())!r}")
    if isinstance(x, Tensor) and x.dim() != 2:
        check_weight("down", down := layer["down"], ("E", "H", "I"), FLOATS, None)
        if x.dim() == 0 or x.shape[-1] != down.shape[1]:
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {down.shape[1]}]")
        x = x.flatten(0, -2) if x.dim() > 2 else x[None]
    if isinstance(shared_gate_up, tuple):
        if len(shared_gate_up) != 2:
            raise ValueError(
                f"shared_gate_up is a tuple of {len(shared_gate_up)}; expected a tensor or a pair (gate, up)"
            )
        shared_gate_up, layer["shared_up"] = shared_gate_up
    activation, options = as_activation(activation), current_options()
    return _autocast(
        Problem(x=x, routing=routing, activation=activation, shared_gate_up=shared_gate_up, options=options, **layer)
    )


def _autocast(problem: Problem) -> Problem:
    """Cast the expert GEMMs' operands to autocast's dtype, if that is on."""
    x = problem.x
    if not (any_autocast_enabled() and isinstance(x, Tensor)):
        return problem
    if not x.is_meta and torch.is_autocast_enabled(device := x.device.type):
        dtype = torch.get_autocast_dtype(device)
        return problem.replace(**{name: _cast(getattr(problem, name), dtype) for name in _GEMM_OPERANDS})
    return problem


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    return operand.to(dtype) if isinstance(operand, Tensor) and operand.dtype in FLOATS else operand
