"""Keeps experts in host memory, with a cache of them on the device. It is built above `fused_experts`."""

from .install import Cache, Holder, budget_bytes, holders_in, install
from .layer import as_in_a_graph

__all__ = ["Cache", "Holder", "as_in_a_graph", "budget_bytes", "holders_in", "install"]
