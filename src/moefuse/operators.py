"""The layer as `torch.library` operators. They take only tensors and scalars, so a problem crosses field by field.

Each argument costs every call time, so there are three: `layer` for dense inference, `quantized_layer`, and
`general_layer`, which also takes adapters and has a backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .activations import Activation
from .execution import backend_for, made_current, prepare
from .formats.weight import PARTS, QuantizedWeight, from_parts, parts_of
from .gradients import empty_gradient, layer_gradients
from .problem import FACTORS, QUANTIZABLE, TENSOR_FIELDS, TRAINABLE, LoRA, Problem, Routed, Saved
from .routing import Routing
from .settings import Options

ROUTING_SCHEMA = "int top_k, str scoring, bool renormalize, int groups, int top_groups, float scale, str group_score"
_UNUSED_ROUTING = Routing(1)


def call_operator(problem: Problem, training: bool) -> tuple[Tensor, Routed]:
    if training or problem.adapted:
        outputs = _general_op(training, *_flatten_general(problem))
    else:
        outputs = _quantized_op(*_flatten_quantized(problem)) if problem.quantized else _layer_op(*_flatten(problem))
    return outputs[0], Routed(*outputs[1:4])


def empty_routed(p: Problem) -> Routed:
    """Without a router the three have no columns."""
    tokens, (experts, top_k) = p.x.shape[0], (0, 0) if p.routing is None else (p.experts, p.top_k)
    logits, weights = (p.x.new_empty(tokens, columns, dtype=torch.float32) for columns in (experts, top_k))
    return Routed(logits, weights, torch.empty_like(weights, dtype=torch.int32))


def routing_fields(r: Routing) -> tuple[Any, ...]:
    return r.top_k, r.scoring, r.renormalize, r.groups, r.top_groups, r.scale, r.group_score


def routing_from(fields: Sequence[Any]) -> Routing:
    return Routing(**dict(zip(Routing.__dataclass_fields__, fields, strict=True)))


def _operator(name: str, function: Any, fake: Any, arguments: str, outputs: int) -> Any:
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * outputs)})"
    operator = torch.library.custom_op(f"moefuse::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    return operator


# Dense inference.

_TENSORS_SCHEMA = "".join(f"Tensor? {name}, " for name in Problem._fields[:TENSOR_FIELDS])
_LAYER_SCHEMA = _TENSORS_SCHEMA + (
    "bool interleaved, bool weight_on_input, str activation, float? limit, float alpha, float up_offset, "
    f"str backend, str precision, bool batch_invariant, int partitions, int? max_sms, {ROUTING_SCHEMA}"
)


def _flatten(p: Problem) -> tuple[Any, ...]:
    a, routing = p.activation, routing_fields(_UNUSED_ROUTING if p.routing is None else p.routing)
    return (*p.tensors, p.interleaved, p.weight_on_input, a.name, a.limit, a.alpha, a.up_offset, *p.options, *routing)


def _unflatten(arguments: Sequence[Any]) -> Problem:
    name, limit, alpha, up_offset, *rest = arguments[TENSOR_FIELDS + 2 :]
    problem, split = Problem(*arguments[: TENSOR_FIELDS + 2]), len(Options._fields)
    return problem._replace(
        activation=Activation(name, limit=limit, alpha=alpha, up_offset=up_offset),
        options=Options(*rest[:split]),
        routing=None if problem.router is None else routing_from(rest[split:]),
    )


def _empty_outputs(problem: Problem) -> tuple[Tensor, ...]:
    return problem.x.new_empty(problem.x.shape), *empty_routed(problem)


def _outputs(problem: Problem, *saved: Saved) -> tuple[Tensor, ...]:
    y, *routed = _empty_outputs(problem)
    prepare(problem, bool(saved))(problem, y, None if problem.routing is None else Routed(*routed), *saved)
    return y, *routed


_layer_op = _operator(
    "layer",
    lambda *given: _outputs(_unflatten(given)),
    lambda *given: _empty_outputs(_unflatten(given)),
    _LAYER_SCHEMA,
    4,
)


# Each matrix's format and group size, then each one's parts, then the arguments of `layer` with None for those.

_PARTS_START = 2 * len(QUANTIZABLE)
_LAYER_START = _PARTS_START + len(QUANTIZABLE) * len(PARTS)
_MATRICES_SCHEMA = (
    f"{''.join(f'str? {name}_format, SymInt {name}_group_size, ' for name in QUANTIZABLE)}"
    f"{''.join(f'Tensor? {name}_{part}, ' for name in QUANTIZABLE for part in PARTS)}"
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


_quantized_op = _operator(
    "quantized_layer",
    lambda *given: _outputs(_unflatten_quantized(given)),
    lambda *given: _empty_outputs(_unflatten_quantized(given)),
    _MATRICES_SCHEMA + _LAYER_SCHEMA,
    4,
)


# The adapters' factors, then the arguments of `quantized_layer`. A schema has at most 64, so the scalars go by type.

_GENERAL_SCHEMA = (
    f"{''.join(f'Tensor? {name}, ' for name in FACTORS)}{_MATRICES_SCHEMA}{_TENSORS_SCHEMA}"
    "str words, int[] counts, float[] numbers, float? limit, int? max_sms"
)
_GENERAL_NAMES = [argument.split()[1] for argument in _GENERAL_SCHEMA.split(", ")]


def _flatten_general(p: Problem) -> tuple[Any, ...]:
    a, o, r = p.activation, p.options, _UNUSED_ROUTING if p.routing is None else p.routing
    words = " ".join((a.name, o.backend, o.precision, r.scoring, r.group_score))
    flags = [int(flag) for flag in (p.interleaved, p.weight_on_input, o.batch_invariant, r.renormalize)]
    counts = [*flags, o.partitions, r.top_k, r.groups, r.top_groups]
    scales = [1.0 if lora is None else lora.scale for lora in (p.gate_up_lora, p.down_lora)]
    tensors = _flatten_quantized(p)[: _LAYER_START + TENSOR_FIELDS]
    return *p.factors, *tensors, words, counts, [a.alpha, a.up_offset, r.scale, *scales], a.limit, o.max_sms


def _unflatten_general(arguments: Sequence[Any]) -> Problem:
    *tensors, words, counts, (alpha, up_offset, scale, *scales), limit, max_sms = arguments[len(FACTORS) :]
    name, backend, precision, scoring, group_score = words.split()
    interleaved, weight_on_input, batch_invariant, renormalize = map(bool, counts[:4])
    partitions, top_k, groups, top_groups = counts[4:]
    options = (backend, precision, batch_invariant, partitions, max_sms)
    routing = (top_k, scoring, renormalize, groups, top_groups, scale, group_score)
    fields = (*tensors, interleaved, weight_on_input, name, limit, alpha, up_offset, *options, *routing)
    pairs = zip(arguments[0:4:2], arguments[1:4:2], scales, strict=True)
    first, second = (None if a is None else LoRA(a, b, own) for a, b, own in pairs)
    return _unflatten_quantized(fields)._replace(gate_up_lora=first, down_lora=second)


def _empty_saved(p: Problem, training: bool) -> Saved:
    tokens, halves = p.x.shape[0] if training else 0, 2 if p.activation.gated else 1
    return Saved(p.x.new_empty(tokens * p.top_k, halves * p.width), p.x.new_empty(tokens, halves * p.shared_width))


def _general(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    problem = _unflatten_general(arguments)
    saved = _empty_saved(problem, training)
    return *(_outputs(problem, saved) if training else _outputs(problem)), *saved


def _empty_general(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    problem = _unflatten_general(arguments)
    return *_empty_outputs(problem), *_empty_saved(problem, training)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    arguments = inputs[1:]
    ctx.places = [place for place, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    ctx.others = [None if isinstance(argument, Tensor) else argument for argument in arguments]
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *(arguments[place] for place in ctx.places))


def _backward(ctx: Any, grad_y: Tensor | None, *grad_others: Tensor | None) -> tuple[Tensor | None, ...]:
    arguments, (logits, weights, ids, *saved) = list(ctx.others), ctx.saved_tensors
    for place in reversed(ctx.places):
        arguments[place] = saved.pop()
    problem, needed = _unflatten_general(arguments), zip(_GENERAL_NAMES, ctx.needs_input_grad[1:], strict=False)
    wanted = [name for name, needs in needed if needs and name in TRAINABLE]
    grad_outputs = (problem.x.new_zeros(problem.x.shape) if grad_y is None else grad_y, *grad_others[:2])
    if _runs_eagerly((*grad_outputs, problem.x)):
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `saved` is now their only holder
        grads = _gradients(problem, Routed(logits, weights, ids), saved, grad_outputs, wanted)
    else:
        every = _backward_op(" ".join(wanted), logits, weights, ids, *saved, *grad_outputs, *arguments)
        grads = {name: grad for name, grad in zip(TRAINABLE, every, strict=True) if name in wanted}
    return None, *(grads.get(name) for name in _GENERAL_NAMES)


def _runs_eagerly(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing traces this backward pass, or wants to differentiate it."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return False
    plain = all(t is None or (type(t) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(t)) for t in tensors)
    return plain and not any(t is not None and t.is_meta for t in tensors)


def _gradients(
    p: Problem, routed: Routed, saved: list[Tensor], grad_outputs: Any, wanted: list[str]
) -> dict[str, Tensor]:
    tensors, device = p.trainable, p.x.device
    if not len(p.x):
        return {name: empty_gradient(tensors[name]).zero_() for name in wanted}
    with made_current(device), torch._C._DisableAutocast():
        steps = backend_for(p.options.backend, device).backward(device)
        grads = layer_gradients(p, routed, saved, grad_outputs, wanted, steps)
    return {name: grads[name].to(tensors[name].dtype) for name in wanted}


def _every_gradient(wanted: str, *given: Any) -> tuple[Tensor, ...]:
    p = _unflatten_general(given[8:])
    grads = _gradients(p, Routed(*given[:3]), list(given[3:5]), given[5:8], wanted.split())
    return tuple(grads[name] if name in grads else p.x.new_empty(0) for name in TRAINABLE)


def _empty_gradients(wanted: str, *given: Any) -> tuple[Tensor, ...]:
    p = _unflatten_general(given[8:])
    return tuple(
        empty_gradient(p.trainable[name]) if name in wanted.split() else p.x.new_empty(0) for name in TRAINABLE
    )


_general_op = _operator("general_layer", _general, _empty_general, f"bool training, {_GENERAL_SCHEMA}", 6)
_general_op.register_autograd(_backward, setup_context=_save)
_backward_op = _operator(
    "layer_backward",
    _every_gradient,
    _empty_gradients,
    "str wanted, Tensor logits, Tensor routed_weights, Tensor routed_ids, Tensor projected, Tensor shared_projected, "
    f"Tensor grad_y, Tensor? grad_logits, Tensor? grad_weights, {_GENERAL_SCHEMA}",
    len(TRAINABLE),
)
