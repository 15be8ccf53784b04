"""Builds seeded layers and compares calls on a GPU, for the benchmarks beside this file."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from peers.cases import SHAPES
from peers.timing import capture, time_in_turns
from peers.weights import Weight
from torch import Tensor

import moefuse

Call = Callable[[Tensor], Any]


def stack(format: str, experts: int, rows: int, columns: int) -> Any:
    with torch.device("cuda"):
        w = Weight.random(format, experts, rows, columns)
    return w.data if w.scale is None else moefuse.QuantizedWeight(format, w.data, w.scale, w.global_scale)


def weights(format: str, hidden: int, width: int, experts: int, shared: int = 0, halves: int = 2) -> dict[str, Any]:
    """Draw a layer's matrices. Its shared expert, of width `shared`, is in bfloat16."""
    drawn = {"router": stack("bf16", 1, experts, hidden)[0], "gate_up": stack(format, experts, halves * width, hidden)}
    drawn["down"] = stack(format, experts, hidden, width)
    if shared:
        drawn["shared_gate_up"] = stack("bf16", 1, halves * shared, hidden)[0]
        drawn["shared_down"] = stack("bf16", 1, hidden, shared)[0]
    return drawn


def layer(name: str, format: str = "bf16") -> moefuse.MoE:
    torch.manual_seed(0)
    hidden, width, experts, top_k, shared, _ = SHAPES[name]
    drawn = weights(format, hidden, width, experts, shared * width)
    return moefuse.MoE.from_weights(**drawn, routing=moefuse.Routing(top_k, renormalize=True))


def batches(tokens: int, hidden: int) -> list[Tensor]:
    return list(torch.randn(8 if tokens <= 16 else 1, tokens, hidden, dtype=torch.bfloat16, device="cuda"))


def compare(calls: Mapping[str, Call], inputs: Sequence[Tensor], eager: Sequence[str] = ()) -> dict[str, float]:
    """Return each call's median µs, from a CUDA graph unless it is named in `eager`. Short calls find L2 empty."""
    flush = torch.ones(2**25, device="cuda").sum if len(inputs) > 1 else lambda: None
    replays = {}
    for name, call in calls.items():

        def run(call: Call = call) -> None:
            for x in inputs:
                flush(), call(x)

        run()
        replays[name] = run if name in eager else capture(run)
    rounds = time_in_turns(replays, capture(lambda: [flush() for _ in inputs]) if len(inputs) > 1 else None)
    return {name: statistics.median(times) / len(inputs) for name, times in rounds.items()}


def report(label: str, times: Mapping[str, float]) -> None:
    """Print each time, and the later ones over the first."""
    (first, base), *others = times.items()
    rest = "".join(f"; {name} {time:.1f} µs, {time / base:.2f}x" for name, time in others)
    print(f"{label}: {first} {base:.1f} µs{rest}", flush=True)
