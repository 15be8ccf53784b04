"""Make a view of a model that decodes one token in fewer kernels, since a graph's time goes by their number.

The view shares the model's tensors and changes nothing in it. It rounds where the model does.
"""

import copy
import inspect
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .fusion import FusedBlock

_ATTENTION = "moefuse_decoding"
_MASK_ALIGNMENT = 16  # SDPA copies a mask whose rows are not aligned.
_BEYOND_PLAIN_ATTENTION = ("dropout", "position_bias", "softcap", "s_aux")


class Span:
    """This tells a step's attention layers how much of a cache of `capacity` positions may be in use."""

    def __init__(self) -> None:
        self.begin_step(0, 0)

    def begin_step(self, used: int, capacity: int) -> None:
        self.used, self.capacity = used, capacity
        self._biases: dict[Tensor, Tensor] = {}

    def bias(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a boolean mask in additive form, which SDPA would make again in every layer."""
        if mask not in self._biases:
            length = mask.shape[-1]
            rows = mask.new_full((*mask.shape[:-1], length + -length % _MASK_ALIGNMENT), -torch.inf, dtype=dtype)
            self._biases[mask] = rows[..., :length].masked_fill_(mask, 0)
        return self._biases[mask].to(dtype)


def lean_view(module: nn.Module, span: Span) -> nn.Module:
    """Return the module with fused norms and grouped attention. Parts that have neither are the module's own."""
    if isinstance(module, FusedBlock) or "forward" in vars(module):
        return module
    children = {name: child if child is None else lean_view(child, span) for name, child in module._modules.items()}
    changes: dict[str, Any] = {} if children == module._modules else {"_modules": children}
    if _is_rms_norm(type(module).forward):
        changes["forward"] = partial(_rms_norm, module)
    elif _attends_by_sdpa(module):
        config: Any = copy.copy(module.config)
        config._attn_implementation = {"": _ATTENTION}  # As a dict, it leaves sub-configs alone.
        changes |= {"config": config, "moefuse_span": span}
    if not changes:
        return module
    view = object.__new__(type(module))
    vars(view).update(vars(module) | changes)
    return view


@cache
def _is_rms_norm(forward: Any) -> bool:
    """Tell whether this is Llama's norm, which most models repeat word for word under their own names."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    found, known = getattr(forward, "__code__", None), LlamaRMSNorm.forward.__code__
    same = all(getattr(found, part, None) == getattr(known, part) for part in ("co_code", "co_names", "co_consts"))
    return same and "variance_epsilon" in known.co_names  # Another library may have patched Llama's.


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    normalized = F.rms_norm(hidden_states, hidden_states.shape[-1:], eps=norm.variance_epsilon)
    return norm.weight * normalized.to(hidden_states.dtype)


def _attends_by_sdpa(module: nn.Module) -> bool:
    """Tell whether the module looks SDPA up in Transformers' registry, and does nothing else by that name."""
    if getattr(vars(module).get("config"), "_attn_implementation", None) != "sdpa":
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "sdpa" not in repr(code.co_consts)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Attend with the query heads that share a key head as rows of one matrix, so that K and V are not repeated."""
    span, mask, (batch, heads, tokens, width) = module.moefuse_span, attention_mask, query.shape
    plain = not any(isinstance(extra, Tensor) or extra for extra in map(options.get, _BEYOND_PLAIN_ATTENTION))
    if not (plain and tokens == 1 and mask is not None and mask.dtype == torch.bool and mask.shape[1] == 1):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    bias = span.bias(mask, query.dtype)
    if key.shape[2] == span.capacity:
        key, value, bias = key[:, :, : span.used], value[:, :, : span.used], bias[..., : span.used]
    grouped = query.reshape(batch, key.shape[1], -1, width)
    mixed = F.scaled_dot_product_attention(grouped, key, value, bias, scale=options.get("scaling"))
    return mixed.reshape(batch, 1, heads, -1).contiguous(), None


AttentionInterface.register(_ATTENTION, _attention)
