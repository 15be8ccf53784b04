"""Tiny random Transformers models, and a record of what moefuse computed for them."""

import copy
import dataclasses
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import pytest
import torch
from architectures import EXPERTS_ONLY, NO_SHARED, WHOLE

from moefuse import ops, quantize

transformers = pytest.importorskip("transformers")  # skips each module that imports this one
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = import_module(
    "transformers.models.auto.modeling_auto"
).MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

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
    **_all(48, "first_dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size mlp_only_intermediate_size"),
    **_all(40, "shared_experts_intermediate_size share_expert_dim"),
    **_all(1.5, "moe_router_scaling_factor mlp_up_softcap"),
    **_all(1.0, "swiglu_limit mlp_gate_softcap"),
    **_all([1.0, 0.5], "swiglu_limits swiglu_limits_shared expert_swiglu_limit_list share_expert_swiglu_limit_list"),
    "unpadded_vocab_size": VOCABULARY,
    "num_dense_blocks": 0,
    "eos_token_id": None,
    "mlp_layer_types": ["sparse", "sparse"],
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_GEMMA = {"enable_moe_block": True, "layer_types": ["sliding_attention", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "dbrx": {
        "d_model": HIDDEN,
        "n_heads": 4,
        "n_layers": 2,
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": 48, "moe_num_experts": EXPERTS, "moe_top_k": 3},
    },
    "diffusion_gemma_text": {"layer_types": _GEMMA["layer_types"]},
    "doge": {"is_moe": True, "num_experts": 16},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [48, 32], **_MROPE},
    "glm4v_moe_text": {"rope_parameters": {**_MROPE["rope_parameters"], "mrope_section": [2, 1, 1]}},
    "hy_v4_vl_text": {
        "initializer_range": 0.1,
        "rope_parameters": {**_MROPE["rope_parameters"], "mrope_section": [2, 1, 1]},
    },
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "longcat_flash": {"num_layers": 2, "num_hidden_layers": 4, "zero_expert_num": 4, "head_dim": 8},
    "muse_spark_text": {"moe_hidden_size": 32},
    "cohere2_moe": {"num_shared_experts": 1},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["moe", "moe"]},
    "dots3_note_vision_encoder": {"adapter_in_dim": HIDDEN, "per_layer_config": {1: {"num_local_experts": EXPERTS}}},
    "flint": {"mlp_only_layers": []},
    "gemma4_text": _GEMMA,
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": _HYBRID,
    "jamba": {"expert_layer_period": 1, "expert_layer_offset": 0, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["moe", "full_attention", "moe"]},
    "phimoe": {"num_experts_per_tok": 2},
    "step3p5": {"sliding_window": 16},
    "zaya": {"num_experts_per_tok": 1},
}
_OTHER_CLASSES = {
    "aria_text": "AriaTextForCausalLM",
    "diffusion_gemma_text": "DiffusionGemmaEncoderTextModel",
    "mistral4": "Mistral4ForCausalLM",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
}


def tiny_config(model_type, **changes):
    cls = transformers.CONFIG_MAPPING[model_type]
    if model_type == "gemma4":
        return cls(text_config=tiny_config("gemma4_text", **changes))
    fields = {field.name for field in dataclasses.fields(cls)}
    common = {name: value for name, value in _COMMON.items() if name in fields}
    return cls(**copy.deepcopy({**common, **_SPECIAL.get(model_type, {}), **changes}))


def _model_class(config):
    """The causal LM of this config, or else its bare model."""
    module = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type])
    return getattr(module, _OTHER_CLASSES.get(config.model_type, type(config).__name__.replace("Config", "Model")))


def tiny_model(model_type, implementation="eager", **changes):
    """Two MoE layers, in evaluation mode. The weights depend on the type and the changes alone."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **changes)
    model = _model_class(config)._from_config(config, experts_implementation=implementation)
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
        elif name.endswith("global_scale"):
            tensor.fill_(1.25)
    if 1 < (getattr(block.experts, "limit", None) or 0) < float("inf"):
        block.experts.limit = 1.0


def blocks_of(model):
    return [module for module in model.modules() if "experts" in module._modules]


def tokens(length=7, batch=2):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))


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
    if model.get_output_embeddings() is not None:
        output = model(input_ids=ids, labels=ids, use_cache=False, **keywords)
    else:  # A bare model's states stand for its logits.
        output = model(input_ids=ids, use_cache=False, **keywords)
        output.logits = output.last_hidden_state
        output.loss = torch.nn.functional.cross_entropy(output.logits.mT, ids % HIDDEN)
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
