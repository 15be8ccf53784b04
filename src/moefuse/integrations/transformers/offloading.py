"""Finds the experts that a Transformers model can offload."""

from typing import Any, cast

from torch import nn

from ...offloading import Cache, Holder, install
from .experts import NAME, Arguments, experts_arguments, if_usable
from .fusion import FusedBlock
from .patching import disable, enable, moe_layers

_TOP_K = ("top_k", "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def offload_model(model: nn.Module, device: Any, budget: Any, misses: str) -> Cache:
    """Enable moefuse and offload. If that fails, a model that was not enabled is not left so."""
    layers = list(moe_layers(model))
    was_enabled = any(isinstance(block, FusedBlock) or _is_ours(experts) for _, block, experts in layers)
    try:
        enable(model)
        return install(model, [_holder(*layer) for layer in layers], device, budget, misses)
    except BaseException:
        if not was_enabled:
            disable(model)
        raise


def _is_ours(experts: Any) -> bool:
    return experts is not None and experts.config._experts_implementation == NAME


def _holder(name: str, block: Any, experts: Any) -> Holder:
    read: Any = experts_arguments
    if experts is None and isinstance(block, FusedBlock):
        experts, read = block._modules["experts"], block.moefuse_block.experts
    elif not _is_ours(experts):
        raise ValueError(f"cannot offload {name}: moefuse does not run its experts, as the report of `enable` says")
    if isinstance(reason := if_usable(read(experts)), str):
        raise ValueError(f"cannot offload {name}: {reason}")
    owners = (*block.modules(), getattr(experts, "config", None))
    found = (count for owner in owners for key in _TOP_K if type(count := getattr(owner, key, None)) is int)
    return Holder(experts, lambda: cast(Arguments, if_usable(read(experts))), next(found, 1))
