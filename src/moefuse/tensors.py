"""Checks and measures of any tensor, whether it stands alone or is part of a quantised weight."""

from typing import Any

import torch
from torch import Tensor


def check_dense(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {either(dtypes)}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")


def either(choices: Any) -> str:
    return " or ".join(dict.fromkeys(map(str, choices)))


def span_bytes(tensor: Tensor) -> int:
    """From its first element to the end of its last. It must have one."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
