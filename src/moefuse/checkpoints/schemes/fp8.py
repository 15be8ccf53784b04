"""Read "fp8": DeepSeek's blocks, or one scale a matrix. `weight_scale_inv` multiplies, despite its name."""

import torch
from torch import Tensor

from ...checks import FLOATS
from ...formats import QuantizedWeight
from ...formats.scaled import BLOCK
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size, block_grid, fp8_in_blocks
from .section import Section


class Fp8(Scheme):
    exclusion_keys = ("modules_to_not_convert", "ignored_layers")
    reads_transposed = True

    def __init__(self, section: Section) -> None:
        super().__init__(section)
        section.choice("fmt", ("e4m3",), "e4m3")
        self.block = section.block("weight_block_size", (BLOCK, BLOCK))
        self.exponents = section.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        return stored.shape("weight", dims)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        data = stored.oriented(stored.read("weight", size, (torch.float8_e4m3fn,)))
        static = "activation_scale" if stored.has("activation_scale") else "input_scale"
        input_scale = stored.per_matrix(static, size) if stored.has(static) else None
        # Transformers reads a null block size as whole matrices, and none at all as DeepSeek's.
        if "weight_block_size" not in self.section:
            part = "weight_scale_inv" if stored.has("weight_scale_inv") else "weight_scale"
            if part == "weight_scale" or "weight_block_size" in self.section.values:
                return QuantizedWeight("fp8", data, stored.per_matrix(part, size), input_scale=input_scale)
        self._check_one_reading(stored, size)
        block = self.block
        scale = stored.oriented(self._scale(stored, block_grid(size, block)))
        return fp8_in_blocks(data, scale, (block[1], block[0]) if stored.transposed else block, input_scale)

    def _scale(self, stored: StoredMatrix, shape: Size) -> Tensor:
        dtypes = (*FLOATS, torch.float8_e8m0fnu, *([torch.uint8] if self.exponents else []))
        scale = stored.read("weight_scale_inv", shape, dtypes)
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
