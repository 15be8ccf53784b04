"""Reads the parameters that vLLM's quantization methods create and load as moefuse's weights.

Each stack, "w13" or "w2", stays in the layer's own parameters, and is read anew for every call. So there is one copy,
and whatever vLLM writes there, when it reloads or rebalances, takes effect.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.utils import replace_parameter

from ...checkpoints.schemes.awq import by_output
from ...checkpoints.schemes.base import fields_of
from ...formats import QuantizedWeight, Weight
from ...formats.scaled import BLOCK, pack_nibbles

STACKS = ("w13", "w2")


class Stack:
    """Gives one stack's parameters by their suffixes, as plain tensors."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.name = layer, name

    def get(self, *suffixes: str) -> Any:
        """Return the first that the layer has, or None."""
        for suffix in suffixes:
            if (parameter := getattr(self.layer, f"{self.name}_{suffix}", None)) is not None:
                return parameter.data
        return None

    def set(self, suffix: str, value: Tensor | None) -> None:
        replace_parameter(self.layer, f"{self.name}_{suffix}", value if value is None else value.contiguous())


class Layout:
    """Reads unquantized weights, and is the base of the other layouts."""

    format = "unquantized"
    hidden_step = width_step = 1  # The sizes are padded with zeros to multiples of these.

    def __init__(self, method: Any) -> None:
        self.interleaved = method.moe.activation is MoEActivation.SWIGLUOAI

    def create(self, method: Any, layer: Any, hidden: int, width: int, **keywords: Any) -> None:
        """Give a stand-in for a layer the parameters of one expert, as `convert` finds them."""
        sizes = {"hidden_size": hidden, "intermediate_size_per_partition": width}
        method.create_weights(layer=layer, num_experts=1, global_num_experts=1, **sizes, **keywords)

    def convert(self, stack: Stack) -> None:
        """Bring parameters that have just been loaded into the layout that `read` takes."""

    def read(self, stack: Stack) -> Weight:
        return stack.get("weight")


