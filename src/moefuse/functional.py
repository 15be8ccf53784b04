"""Offers the layer and its two halves as functions of tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import Activation, as_activation
from .checks import (
    FLOATS,
    INTEGERS,
    check_out,
    check_pairs,
    check_problem,
    check_router,
    check_routing,
    check_tensor,
    check_weight,
)
from .composite import Extras, checked_experts, run_composite, stand_in
from .formats import Weight
from .ops import run_layer, run_router
from .problem import QUANTIZABLE, LoRA, Problem, Routed, RouterProblem
from .routing import Routing, balance_of, count_tokens
from .settings import current_options
from .torch_compat import any_autocast_enabled

_NOT_KEYWORDS = frozenset(("weights", "expert_map", "up", "shared_up", "replayed_ids", "options"))
_GEMM_OPERANDS = ("x", "up", "shared_up", *QUANTIZABLE)
_EXTRAS = frozenset(Extras._fields[1:])
ActivationLike = str | Activation | Callable[..., Tensor]


class RoutingResult(NamedTuple):
    """Holds the flattened tokens' float32 logits `[T, E]` and weights `[T, k]`, int32 ids, and each expert's count."""

    logits: Tensor
    weights: Tensor
    ids: Tensor
    counts: Any


def route(
    logits: Tensor, routing: Routing, *, selection_bias: Tensor | None = None, ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each token's float32 weights and int32 ids, `[T, k]` and best first, from logits `[T, E]`.

    `selection_bias` `[E]` changes which experts are chosen, never their weights. `ids` replays a choice.
    """
    check_tensor("logits", logits, ("T", "E"), FLOATS, None)
    check_routing(routing, logits.shape[1], selection_bias, logits.device)
    check_pairs("logits", logits.shape[0], routing.top_k)
    if ids is not None:
        check_tensor("ids", ids, (logits.shape[0], routing.top_k), INTEGERS, logits.device)
    return run_router(RouterProblem(logits, routing, current_options(), None, None, selection_bias, ids))[1:]


def route_tokens(
    x: Tensor, router: Tensor, routing: Routing, *biases: Tensor | None, ids: Tensor | None = None
) -> Routed:
    """Run the router alone on x `[T, H]`, with its bias and the selection bias, for layers above `fused_experts`."""
    problem = RouterProblem(x, routing, current_options(), router, *biases)._replace(replayed_ids=ids)
    check_router(problem, router.shape[0])
    return run_router(problem)


@torch.no_grad()
def update_selection_bias(selection_bias: Tensor, counts: Tensor, *, rate: float = 0.001) -> None:
    """Balance the load without an auxiliary loss: move each expert's bias by `rate`, up if it got less than the mean.

    `counts` `[E]` are those of `return_routing`, summed over the step's batches and ranks.
    """
    check_tensor("selection_bias", selection_bias, ("E",), (torch.float32,), None)
    check_tensor("counts", counts, tuple(selection_bias.shape), (*INTEGERS, *FLOATS), selection_bias.device)
    if not (isinstance(rate, int | float) and 0 <= rate < float("inf")):
        raise ValueError(f"rate is {rate!r}; expected a finite number of at least 0")
    chosen = selection_bias.isfinite()  # An expert whose bias is infinite takes no part in the balance.
    counts = (counts if counts.is_floating_point() else counts.long()) * chosen
    selection_bias.add_((counts.sum() - counts * chosen.sum()).sign(), alpha=rate)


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
    gate_up: Weight | tuple[Weight, Weight],
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: ActivationLike = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
    expert_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
    offloaded: Any = None,
) -> Tensor:
    """Compute `y[t] = Σ_j weights[t, j] · expert(ids[t, j])(x[t])`, for x `[T, H]`.

    An id that is out of range, before or after `expert_map`, contributes nothing. `out` may be x itself.
    """
    gate_up, up = _halves("gate_up", gate_up)
    activation, function = _activation(activation, gate_up, up, down)
    problem = _autocast(
        Problem(
            x=x,
            gate_up=gate_up,
            up=up,
            down=down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            weights=weights,
            ids=ids,
            expert_map=expert_map,
            interleaved=interleaved,
            weight_on_input=weight_on_input,
            activation=activation,
            options=current_options(),
            gate_up_lora=gate_up_lora,
            down_lora=down_lora,
        ),
        offloaded,
    )
    if function is None and expert_norm is None and offloaded is None:
        return run_layer(problem, False, out)[0]
    y = run_composite(problem, Extras(function, expert_norm=expert_norm, offloaded=offloaded))[0]
    check_out(out, y)
    return y if out is None else out.copy_(y)


