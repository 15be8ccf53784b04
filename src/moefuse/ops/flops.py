"""Tells `FlopCounterMode` the operators' multiply-adds, two FLOPs each, as it counts those of `nn.Linear`.

Every slot counts, since a count must not read the ids.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ..problem import TRAINABLE, GroupedLinear, Problem, RouterProblem
from ..torch_compat import flop_counters, in_dispatch_mode
from .codec import decode


def count_flops() -> None:
    """Give our formulas to the counters in progress. Registering them with torch would import Triton with moefuse."""
    if not torch.compiler.is_compiling() and in_dispatch_mode():
        for counter in flop_counters():
            for name, count in _FORMULAS.items():
                counter.flop_registry.setdefault(getattr(torch.ops.moefuse, name), _from_arguments(count))


def _from_arguments(count: Callable[[Any], int]) -> Callable[..., int]:
    return lambda *arguments, **_: 2 * count(decode(*arguments[:4]))


def _gemms(p: Problem) -> dict[str, int]:
    """Return each forward GEMM's multiply-adds, by its weight's path."""
    weights = {name: getattr(p, name) for name in ("gate_up", "up", "down")} | p.factors
    counts = {name: p.top_k * w.shape[1:].numel() for name, w in weights.items() if w is not None}
    for name in ("router", "shared_gate_up", "shared_up", "shared_down", "shared_gate"):
        counts[name] = 0 if (weight := getattr(p, name)) is None else weight.shape.numel()
    return {name: p.x.shape[0] * count for name, count in counts.items()}


def _backward(p: Problem, wanted: Collection[str]) -> int:
    """Count a wgrad for each weight that is trained, and a dgrad for each that does not read x, unless x is trained."""
    after_first = ("down", "shared_down", "gate_up_lora.b", "down_lora.a", "down_lora.b")
    return sum(count * ((name in wanted) + ("x" in wanted or name in after_first)) for name, count in _gemms(p).items())


def _router(p: RouterProblem) -> int:
    return 0 if p.router is None else p.x.shape[0] * p.router.numel()


def _grouped(p: GroupedLinear) -> int:
    return p.ids.numel() * p.weight.shape[1:].numel()


_FORMULAS: dict[str, Callable[[Any], int]] = {
    "moe": lambda p: sum(_gemms(p).values()),
    f"moe_backward_{len(TRAINABLE)}": lambda record: _backward(record[0], record[-1]),
    "router": _router,
    "grouped_linear": _grouped,
    "grouped_wgrad": _grouped,
}