class Fp8(Layout):
    format = "FP8"

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        self.scale = getattr(method, "weight_scale_name", "weight_scale")
        self.block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
        # Where a shard cuts through blocks vLLM splits them all, though no shard cuts the columns of w13.
        self.repeats = {"w13": (getattr(method, "weight_scale_refine", None) or (1, 1))[1], "w2": 1}

    def convert(self, stack: Stack) -> None:
        rows, scale = stack.get("weight").shape[1], stack.get(self.scale)
        if scale.dim() == 2:  # Gate and up have one scale each. By row they keep them, and nothing is requantized.
            if self.interleaved:
                raise ValueError("gate and up are interleaved, and have a scale each")
            stack.set(self.scale, scale.repeat_interleave(rows // scale.shape[1], 1)[..., None])
        elif self.block and tuple(self.block) != (BLOCK, BLOCK) and scale.shape[1] != rows:
            stack.set(self.scale, scale[..., :: self.repeats[stack.name]].repeat_interleave(self.block[0], 1)[:, :rows])

    def read(self, stack: Stack) -> Weight:
        data = stack.get("weight")
        group_size = self.block[1] * self.repeats[stack.name] if self.block else data.shape[2]
        return QuantizedWeight("fp8", data, stack.get(self.scale), group_size=group_size)


class OnlineFp8(Fp8):
    """Reads weights that vLLM quantizes as it loads them."""

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        if self.block:
            self.hidden_step = self.width_step = BLOCK

    def create(self, method: Any, layer: Any, hidden: int, width: int, **keywords: Any) -> None:
        for name, shape in zip(STACKS, ((method.moe.w13_num_shards * width, hidden), (hidden, width)), strict=True):
            Stack(layer, name).set("weight", torch.empty(1, *shape, dtype=torch.float8_e4m3fn))
            Stack(layer, name).set(self.scale, torch.empty(1, *(size // BLOCK for size in shape if self.block)).float())


class Int8(Layout):
    """Reads compressed-tensors' W8A8."""

    format = "INT8"

    def read(self, stack: Stack) -> Weight:
        return QuantizedWeight("int8", stack.get("weight"), stack.get("weight_scale"))


class Mxfp4(Layout):
    format, width_step = "MXFP4", 32

    def read(self, stack: Stack) -> Weight:
        return QuantizedWeight("mxfp4", stack.get("weight", "weight_packed"), stack.get("weight_scale"))


class Nvfp4(Layout):
    """Reads ModelOpt's NVFP4. Gate and up each keep their global scale, where vLLM takes the gate's for both."""

    format = "NVFP4"

    def read(self, stack: Stack) -> Weight:
        factor = stack.get("weight_scale_2", "weight_global_scale")
        if factor.dim() == 2 and (self.interleaved or factor.shape[1] == 1):
            factor = factor[:, 0]
        return QuantizedWeight("nvfp4", stack.get("weight", "weight_packed"), stack.get("weight_scale"), factor)


class DividedNvfp4(Nvfp4):
    """Reads compressed-tensors' NVFP4, whose global scales divide."""

    def convert(self, stack: Stack) -> None:
        stack.get("weight_global_scale").reciprocal_()


class PackedIntegers(Layout):
    """Reads compressed-tensors' INT4 and INT8: unsigned fields of int32 words. Zero points pack down the rows."""

    data, scale = "weight_packed", "weight_scale"

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        self.bits = method.num_bits if hasattr(method, "num_bits") else method.quant_config.weight_bits
        self.format = f"INT{self.bits}"

    def convert(self, stack: Stack) -> None:
        if self.bits not in (4, 8):
            raise ValueError(f"the weights have {self.bits} bits; expected 4 or 8")
        self.unpack(stack)
        if self.bits == 8:
            if self.zero_points(stack) is not None:
                raise ValueError("the 8-bit weights have zero points")
            stack.get(self.data).view(torch.uint8).bitwise_xor_(128)

    def unpack(self, stack: Stack) -> None:
        """Leave codes `[E, N, words]`, scales `[E, N, groups]` and a byte for each zero point, if there are any."""
        if (zero := self.zero_points(stack)) is not None:
            stack.set("weight_zero_point", fields_of(zero.mT, self.bits).mT)

    def zero_points(self, stack: Stack) -> Tensor | None:
        return stack.get("weight_zero_point")

    def read(self, stack: Stack) -> Weight:
        data, scale = stack.get(self.data).view(torch.uint8 if self.bits == 4 else torch.int8), stack.get(self.scale)
        group_size = data.shape[2] * 8 // self.bits // scale.shape[2]  # vLLM's shards hold whole groups.
        return QuantizedWeight(f"int{self.bits}", data, scale, zero=self.zero_points(stack), group_size=group_size)


class Gptq(PackedIntegers):
    """Reads GPTQ, which is `[in, out]`. The vLLM method takes only symmetric weights in their natural order."""

    data, scale = "qweight", "scales"

    def unpack(self, stack: Stack) -> None:
        stack.set(self.data, stack.get(self.data).mT)
        stack.set(self.scale, stack.get(self.scale).mT)
        if f"{stack.name}_bias" not in stack.layer._loaded_expert_biases:  # The method makes room for one regardless.
            stack.set("bias", None)

    def zero_points(self, stack: Stack) -> Tensor | None:
        return None


class Awq(Gptq):
    """Reads AWQ, which is `[in, out]` with eight outputs in each word."""

    def unpack(self, stack: Stack) -> None:
        stack.set(self.data, _by_expert(stack.get(self.data), lambda words: pack_nibbles(by_output(words))))
        stack.set(self.scale, stack.get(self.scale).mT)
        stack.set("qzeros", _by_expert(stack.get("qzeros"), by_output))

    def zero_points(self, stack: Stack) -> Tensor | None:
        return stack.get("qzeros")


def _by_expert(stack: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Change one matrix at a time, since the unpacked codes of a whole stack are large."""
    changed = stack.new_empty(len(stack), *change(stack[0]).shape, dtype=torch.uint8)
    for source, target in zip(stack, changed, strict=True):
        target.copy_(change(source))
    return changed


# A subclass of one of these methods may store something else, so only the class itself is taken.
LAYOUTS = {
    "UnquantizedFusedMoEMethod": Layout,
    "Fp8MoEMethod": Fp8,
    "ModelOptFp8MoEMethod": Fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": Fp8,
    "Fp8PerTensorOnlineMoEMethod": OnlineFp8,
    "Fp8PerBlockOnlineMoEMethod": OnlineFp8,
    "Fp8PtpcOnlineMoEMethod": OnlineFp8,
    "CompressedTensorsW8A8Int8MoEMethod": Int8,
    "GptOssMxfp4MoEMethod": Mxfp4,
    "Mxfp4MoEMethod": Mxfp4,
    "PackedMxfp4MoEMethod": Mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": Mxfp4,
    "ModelOptNvFp4FusedMoE": Nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": DividedNvfp4,
    "CompressedTensorsWNA16MoEMethod": PackedIntegers,
    "AutoGPTQMoEMethod": Gptq,
    "AutoAWQMoEMethod": Awq,
}


def layout_of(method: Any) -> Layout | None:
    known = type(method).__module__.startswith("vllm.") and type(method).__name__ in LAYOUTS
    return LAYOUTS[type(method).__name__](method) if known else None
