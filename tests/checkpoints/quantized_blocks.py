"""A small DeepSeek block whose matrices a test stores in any way, and the checks that all kinds share."""

import re

import pytest
import torch

from moefuse import MoE, QuantizedWeight

E, BLOCK = 2, "model.layers.0.mlp."
HOMES = [*(f"{BLOCK}experts.{expert}." for expert in range(E)), f"{BLOCK}shared_experts."]
FIRST = f"{HOMES[0]}gate_proj"


def config_of(quantization, hidden=64, width=32):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "n_routed_experts": E, "num_experts_per_tok": 2}
    return {"model_type": "glm4_moe", **sizes, "quantization_config": quantization}


def sizes_of(hidden=64, width=32):
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    return {home + name: shape for home in HOMES for name, shape in shapes.items()}


def router(hidden=64):
    return {f"{BLOCK}gate.weight": torch.randn(E, hidden), f"{BLOCK}gate.e_score_correction_bias": torch.randn(E)}


def dense(rows, columns):
    weight = torch.randn(rows, columns)
    return {"weight": weight}, weight


def block_of(write, shared=None, **sizes):
    """The tensors, and each matrix's meaning. `write(rows, columns)` gives both for one matrix."""
    torch.manual_seed(0)
    tensors, meant = router(sizes.get("hidden", 64)), {}
    for module, shape in sizes_of(**sizes).items():
        parts, meant[module] = (shared if shared and "shared" in module else write)(*shape)
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    return tensors, meant


def read(tensors, quantization, **sizes):
    return MoE.from_state_dict(tensors, config_of(quantization, **sizes), prefix=BLOCK)


def assert_means(layer, meant, format, shared_format):
    """Every weight is as meant, to the bit in the dtype that it is given in, and the layer computes with them."""
    gate_up = torch.stack([torch.cat([meant[f"{home}gate_proj"], meant[f"{home}up_proj"]]) for home in HOMES])
    down = torch.stack([meant[f"{home}down_proj"] for home in HOMES])
    expected = {"gate_up": gate_up[:E], "down": down[:E], "shared_gate_up": gate_up[E], "shared_down": down[E]}
    wide = {}
    for name, weight in expected.items():
        held = getattr(layer, name)
        assert getattr(held, "format", None) == (shared_format if "shared" in name else format)
        wide[name] = held.dequantize(torch.float32) if isinstance(held, QuantizedWeight) else held.detach().float()
        assert torch.equal(wide[name].to(weight.dtype), weight), name
    plain = MoE.from_weights(layer.router, **wide, routing=layer.routing, selection_bias=layer.selection_bias)
    x = torch.randn(5, down.shape[1])
    y, wanted = layer(x.to(getattr(layer.shared_down, "dtype", x.dtype))).float(), plain(x)
    rounding = 2e-2 if getattr(layer.shared_down, "dtype", None) == torch.bfloat16 else 1e-5
    assert (y - wanted).norm() <= rounding * wanted.norm()


def assert_damage_is_named(tensors, quantization, optional=(), **sizes):
    for name in [name for name in tensors if name.startswith((FIRST, f"{HOMES[1]}down_proj"))]:
        tensor = tensors[name]
        damaged = [tensors | {name: tensor.new_zeros(3, *tensor.shape)}, tensors | {name: tensor.double()}]
        if tensor.dim():
            damaged.append(tensors | {name: tensor[..., :-1]})
        if not name.endswith((*optional, "input_scale", "input_global_scale")):
            damaged.append({key: value for key, value in tensors.items() if key != name})
        for broken in damaged:
            with pytest.raises((ValueError, TypeError), match=re.escape(name) + " "):
                read(broken, quantization, **sizes)
