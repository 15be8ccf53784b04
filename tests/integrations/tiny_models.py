"""Tiny random Transformers models, and a record of what moefuse computed for them."""

import copy
import dataclasses
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from moefuse import ops, quantize

transformers = pytest.importorskip("transformers")  # skips each module that imports this one

HIDDEN, EXPERTS, VOCABULARY = 64, 8, 96


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# Each config takes the fields that it has. Scales are not 1 and clamps are low, so that a missed one shows.
_COMMON = {
    "hidden_size": HIDDEN,
    **_all(VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    **_all(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(48, "intermediate_size moe_intermediate_size intermediate_size_mlp dense_intermediate_size"),
    **_all(40, "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"),
    **_all(16, "head_dim swa_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim"),
    **_all(16, "linear_head_dim linear_key_head_dim linear_value_head_dim router_hidden_size hc_lowrank"),
    **_all(16, "hidden_size_per_layer_input mamba_d_state ssm_state_size mamba_head_dim"),
    **_all(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size"),
    **_all(4, "num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads n_group"),
    **_all(4, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
    **_all(3, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    **_all(2, "num_hidden_layers topk_group index_n_heads o_groups n_groups n_shared_experts num_shared_experts"),
    **_all(0, "first_k_dense_replace num_dense_layers moe_layer_start_index pad_token_id bos_token_id"),
    **_all(1.5, "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor"),
    "swiglu_limit": 1.0,
    "eos_token_id": None,
    "mlp_layer_types": ["sparse", "sparse"],
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_GEMMA = {"enable_moe_block": True, "layer_types": ["sliding_attention", "full_attention"]}
_SPECIAL = {
    "cohere2_moe": {"num_shared_experts": 1},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["moe", "moe"]},
    "gemma4_text": _GEMMA,
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": _HYBRID,
    "jamba": {"expert_layer_period": 1, "expert_layer_offset": 0, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["moe", "full_attention", "moe"]},
    "phimoe": {"num_experts_per_tok": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    cls = transformers.CONFIG_MAPPING[model_type]
    if model_type == "gemma4":
        return cls(text_config=tiny_config("gemma4_text", **changes))
    fields = {field.name for field in dataclasses.fields(cls)}
    common = {name: value for name, value in _COMMON.items() if name in fields}
    return cls(**copy.deepcopy({**common, **_SPECIAL.get(model_type, {}), **changes}))


def tiny_model(model_type, implementation="eager", **changes):
    """Two MoE layers, in evaluation mode. The weights depend on the type and the changes alone."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **changes)
    automatic = transformers.AutoModelForCausalLM.from_config
    build = transformers.Mistral4ForCausalLM._from_config if model_type == "mistral4" else automatic
    model = build(config, experts_implementation=implementation)
    for block in blocks_of(model):
        randomize(block)
    return model.eval()


@torch.no_grad()
def randomize(block):
    """Unit gain: under Transformers' initialization the experts are too faint to notice."""
    for name, tensor in (*block.named_parameters(), *block.named_buffers()):
        if not tensor.is_floating_point():
            tensor.random_(EXPERTS)
        elif name.endswith("bias"):
            tensor.normal_(std=0.1)
        elif tensor.dim() > 1:
            tensor.normal_(std=HIDDEN**-0.5)
    if hasattr(block.experts, "limit"):
        block.experts.limit = 1.0


def blocks_of(model):
    return [module for module in model.modules() if "experts" in module._modules]


def tokens(length=7, batch=2):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))


EXPERTS_ONLY, NO_SHARED, WHOLE = ("experts",), ("router", "experts"), ("router", "experts", "shared expert")


@contextmanager
def fused_calls():
    """The parts that each call inside the block handed to a backend."""
    calls, prepare = [], ops.prepare

    def record(problem, saving=False):
        calls.append(EXPERTS_ONLY if problem.router is None else NO_SHARED if problem.shared_down is None else WHOLE)
        return prepare(problem, saving)

    with mock.patch.object(ops, "prepare", record), mock.patch.object(ops.library, "prepare", record):
        yield calls


def results(model, **keywords):
    """By name: the logits, what each MoE block gave, and every gradient of the loss."""
    found, ids = {}, tokens().to(model.device)

    def keep(module, args, output):
        found[f"block {len(found)}"] = output[0] if isinstance(output, tuple) else output

    # Gemma 4 has no block of its own, and a norm that would hide a wrong scale follows its experts.
    watched = [block.experts if hasattr(block, "self_attn") else block for block in blocks_of(model)]
    hooks = [module.register_forward_hook(keep) for module in watched]
    torch.manual_seed(1)
    output = model(input_ids=ids, labels=ids, use_cache=False, **keywords)
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    output.loss.backward()
    if keywords.get("output_router_logits"):
        found |= {f"router logits {layer}": logits for layer, logits in enumerate(output.router_logits)}
    grads = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {**found, "logits": output.logits, "loss": output.loss, **grads}


def assert_match(actual, expected, allowed=1e-4):
    """Each tensor to a relative error: by default float32 roundings, grown through a model and its backward pass."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        error, size = (actual[name].double() - wanted.double()).norm(), wanted.double().norm()
        assert error <= allowed * size + 1e-8, f"{name} is off by {error:.2e} in {size:.2e}"


def quantizable_model(model_type):
    """Its experts' widths suit every format."""
    fields = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    widths = _all(96, "intermediate_size moe_intermediate_size")
    return tiny_model(model_type, **{name: width for name, width in widths.items() if name in fields})


@torch.no_grad()
def rounded(model, format):
    """A stock copy whose experts hold the values of that format."""
    model = copy.deepcopy(model)
    for block in blocks_of(model):
        for stack in (p for p in block.experts.parameters() if p.dim() == 3):
            stack = stack.mT if getattr(block.experts, "is_transposed", True) else stack
            stack.copy_(quantize(stack, format).dequantize(stack.dtype))
    return model


@torch.no_grad()
def assert_same_logits(model, expected, allowed=1e-4):
    assert_match(*({"logits": m(tokens(), use_cache=False).logits} for m in (model, expected)), allowed)
