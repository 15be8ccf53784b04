"""Holds the weight formats. Each module here may register one, and says how it is stored, made and cut in torch."""

import pkgutil
from importlib import import_module

from .weight import QuantizedWeight, Weight, quantize

for _module in pkgutil.iter_modules(__path__):
    import_module(f".{_module.name}", __name__)

__all__ = ["QuantizedWeight", "Weight", "quantize"]
