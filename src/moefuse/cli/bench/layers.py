"""Build the layers that can be timed: real models' shapes and routing, with random weights."""

import os
from typing import Any

import torch

from ...checkpoints import LayerSpec, describe, read_config
from ...checkpoints.gguf import GgufFile, config_of, is_gguf
from ...checkpoints.spec import family_named
from ...formats import quantize
from ...layer import MoE
from ..common import memory_bytes


def _config(model_type: str, hidden: int, width: int, experts: int, top_k: int, **rest: Any) -> dict[str, Any]:
    widths = dict.fromkeys(("moe_intermediate_size", "intermediate_size"), width)  # a family reads one of them
    sizes = {"hidden_size": hidden, "num_experts": experts, "num_experts_per_tok": top_k, **widths}
    return {"model_type": model_type, **sizes, **rest}


# Routing and activation are the family's defaults, but for the keys given.
NAMED = {
    "deepseek-v2-lite": _config("deepseek_v2", 2048, 1408, 64, 6),
    "deepseek-v3": _config("deepseek_v3", 7168, 2048, 256, 8),
    "glm-4.5-air": _config("glm4_moe", 4096, 1408, 128, 8),
    "gpt-oss-20b": _config("gpt_oss", 2880, 2880, 32, 4),
    "gpt-oss-120b": _config("gpt_oss", 2880, 2880, 128, 4),
    "granite-1b": _config("granitemoe", 1024, 512, 32, 8),
    "kimi-k2": _config("kimi_k2", 7168, 2048, 384, 8, n_group=1, topk_group=1, routed_scaling_factor=2.827),
    "llama-4-scout": _config("llama4", 5120, 8192, 16, 1),
    "mixtral-8x7b": _config("mixtral", 4096, 14336, 8, 2),
    "nemotron-3-nano": _config(
        "nemotron_h", 2688, 1856, 128, 6, moe_shared_expert_intermediate_size=3712, routed_scaling_factor=2.5
    ),
    "olmoe": _config("olmoe", 2048, 1024, 64, 8),
    "qwen3-30b": _config("qwen3_moe", 2048, 768, 128, 8, norm_topk_prob=True),
    "qwen3-235b": _config("qwen3_moe", 4096, 1536, 128, 8, norm_topk_prob=True),
    "qwen3-next": _config("qwen3_next", 2048, 512, 512, 10, shared_expert_intermediate_size=512),
    "qwen3.5-35b": _config("qwen3_5_moe", 2048, 512, 256, 8, shared_expert_intermediate_size=512),
    "qwen3.5-397b": _config("qwen3_5_moe", 4096, 1024, 512, 10, shared_expert_intermediate_size=1024),
    "tilelang": {
        "d_hidden": 7168,
        "d_expert": 2048,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_experts_per_token": 4,
    },
}


def spec_of(layer: str) -> LayerSpec:
    """Return the spec of a named layer, a config.json, a GGUF file, a checkpoint's folder or a Hub id."""
    if layer.lower() in NAMED:
        return describe(NAMED[layer.lower()])
    if is_gguf(layer):
        config = config_of(GgufFile(layer))
        if not getattr(family_named(config["model_type"]), "reads_renormalize", True):
            del config["norm_topk_prob"]
        return describe(config)
    if not (os.path.exists(layer) or layer.endswith(".json") or "/" in layer):
        raise ValueError(f"there is no layer {layer!r}; expected a config.json, a Hub id or one of {', '.join(NAMED)}")
    return describe(read_config(layer))


def build(spec: LayerSpec, device: torch.device, dtype: torch.dtype, tokens: int, formats: int = 0) -> MoE:
    """Build a layer of random weights, laid out as the family stores them.

    It raises if the layer cannot fit beside that many tokens and quantized copies.
    """
    family = spec.family
    if spec.latent is not None:
        key = spec.latent.names.key
        raise ValueError(f"the config's {key} is {spec.latent.size}; this command times no latent projections")
    keys = ("hidden_size", "moe_intermediate_size", "num_experts", family.shared_width_key or "n_shared_experts")
    sizes: tuple[Any, ...] = (spec.hidden, spec.width, spec.experts, spec.shared_width)
    if None in sizes:
        key = keys[sizes.index(None)]
        raise ValueError(f"the config has no {family.keys.get(key, key)}, and the layer's size depends on it")
    layer = MoE(
        *sizes[:3],
        routing=spec.routing,
        shared_width=sizes[3],
        activation=spec.activation,
        interleaved=family.interleaved,
        weight_on_input=family.weight_on_input,
        bias=family.biases,
        router_bias=family.biases,
        selection_bias=spec.selection_bias,
        shared_gate=family.shared_gate and sizes[3] > 0,
        device="meta",
        dtype=dtype,
    ).requires_grad_(False)
    _check_fits(layer, device, tokens, formats)
    layer.to_empty(device=device).reset_parameters()
    for name, tensor in layer.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.02)  # zeros would pass the check if a backend ignored them
    if family.transposed == "stacks":
        for stack in (layer.gate_up, layer.down):
            stack.data = stack.data.view(stack.mT.shape).mT
    return layer


def quantized_layer(moe: MoE, format: str, group_size: int | None = None) -> MoE:
    """Return the layer with its routed experts quantized to a format."""
    arguments = moe._arguments()
    for name in ("gate_up", "down"):
        arguments[name] = quantize(arguments[name], format, group_size=group_size)
    return MoE.from_weights(**arguments)


def _check_fits(layer: MoE, device: torch.device, tokens: int, formats: int) -> None:
    weights = sum(parameter.nbytes + formats * parameter.numel() for parameter in layer.parameters())
    rows = tokens * (layer.routing.top_k + 1) * sum(layer.gate_up.shape[1:]) * layer.down.itemsize
    # Stock PyTorch holds about three sets of rows, and both it and the reference copy some experts.
    needed, memory = 1.25 * weights + 3 * rows + 2**30, memory_bytes(device)
    if memory is not None and needed > memory:
        raise ValueError(
            f"this layer at {tokens} tokens needs about {needed / 2**30:.1f} GiB, and {device} offers "
            f"{memory / 2**30:.1f} GiB; choose a smaller layer or fewer tokens"
        )
