"""Offloads the experts of a layer, of a module that holds layers, or of a Transformers model."""

import sys
from typing import Any

import torch
from torch import nn

from ..offloading import Cache, holders_in, install


def offload(
    layer_or_model: nn.Module, device: torch.device | str, *, budget: int | float | str, misses: str = "auto"
) -> Cache:
    """Keep the routed experts in pinned host memory with a cache on `device`, and move all else there, in place.

    `budget` is the cache's bytes, or a size such as "6GiB". `misses` says what becomes of an expert that is not cached:
    "copy" fetches it, "cpu" multiplies it on the CPU, and "auto" shares them out by measured rates.
    """
    if not isinstance(layer_or_model, nn.Module):
        raise TypeError(f"layer_or_model is a {type(layer_or_model).__name__}; expected a module")
    arguments: tuple[Any, ...] = (device, budget, misses)
    if (holders := holders_in(layer_or_model)) or "transformers" not in sys.modules:
        return install(layer_or_model, holders, *arguments)
    from .transformers.offloading import offload_model

    return offload_model(layer_or_model, *arguments)
