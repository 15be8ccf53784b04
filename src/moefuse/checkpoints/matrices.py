"""How one stored matrix becomes a weight. A quantised checkpoint differs in its reader, and nowhere else."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_tensor
from ..formats import Weight
from .stored import Shape, checked

_QUANTISED = re.compile(r"[._](scales?|scale_inv|scale_2|packed|blocks|qweight|qzeros|absmax|SCB)$")


class DenseReader:
    """Reads 16- and 32-bit tensors, and remembers which it has read.

    A matrix is named without the `.weight` that `nn.Linear` adds, and is given as `[..., out, in]`.
    """

    def __init__(self, tensors: Mapping[str, Tensor], device: Any, dtype: torch.dtype | None, copy: bool) -> None:
        self.tensors, self.used = tensors, set[str]()
        self._device, self._dtype, self._copy = device, dtype, copy
        self._stored_dtype: torch.dtype | None = None  # of the experts' matrices, if any is unquantised

    def has(self, matrix: str) -> bool:
        return self._name_of(matrix) in self.tensors

    def skip(self, matrices: Sequence[str]) -> None:
        """Count these as used, whether or not they are read."""
        self.used.update(map(self._name_of, matrices))

    def shape(self, matrix: str, dims: int, transposed: bool = False) -> tuple[int, ...]:
        tensor = self._read(self._name_of(matrix), ("E", "out", "in")[-dims:], FLOATS)
        return tuple((tensor.mT if transposed else tensor).shape)

    def matrix(self, matrix: str, shape: tuple[int, ...], transposed: bool, only: list[int] | None = None) -> Weight:
        """A stack of the experts' matrices, laid out as it is stored. `only` names the experts to read."""
        stack = self._stored_matrix(matrix, shape, transposed)
        return self._placed(stack if only is None else stack[only])

    def stack(self, experts: Sequence[Sequence[str]], shape: tuple[int, int], transposed: bool) -> Weight:
        """`[experts, rows, in]`: each expert's matrices of that shape, one below the other."""
        first = self._stored_matrix(experts[0][0], shape, transposed)
        stack = first.new_empty(len(experts), len(experts[0]), *shape, device=self._device, dtype=self._dtype)
        for slots, matrices in zip(stack, experts, strict=True):
            for slot, matrix in zip(slots, matrices, strict=True):
                slot.copy_(self._stored_matrix(matrix, shape, transposed))
        return stack.flatten(1, 2)

    def plain(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        """A router or a bias, read after the experts. A vector may be stored as one row."""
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
        tensor = checked(self.tensors, name, None, None)
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise ValueError(f"{name} is quantised, with dtype {tensor.dtype}; expected bfloat16, float16 or float32")
        check_tensor(name, tensor, shape, dtypes, None)
        self.used.add(name)
        return tensor

    def _placed(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(device=self._device, dtype=dtype or self._dtype, copy=self._copy)


def refuse_scales(names: Sequence[str]) -> None:
    """For a config that names no scheme: the same tensor means different things in different ones."""
    if evidence := next(filter(_QUANTISED.search, names), None):
        raise ValueError(
            f"the checkpoint is quantised (it has the tensor {evidence}); "
            "expected a quantization_config, or hf_quant_config.json, to say how"
        )
