"""Derive the layer that a config describes."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from ..activations import Activation
from ..checks import FLOATS
from ..routing import Routing
from ..text import printable_errors
from .config import Config, text_config
from .families import FAMILIES, SPELLED_OUT, TILELANG, UNREADABLE, Family, LatentNames
from .schemes import Scheme, scheme_of

_GATED = {
    **dict.fromkeys(("silu", "swish"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "geglu_tanh"),
    "gelu": "geglu",
    "relu": "reglu",
}
_UNGATED = ("relu2", "gelu", "relu", "silu")
_LATENT_KEYS = [family.latent.key for family in FAMILIES.values() if family.latent]


class Latent(NamedTuple):
    """This describes the projections around routed experts that work in a narrower size than the hidden one."""

    names: LatentNames
    size: int
    norm_eps: float | None  # None without a norm
    dtype: torch.dtype  # The model's, to which quantized projections are dequantized.


@dataclass(frozen=True)
class LayerSpec:
    """This is an MoE layer as a config describes it. A size is None where the config leaves it to the tensors."""

    family: Family
    routing: Routing
    activation: Activation
    selection_bias: bool
    hidden: int | None
    width: int | None
    experts: int | None
    shared_width: int | None  # 0 without a shared expert
    quantization: Any  # the config's quantization_config
    latent: Latent | None = None
    limits: tuple[tuple[float, float], ...] = ()  # Each layer's routed and shared limits, where 0 is none.

    def activation_under(self, prefix: str) -> Activation:
        """Return the activation of the block with that prefix, which matters where the limits go by layer."""
        limits = set(self.limits)
        if len(limits) > 1:
            layer = re.search(r"layers\.(\d{1,9})\.(\w+\.)?$", prefix)
            if layer is None or int(layer[1]) >= len(self.limits):
                raise ValueError(
                    f"the config's swiglu_limits go by layer; expected a prefix that names one of its "
                    f"{len(self.limits)} layers, as `layers.3.moe` does, not {prefix!r}"
                )
            limits = {self.limits[int(layer[1])]}
        routed, shared = next(iter(limits), (0, 0))
        if routed != shared and self.shared_width != 0:
            raise ValueError(
                f"for {prefix!r} the config's swiglu_limits has {routed:g} and its swiglu_limits_shared {shared:g}; "
                "expected one limit for all of a layer's experts. moefuse.load opens the whole model"
            )
        return replace(self.activation, limit=routed, limit_after=True) if routed else self.activation

    @cached_property
    def scheme(self) -> Scheme | None:
        return scheme_of(self.quantization)


@printable_errors()
def describe(config: Any) -> LayerSpec:
    """Return the config's MoE layer, or raise if moefuse would not compute it as the model does."""
    values = text_config(config)
    family = _family_of(values)
    keys = Config(values, family.keys)
    for key in family.required:
        if values.get(key) is None:
            raise ValueError(f"the config has no {key}; expected it, since {values['model_type']} has no default")
    method = keys.choice("topk_method", family.methods[0], family.methods) if family.methods else None
    biased = family.selection_bias or method == "noaux_tc"
    width = keys.count("moe_intermediate_size")
    return LayerSpec(
        family,
        _routing(keys, family, grouped=method != "greedy"),
        _activation(keys, family),
        keys.flag("selection_bias", biased),
        keys.count("hidden_size"),
        width,
        keys.count("num_experts"),
        _shared_width(keys, family, width),
        quantization_of(values),
        _latent(keys, family, values),
        _limits(keys) if family.limits_by_layer else (),
    )


def quantization_of(values: Mapping[str, Any]) -> Any:
    return values.get("quantization_config") or values.get("compression_config")


def family_name(model_type: Any) -> str:
    return str(model_type).strip().lower().removesuffix("_text")


def family_named(model_type: Any) -> Family | None:
    return FAMILIES.get(family_name(model_type))


