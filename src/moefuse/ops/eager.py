"""Differentiates an eager call without the dispatcher, whose host time would exceed a small step's GPU time."""

from typing import Any

import torch
from torch import Tensor

from ..problem import Problem, Routed, Saved
from .library import gradients_of
from .signature import Skeleton


class EagerLayer(torch.autograd.Function):
    """Takes a problem, its prepared forward pass and skeleton, and that skeleton's tensors."""

    @staticmethod
    def forward(ctx: Any, p: Problem, forward: Any, skeleton: Skeleton, keep_routing: bool, *tensors: Tensor) -> Any:
        y, saved = torch.empty_like(p.x, memory_format=torch.contiguous_format), Saved.empty(p, p.x.shape[0])
        routed = None if p.routing is None else Routed.empty(p)
        forward(p, y, routed, saved)
        ctx.skeleton = skeleton
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(routed or (None, None, None)), *saved, *tensors)
        if routed is None or not keep_routing:
            return y
        ctx.mark_non_differentiable(routed.ids)
        return y, *routed

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, *grad_routed: Tensor | None) -> Any:  # type: ignore[override]
        skeleton, tensors, kept = ctx.skeleton, ctx.saved_tensors, 3 + len(Saved._fields)
        p, routed, saved = skeleton.problem(tensors[kept:]), Routed(*tensors[:3]), list(tensors[3:kept])
        del tensors
        needed = zip(skeleton.paths, skeleton.trainable, ctx.needs_input_grad[4:], strict=True)
        wanted = tuple(path for path, trainable, needs in needed if trainable and needs)
        grads = gradients_of(ctx, p, routed, saved, (grad_y, *(grad_routed[:2] or (None, None))), wanted)
        return None, None, None, None, *map(grads.get, skeleton.paths)
