"""Turn stored matrices into weights. A quantized checkpoint differs in its reader, and nowhere else."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_tensor
from ..formats import QuantizedWeight, Weight
from ..formats.slicing import repack
from ..formats.weight import map_parts, replace
from ..settings import current_options
from .matrix_parts import Shape, StoredMatrix, get_checked
from .schemes.base import Scheme
from .shards import StoredTensors
from .stacking import layout_of, stack_matrices, stack_tensors

_QUANTIZED = re.compile(r"[._](scales?|scale_inv|scale_2|packed|blocks|qweight|qzeros|absmax|SCB)$")


class DenseReader:
    """This reads 16- and 32-bit tensors, and records their names in `used`.

    A matrix is named without the `.weight` that `nn.Linear` adds, and is returned as `[..., out, in]`.
    """

    def __init__(self, tensors: Mapping[str, Tensor], device: Any, dtype: torch.dtype | None, copy: bool) -> None:
        self._mapped = not copy and isinstance(tensors, StoredTensors)
        self.tensors, self.used = tensors, set[str]()
        self._device, self._dtype, self._copy = device, dtype, copy
        self._stored_dtype: torch.dtype | None = None  # of the experts' matrices, if any is unquantized

    def has(self, matrix: str) -> bool:
        return self._name_of(matrix) in self.tensors

    def skip(self, matrices: set[str], names: Sequence[str]) -> None:
        """Count those of the names that belong to these matrices as used, whether or not they are read."""
        self.used.update(map(self._name_of, matrices))

    def shape(self, matrix: str, dims: int, transposed: bool = False) -> tuple[int, ...]:
        tensor = self._read(self._name_of(matrix), ("E", "out", "in")[-dims:], FLOATS)
        return tuple((tensor.mT if transposed else tensor).shape)

    def matrix(self, matrix: str, shape: tuple[int, ...], transposed: bool, only: list[int] | None = None) -> Weight:
        """Read a stack of the experts' matrices, keeping its stored strides. `only` names the experts to read."""
        stack = self._stored_matrix(matrix, shape, transposed)
        return self._placed(stack if only is None else stack[only])

    def stack(self, experts: Sequence[Sequence[str]], shape: tuple[int, int], transposed: bool) -> Weight:
        """Build `[experts, rows, in]` from each expert's matrices of that shape, one below the other."""
        parts = [self._stored_matrix(matrix, shape, transposed) for matrices in experts for matrix in matrices]
        return stack_tensors(parts, self._device, self._dtype, not self._mapped).view(len(experts), -1, shape[1])

    def plain(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        """Read a router or a bias, after the experts have been read. A vector may be stored as one row."""
        row = len(shape) == 1 and isinstance(found := self.tensors.get(name), Tensor) and found.dim() == 2
        tensor = self._read(name, (1, *shape) if row else shape, FLOATS)
        apart = tensor.dtype != self._stored_dtype if self._stored_dtype else tensor.dtype == torch.float32
        if dtype is None and apart:
            dtype = tensor.dtype  # its model keeps it in another dtype than the experts, on purpose
        return self._placed(tensor[0] if row else tensor, dtype)

    def _name_of(self, matrix: str) -> str:
        return matrix if matrix in self.tensors else f"{matrix}.weight"

    def _stored_matrix(self, matrix: str, shape: tuple[int, ...], transposed: bool) -> Tensor:
        stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        alike = FLOATS if self._stored_dtype is None or self._dtype else (self._stored_dtype,)
        tensor = self._read(self._name_of(matrix), stored, alike)
        self._stored_dtype = self._stored_dtype or tensor.dtype
        return tensor.mT if transposed else tensor

    def _read(self, name: str, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        tensor = get_checked(self.tensors, name, None, None)
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise ValueError(f"{name} is quantized, with dtype {tensor.dtype}; expected bfloat16, float16 or float32")
        check_tensor(name, tensor, shape, dtypes, None)
        self.used.add(name)
        return tensor

    def _placed(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(device=self._device, dtype=dtype or self._dtype, copy=self._copy)


class QuantizedReader(DenseReader):
    """This also reads quantized matrices. The tensors tell which those are, and the config tells what they mean."""

    def __init__(self, scheme: Scheme, *dense_arguments: Any) -> None:
        super().__init__(*dense_arguments)
        self._scheme = scheme

    def has(self, matrix: str) -> bool:
        return StoredMatrix(self.tensors, self.used, matrix).exists()

    def skip(self, matrices: set[str], names: Sequence[str]) -> None:
        self.used.update(name for name in names if name.rpartition(".")[0] in matrices)

    def shape(self, matrix: str, dims: int, transposed: bool = False) -> tuple[int, ...]:
        if (stored := self._quantized(matrix, transposed)) is None:
            return super().shape(matrix, dims, transposed)
        return _as_stored(self._scheme.of(matrix).size(stored, dims), stored)

    def matrix(self, matrix: str, shape: tuple[int, ...], transposed: bool, only: list[int] | None = None) -> Weight:
        if (stored := self._quantized(matrix, transposed)) is None:
            return super().matrix(matrix, shape, transposed, only)
        stack = self._weight(stored, shape)
        stack = stack if only is None else stack[only]
        # The fast kernels read a quantized stack only along its inputs, so one that is stored [in, out] is copied.
        return map_parts(repack(stack), lambda part: part.to(self._device, copy=self._copy))

    def stack(self, experts: Sequence[Sequence[str]], shape: tuple[int, int], transposed: bool) -> Weight:
        found = {matrix: self._quantized(matrix, transposed) for matrices in experts for matrix in matrices}
        quantized = [stored for stored in found.values() if stored is not None]
        if not quantized:
            return super().stack(experts, shape, transposed)
        if dense := next((matrix for matrix, stored in found.items() if stored is None), None):
            if not self.has(dense):
                raise ValueError(f"the tensors of {dense} are missing")
            raise _unlike(f"{dense}.weight", "not quantized", quantized[0].module, "quantized")
        weights = [self._weight(stored, shape) for stored in quantized]
        _check_alike(quantized, weights)
        return stack_matrices(_with_input_scales(quantized, weights), len(experts), self._device, not self._mapped)

    def plain(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        if evidence := StoredMatrix(self.tensors, self.used, name.removesuffix(".weight")).quantized_part():
            raise ValueError(
                f"{evidence} is part of a quantized matrix; expected routers, gates and biases unquantized"
            )
        return super().plain(name, shape, dtype)

    def _weight(self, stored: StoredMatrix, shape: tuple[int, ...]) -> QuantizedWeight:
        return self._scheme.of(stored.module).read(stored, _as_stored(shape, stored))

    def _quantized(self, matrix: str, transposed: bool) -> StoredMatrix | None:
        scheme = self._scheme.of(matrix)
        stored = StoredMatrix(self.tensors, self.used, matrix, transposed and not scheme.always_out_in)
        if (evidence := stored.quantized_part()) is None:
            return None
        if exclusion := scheme.exclusion(matrix):
            raise ValueError(f"{evidence} is part of a quantized matrix; expected none, since {exclusion} excludes it")
        if stored.transposed and not scheme.reads_transposed:
            raise ValueError(
                f"{evidence} is part of a matrix stored [in, out]; expected [out, in] for its quant_method"
            )
        return stored


def _as_stored(size: tuple[int, ...], stored: StoredMatrix) -> tuple[int, ...]:
    return (*size[:-2], size[-1], size[-2]) if stored.transposed else size


def _check_alike(matrices: Sequence[StoredMatrix], weights: Sequence[QuantizedWeight]) -> None:
    first = layout_of(weights[0])
    for stored, weight in zip(matrices, weights, strict=True):
        if layout_of(weight) != first:
            raise _unlike(stored.module, layout_of(weight), matrices[0].module, first)


def _with_input_scales(matrices: Sequence[StoredMatrix], weights: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Give a matrix that calibration never reached the largest static activation scale of the others."""
    known = {stored: w.input_scale for stored, w in zip(matrices, weights, strict=True) if w.input_scale is not None}
    if len(known) in (0, len(weights)):
        return weights
    if weights[0].format == "nvfp4" and current_options().precision == "a4":
        part = next(filter(next(iter(known)).has, ("input_global_scale", "input_scale")))
        lacking = next(stored for stored in matrices if stored not in known)
        raise ValueError(f"the tensor {lacking.name(part)} is missing; expected it, since precision is 'a4'")
    largest = torch.stack(list(known.values())).max()
    return [replace(weight, input_scale=largest) if weight.input_scale is None else weight for weight in weights]


def _unlike(one: str, its_layout: str, other: str, other_layout: str) -> ValueError:
    return ValueError(f"{one} is {its_layout}, and {other} is {other_layout}; expected them alike, to share a stack")


def refuse_scales(names: Sequence[str]) -> None:
    """Refuse scales under a config that names no scheme: the same tensor means different things in different ones."""
    if evidence := next(filter(_QUANTIZED.search, names), None):
        raise ValueError(
            f"the checkpoint is quantized (it has the tensor {evidence}); "
            "expected a quantization_config, or hf_quant_config.json, to say how"
        )
