"""One layer of a checkpoint's files."""

from dataclasses import replace
from typing import Any

from ..checks import checked_device
from .files import Location, read_config, read_modelopt_config
from .schemes import scheme_of
from .shards import open_layer
from .spec import describe
from .weights import layer_arguments


def pretrained_arguments(location: Location, layer: int, **options: Any) -> dict[str, Any]:
    """As `layer_arguments`, whose options it takes. The tensors are copies."""
    checked_device(options.get("device"))
    spec = describe(read_config(location))
    if spec.quantization == {"quant_method": "modelopt"}:  # the rest is in its own file
        spec = replace(spec, quantization=read_modelopt_config(location) or spec.quantization)
    scheme = scheme_of(spec.quantization)  # one that we lack is refused before any weight is downloaded
    tensors, prefix = open_layer(location, layer)
    if scheme is None and any(name.endswith("weight_scale") for name in tensors):
        spec = replace(spec, quantization=read_modelopt_config(location))
    return layer_arguments(tensors, spec, prefix, copy=True, **options)
