"""One batch size: check the layer, then time it, stock PyTorch and the floor."""

import copy
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ... import MoE, options
from .stock import stock_forwards
from .timing import Contender, Rates, Timer

# Of any one token's output, relative to its length: a few roundings to the dtype.
_TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_NEAR_TIES = 0.002  # the share of tokens whose last expert may differ, since logits are summed in another order
_MOST_TWIN_BYTES = 2**28  # beside a larger layer's time, the interpreter's is small


@dataclass(frozen=True)
class Case:
    """Times are in seconds. `stock` names the fastest way of stock PyTorch."""

    tokens: int
    backend: str
    error: float
    seconds: float
    from_graph: bool
    stock: str
    stock_seconds: float
    speedup: float
    floor_seconds: float
    floor_share: float


@dataclass(frozen=True)
class QuantizedCase:
    """The same layer with its routed experts in a format. `speedup` is over moefuse on the dense layer."""

    tokens: int
    format: str
    backend: str
    error: float
    seconds: float
    speedup: float
    floor_seconds: float
    floor_share: float


class Subject(NamedTuple):
    """A layer to time, and on a CPU a copy to run before it: see `Contender`."""

    layer: MoE
    twin: MoE | None

    @classmethod
    def of(cls, layer: MoE) -> "Subject":
        small = sum(tensor.nbytes for tensor in layer.state_dict().values()) <= _MOST_TWIN_BYTES
        return cls(layer, copy.deepcopy(layer) if small and layer.router.is_cpu else None)


def run_cases(
    dense: Subject, quantized: dict[str, Subject], tokens: int, timer: Timer, rates: Rates
) -> tuple[Case, list[QuantizedCase]]:
    count, like, subjects = 8 if tokens <= 128 else 2, dense.layer.down, [dense, *quantized.values()]
    batches = [torch.randn(tokens, like.shape[1], device=like.device, dtype=like.dtype) for _ in range(count)]
    checks = [_checked(subject.layer, batches[0]) for subject in subjects]
    timings = timer.compare([Contender(*subject) for subject in subjects], batches)
    counts = [dense.layer(x, return_routing=True)[1][3] for x in batches]
    floors = [statistics.mean(floor_seconds(layer, own, rates) for own in counts) for layer, _ in subjects]

    before = {} if dense.twin is None else stock_forwards(dense.twin, 1)
    ways = stock_forwards(dense.layer, tokens).items()
    stock = {name: timer.compare([Contender(way, before.get(name))], batches)[0].seconds for name, way in ways}
    best, (seconds, from_graph) = min(stock, key=stock.__getitem__), timings[0]
    against = (best, stock[best], stock[best] / seconds, floors[0], floors[0] / seconds)
    backend, error = checks[0]
    return Case(tokens, backend, error, seconds, from_graph, *against), [
        QuantizedCase(tokens, format, *check, own, seconds / own, floor, floor / own)
        for format, check, (own, _), floor in zip(quantized, checks[1:], timings[1:], floors[1:], strict=True)
    ]


def _checked(layer: MoE, x: Tensor) -> tuple[str, float]:
    """The backend that runs, and its error."""
    backend, error = layer.explain(len(x)).backend, worst_error(layer, x)
    if not error <= _TOLERANCE[x.dtype]:
        raise ValueError(
            f"the {backend} backend is wrong at {len(x)} tokens: a token is {error:.1e} away from the reference, "
            f"and {_TOLERANCE[x.dtype]:.1e} is allowed"
        )
    return backend, error


def worst_error(layer: MoE, x: Tensor) -> float:
    """The largest relative error of any token against the reference backend."""
    y, ids = layer(x), layer(x, return_routing=True)[1][2]
    with options(backend="reference"):
        expected, (_, _, expected_ids, _) = layer(x, return_routing=True)
    errors = (y.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    rerouted = (ids.sort().values != expected_ids.sort().values).any(-1)
    if rerouted.float().mean() <= _NEAR_TIES:
        errors = errors[~rerouted]
    return float(errors.max())


def floor_seconds(layer: MoE, counts: Tensor, rates: Rates) -> float:
    """The longer of reading each weight that is used, and of the multiply-adds. `counts` is tokens per expert."""
    slots, touched = int(counts.sum()), int(counts.count_nonzero())
    dense = [weight for weight in (layer.router, layer.shared_gate_up, layer.shared_down) if weight is not None]
    stacks, always = (layer.gate_up, layer.down), sum(weight.numel() for weight in dense)
    per_expert = sum(stack.shape[1:].numel() for stack in stacks)
    moved = touched * sum(stack.nbytes for stack in stacks) / len(counts) + sum(weight.nbytes for weight in dense)
    flops = 2 * (slots * per_expert + slots // layer.routing.top_k * always)
    return max(moved / rates.bytes_per_second, flops / rates.flops_per_second)
