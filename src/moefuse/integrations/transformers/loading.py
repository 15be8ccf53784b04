"""Open a checkpoint as a Transformers model, with its experts packed."""

import os
import warnings
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from ...checkpoints import Checkpoint, is_quantized
from ...checkpoints.files import HUB_KEYWORDS, Files, Location
from ...checkpoints.gguf import GgufFile, is_gguf
from ...checkpoints.shards import DRAFT_HEAD
from ...checks import FLOATS, checked_device
from ...formats import Weight
from ...offloading import budget_bytes
from ...text import printable_errors
from .gguf import default_dtype, gguf_model, gguf_tokenizer
from .offloading import offload_model
from .packing import check_format, quantize_stack, stack_refs
from .patching import enable, moe_layers
from .pretrained import (
    Keywords,
    check_size,
    failing_to,
    load_strictly,
    load_unquantized,
    meta_model,
    model_config,
    printable_logs,
)
from .stored import Pair, experts_spec, layer_number, mark_read_right

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")  # These are the device maps that Accelerate infers.
_NOT_WHEN_PACKED = ("quantization_config", "state_dict", "distributed_config", "device_mesh", "tp_plan", "tp_size")


@printable_errors()
@printable_logs()
def load(
    folder_or_hub_id: Location,
    *,
    quantize: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    adapter: Any = None,
    budget: int | float | str | None = None,
    quantize_dense: str | None = None,
    gguf_file: str | None = None,
    **keywords: Any,
) -> Any:
    """Load a Transformers model with moefuse enabled, by default on the CPU and in the checkpoint's dtype.

    Quantized routed experts stay packed, and other quantized matrices are dequantized. `quantize` names a format for
    routed experts that are stored unquantized, which are read and quantized a layer at a time.
    `quantize_dense` names one for the other projections, the embedding and the head.
    A GGUF file is given by its path, or as the `gguf_file` of a folder or Hub id. All of it stays packed.
    With an `adapter`, a PEFT config or the folder or Hub id of a saved one, the result is a PEFT model.
    With a `budget` the experts are offloaded, as `offload` does it, and `model.moefuse_cache` is its result.
    Other keywords are `from_pretrained`'s, such as `revision`, `attn_implementation` and `device_map`.
    """
    dtype = _checked_dtype(keywords.pop("torch_dtype", None) if dtype is None else dtype)
    for format in (quantize, quantize_dense):
        if format is not None:
            check_format(format)
    if adapter is not None:
        _check_adapter(adapter)
    target = device_map = _checked_device_map(device, keywords.pop("device_map", None))
    if budget is not None:
        if not isinstance(device_map, torch.device):
            raise ValueError(f"device_map is {device_map!r}; expected one device, since there is a budget")
        most, device_map = budget_bytes(budget), torch.device("cpu")
    with_info = keywords.pop("output_loading_info", False)
    hub = {key: keywords.pop(key) for key in ("variant", *HUB_KEYWORDS) if key in keywords}
    if gguf_file is not None or is_gguf(folder_or_hub_id):
        file = GgufFile(folder_or_hub_id, gguf_file, **hub)
        model, info = _from_gguf(file, quantize, device_map, dtype or default_dtype(file, target), keywords)
    else:
        model, info = _from_checkpoint(Files(folder_or_hub_id, **hub), quantize, device_map, dtype, keywords)
    mark_read_right(model)
    if quantize_dense is not None:
        enable(model, quantize_dense=quantize_dense)
    model = model if adapter is None else _with_adapter(model, adapter)
    if not enable(model).layers:
        warnings.warn(f"{folder_or_hub_id} has no MoE layer, so moefuse runs none of it", stacklevel=4)
    if budget is not None:
        model.moefuse_cache = offload_model(model, target, most, "auto")
    return (model, info) if with_info else model


@printable_errors()
def load_tokenizer(folder_or_hub_id: Location, *, gguf_file: str | None = None, **keywords: Any) -> Any:
    """Return the Transformers tokenizer of a checkpoint or a GGUF file, which is named as for `load`."""
    hub = {key: keywords.pop(key) for key in HUB_KEYWORDS if key in keywords}
    if gguf_file is not None or is_gguf(folder_or_hub_id):
        return gguf_tokenizer(GgufFile(folder_or_hub_id, gguf_file, **hub), **keywords)
    source = Files(folder_or_hub_id).source
    with failing_to(f"read the tokenizer of {folder_or_hub_id}"):
        return transformers.AutoTokenizer.from_pretrained(source, **hub, **keywords | {"trust_remote_code": False})


def _from_checkpoint(
    files: Files, format: str | None, device_map: Any, dtype: torch.dtype | None, keywords: Keywords
) -> tuple[Any, Any]:
    config = model_config(files, keywords)
    if is_quantized(files) or format is not None:
        return _packed_model(files, config, format, device_map, dtype, keywords)
    return load_unquantized(files, config, keywords | {"dtype": dtype or "auto", "device_map": device_map})


