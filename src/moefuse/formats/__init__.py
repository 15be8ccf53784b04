"""Quantised weights: how each format is stored, made and widened, in plain torch."""

from .weight import QuantizedWeight, Weight, quantize

__all__ = ["QuantizedWeight", "Weight", "quantize"]
