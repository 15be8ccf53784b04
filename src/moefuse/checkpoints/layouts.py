"""Lay quantized experts out as other tools store them: as compressed-tensors does, or as gpt-oss does."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import QuantizedWeight, Weight
from ..formats.scaled import BLOCK, has_block_scales, pack_nibbles, rows_per_scale
from ..formats.weight import replace
from .config import text_config
from .families import STACKS_ONLY, Family
from .schemes.base import by_row
from .spec import family_name, family_named

Runs = list[dict[str, Tensor]]  # Each run has one part of every matrix of a stack, in the stack's order.

_PACKED = "pack-quantized"
_FP4 = {"type": "float", "num_bits": 4}
_NVFP4 = {**_FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
# This has each format's name in compressed-tensors, and what its `weights` always say.
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8}),
    "int8": (_PACKED, {"type": "int", "num_bits": 8}),
    "int4": (_PACKED, {"type": "int", "num_bits": 4}),
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4),
    "mxfp4": ("mxfp4-pack-quantized", {**_FP4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
}
_ANY_EXPERT = r"re:.*\.experts\.\d+\.\w+$"
_LOST_PARTS = {"weight_global_scale", "weight_zero_point"}

# Transformers raises, quoting this, if `transformers_weights` names no safetensors file. Other tools ignore the key.
_NO_WEIGHTS = "none, since Transformers would misread these experts; open this checkpoint with moefuse.load or vLLM"


class CompressedTensorsLayout:
    """This names each layer's tensors, and then makes the config that describes all of them."""

    def __init__(self, config: Any, gated: bool, matrices: tuple[str, str, str] | None = None) -> None:
        """`matrices` names an expert's gate, up and down, where the source has other names than its family."""
        inner = text_config(config).get("model_type")
        family = family_named(inner)
        usual = (family or Family()).matrices
        matrices = matrices or usual
        self.names = (matrices[:2] if gated else matrices[1:2], matrices[2:])
        stacks_only = not STACKS_ONLY.isdisjoint((config.get("model_type"), family_name(inner)))
        self._unread = family is None or stacks_only or matrices != usual  # Transformers would lose experts or parts.
        self._as_linears = family_name(inner) == "llama4"  # Transformers decodes other experts by their scales alone.
        self._targets, self._ignored = dict[str, list[str]](), list[str]()

    def layer(self, block: str, stacks: Sequence[Sequence[Weight]]) -> Runs:
        """Lay out `gate_up` and `down`, each given as its matrices: an expert's gate, its up, and then the next's."""
        firsts = [matrices[0] for matrices in stacks if isinstance(matrices[0], QuantizedWeight)]
        by_channel = all(w.group_size >= w.shape[1] for w in firsts)
        runs: Runs = []
        for names, matrices in zip(self.names, stacks, strict=True):
            modules = [f"{block}experts.{n // len(names)}.{names[n % len(names)]}" for n in range(len(matrices))]
            target = rf"re:(.*\.)?{re.escape(block)}experts\.\d+\.({'|'.join(names)})$"
            if isinstance(matrices[0], QuantizedWeight):
                group = _group(
                    matrices[0],
                    by_channel and (matrices[0].format != "int4" or len({w.group_size for w in firsts}) > 1),
                )
                self._targets.setdefault(json.dumps(group), []).append(target)
            else:
                self._ignored.append(target)
                self._unread = True
            parts = [_parts(matrix) for matrix in matrices]
            self._unread |= not self._as_linears and not _LOST_PARTS.isdisjoint(parts[0])
            runs += [
                {f"{module}.{part}": own[part] for module, own in zip(modules, parts, strict=True)} for part in parts[0]
            ]
        return runs

    def ignore(self, block: str, modules: Sequence[str] = (), *, in_model: bool = True) -> None:
        """Declare a block's experts unquantized, however they are stored. A draft head is not `in_model`."""
        self._ignored += [*modules, rf"re:(.*\.)?{re.escape(block)}experts(\..*)?$"]
        self._unread |= in_model

    @property
    def misread(self) -> bool:
        """Tell whether Transformers would lose some tensors, or decode experts by another group's scheme."""
        return self._unread or len(self._targets) > 1

    def warn(self) -> None:
        """Say so if the config makes Transformers raise."""
        if self.misread:
            warnings.warn("Transformers would misread these experts, so their config makes it raise", stacklevel=3)

    def config(self) -> dict[str, Any]:
        """Return the keys to add to config.json."""
        groups = [json.loads(group) | {"targets": targets} for group, targets in self._targets.items()]
        formats = {group["format"] for group in groups}
        if len(groups) == 1:
            groups[0]["targets"] = [_ANY_EXPERT]
        quantization = {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": self._ignored,
        }
        return {"quantization_config": quantization} | ({"transformers_weights": _NO_WEIGHTS} if self.misread else {})


