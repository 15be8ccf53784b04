"""Run a problem: straight on its backend where nothing watches, else through `torch.library` operators."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .activations import Activation
from .checks import check_out, check_problem
from .execution import backend_for, made_current, prepare
from .formats.weight import PARTS, QuantizedWeight, Weight, from_parts, parts_of
from .gradients import layer_gradients
from .problem import QUANTIZABLE, TENSOR_FIELDS, Problem, Routed
from .products import products_of
from .routing import Routing, choose_backward
from .settings import Options

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run_layer(problem: Problem, keep_routing: bool, out: Tensor | None = None) -> tuple[Tensor, Routed | None]:
    """Check a problem and compute it: the output (`out` if given) and, if asked, the router's decisions."""
    if _is_watched((*problem.tensors, out)):
        check_problem(problem)
        check_out(out, problem.x)
        y, *decided = (
            _quantized_op(*_flatten_quantized(problem)) if problem.quantized else _layer_op(*_flatten(problem))
        )
        return y if out is None else out.copy_(y), Routed(*decided) if keep_routing else None
    forward, routed = prepare(problem), _empty_routed(problem) if keep_routing else None
    check_out(out, problem.x)
    if out is not None and out.is_contiguous() and not _overlaps(out, problem.tensors):
        forward(problem, out, routed)
        torch.autograd.graph.increment_version(out)
        return out, routed
    y = torch.empty_like(problem.x, memory_format=torch.contiguous_format)
    forward(problem, y, routed)
    return y if out is None else out.copy_(y), routed


def run_route(logits: Tensor, selection_bias: Tensor | None, routing: Routing, options: Options) -> tuple[Tensor, ...]:
    call = _route_op if _is_watched((logits, selection_bias)) else _route
    return call(logits, selection_bias, *_routing_fields(routing), options.backend, options.batch_invariant)


def _is_watched(tensors: Sequence[Any]) -> bool:
    """Whether autograd, a compiler, `vmap` or a tensor subclass must see this call. An operator costs 14 µs or more."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active():
        return True
    if forward_ad._current_level >= 0:
        return True
    grad = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided or (grad and tensor.requires_grad):
            if isinstance(tensor, QuantizedWeight) and not _is_watched(parts_of(tensor)):
                continue
            return True
    return tensors[0] is not None and getattr(tensors[0], "is_meta", True)


def _overlaps(out: Tensor, tensors: Sequence[Weight | None]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return any(
        _overlaps(out, parts_of(t)) if isinstance(t, QuantizedWeight) else t.untyped_storage().data_ptr() == storage
        for t in tensors
        if t is not None
    )


def _empty_routed(p: Problem) -> Routed:
    """Without a router the three have no columns."""
    tokens, (experts, top_k) = p.x.shape[0], (0, 0) if p.routing is None else (p.experts, p.top_k)
    logits, weights = (p.x.new_empty(tokens, columns, dtype=torch.float32) for columns in (experts, top_k))
    return Routed(logits, weights, torch.empty_like(weights, dtype=torch.int32))


# An operator takes only tensors and scalars, so a problem crosses it field by field.

_ROUTING_SCHEMA = "int top_k, str scoring, bool renormalize, int groups, int top_groups, float scale, str group_score"
_LAYER_SCHEMA = (  # without its opening bracket
    f"{', '.join(f'Tensor? {name}' for name in Problem._fields[:TENSOR_FIELDS])}, "
    "bool interleaved, bool weight_on_input, str activation, float? limit, float alpha, float up_offset, "
    f"str backend, str precision, bool batch_invariant, int partitions, int? max_sms, {_ROUTING_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_UNUSED_ROUTING = Routing(1)


def _routing_fields(r: Routing) -> tuple[Any, ...]:
    return r.top_k, r.scoring, r.renormalize, r.groups, r.top_groups, r.scale, r.group_score


def _routing_from(fields: Sequence[Any]) -> Routing:
    return Routing(**dict(zip(Routing.__dataclass_fields__, fields, strict=True)))


def _flatten(p: Problem) -> tuple[Any, ...]:
    a, routing = p.activation, _routing_fields(_UNUSED_ROUTING if p.routing is None else p.routing)
    return (*p.tensors, p.interleaved, p.weight_on_input, a.name, a.limit, a.alpha, a.up_offset, *p.options, *routing)


def _unflatten(arguments: Sequence[Any]) -> Problem:
    name, limit, alpha, up_offset, *rest = arguments[TENSOR_FIELDS + 2 :]
    problem, split = Problem(*arguments[: TENSOR_FIELDS + 2]), len(Options._fields)
    return problem._replace(
        activation=Activation(name, limit=limit, alpha=alpha, up_offset=up_offset),
        options=Options(*rest[:split]),
        routing=None if problem.router is None else _routing_from(rest[split:]),
    )


def _empty_outputs(problem: Problem) -> tuple[Tensor, ...]:
    return problem.x.new_empty(problem.x.shape), *_empty_routed(problem)


def _layer(*arguments: Any) -> tuple[Tensor, ...]:
    return _outputs(_unflatten(arguments))


def _outputs(problem: Problem) -> tuple[Tensor, ...]:
    y, *routed = _empty_outputs(problem)
    prepare(problem)(problem, y, None if problem.routing is None else Routed(*routed))
    return y, *routed


def _save_layer(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.scalars = inputs[TENSOR_FIELDS:]
    ctx.save_for_backward(*inputs[:TENSOR_FIELDS], *output[1:])


def _layer_backward(ctx: Any, grad_y: Tensor, *grad_routed: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    problem, routed = _unflatten((*saved[:TENSOR_FIELDS], *ctx.scalars)), Routed(*saved[TENSOR_FIELDS:])
    grads = _gradients(problem, routed, ctx.needs_input_grad, grad_y, Routed(*grad_routed))
    return *grads, *(None for _ in ctx.scalars)


def _gradients(
    problem: Problem, routed: Routed, needs_grad: Sequence[bool], grad_y: Tensor, grad_routed: Routed
) -> list[Tensor | None]:
    """One for each of the problem's tensors. Quantised weights are frozen."""
    needed = zip(Problem._fields, problem.tensors, needs_grad, strict=False)
    wanted = {name: tensor.dtype for name, tensor, needs in needed if needs and isinstance(tensor, Tensor)}
    products = products_of(problem.options.backend)
    with nullcontext() if grad_y.is_meta else torch.autocast(grad_y.device.type, enabled=False):
        grads = layer_gradients(problem, routed, grad_y, grad_routed, wanted, products)
    names = Problem._fields[:TENSOR_FIELDS]
    return [grads[name].to(wanted[name]) if name in wanted and name in grads else None for name in names]


