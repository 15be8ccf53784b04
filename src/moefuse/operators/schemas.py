"""A problem as an operator's arguments, and back. An operator takes only tensors and scalars."""

from collections.abc import Sequence
from typing import Any

import torch

from ..activations import Activation
from ..formats.weight import PARTS, QuantizedWeight, from_parts, parts_of
from ..problem import FACTORS, QUANTIZABLE, TENSOR_FIELDS, LoRA, Problem
from ..routing import Routing
from ..settings import Options

ROUTING_SCHEMA = "int top_k, str scoring, bool renormalize, int groups, int top_groups, float scale, str group_score"
_UNUSED_ROUTING = Routing(1)


def define(name: str, function: Any, fake: Any, arguments: str, outputs: int) -> Any:
    """A changed schema needs a new name: `torch.compile` keeps graphs on disk, and knows operators by name alone."""
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * outputs)})"
    operator = torch.library.custom_op(f"moefuse::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    return operator


def routing_fields(r: Routing) -> tuple[Any, ...]:
    return r.top_k, r.scoring, r.renormalize, r.groups, r.top_groups, r.scale, r.group_score


def routing_from(fields: Sequence[Any]) -> Routing:
    return Routing(**dict(zip(Routing.__dataclass_fields__, fields, strict=True)))


# `layer`: the problem's fields, with each record spread out.

_TENSORS_SCHEMA = "".join(f"Tensor? {name}, " for name in Problem._fields[:TENSOR_FIELDS])
LAYER_SCHEMA = _TENSORS_SCHEMA + (
    "bool interleaved, bool weight_on_input, str activation, float? limit, float alpha, float up_offset, "
    f"str backend, str precision, bool batch_invariant, int partitions, int? max_sms, {ROUTING_SCHEMA}"
)


def flatten(p: Problem) -> tuple[Any, ...]:
    a, routing = p.activation, routing_fields(_UNUSED_ROUTING if p.routing is None else p.routing)
    return (*p.tensors, p.interleaved, p.weight_on_input, a.name, a.limit, a.alpha, a.up_offset, *p.options, *routing)


def unflatten(arguments: Sequence[Any]) -> Problem:
    name, limit, alpha, up_offset, *rest = arguments[TENSOR_FIELDS + 2 :]
    problem, split = Problem(*arguments[: TENSOR_FIELDS + 2]), len(Options._fields)
    return problem._replace(
        activation=Activation(name, limit=limit, alpha=alpha, up_offset=up_offset),
        options=Options(*rest[:split]),
        routing=None if problem.router is None else routing_from(rest[split:]),
    )


# `quantized_layer`: each matrix's format and group size, then each one's parts, then `layer`'s with None for those.

_PARTS_START = 2 * len(QUANTIZABLE)
_LAYER_START = _PARTS_START + len(QUANTIZABLE) * len(PARTS)
_MATRICES_SCHEMA = (
    f"{''.join(f'str? {name}_format, SymInt {name}_group_size, ' for name in QUANTIZABLE)}"
    f"{''.join(f'Tensor? {name}_{part}, ' for name in QUANTIZABLE for part in PARTS)}"
)
QUANTIZED_SCHEMA = _MATRICES_SCHEMA + LAYER_SCHEMA


def flatten_quantized(p: Problem) -> tuple[Any, ...]:
    formats: list[Any] = []
    parts: list[Any] = []
    fields = list(flatten(p))
    for name in QUANTIZABLE:
        if isinstance(weight := getattr(p, name), QuantizedWeight):
            formats += [weight.format, weight.group_size]
            parts += parts_of(weight)
            fields[Problem._fields.index(name)] = None
        else:
            formats += [None, 0]
            parts += [None] * len(PARTS)
    return *formats, *parts, *fields


def unflatten_quantized(arguments: Sequence[Any]) -> Problem:
    weights: dict[str, Any] = {}
    for index, name in enumerate(QUANTIZABLE):
        (format, group_size), start = arguments[2 * index : 2 * index + 2], _PARTS_START + index * len(PARTS)
        if format is not None:
            weights[name] = from_parts(format, group_size, *arguments[start : start + len(PARTS)])
    return unflatten(arguments[_LAYER_START:])._replace(**weights)


# `trainable_layer`: the adapters' factors, then `quantized_layer`'s. A schema has at most 64: scalars go by type.

GENERAL_SCHEMA = (
    f"{''.join(f'Tensor? {name}, ' for name in FACTORS)}{_MATRICES_SCHEMA}{_TENSORS_SCHEMA}"
    "str words, int[] counts, float[] numbers, float? limit, int? max_sms"
)


def flatten_general(p: Problem) -> tuple[Any, ...]:
    a, o, r = p.activation, p.options, _UNUSED_ROUTING if p.routing is None else p.routing
    words = " ".join((a.name, o.backend, o.precision, r.scoring, r.group_score))
    flags = [int(flag) for flag in (p.interleaved, p.weight_on_input, o.batch_invariant, r.renormalize)]
    counts = [*flags, o.partitions, r.top_k, r.groups, r.top_groups]
    scales = [1.0 if lora is None else lora.scale for lora in (p.gate_up_lora, p.down_lora)]
    tensors = flatten_quantized(p)[: _LAYER_START + TENSOR_FIELDS]
    return *p.factors, *tensors, words, counts, [a.alpha, a.up_offset, r.scale, *scales], a.limit, o.max_sms


def unflatten_general(arguments: Sequence[Any]) -> Problem:
    *tensors, words, counts, (alpha, up_offset, scale, *scales), limit, max_sms = arguments[len(FACTORS) :]
    name, backend, precision, scoring, group_score = words.split()
    interleaved, weight_on_input, batch_invariant, renormalize = map(bool, counts[:4])
    partitions, top_k, groups, top_groups = counts[4:]
    options = (backend, precision, batch_invariant, partitions, max_sms)
    routing = (top_k, scoring, renormalize, groups, top_groups, scale, group_score)
    fields = (*tensors, interleaved, weight_on_input, name, limit, alpha, up_offset, *options, *routing)
    pairs = zip(arguments[0:4:2], arguments[1:4:2], scales, strict=True)
    first, second = (None if a is None else LoRA(a, b, own) for a, b, own in pairs)
    return unflatten_quantized(fields)._replace(gate_up_lora=first, down_lora=second)
