"""Multiply by dense or packed matrices outside a layer, such as a model's projections and its head."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import activation_format
from ...formats.weight import map_parts
from . import extension, heuristics, records

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def unsupported(weights: Sequence[Weight]) -> str | None:
    """Say why `Linear` cannot take these matrices, or return None."""
    for weight in weights:
        if weight.device.type != "cpu":
            return f"a weight is on {weight.device.type}, not on the CPU"
        if isinstance(weight, Tensor) and weight.dtype not in _DTYPES:
            return f"a weight is {weight.dtype}"
        if len(weight.shape) != 2 or 0 in weight.shape or weight.shape[1] != weights[0].shape[1]:
            return f"a weight has shape {list(weight.shape)}; expected matrices with the same columns, not empty"
        if reason := records.unreadable("a weight", weight):
            return reason
    return extension.missing() if weights else "there are no weights"


class Linear:
    """Computes `x @ weight.T + bias` for matrices `[N, K]` that share their input, with the results side by side.

    It reads the memory that the tensors have when it is made, and keeps that alive. Autograd and tracers do not see
    a call. Under "a8", the matrices that can take int8 activations do, and the others keep x's precision.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        biases: Sequence[Tensor | None] | None = None,
        *,
        precision: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        if reason := unsupported(weights):
            raise ValueError(f"the CPU kernels cannot run this projection: {reason}")
        self.sizes = [weight.shape[0] for weight in weights]
        self.in_features, self.out_features = weights[0].shape[1], sum(self.sizes)
        native, projections = extension.module(), []
        self._alive: list[Weight | None] = []
        columns = accumulate(self.sizes[:-1], initial=0)
        for weight, bias, column in zip(weights, biases or [None] * len(weights), columns, strict=True):
            if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype not in _DTYPES or not bias.is_cpu):
                given = f"{bias.dtype} {list(bias.shape)} on {bias.device}"
                raise ValueError(f"a bias is {given}; expected {weight.shape[0]} floats on the CPU")
            weight = map_parts(weight, Tensor.detach) if isinstance(weight, QuantizedWeight) else weight.detach()
            bias = None if bias is None else bias.detach().contiguous()
            self._alive += [weight, bias]
            projections += records.projections_of(weight, bias, column, activation_format(precision, weight) == "int8")
        gemv_rows = 0 if batch_invariant else heuristics.GEMV_ROWS
        self.record = native.Linear(projections, False, gemv_rows, *heuristics.LINEAR_TASK)
        self._run, self._kernels = self.record.run_dense, extension.kernels()
        self._types = {dtype: records.type_of(dtype) for dtype in _DTYPES}

    def __call__(self, x: Tensor) -> Tensor:
        """Return `[..., out_features]` in x's dtype. `y.split(self.sizes, -1)` has each matrix's part."""
        *leading, columns = x.shape
        if columns != self.in_features or not x.is_cpu or (element := self._types.get(x.dtype)) is None:
            given = f"{x.dtype} {list(x.shape)} on {x.device}"
            raise ValueError(f"x is {given}; expected rows of {self.in_features} 16- or 32-bit floats on the CPU")
        x, y = x.contiguous(), x.new_empty(*leading, self.out_features)
        if tokens := x.numel() // columns:
            self._run(self._kernels, torch.get_num_threads(), element, x.data_ptr(), y.data_ptr(), tokens)
        return y
