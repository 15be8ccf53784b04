"""Write a checkpoint again with its routed experts quantized, as compressed-tensors stores them."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..formats import QuantizedWeight, quantize
from ..formats.scaled import BLOCK
from .checkpoint import Checkpoint

_TARGET = r".*\.experts\.\d+\.\w+$"
_SHARD_BYTES = 2**31  # of the tensors that are copied; each layer's experts are a shard of their own
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*"]
_INT4_GROUP = 32

_FP4 = {"type": "float", "num_bits": 4}
# Each format's name there, and its `weights`.
_LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [BLOCK] * 2}),
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": _INT4_GROUP}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {**_FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": ("mxfp4-pack-quantized", {**_FP4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
}


def write_quantized(source: Checkpoint, folder: Path, format: str, device: torch.device) -> Iterator[int]:
    """Fill an empty folder, quantizing on `device`, and yield each layer's number when it is written."""
    from huggingface_hub import split_state_dict_into_shards_factory  # `import moefuse` must not load the Hub.

    if format not in _LAYOUTS:
        raise ValueError(f"format is {format}; expected one that compressed-tensors stores: {', '.join(_LAYOUTS)}")
    if source.scheme is not None:
        raise ValueError(f"{source.files.name} is already quantized; expected 16- or 32-bit weights")
    if source.spec.family.biases:
        raise ValueError(
            f"the experts of {source.files.name} have biases, which moefuse cannot write as compressed-tensors; "
            "quantize them as they load instead"
        )
    source.tensors.check_shards()
    sizes = {name: source.tensors[name].nbytes for name in source.other_names}
    groups = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="{suffix}", max_shard_size=_SHARD_BYTES
    ).filename_to_tensors.values()
    count, shard_of, size = len(source.blocks) + len(groups), dict[str, str](), 0
    names = (f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count))

    def save(tensors: dict[str, Tensor]) -> int:
        shard = next(names)
        try:
            save_file(tensors, folder / shard, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {shard}: {error}") from error
        with suppress(OSError):  # safetensors lets only the owner read it; some file systems have no modes
            (folder / shard).chmod(folder.stat().st_mode & 0o666)
        shard_of.update(dict.fromkeys(tensors, shard))
        return sum(tensor.nbytes for tensor in tensors.values())

    for layer in source.blocks:
        size += save(_expert_tensors(source, layer, format, device))
        yield layer
    size += sum(save({name: source.tensors[name] for name in group}) for group in groups)
    for file in source.files.matching(_COMPANIONS):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": shard_of})
    _write_json(folder / "config.json", source.config | {"quantization_config": _quantization_config(source, format)})


def _expert_tensors(source: Checkpoint, layer: int, format: str, device: torch.device) -> dict[str, Tensor]:
    """Quantize a layer to one Linear for each matrix of each expert, under the source's names if it has any."""
    prefix = f"{source.blocks[layer]}experts."
    first: tuple[str, ...] = ("gate_proj", "up_proj") if source.spec.activation.gated else ("up_proj",)
    names = (("w1", "w3"), ("w2",)) if f"{prefix}0.w1.weight" in source.tensors else (first, ("down_proj",))
    tensors = {}
    for stack, matrices in zip(source.experts(layer, None, None), names, strict=True):
        assert isinstance(stack, Tensor)
        for expert, joined in enumerate(stack):
            try:
                weights = _quantize_matrices(joined.to(device), len(matrices), format)
            except ValueError as error:
                raise ValueError(f"cannot quantize {prefix}{expert}.{' and '.join(matrices)}: {error}") from error
            for matrix, weight in zip(matrices, weights, strict=True):
                for part, tensor in _parts(weight).items():
                    own = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                    tensors[f"{prefix}{expert}.{matrix}.{part}"] = own
    return tensors


def _quantize_matrices(joined: Tensor, count: int, format: str) -> list[QuantizedWeight]:
    """Quantize `count` matrices joined by rows. They share NVFP4's global scale, as engines that join them expect."""
    if format == "int4" and joined.shape[1] % _INT4_GROUP:
        raise ValueError(f"weight has {joined.shape[1]} columns; expected whole groups of {_INT4_GROUP} for int4")
    if format != "nvfp4":
        return [quantize(matrix, format) for matrix in joined.chunk(count)]
    whole = quantize(joined, format)
    halves = zip(whole.data.chunk(count), whole.scale.chunk(count), strict=True)
    return [QuantizedWeight(format, data, scale, whole.global_scale) for data, scale in halves]


def _parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    parts = {"weight_scale": weight.scale}
    if weight.global_scale is not None:
        parts["weight_global_scale"] = weight.global_scale.reciprocal().reshape(1)
    if _LAYOUTS[weight.format][0] != "pack-quantized":
        return parts | {"weight" if weight.format == "fp8" else "weight_packed": weight.data}
    codes = weight.data.view(torch.uint8) ^ 128 if weight.format == "int8" else weight.data
    words = F.pad(codes, (0, -codes.shape[1] % 4)).contiguous().view(torch.int32)
    return parts | {"weight_packed": words, "weight_shape": torch.tensor(weight.shape)}


def _quantization_config(source: Checkpoint, format: str) -> dict[str, Any]:
    name, weights = _LAYOUTS[format]
    group = {"targets": [f"re:{_TARGET}"], "format": name, "weights": weights | {"symmetric": True, "dynamic": False}}
    copied = {tensor.rpartition(".")[0] for tensor in source.other_names}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(module for module in copied if re.match(_TARGET, module)),  # a draft head's experts
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
