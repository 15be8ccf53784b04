"""Registers the layer and its backward pass as `torch.library` operators, for autograd and compilers.

A changed schema needs a new name: `torch.compile` keeps graphs on disk, and knows operators by name alone.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..problem import TRAINABLE, Problem, Routed, Saved
from ..torch_compat import has_storage, in_dispatch_mode, in_functorch
from .backward import empty_gradient, layer_backward
from .codec import SCHEMA, decode, encode, tensor_paths
from .flops import count_flops
from .prepared import prepare


def define(name: str, function: Callable[..., Any], fake: Callable[..., Any], arguments: str, outputs: int) -> Any:
    """Register an operator whose first argument is the codec's tensors. `vmap` runs it once for each sample."""
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * outputs)})"
    operator = torch.library.custom_op(f"moefuse::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)

    def batched(info: Any, dims: Sequence[Any], *given: Any) -> Any:
        samples = [operator(*_sample(given, dims, index)) for index in range(info.batch_size)]
        if outputs == 1:
            return torch.stack(samples), 0
        return tuple(map(torch.stack, zip(*samples, strict=True))), (0,) * outputs

    operator.register_vmap(batched)
    return operator


def _sample(value: Any, dim: Any, index: int) -> Any:
    if isinstance(dim, list | tuple):
        return [_sample(item, own, index) for item, own in zip(value, dim, strict=True)]
    return value if dim is None else value.select(dim, index)


def call_operator(problem: Problem, training: bool) -> tuple[Tensor, Routed]:
    tensors, *scalars = encode(problem)
    count_flops()
    if training and not torch.compiler.is_compiling() and in_functorch():
        outputs = _Transformed.apply(SimpleNamespace(values=scalars), *tensors)
    else:
        outputs = layer_operator(tensors, *scalars, training)
    return outputs[0], Routed(*outputs[1:4])


def _empty_outputs(problem: Problem, training: bool) -> tuple[Tensor, Routed, Saved]:
    x = problem.x
    return x.new_empty(x.shape), Routed.empty(problem), Saved.empty(problem, x.shape[0] if training else 0)


def _layer(*arguments: Any) -> tuple[Tensor, ...]:
    problem, training = decode(*arguments[:-1]), arguments[-1]
    y, routed, saved = _empty_outputs(problem, training)
    prepare(problem, training)(problem, y, None if problem.routing is None else routed, *[saved] * training)
    return y, *routed, *saved


def _fake_layer(*arguments: Any) -> tuple[Tensor, ...]:
    y, routed, saved = _empty_outputs(decode(*arguments[:-1]), arguments[-1])
    return y, *routed, *saved


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.scalars = inputs[1:4]
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *read_in_backward(inputs[0], inputs[3]))


def read_in_backward(tensors: Sequence[Tensor], layout: str) -> list[Tensor | None]:
    """Leave out the selection bias, which a trainer may update before the backward pass."""
    return [None if path == "selection_bias" else t for path, t in zip(tensor_paths(layout), tensors, strict=True)]


def _backward(ctx: Any, grad_y: Tensor | None, *grad_others: Tensor | None) -> tuple[Any, ...]:
    grads = _gradients_by_place(ctx, ctx.needs_input_grad[0], (grad_y, *grad_others[:2]))
    return grads, *no_gradients(ctx)


def _gradients_by_place(ctx: Any, needed: Sequence[bool], grad_outputs: Any) -> list[Tensor | None]:
    tensors = list(ctx.saved_tensors)
    routed, saved = Routed(*(tensors.pop(0) for _ in Routed._fields)), [tensors.pop(0) for _ in Saved._fields]
    problem, paths = decode(tensors, *ctx.scalars), tensor_paths(ctx.scalars[-1])
    wanted = tuple(path for path, needs in zip(paths, needed, strict=True) if needs and path in TRAINABLE)
    grads = gradients_of(ctx, problem, routed, saved, grad_outputs, wanted)
    return [grads.get(path) for path in paths]


def gradients_of(
    ctx: Any, p: Problem, routed: Routed, saved: list[Tensor], grad_outputs: Any, wanted: tuple[str, ...]
) -> dict[str, Tensor]:
    """Run the backward pass, straight on its backend unless something traces it or may differentiate it."""
    if grad_outputs[0] is None:
        grad_outputs = (p.x.new_zeros(p.x.shape), *grad_outputs[1:])
    if _runs_eagerly((*grad_outputs, p.x)):
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `saved` is now their only holder.
        return layer_backward(p, routed, saved, grad_outputs, wanted)
    tensors, *scalars = encode((p, routed, Saved(*saved), wanted))
    count_flops()
    if in_functorch():
        every = _TransformedBackward.apply(SimpleNamespace(values=scalars), *grad_outputs, *tensors)
    else:
        every = _backward_operator(tensors, *scalars, *grad_outputs)
    return {name: grad for name, grad in zip(TRAINABLE, every, strict=True) if name in wanted}


class _Transformed(torch.autograd.Function):
    """Wraps the operator for `torch.func`, whose transforms do not take an operator's own autograd formula."""

    generate_vmap_rule = True

    @staticmethod
    def forward(scalars: Any, *tensors: Tensor) -> Any:
        return layer_operator(list(tensors), *scalars.values, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _setup_context(ctx, (inputs[1:], *inputs[0].values), output)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Any:
        return None, *_gradients_by_place(ctx, ctx.needs_input_grad[1:], grad_outputs[:3])


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(scalars: Any, *tensors: Tensor) -> Any:
        return _backward_operator(list(tensors[3:]), *scalars.values, *tensors[:3])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        raise RuntimeError("moefuse has no autograd formula for its backward pass, and so no second derivative")


def no_gradients(ctx: Any) -> list[Any]:
    """Return the gradients of an operator's arguments after its tensors. Torch takes an empty list for one of those."""
    return [[] if isinstance(needs, list) else None for needs in ctx.needs_input_grad[1:]]


def _runs_eagerly(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether nothing traces this backward pass, or wants to differentiate it."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or in_dispatch_mode() or in_functorch():
        return False
    plain = all(t is None or (type(t) in (Tensor, torch.nn.Parameter) and has_storage(t)) for t in tensors)
    return plain and not any(t is not None and t.is_meta for t in tensors)


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    p, routed, saved, wanted = decode(*arguments[:-3])
    grads = layer_backward(p, routed, list(saved), arguments[-3:], wanted)
    return tuple(grads[name] if name in wanted else p.x.new_empty(0) for name in TRAINABLE)


def _fake_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    p, _, _, wanted = decode(*arguments[:-3])
    return tuple(empty_gradient(p.trainable[name]) if name in wanted else p.x.new_empty(0) for name in TRAINABLE)


layer_operator = define("moe", _layer, _fake_layer, f"{SCHEMA}, bool training", 1 + len(Routed._fields + Saved._fields))
layer_operator.register_autograd(_backward, setup_context=_setup_context)

# Autograd batches gradients (`is_grads_batched`) only through an operator whose schema has no `Tensor[]`.
_backward_operator = define(
    f"moe_backward_{len(TRAINABLE)}",
    _gradients,
    _fake_gradients,
    f"{SCHEMA.replace('Tensor[]', 'Tensor?[]')}, Tensor grad_y, Tensor? grad_logits, Tensor? grad_weights",
    len(TRAINABLE),
)
