"""Match a model's MoE layers with those of a checkpoint, and refuse a model that Transformers misread."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...activations import Activation
from ...checkpoints import Checkpoint, LayerSpec, is_quantized
from ...checkpoints.config import text_config
from ...checkpoints.families import Family, Transposed
from ...checkpoints.files import Files, read_config
from ...checkpoints.spec import family_named, quantization_of
from ...formats.weight import dequantized
from ...routing import Routing
from .packing import StackRef

READ_RIGHT = "_moefuse_read_right"  # This marks a model whose experts are known to have been its checkpoint's.
_UNRELATED = 0.5  # Training moves no matrix by this share of its norm, and a random one is further away.

Pair = tuple[StackRef, StackRef]


def layer_number(name: str) -> int | None:
    """Return the number of a block's decoder layer, which Transformers keeps when it renames blocks."""
    match = re.search(r"layers\.(\d+)(\.\w+)?$", name)
    return None if match is None else int(match[1])


def experts_spec(files: Files, pair: Pair) -> LayerSpec:
    """Describe a model's routed experts alone. Its router is its own, and need not be one that moefuse reads."""
    values, (gate_up, down) = text_config(read_config(files)), pair
    experts, hidden, width = down.stack.shape
    known = family_named(values.get("model_type"))
    transposed: Transposed = "stacks" if down.transposed else "none" if known is None else known.transposed
    activation = Activation("swiglu" if gate_up.stack.shape[1] == 2 * width else "silu")
    family = Family(transposed=transposed)
    return LayerSpec(family, Routing(1), activation, False, hidden, width, experts, 0, quantization_of(values))


def check_read_right(model: nn.Module, layers: list[tuple[str, nn.Module, Any]]) -> None:
    """Raise if the model came from a quantized checkpoint, and its experts are not the ones that are stored there.

    Transformers leaves some stored experts random, and drops some scales, with a warning at most.
    """
    owner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if owner is None or not owner.name_or_path or getattr(owner, READ_RIGHT, False):
        return
    found = ((layer_number(name), _dense_pair(name, experts or block.experts)) for name, block, experts in layers)
    pairs = {layer: pair for layer, pair in found if layer is not None and pair is not None}
    try:
        files = Files(owner.name_or_path, revision=getattr(owner.config, "_commit_hash", None), local_files_only=True)
        if not pairs or not is_quantized(files):
            return
        checkpoint = Checkpoint(files, experts_spec(files, next(iter(pairs.values()))), copy=False)
        wrong = next((ref for layer in pairs for ref in _unrelated(checkpoint, layer, pairs[layer])), None)
    except (OSError, TypeError, ValueError):  # The files are gone, or are of a kind that moefuse does not read.
        return
    if wrong is not None:
        raise ValueError(
            f"Transformers misread {files.name}: {wrong.path} does not hold the weights that are stored there; "
            "open the checkpoint with moefuse.load"
        )
    mark_read_right(model)


def mark_read_right(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            setattr(module, READ_RIGHT, True)


def _dense_pair(name: str, experts: Any) -> Pair | None:
    keys = ("gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj", "down_proj")
    stacks = [experts._parameters.get(key) for key in keys]
    if not all(
        type(stack) is nn.Parameter and stack.dim() == 3 and stack.itemsize > 1 and not stack.is_meta
        for stack in stacks
    ):
        return None
    transposed = getattr(experts, "is_transposed", True)
    gate_up, down = (StackRef(f"{name}.experts.{key}", experts, key, transposed) for key in keys)
    return gate_up, down


def _unrelated(checkpoint: Checkpoint, layer: int, pair: Pair) -> list[StackRef]:
    """Return the stacks whose first expert is far from the stored one."""

    def is_close(held: Tensor, stored: Tensor) -> bool:
        return bool((held.detach().cpu().float() - stored).norm() <= _UNRELATED * stored.norm())

    if layer not in checkpoint.blocks:
        return []
    stacks = (dequantized(stack, torch.float32)[0] for stack in checkpoint.experts(layer, "cpu", None, only=[0]))
    return [ref for ref, stored in zip(pair, stacks, strict=True) if not is_close(ref.stack[0], stored)]
