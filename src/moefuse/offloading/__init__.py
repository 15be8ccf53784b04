"""Keeps experts in host memory, with a cache of them on the device. It is built above `fused_experts`."""

from .install import Cache, Holder, budget_bytes, holders_in, install

__all__ = ["Cache", "Holder", "budget_bytes", "holders_in", "install"]
