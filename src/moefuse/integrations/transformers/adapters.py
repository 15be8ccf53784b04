"""PEFT's LoRA on stacked experts (`target_parameters`), read as the factors that moefuse takes.

PEFT wraps the experts once for each parameter. It is optional, so nothing here imports it unless a model has it.
"""

from typing import Any

import torch
from torch import nn

from ... import LoRA
from .bypass import call_obstacle, defined_in

_KEYWORDS = {"gate_up_proj": "gate_up_lora", "up_proj": "gate_up_lora", "down_proj": "down_lora"}
_HOMES = ("peft.tuners.lora.layer", f"{__package__}.wrapper")

Adapters = dict[str, LoRA]  # keywords of `fused_experts` or `fused_moe`


def is_wrapper(module: nn.Module) -> bool:
    """Whether it is PEFT's `ParamWrapper`, or ours, with its own forward."""
    return "parameter_name" in module.__dict__ and any(defined_in(type(module).forward, home) for home in _HOMES)


def unwrapped(module: Any) -> tuple[Any, Adapters] | str:
    """The module inside any wrappers and their adapters, or why the wrappers have to be called."""
    adapters: Adapters = {}
    while is_wrapper(module):
        own = call_obstacle(module) or adapter_of(module)
        if isinstance(own, str):
            return own
        module, adapters = module._modules["base_layer"], {**adapters, **own}
    return module, adapters


def adapter_of(wrapper: Any) -> Adapters | str:
    """Empty if it is off or merged. Several active adapters become one, of the sum of their ranks."""
    if wrapper.parameter_name not in _KEYWORDS:
        return f"{wrapper.parameter_name} has an adapter"
    if wrapper.disable_adapters or wrapper.merged:
        return "PEFT has yet to unmerge a disabled adapter" if wrapper.disable_adapters and wrapper.merged else {}
    active = [_factors(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
    if len(active) > 1:
        a, b = torch.cat([own.scale * own.a for own in active], 1), torch.cat([own.b for own in active], 2)
        active = [LoRA(a, b)]
    return {_KEYWORDS[wrapper.parameter_name]: active[0]} if active else {}


def _factors(wrapper: Any, name: str) -> LoRA:
    """Views of PEFT's `[E·r, in]` and `[out, r·E]`."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if not hasattr(wrapper.get_base_layer(), "is_transposed"):  # Llama 4 stores `[in, out]`, and does not tell PEFT
        a, b = b.mT, a.mT
    return LoRA(a, b, wrapper.scaling[name])


def use_low_rank(block: nn.Module) -> None:
    """Make the wrappers of a block's experts pass their factors on, for when the block is not fused whole."""
    for module in block.modules():
        if is_wrapper(module) and hasattr(module.get_base_layer(), "is_concatenated"):  # type: ignore[operator]
            from .wrapper import ParamWrapper

            if type(module) is ParamWrapper.__base__:
                module.__class__ = ParamWrapper


def use_stock_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__module__ == _HOMES[1]:
            module.__class__ = type(module).__mro__[1]
