"""Run one token of each sequence through a whole pre-norm decoder layer, in one call of the C++ kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from . import backend, extension, native, records
from .linear import Linear

HEAD_UNIT = 16  # A head's size is a multiple of this, the widest vector.


class Norm(NamedTuple):
    """Describes an RMS norm over each run of as many values as its contiguous weight has."""

    weight: Tensor
    epsilon: float


class Dense(NamedTuple):
    """Describes `linear(x)[order] + cat(biases)`. There may be no biases, and they are contiguous."""

    linear: Linear
    order: list[int]
    biases: Sequence[Tensor]


class DecoderLayer:
    """Computes grouped-query attention with rotary embeddings, and then a MoE block, each added to its input.

    `norms` come before the attention and the block, and then perhaps on the queries and the keys. `cache` is the
    cache's `(batch, key heads, head size)`. It reads the memory that the tensors have when it is made, and keeps that
    alive. Autograd and tracers do not see a call.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        cache: tuple[int, int, int],
        norms: Sequence[Norm],
        qkv: Dense,
        output: Dense,
        scales: tuple[float, float],  # These multiply the attention's scores, and what is added to the residual.
        block: Problem | None,
    ) -> None:
        module, (batch, key_heads, size) = extension.module(), cache
        self.dtype, self.cache, self._alive = dtype, cache, (norms, qkv, output, block)
        described = [module.Norm(records.array_of(norm.weight), len(norm.weight), norm.epsilon) for norm in norms]
        described += [module.Norm()] * (4 - len(norms))
        projections = [
            module.Dense(dense.linear.record, dense.order, list(map(records.array_of, dense.biases)))
            for dense in (qkv, output)
        ]
        experts = None if block is None else _record_of(block)
        self.runs_block = experts is not None
        sizes = batch, qkv.linear.in_features, output.linear.in_features // size, key_heads, size
        element = records.type_of(dtype)
        self._run = module.DecoderLayer(
            element, *sizes, *described, *projections, *scales, experts or module.Layer()
        ).run
        self._step, self._kernels = module.DecoderStep, extension.kernels()
        self._rotations, self._row_bytes = ((1, 1, size), (batch, 1, size)), size * dtype.itemsize

    def takes(self, cos: Tensor, sin: Tensor, mask: Tensor | None, length: int) -> bool:
        """Tell whether the kernels can read these inputs, when the cache holds that many positions."""
        if not (cos.shape == sin.shape and cos.shape in self._rotations and cos.dtype == sin.dtype == self.dtype):
            return False
        if not (cos.is_cpu and sin.is_cpu and cos.is_contiguous() and sin.is_contiguous()):
            return False
        if mask is None:
            return True
        readable = mask.dtype == torch.bool and mask.is_cpu and mask.stride(-1) == 1
        return readable and mask.shape == (self.cache[0], 1, 1, length + 1)

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, keys: Tensor, values: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """Return y, and the block's input unless it `runs_block`. The caller then adds the block's result to y.

        `keys` and `values` are contiguous, with room for the position `length`, which this fills.
        """
        x = x.contiguous()
        y = torch.empty_like(x)
        normalized = y if self.runs_block else torch.empty_like(x)
        step = self._step(
            *(x.data_ptr(), y.data_ptr(), normalized.data_ptr()),
            *(cos.data_ptr(), sin.data_ptr(), self._row_bytes if cos.shape[0] > 1 else 0),
            *((0, 0) if mask is None else (mask.data_ptr(), mask.stride(0))),
            *(keys.data_ptr(), values.data_ptr(), keys.shape[2], length),
        )
        self._run(self._kernels, torch.get_num_threads(), step)
        return y, normalized


def _record_of(block: Problem) -> Any:
    """Return a checked block's record, or None unless the kernels run it whole from its own tensors."""
    schedule = backend.schedules(block)[0]
    if schedule.through_torch or block.x.shape[0] > backend.tokens_per_call(block):
        return None
    return native.record_of(block, schedule)
