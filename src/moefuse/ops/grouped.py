"""Offers one grouped GEMM as a differentiable operator, for layers that run other code between their two."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import backends
from ..backends.backward import Backward, Operand
from ..backends.base import Needs
from ..backends.layout import dense_as
from ..problem import GroupedLinear
from ..tensors import made_current
from ..torch_compat import disable_autocast
from .codec import SCHEMA, decode, encode, tensor_paths
from .flops import count_flops
from .library import define, no_gradients


def grouped_linear(p: GroupedLinear) -> Tensor:
    count_flops()
    return _linear_operator(*encode(p))


def _steps(p: GroupedLinear) -> Backward:
    device = p.rows.device
    return backends.load(backends.dispatch(p.options.backend, device, needs=Needs([p.weight])).backend).backward(device)


def _operand(p: GroupedLinear) -> Operand:
    return Operand(dense_as(p.rows), p.ids.shape[1] if p.by_token else 1)


def _blank_result(*encoded: Any) -> Tensor:
    p = decode(*encoded)
    return p.rows.new_zeros(p.ids.shape[0] * p.ids.shape[1], p.weight.shape[2 if p.transposed else 1])


def _linear(*encoded: Any) -> Tensor:
    p, out = decode(*encoded), _blank_result(*encoded)
    if out.numel():
        with made_current(out.device), disable_autocast():
            plan = (steps := _steps(p)).sort(dense_as(p.ids), p.weight.shape[0])
            steps.linear(_operand(p), p.weight, plan, out, p.transposed, p.options.batch_invariant)
    return out


def _blank_gradient(*arguments: Any) -> Tensor:
    weight = decode(*arguments[:-1]).weight
    return weight.new_zeros(weight.shape)


def _wgrad(*arguments: Any) -> Tensor:
    p, grad, out = decode(*arguments[:-1]), Operand(dense_as(arguments[-1]), 1), _blank_gradient(*arguments)
    if p.ids.numel():
        with made_current(out.device), disable_autocast():
            plan = (steps := _steps(p)).sort(dense_as(p.ids), len(out))
            steps.wgrad(grad, _operand(p), plan, out)
    return out


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.scalars = inputs[1:]
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    p, paths, grads = decode(ctx.saved_tensors, *ctx.scalars), tensor_paths(ctx.scalars[-1]), {}
    wanted = [path for path, needs in zip(paths, ctx.needs_input_grad[0], strict=True) if needs]
    if "rows" in wanted:
        by_slot = grouped_linear(GroupedLinear(grad, p.weight, p.ids, p.options, transposed=not p.transposed))
        grads["rows"] = by_slot.unflatten(0, p.ids.shape).sum(1) if p.by_token else by_slot
    if "weight" in wanted:
        if p.transposed:
            raise RuntimeError("moefuse has no second derivative with respect to an expert's weights")
        grads["weight"] = _wgrad_operator(*encode(p), grad)
    return [grads.get(path) for path in paths], *no_gradients(ctx)


_linear_operator = define("grouped_linear", _linear, _blank_result, SCHEMA, 1)
_linear_operator.register_autograd(_backward, setup_context=_setup_context)
_wgrad_operator = define("grouped_wgrad", _wgrad, _blank_gradient, f"{SCHEMA}, Tensor grad", 1)