def fused_moe(
    x: Tensor,
    router: Tensor,
    gate_up: Weight | tuple[Weight, Weight],
    down: Weight,
    *,
    return_routing: bool = False,
    counts: bool = True,
    **layer: Any,
) -> Any:
    """Compute the whole layer on x `[..., H]`, from weights that the caller owns.

    `layer` takes the keywords of `MoE.from_weights`, and `ids`, `gate_up_lora` and `down_lora` as `MoE.forward` does.
    With `return_routing`, gives `y, (logits, weights, ids, counts)` over the flattened tokens.
    `counts=False` puts None in the last place, and saves its launches.
    """
    problem, extras = _layer_problem(x, router=router, gate_up=gate_up, down=down, **layer)
    y, routed = run_layer(problem, return_routing) if extras is None else run_composite(problem, extras)
    y = y if x.dim() == 2 else y.view(x.shape)
    if not return_routing or routed is None:
        return y
    return y, RoutingResult(*routed, count_tokens(routed.ids, routed.logits.shape[1]) if counts else None)


def layer_problem(x: Tensor, **layer: Any) -> Problem:
    """Return the checked record of one call of the whole layer, or of its routed experts if it is composite."""
    problem, extras = _layer_problem(x, **layer)
    if extras is not None:
        return checked_experts(problem, extras)
    check_problem(problem)
    return problem


def _layer_problem(
    x: Tensor,
    *,
    gate_up: Any,
    down: Weight,
    routing: Routing,
    activation: ActivationLike = "swiglu",
    shared_gate_up: Any = None,
    ids: Tensor | None = None,
    **layer: Any,
) -> tuple[Problem, Extras | None]:
    if routing is None:
        raise TypeError("routing is None; expected a Routing")
    if not _NOT_KEYWORDS.isdisjoint(layer):
        raise TypeError(f"fused_moe() got an unexpected keyword argument {min(_NOT_KEYWORDS & layer.keys())!r}")
    if isinstance(gate_up, tuple):
        gate_up, layer["up"] = _halves("gate_up", gate_up)
    if isinstance(shared_gate_up, tuple):
        shared_gate_up, layer["shared_up"] = _halves("shared_gate_up", shared_gate_up)
    activation, function = _activation(activation, gate_up, layer.get("up"), down)
    extras = None
    if function is not None or not _EXTRAS.isdisjoint(layer):
        extras = Extras(function, **{name: layer.pop(name) for name in Extras._fields if name in layer})
        extras = None if extras == Extras() else extras
    if isinstance(x, Tensor) and x.dim() != 2:
        check_weight("down", down, ("E", "H", "I"), FLOATS, None)
        if x.dim() == 0 or (x.shape[-1] != down.shape[1] and (extras is None or extras.latent_in is None)):
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {down.shape[1]}]")
        if isinstance(ids, Tensor) and ids.shape[:-1] == x.shape[:-1]:
            ids = ids.flatten(0, -2) if ids.dim() > 1 else ids[None]
        x = x.flatten(0, -2) if x.dim() > 2 else x[None]
    problem = Problem(
        x=x,
        gate_up=gate_up,
        down=down,
        shared_gate_up=shared_gate_up,
        routing=routing,
        replayed_ids=ids,
        activation=activation,
        options=current_options(),
        **layer,
    )
    return _autocast(problem, extras and extras.offloaded), extras


def _halves(name: str, gate_up: Any) -> tuple[Any, Any]:
    if isinstance(gate_up, tuple) and len(gate_up) != 2:
        raise ValueError(f"{name} is a tuple of {len(gate_up)}; expected a tensor or a pair (gate, up)")
    return gate_up if isinstance(gate_up, tuple) else (gate_up, None)


def _activation(
    given: ActivationLike, gate_up: Any, up: Any, down: Any
) -> tuple[Activation, Callable[..., Tensor] | None]:
    """Return the problem's activation, and the function that runs in its place if the caller gave one."""
    if isinstance(given, Activation) or not callable(given):
        return as_activation(given), None
    return stand_in(gate_up if up is None else None, down), given


def _autocast(problem: Problem, offloaded: Any) -> Problem:
    """Cast the expert GEMMs' operands to autocast's dtype, if that is on. Offloaded experts are cast in their cache."""
    x = problem.x
    if not (any_autocast_enabled() and isinstance(x, Tensor)):
        return problem
    if not x.is_meta and torch.is_autocast_enabled(device := x.device.type):
        dtype = torch.get_autocast_dtype(device)
        names = [name for name in _GEMM_OPERANDS if offloaded is None or name not in ("gate_up", "up", "down")]
        return problem.replace(**{name: _cast(getattr(problem, name), dtype) for name in names})
    return problem


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    return operand.to(dtype) if isinstance(operand, Tensor) and operand.dtype in FLOATS else operand
