"""Read the tensors that make up one stored matrix: its values, scales and zero points."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..checks import FLOATS, check_tensor

Shape = tuple[int | str, ...]  # a string names a size that is free

_VALUES = ("weight", "weight_packed", "qweight", "blocks")
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "scales", "qzeros")


def get_checked(
    tensors: Mapping[str, Tensor], name: str, shape: Shape | None, dtypes: tuple[torch.dtype, ...] | None
) -> Tensor:
    """Return the named tensor, after checking its shape and dtype. None allows any."""
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    tensor = tensors[name]
    shape = getattr(tensor, "shape", ()) if shape is None else shape
    check_tensor(name, tensor, shape, dtypes or (getattr(tensor, "dtype", torch.float32),), None)
    return tensor.detach()


class StoredMatrix:
    """This reads a matrix's parts by a Linear's names, such as `weight_scale`, and adds each to `used`.

    A stack may be a bare parameter: `down_proj`, `down_proj_scale_inv`, `down_proj_weight_scale`.
    """

    def __init__(self, tensors: Mapping[str, Tensor], used: set[str], module: str, transposed: bool = False) -> None:
        self._tensors, self._used = tensors, used
        self.module, self.transposed = module, transposed
        self.bare = any(
            module + ending in tensors for ending in ("", "_blocks", "_scales", "_scale_inv", "_weight_scale")
        )

    def name(self, part: str) -> str:
        if not self.bare:
            return f"{self.module}.{part}"
        whole = f"{self.module}_{part}"
        if whole in self._tensors or (part != "weight" and f"{self.module}_weight_scale" in self._tensors):
            return whole
        return self.module + f"_{part}".removeprefix("_weight")

    def has(self, part: str) -> bool:
        return self.name(part) in self._tensors

    def exists(self) -> bool:
        return any(map(self.has, (*_VALUES, *_SCALES)))

    def quantized_part(self) -> str | None:
        """Return the name of a tensor that no unquantized matrix would have, if there is one."""
        if part := next(filter(self.has, (*_VALUES[1:], *_SCALES)), None):
            return self.name(part)
        weight = self._tensors.get(self.name("weight"))
        quantized = isinstance(weight, Tensor) and (weight.itemsize == 1 or not weight.is_floating_point())
        return self.name("weight") if quantized else None

    def skip(self, part: str) -> None:
        self._used.add(self.name(part))

    def read(self, part: str, shape: Shape | None, dtypes: tuple[torch.dtype, ...] | None) -> Tensor:
        self.skip(part)
        return get_checked(self._tensors, self.name(part), shape, dtypes)

    def shape(self, part: str, dims: int) -> tuple[int, ...]:
        return tuple(self.read(part, ("any",) * dims, None).shape)

    def oriented(self, tensor: Tensor) -> Tensor:
        """Return one of this matrix's parts as `[..., out, in]`."""
        return tensor.mT if self.transposed else tensor

    def per_matrix(self, part: str, size: tuple[int, ...]) -> Tensor:
        """Read a per-tensor scale as float32 `[]`, or `[E]` for a stack. It may be stored with more sizes of 1."""
        tensor, stack = self.read(part, None, FLOATS), size[:-2]
        if stack and tensor.numel() == 1:  # ModelOpt gives all of a stack's experts one scale.
            return tensor.float().reshape(1).repeat(stack)
        if tensor.shape[: len(stack)] != stack or tensor.shape[len(stack) :].numel() != 1:
            expected = f"one value for each of {stack[0]} experts" if stack else "one value"
            raise ValueError(f"{self.name(part)} has shape {list(tensor.shape)}; expected {expected}")
        return tensor.reshape(stack).float()

    def exponents(self, part: str, shape: Shape) -> Tensor:
        """Read e8m0 scales as bytes."""
        return self.read(part, shape, (torch.uint8, torch.float8_e8m0fnu)).view(torch.uint8)

    def allow_zeros(self, part: str) -> None:
        """Accept a tensor of zeros, which some writers store for a part that the matrix does not have."""
        if self.has(part) and self.read(part, None, None).float().any():
            raise ValueError(f"{self.name(part)} is not all zero; expected zeros, since the config calls for no {part}")

    def divided(self, length: int, step: int) -> int:
        if length % step:
            raise ValueError(f"{self.module} has a side of {length}; expected a multiple of {step} for its format")
        return length // step

    def single(self, size: tuple[int, ...]) -> tuple[int, int]:
        if len(size) != 2:
            raise ValueError(f"{self.module} is a stack; expected experts stored one by one for its format")
        return size[0], size[1]
