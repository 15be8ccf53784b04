"""The reader of a quantised checkpoint, any of whose matrices may have been left as it was."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import QuantizedWeight, Weight
from ..formats.weight import from_parts, parts_of
from .matrices import DenseReader
from .schemes.base import Scheme
from .stacking import described, stacked
from .stored import Shape, StoredMatrix


class QuantisedReader(DenseReader):
    """A matrix's tensors say whether it is quantised. Only the config says what they mean."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: Any, dtype: torch.dtype | None, copy: bool, scheme: Scheme
    ) -> None:
        super().__init__(tensors, device, dtype, copy)
        self._scheme = scheme

    def has(self, matrix: str) -> bool:
        return StoredMatrix(self.tensors, self.used, matrix).exists()

    def skip(self, matrices: Sequence[str]) -> None:
        modules = set(matrices)
        self.used.update(name for name in self.tensors if name.rpartition(".")[0] in modules)

    def shape(self, matrix: str, dims: int, transposed: bool = False) -> tuple[int, ...]:
        if (stored := self._quantised(matrix, transposed)) is None:
            return super().shape(matrix, dims, transposed)
        return _as_stored(self._scheme.size(stored, dims), stored)

    def matrix(self, matrix: str, shape: tuple[int, ...], transposed: bool, only: list[int] | None = None) -> Weight:
        if (stored := self._quantised(matrix, transposed)) is None:
            return super().matrix(matrix, shape, transposed, only)
        stack = self._scheme.read(stored, _as_stored(shape, stored))
        parts = parts_of(stack if only is None else stack[only])
        placed = (None if part is None else part.to(device=self._device, copy=self._copy) for part in parts)
        return from_parts(stack.format, stack.group_size, *placed)

    def stack(self, experts: Sequence[Sequence[str]], shape: tuple[int, int], transposed: bool) -> Weight:
        found = {matrix: self._quantised(matrix, transposed) for matrices in experts for matrix in matrices}
        quantised = [stored for stored in found.values() if stored is not None]
        if not quantised:
            return super().stack(experts, shape, transposed)
        if dense := next((matrix for matrix, stored in found.items() if stored is None), None):
            if not self.has(dense):
                raise ValueError(f"the tensors of {dense} are missing")
            raise _unlike(f"{dense}.weight", "not quantised", quantised[0].module, "quantised")
        weights = [self._scheme.read(stored, _as_stored(shape, stored)) for stored in quantised]
        _check_alike(quantised, weights)
        return stacked(weights, len(experts), self._device)

    def plain(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        if evidence := StoredMatrix(self.tensors, self.used, name.removesuffix(".weight")).quantised_part():
            raise ValueError(
                f"{evidence} is part of a quantised matrix; expected routers, gates and biases unquantised"
            )
        return super().plain(name, shape, dtype)

    def _quantised(self, matrix: str, transposed: bool) -> StoredMatrix | None:
        stored = StoredMatrix(self.tensors, self.used, matrix, transposed and not self._scheme.always_out_in)
        if (evidence := stored.quantised_part()) is None:
            return None
        if exclusion := self._scheme.exclusion(matrix):
            raise ValueError(f"{evidence} is part of a quantised matrix; expected none, since {exclusion} excludes it")
        if stored.transposed and not self._scheme.reads_transposed:
            raise ValueError(
                f"{evidence} is part of a matrix stored [in, out]; expected [out, in] for its quant_method"
            )
        return stored


def _as_stored(size: tuple[int, ...], stored: StoredMatrix) -> tuple[int, ...]:
    return (*size[:-2], size[-1], size[-2]) if stored.transposed else size


def _check_alike(matrices: Sequence[StoredMatrix], weights: Sequence[QuantizedWeight]) -> None:
    static = any(weight.input_scale is not None for weight in weights)
    for stored, weight in zip(matrices, weights, strict=True):
        if described(weight) != described(weights[0]):
            raise _unlike(stored.module, described(weight), matrices[0].module, described(weights[0]))
        if static and weight.input_scale is None:
            owner = next(other for other, its in zip(matrices, weights, strict=True) if its.input_scale is not None)
            part = next(filter(owner.has, ("input_global_scale", "activation_scale", "input_scale")))
            raise ValueError(f"the tensor {stored.name(part)} is missing; expected it, as there is {owner.name(part)}")


def _unlike(one: str, its_layout: str, other: str, other_layout: str) -> ValueError:
    return ValueError(f"{one} is {its_layout}, and {other} is {other_layout}; expected them alike, to share a stack")
