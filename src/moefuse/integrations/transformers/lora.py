"""Read PEFT's LoRA on stacked experts (`target_parameters`) as the factors that moefuse takes.

PEFT wraps the experts once for each parameter. It is optional, so nothing here imports it.
"""

from typing import Any

import torch
from torch import nn

from ...problem import LoRA
from .guards import defined_in, unsupported_call
from .stack import PackedPair

_KEYWORDS = {"gate_up_proj": "gate_up_lora", "up_proj": "gate_up_lora", "down_proj": "down_lora"}
WRAPPERS = ("peft.tuners.lora.layer", f"{__package__}.wrapper")
PACKED = "_moefuse_packed"  # on a merged wrapper: the packed stack that unmerging puts back

Adapters = dict[str, LoRA]  # keywords of `fused_experts` or `fused_moe`


def is_wrapper(module: nn.Module) -> bool:
    """Tell whether the module is PEFT's `ParamWrapper`, or ours, with its own forward."""
    return "parameter_name" in module.__dict__ and any(defined_in(type(module).forward, name) for name in WRAPPERS)


def unwrapped(module: Any) -> tuple[Any, Adapters] | str:
    """Return the module inside any wrappers with their adapters, or the reason why the wrappers must be called."""
    adapters: Adapters = {}
    while is_wrapper(module):
        own = unsupported_call(module) or adapter_of(module)
        if isinstance(own, str):
            return own
        module, adapters = module._modules["base_layer"], {**adapters, **own}
    return module, adapters


def adapter_of(wrapper: Any) -> Adapters | str:
    """Return a wrapper's LoRA, or nothing if it is off or merged. Active adapters are joined along the rank."""
    if wrapper.parameter_name not in _KEYWORDS:
        return f"{wrapper.parameter_name} has an adapter"
    if wrapper.disable_adapters and PACKED in wrapper.__dict__:
        wrapper.unmerge()  # as its forward would, which could not then run Llama 4 on the packed stack
    if wrapper.disable_adapters or wrapper.merged:
        return "PEFT has yet to unmerge a disabled adapter" if wrapper.disable_adapters and wrapper.merged else {}
    active = [_factors(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
    if len(active) > 1:
        a, b = torch.cat([own.scale * own.a for own in active], 1), torch.cat([own.b for own in active], 2)
        active = [LoRA(a, b)]
    return {_KEYWORDS[wrapper.parameter_name]: active[0]} if active else {}


def _factors(wrapper: Any, name: str) -> LoRA:
    """Return views of PEFT's `[E·r, in]` and `[out, r·E]` as a LoRA."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if not hasattr(wrapper.get_base_layer(), "is_transposed"):  # Llama 4 stores `[in, out]`, and does not tell PEFT
        a, b = b.mT, a.mT
    if isinstance(pair := wrapper.get_base_layer()._modules.get(wrapper.parameter_name), PackedPair):
        b = pair.by_halves(b)
    return LoRA(a, b, wrapper.scaling[name])
