"""Random weights are drawn and dequantized here, with no help from any contender."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
FP8_BLOCK = 128
GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32, "int4": 128}


@dataclass
class Weight:
    """A weight is a stack of [out, in] matrices as a checkpoint stores it. Four-bit data has the low nibble first."""

    format: str
    data: Tensor
    scale: Tensor | None = None
    global_scale: Tensor | None = None

    @classmethod
    def random(cls, format: str, experts: int, rows: int, columns: int) -> Self:
        """Draw matrices of about unit gain on the default device."""
        std = columns**-0.5
        if format in ("bf16", "fp8"):
            data = torch.randn(experts, rows, columns, dtype=torch.bfloat16)
            if format == "bf16":
                return cls(format, data.mul_(std))
            scale = (0.5 + torch.rand(experts, rows // FP8_BLOCK, columns // FP8_BLOCK)) * std / 64
            return cls(format, data.mul_(64).to(torch.float8_e4m3fn), scale)
        data = torch.randint(0, 256, (experts, rows, columns // 2), dtype=torch.uint8)
        spread = 0.5 + torch.rand(experts, rows, columns // GROUP_SIZES[format])
        # Uniform codes have a standard deviation of about 4.6 in INT4, and 3 in E2M1.
        if format == "int4":
            return cls(format, data, (spread * std / 4.6).bfloat16())
        if format == "mxfp4":
            return cls(format, data, ((spread * std / 3).log2().round() + 127).to(torch.uint8))
        return cls(format, data, (spread * 128).to(torch.float8_e4m3fn), (0.5 + torch.rand(experts)) * std / 384)

    def dequantize(self, expert: int) -> Tensor:
        """Return one expert's matrix in float32, outside autograd."""
        data = self.data.detach()[expert]
        if self.scale is None:
            return data.float()
        scale = self.scale[expert].float()
        if self.format == "fp8":
            return data.float() * scale.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        codes = torch.stack([data & 15, data >> 4], -1).flatten(1).int()
        e2m1 = torch.tensor(E2M1 + [-value for value in E2M1], device=data.device)
        values = codes - 8 if self.format == "int4" else e2m1[codes]
        if self.format == "mxfp4":
            scale = torch.exp2(scale - 127)
        if self.global_scale is not None:
            scale = scale * self.global_scale[expert]
        return values * scale.repeat_interleave(GROUP_SIZES[self.format], 1)

    def bytes_per_expert(self) -> int:
        return self.data[0].nbytes + (0 if self.scale is None else self.scale[0].nbytes)
