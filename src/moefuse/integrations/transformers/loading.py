"""Open a checkpoint as a Transformers model, with its experts packed."""

import os
import re
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ...checkpoints import Checkpoint, is_quantised
from ...checkpoints.files import Files, Location
from ...checks import FLOATS, checked_device
from ...formats import QuantizedWeight
from .opening import filled, model_config, outline_of, stored_model
from .packing import Slot, check_format, forbid_saving, packed, slots_of, stand_ins
from .switch import enable, moe_layers


def load(
    folder_or_hub_id: Location,
    *,
    quantize: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    adapter: Any = None,
) -> Any:
    """A Transformers model with moefuse enabled, by default on the CPU and in the checkpoint's dtype.

    Quantised routed experts stay packed, and other quantised matrices are widened. `quantize` names a format for
    routed experts that are stored unquantised, which are read and rounded a layer at a time.
    With an `adapter`, a PEFT config or the folder or Hub id of a saved one, it is a PEFT model.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}; expected {' or '.join(map(str, FLOATS))}")
    if quantize is not None:
        check_format(quantize)
    if adapter is not None:
        _check_adapter(adapter)
    place = checked_device(device)
    if is_quantised(folder_or_hub_id) or quantize is not None:
        model = _packed_model(Checkpoint(folder_or_hub_id), quantize, place, dtype)
    else:
        model = stored_model(Files(folder_or_hub_id), place, dtype)
    model = model if adapter is None else _with_adapter(model, adapter)
    if not enable(model).layers:
        warnings.warn(f"{folder_or_hub_id} has no MoE layer, so moefuse runs none of it", stacklevel=2)
    return model


def _check_adapter(adapter: Any) -> None:
    """Before the model, which is slow to load."""
    import peft

    if not isinstance(adapter, peft.PeftConfig | str | os.PathLike):
        raise TypeError(f"adapter is a {type(adapter).__name__}; expected a PEFT config, a folder or a Hub id")
    if not isinstance(adapter, peft.PeftConfig):
        peft.PeftConfig.from_pretrained(os.path.expanduser(adapter))


def _with_adapter(model: Any, adapter: Any) -> Any:
    import peft

    with stand_ins(model):
        if isinstance(adapter, peft.PeftConfig):
            return peft.get_peft_model(model, adapter)
        return peft.PeftModel.from_pretrained(model, os.path.expanduser(adapter))


def _packed_model(checkpoint: Checkpoint, format: str | None, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Transformers loads everything else, around stand-ins for the stacks that take no memory."""
    name, config = checkpoint.files.source, model_config(checkpoint.files)
    dtype = dtype or (config.dtype if config.dtype in FLOATS else checkpoint.stored_dtype())
    outline = outline_of(checkpoint.files, config, dtype)
    slots = [slot for pair in _slots_by_layer(outline, checkpoint).values() for slot in pair]
    if format is not None:
        check_format(format, slots)
    tensors = checkpoint.others(dtype)
    tensors |= {slot.path: torch.zeros((), dtype=dtype).expand(slot.held.shape) for slot in slots}
    model = filled(type(outline), None, name, config=outline.config, state_dict=tensors, dtype=dtype)
    del tensors
    for layer, pair in tqdm(_slots_by_layer(model, checkpoint).items(), desc="Loading experts"):
        _fill_layer(pair, checkpoint.experts(layer, device, dtype), format)
    if any(isinstance(module, QuantizedWeight) for module in model.modules()):
        forbid_saving(model)
    model.name_or_path = model.config.name_or_path = name
    if checkpoint.files.find("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.to(device)


def _fill_layer(slots: tuple[Slot, Slot], stacks: tuple[Tensor | QuantizedWeight, ...], format: str | None) -> None:
    for slot, stack in zip(slots, stacks, strict=True):
        if stack.shape != slot.stack.shape:
            raise ValueError(f"{slot.path} is stored as {list(stack.shape)}; expected {list(slot.stack.shape)}")
        slot.fill(stack if format is None else packed(slot, stack, format))


def _slots_by_layer(model: nn.Module, checkpoint: Checkpoint) -> dict[int, tuple[Slot, Slot]]:
    """Transformers renames blocks as it loads them, and keeps their layers' numbers."""
    found = {}
    for name, block, experts in moe_layers(model):
        match = re.search(r"layers\.(\d+)\.\w+$", name)
        if match is None or (layer := int(match[1])) in found or layer not in checkpoint.blocks:
            raise ValueError(f"{checkpoint.files.name} lacks the experts of {name}")
        found[layer] = slots_of(name, block, experts)
    return found
