"""Read "fp8": DeepSeek's blocks, or one scale a matrix. `weight_scale_inv` multiplies, despite its name.

DeepSeek-V4 calls that tensor `scale`, and may keep its routed experts in MXFP4, or in ModelOpt's NVFP4.
"""

import torch
from torch import Tensor

from ...checks import FLOATS
from ...formats import QuantizedWeight
from ...formats.scaled import BLOCK
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size, block_grid, fp8_in_blocks
from .modelopt import ModelOpt
from .section import Section

_FP4 = (torch.int8, torch.float4_e2m1fn_x2)  # Either holds two values a byte.
_FP4_GROUP = 32


class Fp8(Scheme):
    exclusion_keys = ("modules_to_not_convert", "ignored_layers")
    reads_transposed = True

    def __init__(self, section: Section) -> None:
        super().__init__(section)
        section.choice("fmt", ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"), "e4m3")
        self.block = section.block("weight_block_size", (BLOCK, BLOCK))
        self.exponents = section.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
        self.requantized = ModelOpt(section) if "quant_algo" in section else None

    def of(self, module: str) -> Scheme:
        return self.requantized if self.requantized and self.requantized.names(module) else self

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        *leading, columns = stored.shape("weight", dims)
        return (*leading, 2 * columns if _is_fp4(stored) else columns)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        if _is_fp4(stored):
            groups = (*size[:-1], stored.divided(size[-1], _FP4_GROUP))
            data = stored.read("weight", (*size[:-1], size[-1] // 2), _FP4).view(torch.uint8)
            return QuantizedWeight("mxfp4", data, stored.exponents(_scale_part(stored), groups))
        data = stored.oriented(stored.read("weight", size, (torch.float8_e4m3fn,)))
        static = "activation_scale" if stored.has("activation_scale") else "input_scale"
        input_scale = stored.per_matrix(static, size) if stored.has(static) else None
        # Transformers reads a null block size as whole matrices, and none at all as DeepSeek's.
        if "weight_block_size" not in self.section:
            part = _scale_part(stored) if stored.has(_scale_part(stored)) else "weight_scale"
            if part == "weight_scale" or "weight_block_size" in self.section.values:
                return QuantizedWeight("fp8", data, stored.per_matrix(part, size), input_scale=input_scale)
        self._check_one_reading(stored, size)
        block = self.block
        scale = stored.oriented(self._scale(stored, block_grid(size, block)))
        return fp8_in_blocks(data, scale, (block[1], block[0]) if stored.transposed else block, input_scale)

    def _scale(self, stored: StoredMatrix, shape: Size) -> Tensor:
        dtypes = (*FLOATS, torch.float8_e8m0fnu, *([torch.uint8] if self.exponents else []))
        scale = stored.read(_scale_part(stored), shape, dtypes)
        return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()

    def _check_one_reading(self, stored: StoredMatrix, size: Size) -> None:
        """Refuse scales that do not tell whether gate and up were joined before or after they were quantized."""
        axis = -1 if stored.transposed else -2
        width, step = size[axis] // 2, self.block[axis]
        if stored.module.endswith("gate_up_proj") and 2 * (width % step) > step:
            raise ValueError(
                f"{stored.name('weight_scale_inv')} fits both blocks that cross from gate to up and blocks that start "
                f"again; expected a width that is a multiple of {step}, not {width}, or gate and up stored apart"
            )


def _scale_part(stored: StoredMatrix) -> str:
    """Return the scale's name. In a stack's names `scale` cannot be told from a whole matrix's `weight_scale`."""
    own = not stored.bare and stored.has("scale") and not stored.has("weight_scale_inv")
    return "scale" if own else "weight_scale_inv"


def _is_fp4(stored: StoredMatrix) -> bool:
    return not stored.transposed and stored.read("weight", None, None).dtype in _FP4
