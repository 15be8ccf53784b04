"""Use the weights of Transformers' own FP8 experts in place."""

from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.schemes.base import block_grid, by_row
from ...formats import QuantizedWeight
from ...formats.scaled import BLOCK


class Fp8Stack(QuantizedWeight):
    dtype: torch.dtype  # of the activations


def fp8_stack(experts: Any, name: str, halves: int) -> Fp8Stack | str:
    """Return the named stack, or the reason why it cannot be read. `halves` is 2 for gate rows, then up rows."""
    data, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
    if type(data) not in (nn.Parameter, Tensor) or data.dtype != torch.float8_e4m3fn:
        return f"{name} is a {type(data).__name__} of {data.dtype}, not a dense tensor of float8_e4m3fn"
    rows, columns = data.shape[1:]
    block = (rows // halves, columns) if experts.block_size is None else tuple(experts.block_size)
    if halves == 2 and rows // 2 % block[0]:
        return f"their width, {rows // 2}, is not whole blocks of {block[0]}, so a scale may span gate and up"
    if scale.shape != (expected := block_grid(data.shape, block)) or not scale.is_floating_point():
        return f"{name}_scale_inv is {scale.dtype} {list(scale.shape)}, not floats {list(expected)}"
    scale = scale.detach().float()  # It multiplies, despite its name.
    if block != (BLOCK, BLOCK):
        scale = by_row(scale, block[0], rows)
    stack = Fp8Stack("fp8", data.detach(), scale, group_size=block[1])
    stack.dtype = experts.config.dtype or torch.get_default_dtype()
    return stack
