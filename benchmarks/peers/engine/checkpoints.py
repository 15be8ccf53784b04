"""Seeded random checkpoints are generated on the GPU as vLLM reads them, so nothing is downloaded or stored."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..weights import Weight

NamedTensors = Iterator[tuple[str, Tensor]]


def _matrices(names: list[str], format: str, rows: int, columns: int, gain: float = 1.0) -> NamedTensors:
    """Yield one matrix for each name, under the keys that its format's checkpoints use."""
    w = Weight.random(format, len(names), rows, columns)
    if gain != 1:
        (w.data if w.scale is None else w.scale).mul_(gain)
    if w.scale is None:
        parts = {"weight": w.data}
    elif format == "fp8":
        parts = {"weight": w.data, "weight_scale_inv": w.scale}
    elif format == "int4":  # Without -8 the codes' mean is zero. Any other mean grows from layer to layer.
        codes = w.data | (w.data & 15 == 0).byte() << 3 | (w.data < 16).byte() << 7
        shapes = torch.tensor([rows, columns]).expand(len(names), 2)
        parts = {"weight_packed": codes.view(torch.int32), "weight_scale": w.scale, "weight_shape": shapes}
    elif format == "nvfp4":  # Gate and up must share their global scale.
        scale, ones = torch.full((len(names),), columns**-0.5 / 384), torch.ones(len(names))
        parts = {"weight": w.data, "weight_scale": w.scale, "weight_scale_2": scale, "input_scale": ones}
    else:
        raise ValueError(f"{format} has no keys for separate matrices")
    for key, stack in parts.items():
        yield from zip([f"{name}.{key}" for name in names], stack, strict=True)


def _attention(config: dict[str, Any], format: str) -> NamedTensors:
    """Yield attention with a weak output: at full gain it averages the tokens until all choose the same experts."""
    hidden, head, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    kv = config["num_key_value_heads"] * head
    shapes = {"q": (heads * head, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, heads * head)}
    for name, (rows, columns) in shapes.items():
        yield from _matrices([f"self_attn.{name}_proj"], format, rows, columns, gain=0.2 if name == "o" else 1)
        if config["attention_bias"]:
            yield f"self_attn.{name}_proj.bias", 0.02 * torch.randn(rows)


def _qwen3_layer(config: dict[str, Any], mode: str) -> NamedTensors:
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    yield from _attention(config, "fp8" if mode == "fp8" else "bf16")
    yield from ((f"self_attn.{name}_norm.weight", torch.ones(config["head_dim"])) for name in "qk")
    yield from _matrices(["mlp.gate"], "bf16", experts, hidden)
    for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
        yield from _matrices([f"mlp.experts.{expert}.{name}_proj" for expert in range(experts)], mode, *shape)


def _gpt_oss_layer(config: dict[str, Any], mode: str) -> NamedTensors:
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    yield from _attention(config, "bf16")
    yield "self_attn.sinks", torch.randn(config["num_attention_heads"])
    yield from _matrices(["mlp.router"], "bf16", experts, hidden)
    yield "mlp.router.bias", 0.02 * torch.randn(experts)
    for name, (rows, columns) in {"gate_up": (2 * width, hidden), "down": (hidden, width)}.items():
        w, key = Weight.random(mode, experts, rows, columns), f"mlp.experts.{name}_proj"
        yield f"{key}_bias", 0.02 * torch.randn(experts, rows)
        if w.scale is None:
            yield key, w.data.mT
        else:
            yield f"{key}_blocks", w.data.unflatten(2, (-1, 16))
            yield f"{key}_scales", w.scale


def checkpoint(config: dict[str, Any], mode: str, device: str = "cuda") -> NamedTensors:
    """Yield the same tensors in every process. The embeddings share a drift, which skews the routing."""
    hidden, words = config["hidden_size"], config["vocab_size"]
    layer = _gpt_oss_layer if config["model_type"] == "gpt_oss" else _qwen3_layer
    torch.manual_seed(0)
    with torch.device(device):  # Each such block ends before a yield, since the reader has its own default device.
        ends = [("model.embed_tokens.weight", torch.randn(words, hidden).add_(torch.randn(hidden), alpha=0.3))]
        ends += [("model.norm.weight", torch.ones(hidden)), *_matrices(["lm_head"], "bf16", words, hidden, gain=2)]
    yield from ends
    for n in range(config["num_hidden_layers"]):
        with torch.device(device):
            norms = [(f"{name}_layernorm.weight", torch.ones(hidden)) for name in ("input", "post_attention")]
            tensors = [*norms, *layer(config, mode)]
        yield from ((f"model.layers.{n}.{name}", tensor) for name, tensor in tensors)
