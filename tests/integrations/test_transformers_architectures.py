"""Every architecture computes what Transformers' eager code does, and on the path that its report names."""

from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from tiny_models import (
    EXPERTS_ONLY,
    HIDDEN,
    NO_SHARED,
    WHOLE,
    assert_match,
    blocks_of,
    fused_calls,
    randomize,
    results,
    tiny_config,
    tiny_model,
    tokens,
)
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import moefuse
from moefuse.integrations.transformers.blocks import BLOCKS

transformers = pytest.importorskip("transformers")

_BY_PARTS = {
    WHOLE: """afmoe axk1 cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ernie4_5_moe exaone_moe
        glm4_moe glm4_moe_lite glm_moe_dsa hunyuan_v1_moe hy_v3 kimi_linear laguna llama4_text minimax_m3_vl_text
        mistral4 nemotron_h qwen2_moe qwen3_5_moe_text qwen3_next qwen4_exp_text solar_open""",
    NO_SHARED: """flex_olmo gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hy_v4 jamba mellum
        mimo_v2_flash minimax minimax_m2 mixtral olmoe qwen3_moe""",
    EXPERTS_ONLY: "axk2 gemma4 gemma4_text inkling_text lfm2_moe phimoe zaya",
}
PARTS = {model_type: parts for parts, names in _BY_PARTS.items() for model_type in names.split()}

# Settings that change a block's maths.
VARIANTS = [
    ("axk2", {"n_group": None, "topk_group": None}, WHOLE),
    ("cohere2_moe", {"num_shared_experts": 0, "expert_selection_fn": "sigmoid", "norm_topk_prob": False}, NO_SHARED),
    ("cohere2_moe", {"shared_expert_combination_strategy": "sum", "expert_selection_fn": "sigmoid"}, WHOLE),
    ("deepseek_v2", {"topk_method": "greedy", "mlp_bias": True}, NO_SHARED),
    ("deepseek_v3", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}, WHOLE),
    ("deepseek_v3", {"n_shared_experts": 0}, NO_SHARED),
    ("deepseek_v4", {"scoring_func": "sigmoid"}, WHOLE),
    ("deepseek_v4", {"mlp_layer_types": ["hash_moe", "hash_moe"]}, EXPERTS_ONLY),
    ("ernie4_5_moe", {"moe_num_shared_experts": 0}, NO_SHARED),
    ("ernie4_5_moe", {"moe_norm_min": 0.9}, EXPERTS_ONLY),
    ("laguna", {"moe_router_logit_softcapping": 1.0}, EXPERTS_ONLY),
    ("lfm2_moe", {"norm_topk_prob": False}, NO_SHARED),
    ("lfm2_moe", {"norm_topk_prob": False, "use_expert_bias": False}, NO_SHARED),
    ("llama4_text", {"num_experts_per_tok": 1}, WHOLE),
    ("nemotron_h", {"moe_latent_size": 32}, EXPERTS_ONLY),
    *[("nemotron_h", {"mlp_hidden_act": name}, WHOLE) for name in ("gelu", "relu", "silu")],
    *[("qwen2_moe", {"hidden_act": name}, WHOLE) for name in ("gelu", "gelu_new", "relu", "swish")],
    ("qwen3_moe", {"norm_topk_prob": True}, NO_SHARED),
]


@cache
def eager_results(model_type):
    return results(tiny_model(model_type))


@pytest.mark.skipif(not transformers.__version__.startswith("5.17."), reason="later releases add models")
def test_every_causal_lm_that_takes_an_implementation_is_tested():
    def source(model_type):
        folder = model_type_to_module_name(model_type)
        return "".join(p.read_text() for p in Path(transformers.__file__).parent.glob(f"models/{folder}/modeling_*.py"))

    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    architectures = {name for model_type, name in names.items() if "@use_experts_implementation" in source(model_type)}
    assert len(architectures) >= 46
    assert architectures <= {names.get(model_type) for model_type in PARTS}


@pytest.mark.parametrize("model_type", sorted(set(PARTS) - {"llama4_text"}))
def test_by_name(model_type):
    expected, model = eager_results(model_type), tiny_model(model_type, "moefuse")
    with fused_calls() as calls:
        assert_match(results(model), expected)
    assert calls == [EXPERTS_ONLY] * 2


