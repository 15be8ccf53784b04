"""Open a checkpoint as a Transformers model, with its experts packed."""

import os
import re
import warnings
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from ...checkpoints import Checkpoint, is_quantized
from ...checkpoints.files import Files, Location
from ...checks import FLOATS, checked_device
from ...formats import QuantizedWeight, Weight
from .packing import StackRef, check_format, forbid_saving, quantize_stack, stack_refs
from .patching import enable, moe_layers
from .pretrained import load_strictly, load_unquantized, meta_model, model_config


def load(
    folder_or_hub_id: Location,
    *,
    quantize: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    adapter: Any = None,
) -> Any:
    """Load a Transformers model with moefuse enabled, by default on the CPU and in the checkpoint's dtype.

    Quantized routed experts stay packed, and other quantized matrices are dequantized. `quantize` names a format for
    routed experts that are stored unquantized, which are read and quantized a layer at a time.
    With an `adapter`, a PEFT config or the folder or Hub id of a saved one, the result is a PEFT model.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}; expected {' or '.join(map(str, FLOATS))}")
    if quantize is not None:
        check_format(quantize)
    if adapter is not None:
        _check_adapter(adapter)
    place = checked_device(device)
    if is_quantized(folder_or_hub_id) or quantize is not None:
        model = _packed_model(Checkpoint(folder_or_hub_id), quantize, place, dtype)
    else:
        model = load_unquantized(Files(folder_or_hub_id), place, dtype)
    model = model if adapter is None else _with_adapter(model, adapter)
    if not enable(model).layers:
        warnings.warn(f"{folder_or_hub_id} has no MoE layer, so moefuse runs none of it", stacklevel=2)
    return model


def _check_adapter(adapter: Any) -> None:
    """Refuse a bad adapter before the model, which is slow to load."""
    import peft

    if not isinstance(adapter, peft.PeftConfig | str | os.PathLike):
        raise TypeError(f"adapter is a {type(adapter).__name__}; expected a PEFT config, a folder or a Hub id")
    if not isinstance(adapter, peft.PeftConfig):
        peft.PeftConfig.from_pretrained(os.path.expanduser(adapter))


def _with_adapter(model: Any, adapter: Any) -> Any:
    import peft

    if isinstance(adapter, peft.PeftConfig):
        return peft.get_peft_model(model, adapter)
    return peft.PeftModel.from_pretrained(model, os.path.expanduser(adapter))


def _packed_model(checkpoint: Checkpoint, format: str | None, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Let Transformers load all but the experts, around placeholders that take no memory, then fill those in."""
    name, config = checkpoint.files.source, model_config(checkpoint.files)
    dtype = dtype or (config.dtype if config.dtype in FLOATS else checkpoint.stored_dtype())
    skeleton = meta_model(checkpoint.files, config, dtype)
    refs = [ref for pair in _refs_by_layer(skeleton, checkpoint).values() for ref in pair]
    if format is not None:
        check_format(format, refs)
    tensors = checkpoint.others(dtype)
    tensors |= {ref.path: torch.zeros((), dtype=dtype).expand(ref.held.shape) for ref in refs}
    model = load_strictly(type(skeleton), None, name, config=skeleton.config, state_dict=tensors, dtype=dtype)
    del tensors
    for layer, pair in tqdm(_refs_by_layer(model, checkpoint).items(), desc="Loading experts"):
        _fill_layer(pair, checkpoint.experts(layer, device, dtype), format)
    if any(isinstance(module, QuantizedWeight) for module in model.modules()):
        forbid_saving(model)
    model.name_or_path = model.config.name_or_path = name
    if checkpoint.files.find("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.to(device)


def _fill_layer(refs: tuple[StackRef, StackRef], stacks: tuple[Weight, Weight], format: str | None) -> None:
    for ref, stack in zip(refs, stacks, strict=True):
        if stack.shape != ref.stack.shape:
            raise ValueError(f"{ref.path} is stored as {list(stack.shape)}; expected {list(ref.stack.shape)}")
        ref.fill(stack if format is None else quantize_stack(ref, stack, format))


def _refs_by_layer(model: nn.Module, checkpoint: Checkpoint) -> dict[int, tuple[StackRef, StackRef]]:
    """Find the model's stacks by layer number, which Transformers keeps when it renames blocks."""
    found = {}
    for name, block, experts in moe_layers(model):
        match = re.search(r"layers\.(\d+)\.\w+$", name)
        if match is None or (layer := int(match[1])) in found or layer not in checkpoint.blocks:
            raise ValueError(f"{checkpoint.files.name} lacks the experts of {name}")
        found[layer] = stack_refs(name, block, experts)
    return found
