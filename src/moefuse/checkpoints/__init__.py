"""Read one MoE layer from a model's tensors and config."""

from .files import open_layer, read_config
from .matrices import refuse_quantised
from .spec import LayerSpec, describe
from .weights import layer_arguments

__all__ = ["LayerSpec", "describe", "layer_arguments", "open_layer", "read_config", "refuse_quantised"]
