"""Read the activation of a Transformers module, from its `act_fn` or its `_apply_gate`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from ...activations import Activation
from .guards import own_forwards, stock_method, unsupported_call, unsupported_module

PROBED_GATE = "_moefuse_gate"  # Experts keep here their `_apply_gate`, with the key of `GATES` that it matched.

_ACT_FNS: dict[Any, tuple[str | None, str | None]] = {  # its name when gated, and when not
    activations.SiLUActivation: ("swiglu", "silu"),
    nn.SiLU: ("swiglu", "silu"),
    activations.GELUActivation: ("geglu", "gelu"),
    activations.GELUTanh: ("geglu_tanh", None),
    activations.NewGELUActivation: ("geglu_tanh", None),
    nn.ReLU: ("reglu", "relu"),
    activations.ReLUSquaredActivation: (None, "relu2"),
}
ACT_FN_FORWARDS = own_forwards(_ACT_FNS)
_PLAIN = {name: Activation(name) for names in _ACT_FNS.values() for name in names if name}


class OwnGate:
    """This runs the experts' own activation between two grouped GEMMs, for the reason that it holds."""

    def __init__(self, experts: Any, reason: str) -> None:
        self.experts, self.reason = experts, reason

    def __call__(self, *halves: Tensor) -> Tensor:
        """Join the halves again, which suits interleaved rows too."""
        experts = self.experts
        return experts._apply_gate(torch.cat(halves, -1)) if experts.has_gate else experts.act_fn(*halves)


def activation_of(
    act_fn: Any, *, gated: bool = True, limit: float | None = None, limit_after: bool = False
) -> Activation | str:
    """Return what `act_fn(gate) * up` computes, or `act_fn(up)` if ungated, or the reason why moefuse cannot."""
    names = _ACT_FNS.get(nn.SiLU if act_fn is F.silu else type(act_fn), (None, None))
    name = names[0 if gated else 1]
    if name is None:
        return f"moefuse has no {'gated' if gated else 'ungated'} {type(act_fn).__name__}"
    if act_fn is not F.silu and (reason := unsupported_module(act_fn, ACT_FN_FORWARDS)):
        return reason
    if limit is None or limit == math.inf:
        return _PLAIN[name]
    return Activation(name, limit=limit, limit_after=limit_after)


def offset_swiglu(limit: float, alpha: float) -> Activation:
    return Activation("swiglu", limit=limit, alpha=alpha, up_offset=1.0)


def clamped_after(m: Any) -> Activation | str:
    return activation_of(m.act_fn, limit=m.limit, limit_after=True)


def _soft_capped(m: Any) -> Activation | str:
    gate, up = m.act_fn.gate_softcap, m.act_fn.up_softcap
    for module in (m.act_fn, gate, up):
        if reason := unsupported_call(module) if stock_method(module, "forward") else "act_fn is patched":
            return reason
    return Activation("swiglu", gate_softcap=gate.softcap, up_softcap=up.softcap)


def _fp8_gate(m: Any) -> Activation | str:
    if getattr(m, "gate_softcap", None) is not None:
        return Activation("swiglu", gate_softcap=m.gate_softcap, up_softcap=m.up_softcap)
    if m.swiglu_alpha is not None:
        return offset_swiglu(m.limit, m.swiglu_alpha)
    return activation_of(m.act_fn, limit=m.limit, limit_after=bool(getattr(m, "limit_after_act", False)))


INTERLEAVED = "GptOssExperts._apply_gate"

# Each `_apply_gate` that Transformers defines. A config's `hidden_act` is no guide: gpt-oss says "silu".
GATES: dict[str | None, Callable[[Any], Activation | str]] = {
    "BailingHybridExperts._apply_gate": clamped_after,
    "Step3p7Experts._apply_gate": clamped_after,
    "DeepseekV4Experts._apply_gate": lambda m: activation_of(m.act_fn, limit=m.limit),
    "FP8Experts._apply_gate": _fp8_gate,
    "Glm5NextTextExperts._apply_gate": lambda m: Activation("swiglu", limit=m.swiglu_limit),
    "HYV4Experts._apply_gate": lambda m: Activation("swiglu", limit=m.swiglu_limit),
    "HYV4VLExperts._apply_gate": lambda m: Activation("swiglu", limit=m.swiglu_limit),
    "Inkling2Experts._apply_gate": _soft_capped,
    "Inkling2LoopExperts._apply_gate": _soft_capped,
    "MiniMaxM3VLExperts._apply_gate": lambda m: offset_swiglu(m.swiglu_limit, m.swiglu_alpha),
    INTERLEAVED: lambda m: offset_swiglu(m.limit, m.alpha),
    "OpenAIPrivacyFilterExperts._apply_gate": lambda m: offset_swiglu(m.limit, m.alpha),
    "BeamExperts._apply_gate": lambda m: activation_of(m.act_fn),
    "_default_apply_gate": lambda m: activation_of(m.act_fn),
}


def gate_of(experts: Any) -> tuple[Activation | OwnGate, bool]:
    """Return the experts' activation, and whether their gate and up rows are interleaved."""
    key = stock_method(experts, "_apply_gate")
    if key not in GATES and PROBED_GATE in vars(experts) and "_apply_gate" not in vars(experts):
        function, matched = vars(experts)[PROBED_GATE]
        key = matched if function is type(experts)._apply_gate else None
    if not experts.has_gate:
        activation = activation_of(experts.act_fn, gated=False)
    elif key in GATES:
        activation = GATES[key](experts)
    else:
        activation = f"{type(experts).__name__} has an _apply_gate that moefuse does not know"
    return (OwnGate(experts, activation), False) if isinstance(activation, str) else (activation, key == INTERLEAVED)
