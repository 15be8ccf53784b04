"""Report what each MoE layer of a model runs on, and why."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ...formats import QuantizedWeight
from ...layer import MoE
from ...routing import Routing
from .blocks import UNFUSED, block_key
from .experts import NAME, Arguments, experts_arguments, if_usable, unsupported_storage
from .fusion import FusedBlock
from .gates import OwnGate
from .guards import runs_class_forward
from .lora import Adapters, unwrapped
from .parts import experts_part, router_part, shared_part


class Layer(NamedTuple):
    """This reports on one MoE block, under the model's name for it."""

    name: str
    fused: tuple[str, ...]  # of "router", "experts" and "shared expert"
    reasons: tuple[str, ...]  # why the rest is left to Transformers
    backend: str | None  # for one token under the current options; None if nothing is fused or the weights are away
    declined: dict[str, str]  # why no earlier backend runs
    format: str | None = None  # of the routed experts, if moefuse runs them quantized
    adapted: tuple[str, ...] = ()  # of "down" and "gate_up": the stacks whose LoRA runs in low-rank form
    probed: bool = False  # moefuse does not know the architecture, and matched its maths on a probe


@dataclass(frozen=True)
class Report:
    """This describes the model as it was when `enable` returned. It prints layers that are alike together."""

    layers: tuple[Layer, ...]

    def __str__(self) -> str:
        alike: dict[str, list[str]] = {}
        for layer in self.layers:
            alike.setdefault(_details(layer), []).append(layer.name)
        fused = sum(bool(layer.fused) for layer in self.layers)
        title = f"moefuse runs {fused} of {len(self.layers)} MoE layers" if alike else "moefuse found no MoE layer"
        return "\n".join([title, *(f"{_abridged(names)}\n{details}" for details, names in alike.items())])

    __repr__ = __str__


def inspect_layer(name: str, block: nn.Module, experts: nn.Module | None, unmatched: str = "") -> Layer:
    """Report on a block. `experts` is its module that takes an experts implementation, if it has one.

    `unmatched` says why its probe failed.
    """
    parts = _parts(block, experts, unmatched)
    fused = {part: arguments for part, arguments in parts.items() if not isinstance(arguments, str)}
    reasons = tuple(f"{part}: {reason}" for part, reason in parts.items() if isinstance(reason, str))
    arguments = {key: value for part in fused.values() for key, value in part.items()}
    if isinstance(block, FusedBlock) and block.moefuse_block.shared_is_routed:
        arguments = fused.get("experts", {})
    if isinstance(gate := arguments.get("activation"), OwnGate):
        reasons += (f"activation: {gate.reason}, so the model's own runs between two grouped GEMMs",)
    inside = unwrapped(block._modules.get("experts", block))
    adapters = {} if isinstance(inside, str) or not fused else inside[1]
    arguments = {key: value for key, value in arguments.items() if key not in adapters}
    adapted = tuple(sorted(key.removesuffix("_lora") for key in adapters))
    probed = isinstance(block, FusedBlock) and block.moefuse_match is not None
    return Layer(name, tuple(fused), reasons, *_backend(arguments, adapters), _format(arguments), adapted, probed)


def _format(arguments: Arguments) -> str | None:
    first = arguments.get("gate_up")
    stacks = first[0] if isinstance(first, tuple) else first, arguments.get("down")
    formats = [stack.format if isinstance(stack, QuantizedWeight) else "unquantized" for stack in stacks]
    return None if set(formats) == {"unquantized"} else " and ".join(dict.fromkeys(formats))


def _parts(block: nn.Module, experts: nn.Module | None, unmatched: str) -> dict[str, Arguments | str]:
    alone, rest = _experts_alone(experts), "router"
    if not isinstance(block, FusedBlock):
        unknown = f"moefuse has not matched the maths of {type(block).__name__}{unmatched and f': {unmatched}'}"
        return {rest: UNFUSED.get(block_key(type(block)), unknown), "experts": alone}
    kind = block.moefuse_block
    if kind.shared and block._modules.get(kind.shared) is not None:
        rest = "router and shared expert"
    routed = experts_part(block) if runs_class_forward(block) else f"{type(block).__name__}'s forward is replaced"
    if isinstance(routed, str):
        return {rest: routed, "experts": routed if kind.dense_scores else alone}
    router = router_part(block, routed)
    if isinstance(router, str):
        return {rest: router, "experts": routed if kind.dense_scores else alone}
    shared = shared_part(block, routed)
    return {"router": router, "experts": routed, **({"shared expert": shared} if shared else {})}


def _experts_alone(experts: Any) -> Arguments | str:
    if experts is None:
        return "they take no experts_implementation"
    arguments = unsupported_storage(experts) or experts_arguments(experts)
    # Sharded weights are plain tensors during a call.
    if isinstance(arguments, str) or not hasattr(arguments["down"], "to_local"):
        arguments = if_usable(arguments)
    if isinstance(arguments, str) or experts.config._experts_implementation == NAME:
        return arguments
    return "they share their config with experts that are quantized or float64"


@torch.no_grad()
def _backend(arguments: Arguments, adapters: Adapters) -> tuple[str | None, dict[str, str]]:
    down = arguments.get("down")
    if down is None or down.device.type == "meta" or hasattr(down, "to_local"):
        return None, {}
    if (offloaded := arguments.get("offloaded")) is not None:  # The kernels see only the cache.
        kept = {key: arguments[key] for key in ("activation", "interleaved", "weight_on_input") if key in arguments}
        arguments, adapters = kept | offloaded.store.stacks, {}
        if "up" in arguments:
            arguments["gate_up"] = arguments["gate_up"], arguments.pop("up")
        down = arguments["down"]
    if "router" not in arguments:  # a layer needs one
        router = torch.empty(down.shape[:2], dtype=getattr(down, "dtype", torch.bfloat16), device=down.device)
        arguments = {**arguments, "router": router, "routing": Routing(1)}
    if isinstance(arguments.get("shared_gate_up"), tuple):
        arguments = {**arguments, "shared_gate_up": torch.cat(arguments["shared_gate_up"])}
    try:
        dispatch = MoE.from_weights(**arguments).explain(1, dtype=None, **adapters)
    except ValueError as error:  # a forced backend: the model may yet move to its device
        return None, {"none": str(error)}
    return dispatch.backend, dispatch.declined


def _details(layer: Layer) -> str:
    lines = [f"fused: {', '.join(layer.fused) or 'nothing'}", *(f"unfused {reason}" for reason in layer.reasons)]
    if layer.probed:
        lines.append("a new architecture, matched on a probe")
    if layer.format:
        lines.append(f"quantized experts: {layer.format}")
    if layer.adapted:
        lines.append(f"low-rank adapters: {', '.join(layer.adapted)}")
    if layer.fused:
        lines.append(f"backend: {layer.backend or 'chosen at each call'}")
        lines += [f"  not {backend}: {reason}" for backend, reason in layer.declined.items()]
    return "\n".join(f"  {line}" for line in lines)


def _abridged(names: list[str]) -> str:
    """Write `layers.0.mlp`, `layers.1.mlp` and `layers.3.mlp` as `layers.{0-1,3}.mlp`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        match = re.fullmatch(r"(.*\.)(\d+)(\..*|)", name)
        if match is None:
            return ", ".join(name or "(the model itself)" for name in names)
        numbers.setdefault((match[1], match[3]), []).append(int(match[2]))
    return ", ".join(f"{before}{_ranges(found)}{after}" for (before, after), found in numbers.items())


def _ranges(numbers: list[int]) -> str:
    firsts, lasts = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return text if len(numbers) == 1 else f"{{{text}}}"
