"""moefuse runs the whole layer through its public API, with untuned defaults."""

from torch import Tensor

import moefuse

from ..layer import Forward, Layer
from ..weights import Weight


def _stored(w: Weight) -> Tensor | moefuse.QuantizedWeight:
    return w.data if w.scale is None else moefuse.QuantizedWeight(w.format, w.data, w.scale, w.global_scale)


def make(layer: Layer) -> Forward:
    module = moefuse.MoE.from_weights(
        layer.router,
        _stored(layer.gate_up),
        _stored(layer.down),
        routing=moefuse.Routing(top_k=layer.shape.top_k, renormalize=True),
        shared_gate_up=layer.shared.get("shared_gate_up"),
        shared_down=layer.shared.get("shared_down"),
    )
    module.train(layer.train).requires_grad_(layer.train)

    def with_fp8_activations(x: Tensor) -> Tensor:
        with moefuse.options(precision="a8"):
            return module(x)

    return with_fp8_activations if layer.a8 else module
