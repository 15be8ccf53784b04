"""Read NVIDIA ModelOpt's NVFP4 and FP8. Every scale multiplies."""

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size
from .section import Section

_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4")
_GROUP = 16


class ModelOpt(Scheme):
    exclusion_keys = ("exclude_modules", "ignore")
    reads_transposed = True

    def __init__(self, section: Section) -> None:
        super().__init__(section.section("quantization") if "quantization" in section else section)
        self.mixed = self.section.choice("quant_algo", (*_ALGORITHMS, "MIXED_PRECISION")) == "MIXED_PRECISION"

    def names(self, module: str) -> bool:
        """Tell whether the config says that ModelOpt quantized this module."""
        return self._entry(module) is not None if self.mixed else self.exclusion(module) is None

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        size = list(stored.shape("weight", dims))
        size[-2 if stored.transposed else -1] *= 1 if self._is_fp8(stored.module) else 2
        return tuple(size)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        """A stack that is stored `[E, in, out]` is packed and grouped along its inputs all the same."""
        inputs = -2 if stored.transposed else -1

        def part(name: str, step: int, dtype: torch.dtype) -> Tensor:
            shape = list(size)
            shape[inputs] = stored.divided(size[inputs], step)
            return stored.oriented(stored.read(name, tuple(shape), (dtype,)))

        input_scale = stored.per_matrix("input_scale", size) if stored.has("input_scale") else None
        if self._is_fp8(stored.module):
            data = part("weight", 1, torch.float8_e4m3fn)
            return QuantizedWeight("fp8", data, stored.per_matrix("weight_scale", size), input_scale=input_scale)
        data, scale = part("weight", 2, torch.uint8), part("weight_scale", _GROUP, torch.float8_e4m3fn)
        return QuantizedWeight("nvfp4", data, scale, stored.per_matrix("weight_scale_2", size), input_scale=input_scale)

    def _is_fp8(self, module: str) -> bool:
        section = self._own_section(module) if self.mixed else self.section
        if section.choice("quant_algo", _ALGORITHMS) == "FP8":
            return True
        section.choice("group_size", (_GROUP,), _GROUP)
        return False

    def _own_section(self, module: str) -> Section:
        return self.section.section("quantized_layers").section(self._entry(module) or module, required=True)

    def _entry(self, module: str) -> str | None:
        """Return the module's key in `quantized_layers`, or else that of its nearest parent."""
        layers = self.section.section("quantized_layers", required=True)
        while module and module not in layers:
            module = module.rpartition(".")[0]
        return module or None
