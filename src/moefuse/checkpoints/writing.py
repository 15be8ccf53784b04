"""Write a checkpoint again with its routed experts quantized."""

import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats import QuantizedWeight, Weight
from ..text import printable
from .checkpoint import Checkpoint
from .layouts import FORMATS, GPT_OSS_CONFIG, CompressedTensorsLayout, gpt_oss_layer, matrices_of
from .output import ShardWriter, copy_companions

_SHARD_BYTES = 2**31  # of the tensors that are copied; each layer's experts are a shard of their own
_INT4_GROUP = 32
_PLAIN_EXPERT = re.compile(r"(.*\.)experts\.(\d+\.\w+(?=\.))?")


def write_quantized(source: Checkpoint, folder: Path, format: str, device: torch.device) -> Iterator[int]:
    """Fill an empty folder, quantizing on `device`, and yield each layer's number when it is written."""
    from huggingface_hub import split_state_dict_into_shards_factory  # `import moefuse` must not load the Hub.

    family = source.spec.family
    _check_writable(source, format)
    source.check_whole()
    sizes = {name: source.tensors[name].nbytes for name in source.other_names}
    groups = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="{suffix}", max_shard_size=_SHARD_BYTES
    ).filename_to_tensors.values()
    left_out = copy_companions(source.files, source.tensors.shards, folder)
    writer, layout = ShardWriter(folder, len(source.blocks) + len(groups)), _layout_of(source)
    for layer, block in source.blocks.items():
        stacks: Any = source.experts(layer, None, None)
        if family.biases:
            packed = [_quantized(stack.to(device), format, f"{block}experts") for stack in stacks]
            writer.write_runs(gpt_oss_layer(block, packed))
        else:
            matrices = [_matrices(*pair, block, format, device) for pair in zip(stacks, layout.names, strict=True)]
            writer.write_runs(layout.layer(block, matrices))
        del stacks
        yield layer
    for group in groups:
        writer.write({name: source.tensors[name] for name in group})
    config = {key: value for key, value in source.config.items() if key != "transformers_weights"}
    writer.finish(config | (GPT_OSS_CONFIG if family.biases else layout.config()))
    if left_out:
        warnings.warn(printable(f"these other weights or links were not copied: {', '.join(left_out)}"), stacklevel=2)
    layout.warn()


def _check_writable(source: Checkpoint, format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"format is {format}; expected one that compressed-tensors stores: {', '.join(FORMATS)}")
    if source.scheme is not None:
        raise ValueError(f"{source.files.name} is already quantized; expected 16- or 32-bit weights")
    if source.spec.family.biases and format != "mxfp4":
        raise ValueError(
            f"the experts of {source.files.name} have biases, which moefuse can write only in mxfp4; "
            "for another format, quantize them as they load"
        )


def _layout_of(source: Checkpoint) -> CompressedTensorsLayout:
    """Keep the source's names for an expert's matrices, if it has any, and leave a draft head's experts alone."""
    first = f"{next(iter(source.blocks.values()))}experts.0."
    namings = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))
    matrices = next((names for names in namings if f"{first}{names[2]}.weight" in source.tensors), None)
    layout = CompressedTensorsLayout(source.config, source.spec.activation.gated, matrices)
    copied: dict[str, set[str]] = {}
    for match in filter(None, map(_PLAIN_EXPERT.match, source.other_names)):
        copied.setdefault(match[1], set()).update([match[0]] if match[2] else [])
    for head in sorted(copied.keys() - source.blocks.values()):
        layout.ignore(head, sorted(copied[head]), in_model=False)
    return layout


def _matrices(stack: Tensor, names: tuple[str, ...], block: str, format: str, device: torch.device) -> list[Weight]:
    """Quantize each expert's matrices. They share NVFP4's global scale, as engines that join them expect."""

    def of_expert(expert: int) -> Sequence[Weight]:
        name, joined = f"{block}experts.{expert}.{' and '.join(names)}", stack[expert].to(device)
        if format != "nvfp4":
            return [_quantized(matrix, format, name) for matrix in joined.chunk(len(names))]
        return matrices_of(_quantized(joined, format, name)[None], len(names))

    # A matrix takes many short operations, so threads that shared each one would mostly wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads if device.type == "cpu" else 1) as pool:
            return [matrix for matrices in pool.map(of_expert, range(len(stack))) for matrix in matrices]
    finally:
        torch.set_num_threads(threads)


def _quantized(weight: Tensor, format: str, name: str) -> QuantizedWeight:
    from ..backends.cpu.quantization import quantize  # `import moefuse` must load no backend.

    try:
        if format == "int4" and weight.shape[-1] % _INT4_GROUP:
            raise ValueError(f"weight has {weight.shape[-1]} columns; expected whole groups of {_INT4_GROUP} for int4")
        return quantize(weight, format)
    except ValueError as error:
        raise ValueError(f"cannot quantize {name}: {error}") from error
