"""Read NVIDIA ModelOpt's NVFP4 and FP8. Every scale multiplies."""

import torch

from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size
from .section import Section

_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4")
_GROUP = 16


class ModelOpt(Scheme):
    exclusion_keys = ("exclude_modules", "ignore")

    def __init__(self, section: Section) -> None:
        super().__init__(section.section("quantization") if "quantization" in section else section)
        self.mixed = self.section.choice("quant_algo", (*_ALGORITHMS, "MIXED_PRECISION")) == "MIXED_PRECISION"

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        *leading, columns = stored.shape("weight", dims)
        return (*leading, columns if self._is_fp8(stored.module) else 2 * columns)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        input_scale = stored.per_matrix("input_scale", size) if stored.has("input_scale") else None
        if self._is_fp8(stored.module):
            data = stored.read("weight", size, (torch.float8_e4m3fn,))
            return QuantizedWeight("fp8", data, stored.per_matrix("weight_scale", size), input_scale=input_scale)
        groups = stored.divided(size[-1], _GROUP)
        data = stored.read("weight", (*size[:-1], size[-1] // 2), (torch.uint8,))
        scale = stored.read("weight_scale", (*size[:-1], groups), (torch.float8_e4m3fn,))
        return QuantizedWeight("nvfp4", data, scale, stored.per_matrix("weight_scale_2", size), input_scale=input_scale)

    def _is_fp8(self, module: str) -> bool:
        section = self._own_section(module) if self.mixed else self.section
        if section.choice("quant_algo", _ALGORITHMS) == "FP8":
            return True
        section.choice("group_size", (_GROUP,), _GROUP)
        return False

    def _own_section(self, module: str) -> Section:
        """Return the module's entry in `quantized_layers`, or else that of its nearest parent."""
        layers, name = self.section.section("quantized_layers", required=True), module
        while name and name not in layers:
            name = name.rpartition(".")[0]
        return layers.section(name or module, required=True)
