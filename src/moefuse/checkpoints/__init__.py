"""Read one MoE layer from a model's tensors and config."""

from .files import read_config
from .pretrained import pretrained_arguments
from .spec import LayerSpec, describe
from .weights import layer_arguments

__all__ = ["LayerSpec", "describe", "layer_arguments", "pretrained_arguments", "read_config"]
