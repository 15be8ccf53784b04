"""Read one MoE layer, or all of them, from a model's tensors and config."""

from .checkpoint import Checkpoint, is_quantized, pretrained_arguments
from .files import read_config
from .spec import LayerSpec, describe
from .weights import layer_arguments
from .writing import write_quantized

is_quantised, write_quantised = is_quantized, write_quantized  # Programs may use either spelling.

__all__ = [
    "Checkpoint",
    "LayerSpec",
    "describe",
    "is_quantised",
    "is_quantized",
    "layer_arguments",
    "pretrained_arguments",
    "read_config",
    "write_quantised",
    "write_quantized",
]