_layer_op = torch.library.custom_op("moefuse::layer", _layer, mutates_args=(), schema=f"({_LAYER_SCHEMA}")
_layer_op.register_fake(lambda *arguments: _empty_outputs(_unflatten(arguments)))
_layer_op.register_autograd(_layer_backward, setup_context=_save_layer)


# Quantised weights take an operator of their own, since each argument costs every call time. It takes each matrix's
# format and group size, then each one's parts, then the arguments of `layer` with None for those matrices.

_PARTS_START = 2 * len(QUANTIZABLE)
_LAYER_START = _PARTS_START + len(QUANTIZABLE) * len(PARTS)
_QUANTIZED_SCHEMA = (
    f"({''.join(f'str? {name}_format, SymInt {name}_group_size, ' for name in QUANTIZABLE)}"
    f"{''.join(f'Tensor? {name}_{part}, ' for name in QUANTIZABLE for part in PARTS)}{_LAYER_SCHEMA}"
)


def _flatten_quantized(p: Problem) -> tuple[Any, ...]:
    formats: list[Any] = []
    parts: list[Any] = []
    fields = list(_flatten(p))
    for name in QUANTIZABLE:
        if isinstance(weight := getattr(p, name), QuantizedWeight):
            formats += [weight.format, weight.group_size]
            parts += parts_of(weight)
            fields[Problem._fields.index(name)] = None
        else:
            formats += [None, 0]
            parts += [None] * len(PARTS)
    return *formats, *parts, *fields


def _unflatten_quantized(arguments: Sequence[Any]) -> Problem:
    weights: dict[str, Any] = {}
    for index, name in enumerate(QUANTIZABLE):
        (format, group_size), start = arguments[2 * index : 2 * index + 2], _PARTS_START + index * len(PARTS)
        if format is not None:
            weights[name] = from_parts(format, group_size, *arguments[start : start + len(PARTS)])
    return _unflatten(arguments[_LAYER_START:])._replace(**weights)


def _quantized_layer(*arguments: Any) -> tuple[Tensor, ...]:
    return _outputs(_unflatten_quantized(arguments))


def _save_quantized(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.formats, ctx.scalars = inputs[:_PARTS_START], inputs[_LAYER_START + TENSOR_FIELDS :]
    ctx.save_for_backward(*inputs[_PARTS_START : _LAYER_START + TENSOR_FIELDS], *output[1:])


def _quantized_backward(ctx: Any, grad_y: Tensor, *grad_routed: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, logits, weights, ids = ctx.saved_tensors
    problem, routed = _unflatten_quantized((*ctx.formats, *tensors, *ctx.scalars)), Routed(logits, weights, ids)
    grads = _gradients(problem, routed, ctx.needs_input_grad[_LAYER_START:], grad_y, Routed(*grad_routed))
    return *[None] * _LAYER_START, *grads, *(None for _ in ctx.scalars)


_quantized_op = torch.library.custom_op(
    "moefuse::quantized_layer", _quantized_layer, mutates_args=(), schema=_QUANTIZED_SCHEMA
)
_quantized_op.register_fake(lambda *arguments: _empty_outputs(_unflatten_quantized(arguments)))
_quantized_op.register_autograd(_quantized_backward, setup_context=_save_quantized)


def _empty_choice(logits: Tensor, selection_bias: Tensor | None, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(logits.shape[0], top_k, dtype=torch.float32)
    return weights, torch.empty_like(weights, dtype=torch.int32)


def _route(logits: Tensor, selection_bias: Tensor | None, *scalars: Any) -> tuple[Tensor, Tensor]:
    *fields, forced, batch_invariant = scalars
    backend, routing = backend_for(forced, logits.device), _routing_from(fields)
    if logits.shape[0] == 0:
        return _empty_choice(logits, selection_bias, routing.top_k)
    with made_current(logits.device):
        return backend.route(logits, routing, selection_bias, batch_invariant)


def _save_route(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.routing, ctx.arguments = _routing_from(inputs[2:-2]), len(inputs)
    ctx.save_for_backward(inputs[0], output[1])


def _route_backward(ctx: Any, grad_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    return choose_backward(grad_weights, logits, ids, ctx.routing).to(logits.dtype), *[None] * (ctx.arguments - 1)


_route_op = torch.library.custom_op(
    "moefuse::route",
    _route,
    mutates_args=(),
    schema=f"(Tensor logits, Tensor? selection_bias, {_ROUTING_SCHEMA}, str backend, bool batch_invariant) "
    "-> (Tensor, Tensor)",
)
_route_op.register_fake(_empty_choice)
_route_op.register_autograd(_route_backward, setup_context=_save_route)