def _family_of(values: Mapping[str, Any]) -> Family:
    model_type = values.get("model_type")
    if not model_type:
        if "d_hidden" in values or "n_experts_per_token" in values:
            return TILELANG
        if "norm_topk_prob" in values:
            return SPELLED_OUT
        raise ValueError("the config has no model_type, so its router is unknown; expected that key, or norm_topk_prob")
    if (family := family_named(model_type)) is not None:
        return family
    if not re.search("expert|moe", str(values), re.IGNORECASE):
        raise ValueError(f"the config's model_type is {model_type!r}, and it has no experts; expected an MoE model")
    reason = UNREADABLE.get(family_name(model_type), "whose router moefuse cannot read from a config")
    raise ValueError(f"the config's model_type is {model_type!r}, {reason}; expected one of {', '.join(FAMILIES)}")


def _routing(keys: Config, family: Family, grouped: bool) -> Routing:
    top_k = keys.count("num_experts_per_tok", family.top_k)
    if top_k is None:
        raise ValueError(f"the config has no {keys.name('num_experts_per_tok')}; expected the experts per token")
    renormalize = keys.flag("norm_topk_prob", family.renormalize)
    if not family.reads_renormalize and renormalize != family.renormalize:
        habit = "always" if family.renormalize else "never"
        message = f"the config's {keys.name('norm_topk_prob')} is ignored: this family's block {habit} renormalizes"
        warnings.warn(message, stacklevel=2)
        renormalize = family.renormalize
    groups, top_groups = 1, 1
    if grouped and family.groups:
        groups, top_groups = keys.count("n_group", family.groups[0]), keys.count("topk_group", family.groups[1])
        if top_groups > groups:
            raise ValueError(f"topk_group is {top_groups}; expected at most {keys.name('n_group')}, which is {groups}")
    return Routing(
        top_k,
        scoring=keys.choice("scoring_func", family.scorings[0], family.scorings),
        renormalize=renormalize,
        groups=groups,
        top_groups=top_groups,
        scale=1.0 if family.scale is None else keys.number("routed_scaling_factor", family.scale),
        group_score=family.group_score,
    )


def _activation(keys: Config, family: Family) -> Activation:
    fixed = family.activation
    if fixed is None:
        if not family.gated:
            return Activation(keys.choice("hidden_act", "relu2", _UNGATED))
        name = keys.choice("hidden_act", "silu", (*_GATED, "situ"))
        return _soft_capped(keys) if name == "situ" else Activation(_GATED[name])
    keys.choice("hidden_act", "silu", ("silu", "swish", "swigluoai"))  # any other would contradict the family's own
    if fixed.limit is None:
        return fixed
    return replace(
        fixed, limit=keys.number("swiglu_limit", fixed.limit), alpha=keys.number("swiglu_alpha", fixed.alpha)
    )


def _soft_capped(keys: Config) -> Activation:
    gate, up = keys.number("activation_situ_beta", 0), keys.number("activation_situ_linear_beta", 0)
    if gate <= 0 or up < 0:
        raise ValueError(
            "the config's hidden_act is 'situ'; expected a positive activation_situ_beta, "
            "and an activation_situ_linear_beta that is positive or left out"
        )
    return Activation("swiglu", gate_softcap=gate, up_softcap=up or None)


def _limits(keys: Config) -> tuple[tuple[float, float], ...]:
    return tuple(zip_longest(keys.by_layer("swiglu_limits"), keys.by_layer("swiglu_limits_shared"), fillvalue=0.0))


def _latent(keys: Config, family: Family, values: Mapping[str, Any]) -> Latent | None:
    names = family.latent
    for key in filter(keys.is_set, _LATENT_KEYS):
        if names is None or key != names.key:
            raise ValueError(f"the config's {key} is {values[key]}; expected none, since its family has no such key")
    if names is None or not keys.is_set(names.key):
        return None
    normed = names.norm is not None and keys.flag("latent_moe_use_norm", False)
    stated = str(values.get("dtype") or values.get("torch_dtype")).removeprefix("torch.")
    dtype = next((dtype for dtype in FLOATS if str(dtype) == f"torch.{stated}"), torch.bfloat16)
    return Latent(names, keys.count(names.key), keys.number("rms_norm_eps", 1e-5) if normed else None, dtype)


def _shared_width(keys: Config, family: Family, width: int | None) -> int | None:
    if family.shared_experts is None:
        return 0
    if family.shared_width_key:
        return keys.count(family.shared_width_key, None if family.shared_experts else 0, least=0)
    count = keys.count("n_shared_experts", family.shared_experts, least=0)
    return count * width if width else None if count else 0
