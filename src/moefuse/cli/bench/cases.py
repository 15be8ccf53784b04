"""Check a layer at one batch size, then time it against stock PyTorch and the roofline."""

import copy
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...layer import MoE
from ...settings import options
from .stock import stock_forwards
from .timing import Contender, Rates, Timer

# Of any one token's output, relative to its length: a few roundings to the dtype.
_TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_NEAR_TIES = 0.002  # the fraction of tokens whose last expert may differ, since logits are summed in another order
_MAX_REPLICA_BYTES = 2**28  # beside a larger layer's time, the interpreter's is small


@dataclass(frozen=True)
class Result:
    """This is one layer's result at one batch size. Times are in seconds, and the floor is the roofline's time."""

    tokens: int
    backend: str
    error: float
    seconds: float
    speedup: float
    floor_seconds: float
    floor_share: float


@dataclass(frozen=True)
class Case(Result):
    """This is the dense layer's result. `speedup` is over `stock`, the fastest baseline."""

    from_graph: bool
    stock: str
    stock_seconds: float


@dataclass(frozen=True)
class QuantizedCase(Result):
    """This is the result with quantized routed experts. `speedup` is over moefuse on the dense layer."""

    format: str


class Subject(NamedTuple):
    """This holds a layer to time and, on a CPU, a replica to run before it: see `Contender`."""

    layer: MoE
    replica: MoE | None

    @classmethod
    def of(cls, layer: MoE) -> "Subject":
        small = sum(tensor.nbytes for tensor in layer.state_dict().values()) <= _MAX_REPLICA_BYTES
        return cls(layer, copy.deepcopy(layer) if small and layer.router.is_cpu else None)


def run_cases(
    dense: Subject, quantized: dict[str, Subject], tokens: int, timer: Timer, rates: Rates
) -> tuple[Case, list[QuantizedCase]]:
    count, like, subjects = 8 if tokens <= 128 else 2, dense.layer.down, [dense, *quantized.values()]
    batches = [torch.randn(tokens, like.shape[1], device=like.device, dtype=like.dtype) for _ in range(count)]
    checks = [_checked(subject.layer, batches[0]) for subject in subjects]
    timings = timer.compare([Contender(*subject) for subject in subjects], batches)
    counts = [dense.layer(x, return_routing=True)[1][3] for x in batches]

    def result(index: int, baseline: float) -> tuple[int, str, float, float, float, float, float]:
        roofline = statistics.mean(roofline_seconds(subjects[index].layer, own, rates) for own in counts)
        seconds = timings[index].seconds
        return tokens, *checks[index], seconds, baseline / seconds, roofline, roofline / seconds

    before = {} if dense.replica is None else stock_forwards(dense.replica, 1)
    baselines = stock_forwards(dense.layer, tokens).items()
    stock = {name: timer.compare([Contender(run, before.get(name))], batches)[0].seconds for name, run in baselines}
    best, (dense_seconds, from_graph) = min(stock, key=stock.__getitem__), timings[0]
    in_formats = [QuantizedCase(*result(index, dense_seconds), format) for index, format in enumerate(quantized, 1)]
    return Case(*result(0, stock[best]), from_graph, best, stock[best]), in_formats


def _checked(layer: MoE, x: Tensor) -> tuple[str, float]:
    """Return the backend that runs and its error, or raise if that is beyond the tolerance."""
    backend, error = layer.explain(len(x)).backend, worst_error(layer, x)
    if not error <= _TOLERANCE[x.dtype]:
        raise ValueError(
            f"the {backend} backend is wrong at {len(x)} tokens: a token is {error:.1e} away from the reference, "
            f"and {_TOLERANCE[x.dtype]:.1e} is allowed"
        )
    return backend, error


def worst_error(layer: MoE, x: Tensor) -> float:
    """Return the largest relative error of any token against the reference backend."""
    y, ids = layer(x), layer(x, return_routing=True)[1][2]
    with options(backend="reference"):
        expected, (_, _, expected_ids, _) = layer(x, return_routing=True)
    errors = (y.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    rerouted = (ids.sort().values != expected_ids.sort().values).any(-1)
    if rerouted.float().mean() <= _NEAR_TIES:
        errors = errors[~rerouted]
    return float(errors.max())


def roofline_seconds(layer: MoE, counts: Tensor, rates: Rates) -> float:
    """Return the longer of the time to read the used weights and that of the FLOPs. `counts` is tokens per expert."""
    slots, touched = int(counts.sum()), int(counts.count_nonzero())
    dense = [weight for weight in (layer.router, layer.shared_gate_up, layer.shared_down) if weight is not None]
    stacks, always = (layer.gate_up, layer.down), sum(weight.numel() for weight in dense)
    per_expert = sum(stack.shape[1:].numel() for stack in stacks)
    moved = touched * sum(stack.nbytes for stack in stacks) / len(counts) + sum(weight.nbytes for weight in dense)
    flops = 2 * (slots * per_expert + slots // layer.routing.top_k * always)
    return max(moved / rates.bytes_per_second, flops / rates.flops_per_second)
