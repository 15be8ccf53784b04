"""Keeps the operators that programs exported by release 0.1 call. Each decomposes into today's. Schemas are frozen."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..activations import Activation
from ..backends.stages import Down, Plan, Up
from ..formats import QuantizedWeight
from ..formats.activation import Rows
from ..problem import LoRA, Problem, RouterProblem
from ..routing import Routing
from ..settings import Options
from .codec import encode
from .library import layer_operator
from .router import router_operator
from .stages import run_stage

Arguments = dict[str, Any]
_PARTS = ["data", "scale", "global_scale", "zero", "input_scale"]
_MATRICES = ["gate_up", "down", "shared_activated", "shared_down"]
_TENSORS = (
    "x gate_up down gate_up_bias down_bias weights ids expert_map router router_bias selection_bias "
    "shared_activated shared_linear shared_down shared_gate"
)
_RENAMED = {"shared_activated": "shared_gate_up", "shared_linear": "shared_up"}
_ACTIVATION = "str activation, float? limit, float alpha, float up_offset"
_OPTIONS = "str backend, str precision, bool batch_invariant, int partitions, int? max_sms"
_ROUTING = "int top_k, str scoring, bool renormalize, int groups, int top_groups, float scale, str group_score"
_DENSE = ", ".join(f"Tensor? {name}" for name in _TENSORS.split())
_PACKED = ", ".join(
    [f"str? {name}_format, SymInt {name}_group_size" for name in _MATRICES]
    + [f"Tensor? {name}_{part}" for name in _MATRICES for part in _PARTS]
)
_LAYER = f"{_DENSE}, bool interleaved, bool weight_on_input, {_ACTIVATION}, {_OPTIONS}, {_ROUTING}"
_TRAINABLE = (
    f"bool training, Tensor? gate_up_a, Tensor? gate_up_b, Tensor? down_a, Tensor? down_b, {_PACKED}, {_DENSE}, "
    "str words, int[] counts, float[] numbers, float? limit, int? max_sms"
)
_STAGE = (
    "Tensor{} h, Tensor{}? h_scale, str? h_format, Tensor? h_global_scale, bool swizzled, Tensor row_of, Tensor slots, "
    "Tensor bounds, Tensor tiles, int tile_rows, int global_experts, str? format, SymInt group_size, "
    f"Tensor? {', Tensor? '.join(_PARTS)}, Tensor? bias, Tensor? weights, int share, int shares, {_OPTIONS}"
)
_library = torch.library.Library("moefuse", "FRAGMENT")


def _names(schema: str) -> list[str]:
    return [argument.split()[1] for argument in schema.split(", ")]


def _record(record: Callable[..., Any], schema: str, given: Arguments) -> Any:
    return record(**{name: given[name] for name in _names(schema)})


def _activation(given: Arguments) -> Activation:
    return Activation(given["activation"], limit=given["limit"], alpha=given["alpha"], up_offset=given["up_offset"])


def _weight(given: Arguments, prefix: str) -> QuantizedWeight:
    return QuantizedWeight(**{name: given[prefix + name] for name in ("format", "group_size", *_PARTS)})


def _layer(given: Arguments, outputs: int = 4, **adapters: LoRA) -> Any:
    given |= {name: _weight(given, f"{name}_") for name in _MATRICES if given.get(f"{name}_format")}
    problem = Problem(
        **{_RENAMED.get(name, name): given[name] for name in (*_TENSORS.split(), "interleaved", "weight_on_input")},
        **adapters,  # type: ignore[arg-type]
        activation=_activation(given),
        routing=None if given["router"] is None else _record(Routing, _ROUTING, given),
        options=_record(Options, _OPTIONS, given),
    )
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in problem.trainable.values())
    return layer_operator(*encode(problem), given.get("training", training))[:outputs]


def _trainable_layer(given: Arguments) -> Any:
    words, counts, (*numbers, up_scale, down_scale) = given["words"].split(), given["counts"], given["numbers"]
    names = "activation backend precision scoring group_score interleaved weight_on_input batch_invariant renormalize"
    names += " partitions top_k groups top_groups alpha up_offset scale"
    given |= zip(names.split(), (*words, *map(bool, counts[:4]), *counts[4:], *numbers), strict=True)
    scales = {
        name: scale for name, scale in (("gate_up", up_scale), ("down", down_scale)) if given[f"{name}_a"] is not None
    }
    return _layer(
        given, 8, **{f"{n}_lora": LoRA(given[f"{n}_a"], given[f"{n}_b"], scale) for n, scale in scales.items()}
    )


def _route(given: Arguments) -> Any:
    options = Options(backend=given["backend"], batch_invariant=given["batch_invariant"])
    problem = RouterProblem(
        given["logits"], _record(Routing, _ROUTING, given), options, None, None, given["selection_bias"]
    )
    return router_operator(*encode(problem))[1:]


def _stage(given: Arguments) -> None:
    stage: Any = (
        partial(Down, out=given["out"])
        if "out" in given
        else partial(Up, x=given["x"], activation=_activation(given), interleaved=given["interleaved"])
    )
    fields = {name: given[name] for name in ("bias", "weights")} | {
        "down" if "out" in given else "gate_up": _weight(given, "") if given["format"] else given["data"],
        "h": Rows(*(given[name] for name in ("h", "h_scale", "h_format", "h_global_scale", "swizzled"))),
        "plan": Plan(*(given[name] for name in Plan._fields)),
        "partitions": ((given["share"], given["shares"]),),
    }
    run_stage(stage(**fields, options=_record(Options, _OPTIONS, given)))


def _define(name: str, schema: str, outputs: int, function: Callable[[Arguments], Any]) -> None:
    names = _names(schema)
    _library.define(f"{name}({schema}) -> ({', '.join(['Tensor'] * outputs)})")
    _library.impl(name, lambda *given: function(dict(zip(names, given, strict=True))), "CompositeImplicitAutograd")


_define("layer", _LAYER, 4, _layer)
_define("quantized_layer", f"{_PACKED}, {_LAYER}", 4, _layer)
_define("trainable_layer", _TRAINABLE, 8, _trainable_layer)
_define("route", f"Tensor logits, Tensor? selection_bias, {_ROUTING}, str backend, bool batch_invariant", 2, _route)
_define(
    "gather_gemm_activation", f"Tensor x, bool interleaved, {_ACTIVATION}, {_STAGE.format('(a!)', '(b!)')}", 0, _stage
)
_define("gemm_finalize", f"Tensor(a!) out, {_STAGE.format('', '')}", 0, _stage)
