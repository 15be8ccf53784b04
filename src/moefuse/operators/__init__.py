"""The layer as `torch.library` operators, for autograd and compilers.

Each argument costs every call time, so there are three: `layer` for dense inference, `quantized_layer`, and
`trainable_layer`, which also takes adapters and has a backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from ..execution import prepare
from ..problem import Problem, Routed, Saved
from .backward import run_backward, save_for_backward
from .schemas import (
    GENERAL_SCHEMA,
    LAYER_SCHEMA,
    QUANTIZED_SCHEMA,
    define,
    flatten,
    flatten_general,
    flatten_quantized,
    unflatten,
    unflatten_general,
    unflatten_quantized,
)


def call_operator(problem: Problem, training: bool) -> tuple[Tensor, Routed]:
    if training or problem.adapted:
        outputs = _general_op(training, *flatten_general(problem))
    else:
        outputs = _quantized_op(*flatten_quantized(problem)) if problem.quantized else _layer_op(*flatten(problem))
    return outputs[0], Routed(*outputs[1:4])


def empty_routed(p: Problem) -> Routed:
    """Without a router the three have no columns."""
    tokens, (experts, top_k) = p.x.shape[0], (0, 0) if p.routing is None else (p.experts, p.top_k)
    logits, weights = (p.x.new_empty(tokens, columns, dtype=torch.float32) for columns in (experts, top_k))
    return Routed(logits, weights, torch.empty_like(weights, dtype=torch.int32))


def _empty_outputs(problem: Problem) -> tuple[Tensor, ...]:
    return problem.x.new_empty(problem.x.shape), *empty_routed(problem)


def _outputs(problem: Problem, *saved: Saved) -> tuple[Tensor, ...]:
    y, *routed = _empty_outputs(problem)
    prepare(problem, bool(saved))(problem, y, None if problem.routing is None else Routed(*routed), *saved)
    return y, *routed


def _general(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    problem = unflatten_general(arguments)
    saved = Saved.empty(problem, problem.x.shape[0] if training else 0)
    return *(_outputs(problem, saved) if training else _outputs(problem)), *saved


def _empty_general(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    problem = unflatten_general(arguments)
    return *_empty_outputs(problem), *Saved.empty(problem, problem.x.shape[0] if training else 0)


_layer_op = define(
    "layer",
    lambda *given: _outputs(unflatten(given)),
    lambda *given: _empty_outputs(unflatten(given)),
    LAYER_SCHEMA,
    4,
)
_quantized_op = define(
    "quantized_layer",
    lambda *given: _outputs(unflatten_quantized(given)),
    lambda *given: _empty_outputs(unflatten_quantized(given)),
    QUANTIZED_SCHEMA,
    4,
)
_general_op = define("trainable_layer", _general, _empty_general, f"bool training, {GENERAL_SCHEMA}", 8)
_general_op.register_autograd(run_backward, setup_context=save_for_backward)