GPT_OSS_CONFIG = {
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    }
}


def gpt_oss_layer(block: str, stacks: Sequence[QuantizedWeight]) -> Runs:
    """Lay out MXFP4 stacks as gpt-oss is published."""
    runs = []
    for name, stack in zip(("gate_up_proj", "down_proj"), stacks, strict=True):
        module = f"{block}experts.{name}"
        runs += [{f"{module}_blocks": stack.data.unflatten(2, (-1, 16))}, {f"{module}_scales": stack.scale}]
    return runs


def matrices_of(stack: Weight, halves: int) -> list[Weight]:
    """Split a stack into each expert's matrices, of which it has one or two, without changing a weight's value."""
    experts, joined, _ = stack.shape

    def split(part: Tensor) -> Tensor:
        return part.unflatten(1, (halves, -1)).flatten(0, 1)

    def each(part: Tensor) -> Tensor:
        return part.reshape(experts if part.dim() else 1, -1).expand(experts, halves).flatten()

    if not isinstance(stack, QuantizedWeight):
        return list(split(stack))
    scale, group_size = stack.scale, stack.group_size
    if stack.format == "fp8":
        scale = by_row(scale if scale.dim() == 3 else scale[:, None, None], rows_per_scale(stack), joined)
        scale = _coarsest(split(scale), group_size)
    else:
        scale = split(scale)
    parts = {name: each(part) for name in ("global_scale", "input_scale") if (part := getattr(stack, name)) is not None}
    zero = None if stack.zero is None else split(stack.zero)
    apart = replace(stack, data=split(stack.data), scale=scale, zero=zero, **parts)
    return [apart[number] for number in range(experts * halves)]


def _coarsest(scale: Tensor, group_size: int) -> Tensor:
    """Return FP8's scales for each row as those for blocks, or for whole matrices, if they repeat so."""
    blocks = scale[:, ::BLOCK]
    if group_size == BLOCK and torch.equal(by_row(blocks, BLOCK, scale.shape[1]), scale):
        return blocks
    return scale[:, 0, 0] if scale.shape[2] == 1 and (scale == scale[:, :1]).all() else scale


def _group(w: QuantizedWeight, by_channel: bool) -> dict[str, Any]:
    """Return the entry of `config_groups` for a matrix, less its targets."""
    format, weights = FORMATS[w.format]
    grouping: dict[str, Any] = {"strategy": "group", "group_size": w.group_size}
    inputs = {**grouping, "dynamic": True}
    if w.scale.dim() == 0:
        grouping, inputs = {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": w.input_scale is None}
    elif has_block_scales(w):
        grouping = {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
    elif by_channel and "strategy" not in weights:
        grouping, inputs = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
    group = {"format": format, "weights": grouping | weights | {"symmetric": w.zero is None, "dynamic": False}}
    if w.format == "fp8":  # vLLM has no MoE kernel for FP8 weights beside 16-bit activations.
        group["input_activations"] = weights | inputs | {"symmetric": True}
    elif w.format == "nvfp4" and w.input_scale is not None:
        group["input_activations"] = weights | {"symmetric": True, "dynamic": "local"}
    return group


def _parts(w: Weight) -> dict[str, Tensor]:
    if not isinstance(w, QuantizedWeight):
        return {"weight": w}
    parts = {"weight_scale": torch.atleast_1d(w.scale)}
    if w.global_scale is not None:
        parts["weight_global_scale"] = w.global_scale.reciprocal().reshape(1)
        if w.input_scale is not None:
            parts["input_global_scale"] = w.input_scale.reciprocal().reshape(1)
    elif w.scale.dim() == 0 and w.input_scale is not None:
        parts["input_scale"] = w.input_scale.reshape(1)
    if FORMATS[w.format][0] != _PACKED:
        return parts | {"weight" if w.format == "fp8" else "weight_packed": w.data}
    if w.zero is not None:
        parts["weight_zero_point"] = _words(pack_nibbles(F.pad(w.zero.T, (0, len(w.zero) % 2)))).T
    codes = w.data.view(torch.uint8) ^ 128 if w.format == "int8" else w.data
    return parts | {"weight_packed": _words(codes), "weight_shape": torch.tensor(w.shape)}


def _words(codes: Tensor) -> Tensor:
    return (F.pad(codes, (0, -codes.shape[1] % 4)) if codes.shape[1] % 4 else codes).contiguous().view(torch.int32)
