"""Checks, measures and indexes any tensor, whether it stands alone or is part of a quantized weight."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_ALREADY_CURRENT = nullcontext()


def check_dense(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {either(dtypes)}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")


def check_part(
    name: str,
    part: Any,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    shapes: list[tuple[int, ...]] | None = None,
) -> None:
    check_dense(name, part, dtypes)
    if device is not None and part.device != device:
        raise ValueError(f"{name} is on {part.device}; expected {device}, like data")
    if shapes is not None and not any(tuple(part.shape) == shape for shape in shapes):
        raise ValueError(f"{name} has shape {list(part.shape)}; expected {either([list(s) for s in shapes])}")


def either(choices: Any) -> str:
    return " or ".join(dict.fromkeys(map(str, choices)))


def span_bytes(tensor: Tensor) -> int:
    """Return the bytes from its first element to the end of its last. It must have one."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def as_bytes(tensor: Tensor) -> Tensor:
    """View float8 elements as uint8, since not every device can index, join or load them."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 and tensor.is_floating_point() else tensor


def select(tensor: Tensor, dim: int, index: Sequence[int]) -> Tensor:
    return as_bytes(tensor).index_select(dim, torch.tensor(index, device=tensor.device)).view(tensor.dtype)


def made_current(device: torch.device) -> AbstractContextManager:
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _ALREADY_CURRENT
    return torch.cuda.device(device)
