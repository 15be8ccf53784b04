"""One batch size: check the layer, then time it, stock PyTorch and the floor."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import MoE, options
from .stock import stock_forwards
from .timing import Rates, Timer

# Of any one token's output, relative to its length: a few roundings to the dtype.
_TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_NEAR_TIES = 0.002  # the share of tokens whose last expert may differ, since logits are summed in another order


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


def run_case(layer: MoE, tokens: int, timer: Timer, rates: Rates) -> Case:
    count, like = 8 if tokens <= 128 else 2, layer.down
    batches = [torch.randn(tokens, like.shape[1], device=like.device, dtype=like.dtype) for _ in range(count)]
    backend, error = layer.explain(tokens).backend, worst_error(layer, batches[0])
    if not error <= _TOLERANCE[like.dtype]:
        raise ValueError(
            f"the {backend} backend is wrong at {tokens} tokens: a token is {error:.1e} away from the reference, "
            f"and {_TOLERANCE[like.dtype]:.1e} is allowed"
        )
    seconds, from_graph = timer.measure(layer, batches)
    stock = {name: timer.measure(way, batches).seconds for name, way in stock_forwards(layer, tokens).items()}
    best = min(stock, key=stock.__getitem__)
    floor = statistics.mean(floor_seconds(layer, layer(x, return_routing=True)[1][3], rates) for x in batches)
    speedup = stock[best] / seconds
    return Case(tokens, backend, error, seconds, from_graph, best, stock[best], speedup, floor, floor / seconds)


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
    per_expert, always = layer.gate_up[0].numel() + layer.down[0].numel(), sum(weight.numel() for weight in dense)
    moved = (touched * per_expert + always) * layer.down.itemsize
    flops = 2 * (slots * per_expert + slots // layer.routing.top_k * always)
    return max(moved / rates.bytes_per_second, flops / rates.flops_per_second)