def assert_enabled_matches(model, expected, parts):
    report = moefuse.enable(model)
    assert [(layer.fused, layer.backend) for layer in report.layers] == [(parts, "cpu")] * 2
    with fused_calls() as calls:
        assert_match(results(model), expected)
    assert calls == [parts] * 2


@pytest.mark.parametrize("model_type", sorted(PARTS))
def test_through_enable(model_type):
    assert_enabled_matches(tiny_model(model_type), eager_results(model_type), PARTS[model_type])


def test_a_router_that_a_later_release_has_changed_is_left_to_it(monkeypatch):
    kind = BLOCKS["qwen3_moe.Qwen3MoeSparseMoeBlock"]
    monkeypatch.setitem(vars(kind), "routing", lambda block, router: router.renamed_since)
    assert_enabled_matches(tiny_model("qwen3_moe"), eager_results("qwen3_moe"), EXPERTS_ONLY)


@pytest.mark.parametrize(("model_type", "changes", "parts"), VARIANTS, ids=str)
def test_variants(model_type, changes, parts):
    model = tiny_model(model_type, **changes)
    assert_enabled_matches(model, results(model), parts)


@pytest.mark.parametrize("model_type", sorted(name for name, parts in PARTS.items() if parts != EXPERTS_ONLY))
def test_blocks_keep_their_interface_in_bfloat16(model_type):
    """The shapes and dtypes of all that a block returns and records, and of what a hooked shared expert is given."""
    model, seen = tiny_model(model_type).bfloat16(), []
    block = blocks_of(model)[0]
    block.register_forward_hook(lambda _, args, out: seen.extend(out if isinstance(out, tuple) else [out]))
    for name in {"shared_expert", "shared_experts", "shared_mlp"} & set(block._modules):
        block._modules[name].register_forward_pre_hook(lambda _, args: seen.extend(args))

    @torch.no_grad()
    def interface():
        seen.clear()
        output = model.base_model(tokens(), use_cache=False, output_router_logits=True)
        return [(tensor.shape, tensor.dtype) for tensor in (*seen, *(output.get("router_logits") or ()))]

    expected = interface()
    moefuse.enable(model)
    with fused_calls() as calls:
        assert interface() == expected
    assert calls == [NO_SHARED, PARTS[model_type]]


# The blocks of models that are not causal LMs, with the model type of their config.
OTHER_BLOCKS = {
    "deepseek_ocr2.DeepseekOcr2TextMoe": ("deepseek_ocr2_text", WHOLE),
    "glm4v_moe.Glm4vMoeTextMoE": ("glm4v_moe_text", WHOLE),
    "glm5_next.Glm5NextTextMoE": ("glm5_next_text", WHOLE),
    "openai_privacy_filter.OpenAIPrivacyFilterMLP": ("openai_privacy_filter", EXPERTS_ONLY),
    "qwen3_omni_moe.Qwen3OmniMoeTalkerTextSparseMoeBlock": ("qwen3_omni_moe_talker_text", WHOLE),
    "qwen3_omni_moe.Qwen3OmniMoeThinkerTextSparseMoeBlock": ("qwen3_omni_moe_text", NO_SHARED),
    "qwen3_vl_moe.Qwen3VLMoeTextSparseMoeBlock": ("qwen3_vl_moe_text", NO_SHARED),
}


@pytest.mark.parametrize("key", OTHER_BLOCKS)
def test_other_blocks(key):
    (folder, name), (model_type, parts) = key.split("."), OTHER_BLOCKS[key]
    config = tiny_config(model_type, experts_implementation="eager", shared_expert_intermediate_size=40)
    torch.manual_seed(0)
    block = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)(config)
    randomize(block)
    x = torch.randn(2, 7, HIDDEN, requires_grad=True)

    def block_results():
        y = output[0] if isinstance(output := block(x), tuple) else output
        return dict(enumerate((y, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()]))))

    expected = block_results()
    moefuse.enable(block)
    with fused_calls() as calls:
        assert_match(block_results(), expected)
    assert calls == [parts]


def test_every_described_block_is_tested():
    folders = {model_type_to_module_name(model_type) for model_type in PARTS}
    assert not [key for key in BLOCKS if key not in OTHER_BLOCKS and key.partition(".")[0] not in folders]