def _from_gguf(
    file: GgufFile, format: str | None, device_map: Any, dtype: torch.dtype, keywords: Keywords
) -> tuple[Any, Any]:
    placing = {key: keywords.pop(key, None) for key in ("max_memory", "offload_folder")}
    keywords = {key: value for key, value in keywords.items() if key not in ("trust_remote_code", "low_cpu_mem_usage")}
    model = gguf_model(file, format, dtype, **keywords)
    model = model.to(device_map) if isinstance(device_map, torch.device) else _dispatched(model, device_map, **placing)
    return model, {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}


def _checked_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    named = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if named not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}; expected {' or '.join(map(str, FLOATS))}")
    return named


def _checked_device_map(device: Any, device_map: Any) -> Any:
    """Return one device, or else a strategy or a dict for Accelerate."""
    if device_map is None:
        return checked_device(device)
    if device is not None:
        raise ValueError(f"device is {device!r} and device_map is {device_map!r}; expected only one of them")
    if isinstance(device_map, dict) and list(device_map) == [""] and device_map[""] != "disk":
        device_map = device_map[""]
    return device_map if isinstance(device_map, dict) or device_map in _STRATEGIES else checked_device(device_map)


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


def _packed_model(
    files: Files, config: Any, format: str | None, device_map: Any, dtype: torch.dtype | None, keywords: Keywords
) -> tuple[Any, Any]:
    """Let Transformers load all but the experts, around placeholders that take no memory, then fill those in."""
    if given := next((key for key in _NOT_WHEN_PACKED if keywords.get(key) is not None), None):
        raise ValueError(f"{given} was given; expected None, since moefuse reads and packs the experts itself")
    placing = {key: keywords.pop(key, None) for key in ("max_memory", "offload_folder")}
    vars(config).pop("transformers_weights", None)
    skeleton = meta_model(files, config)
    pairs = _pairs_by_layer(skeleton, files)
    checkpoint = Checkpoint(
        files, experts_spec(files, next(iter(pairs.values()))), copy=bool(keywords.get("disable_mmap"))
    )
    refs = [ref for pair in pairs.values() for ref in pair]
    if lacking := sorted(pairs.keys() - checkpoint.blocks.keys()):
        raise ValueError(f"{files.name} lacks the experts of {pairs[lacking[0]][1].path.rpartition('.experts')[0]}")
    if format is not None:
        check_format(format, refs)
    dtype = dtype or (config.dtype if config.dtype in FLOATS else checkpoint.stored_dtype())
    parameters = dict(skeleton.named_parameters())
    tensors = checkpoint.others(dtype, draft_heads=any(map(DRAFT_HEAD.search, parameters)))
    placeholders = {ref.path: torch.zeros((), dtype=dtype).expand(ref.held.shape) for ref in refs}
    stored_bytes = sum(tensor.nbytes for tensor in tensors.values())
    check_size(files, {name: parameters[name] for name in parameters if name not in placeholders}, stored_bytes)
    model, info = load_strictly(
        type(skeleton), None, files, config=config, state_dict=tensors | placeholders, dtype=dtype, **keywords
    )
    del tensors
    device = device_map if isinstance(device_map, torch.device) else torch.device("cpu")
    for layer, pair in tqdm(_pairs_by_layer(model, files).items(), desc="Loading experts"):
        _fill_layer(pair, checkpoint.experts(layer, device, dtype), format)
    model.name_or_path = model.config.name_or_path = files.source
    if keywords.get("generation_config") is None and files.find("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(files.source, **files.hub)
    return (model.to(device) if device is device_map else _dispatched(model, device_map, **placing)), info


def _dispatched(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> Any:
    """Spread a model over devices by its packed size. Packed experts are buffers, so those are offloaded too."""
    import accelerate

    if isinstance(device_map, str):
        whole = {"no_split_module_classes": list(model._no_split_modules or ())}
        if device_map != "sequential":
            low_zero = device_map == "balanced_low_0"
            max_memory = accelerate.utils.get_balanced_memory(model, max_memory, low_zero=low_zero, **whole)
        device_map = accelerate.infer_auto_device_map(model, max_memory, offload_buffers=True, **whole)
    skip_keys = model._skip_keys_device_placement
    return accelerate.dispatch_model(
        model, device_map, offload_dir=offload_folder, offload_buffers=True, skip_keys=skip_keys
    )


def _fill_layer(refs: Pair, stacks: tuple[Weight, Weight], format: str | None) -> None:
    for ref, stack in zip(refs, stacks, strict=True):
        if stack.shape != ref.stack.shape:
            raise ValueError(f"{ref.path} is stored as {list(stack.shape)}; expected {list(ref.stack.shape)}")
        ref.fill(stack if format is None else quantize_stack(ref, stack, format))


def _pairs_by_layer(model: nn.Module, files: Files) -> dict[int, Pair]:
    found = {}
    for name, block, experts in moe_layers(model):
        if (layer := layer_number(name)) is None or layer in found:
            raise ValueError(f"cannot find the experts of {name} in {files.name}; expected one block in each layer")
        found[layer] = stack_refs(name, block, experts)
    if not found:
        raise ValueError(f"the model of {files.name} has no experts; expected an MoE model")
    return found
