"""Read one MoE layer, or all of them, from a model's tensors and config."""

from .files import read_config
from .pretrained import pretrained_arguments
from .spec import LayerSpec, describe
from .weights import layer_arguments
from .whole import Checkpoint, is_quantised
from .writing import write_quantised

__all__ = [
    "Checkpoint",
    "LayerSpec",
    "describe",
    "is_quantised",
    "layer_arguments",
    "pretrained_arguments",
    "read_config",
    "write_quantised",
]
