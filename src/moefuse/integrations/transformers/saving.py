"""Make `save_pretrained` write a model's packed experts as a standard quantized checkpoint."""

import functools
import inspect
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ...checkpoints.families import Family
from ...checkpoints.files import read_json
from ...checkpoints.layouts import FORMATS, GPT_OSS_CONFIG, CompressedTensorsLayout, gpt_oss_layer, matrices_of
from ...checkpoints.output import INDEX, ShardWriter
from ...checkpoints.spec import family_named
from .dense import PackedMatrix
from .packing import stack_refs
from .patching import moe_layers
from .stack import PackedStack
from .stored import Pair

_OLD_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def extend_save_pretrained() -> None:
    """Wrap the method on the base class, which also reaches copies, unpickled models, and models around packed ones."""
    stock = PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *arguments: Any, **keywords: Any) -> Any:
        packed = any(isinstance(module, PackedStack | PackedMatrix) for module in self.modules())
        if not packed or getattr(self, "_hf_peft_config_loaded", False):  # Transformers then saves the adapter alone.
            return stock(self, *arguments, **keywords)
        named = inspect.signature(stock).bind(self, *arguments, **keywords).arguments
        model, folder, rest = named.pop("self"), named.pop("save_directory"), named.pop("kwargs", {})
        return _save(model, Path(folder), stock, named | rest)

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]


def _save(model: Any, folder: Path, stock: Callable[..., None], keywords: dict[str, Any]) -> None:
    """Write to a hidden folder first. Nothing that a model has mapped from the old files is overwritten in place."""
    for key in ("push_to_hub", "variant", "distributed_checkpoint"):
        if keywords.get(key):
            raise ValueError(f"{key} was given; expected none, since this model's experts are packed")
    if not model.should_save_on_this_rank(keywords.get("is_main_process", True)):
        return
    if dense := next((name for name, module in model.named_modules() if isinstance(module, PackedMatrix)), None):
        raise ValueError(f"cannot save {dense}, which is packed; call moefuse.disable(model) first to dequantize it")
    family = family_named(model.config.get_text_config().model_type) or Family()
    packed, plain = _layers(model)
    _check_writable(packed, plain, family)
    paths = tuple(f"{ref.path}." for pair in packed.values() for ref in pair)
    state = keywords.get("state_dict") or model.state_dict()
    others = {name: tensor for name, tensor in state.items() if not f"{name}.".startswith(paths)}
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".moefuse-", dir=folder) as scratch:
            (draft := Path(scratch, "draft")).mkdir()  # Unlike a temporary folder, it takes the usual permissions.
            stock(model, draft, **keywords | {"state_dict": others, "save_original_format": True})
            _write_experts(draft, packed, plain, family)
            _move_in(draft, folder)
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _layers(model: nn.Module) -> tuple[dict[str, Pair], list[str]]:
    """Return the stacks of the blocks that have a packed one, and the other blocks, by their prefixes on disk."""
    packed, plain = {}, []
    for name, block, experts in moe_layers(model):
        if any(isinstance(module, PackedStack) for module in block.modules()):
            packed[_stored_prefix(model, name, block)] = stack_refs(name, block, experts)
        else:
            plain.append(_stored_prefix(model, name, block))
    return packed, plain


def _stored_prefix(model: Any, name: str, block: nn.Module) -> str:
    """Return a block's prefix as Transformers saves it, which its router's name shows."""
    key, router = next((key, p) for key, p in block.named_parameters(name) if re.search(r"\.(gate|router)\.", key))
    (stored,) = revert_weight_conversion(model, {key: router})
    return re.split(r"(?<=\.)(?:gate|router)\.", stored)[0]


def _check_writable(packed: dict[str, Pair], plain: list[str], family: Family) -> None:
    def refuse(what: str) -> NoReturn:
        raise ValueError(f"cannot save {what}; call moefuse.disable(model) first to save the experts dequantized")

    for ref in (ref for pair in packed.values() for ref in pair):
        format = getattr(ref.held, "format", None)
        if not ref.path.endswith(f"experts.{ref.name}"):
            refuse(f"{ref.path} under its adapter")
        if ref.held.device.type == "meta":
            raise ValueError(f"cannot save {ref.path}: it is offloaded")
        if getattr(ref.module, "has_bias", False) and not (family.biases and format == "mxfp4" and not plain):
            refuse(f"{ref.path} in {format}: experts with biases have a standard layout only as gpt-oss's mxfp4")
        if format is not None and format not in FORMATS:
            refuse(f"{ref.path} in {format}, which compressed-tensors lacks")


def _write_experts(draft: Path, packed: dict[str, Pair], plain: list[str], family: Family) -> None:
    """Add a shard for each layer to those that Transformers wrote, with a new index and config."""
    shards = sorted(draft.glob("*.safetensors"))
    writer = ShardWriter(draft, len(shards) + len(packed))
    for shard in shards:
        writer.adopt(shard)
    config, gated = read_json(draft / "config.json"), next(iter(packed.values()))[0].name != "up_proj"
    layout = CompressedTensorsLayout(config, gated)
    for block, pair in packed.items():
        if family.biases:
            writer.write_runs(gpt_oss_layer(block, [ref.stack for ref in pair]))
        else:
            stacks = [matrices_of(ref.stack, len(names)) for ref, names in zip(pair, layout.names, strict=True)]
            writer.write_runs(layout.layer(block, stacks))
    for block in plain:
        layout.ignore(block)
    writer.finish(config | (GPT_OSS_CONFIG if family.biases else layout.config()))
    layout.warn()


def _move_in(draft: Path, folder: Path) -> None:
    """Move the files, the index and the config last, and remove the weights of an earlier save."""
    names = sorted(os.listdir(draft), key=lambda name: name in (INDEX, "config.json"))
    for name in names:
        (draft / name).replace(folder / name)
    for name in set(filter(_OLD_SHARD.fullmatch, os.listdir(folder))) - set(names):
        (folder / name).unlink()
