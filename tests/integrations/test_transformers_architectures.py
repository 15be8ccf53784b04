"""Every architecture computes what Transformers' eager code does, and on the path that its report names."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from architectures import DOC, PARTS, with_table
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

import moefuse
from moefuse.integrations.transformers import fusion
from moefuse.integrations.transformers.blocks import BLOCKS, UNFUSED

transformers = pytest.importorskip("transformers")

IS_5_17 = transformers.__version__.startswith("5.17.")
# One for each mechanism. The others are slow.
FAST = {"deepseek_v3", "gpt_oss", "inkling_text", "llama4_text", "longcat_flash", "muse_spark_text", "step3p5"}
# In 5.17 these experts take no implementation. `enable` fuses the blocks of all but Aria even so.
WITHOUT_IMPLEMENTATION = {"dbrx", "llama4_text", *(("aria_text", "longcat_flash", "step3p5") if IS_5_17 else ())}
# What a block hands to the backends, where that is not its fused parts in one call.
_COMPOSITE = {"ergo": 1, "inkling_text": 2, "longcat_flash": 1, "muse_spark_text": 1}
CALLS = {name: [EXPERTS_ONLY] * n for name, n in _COMPOSITE.items()}


def cases(keep):
    def marks(name):
        absent = pytest.mark.skipif(name not in transformers.CONFIG_MAPPING, reason="it came in a later release")
        return [absent] if name in FAST else [absent, pytest.mark.slow]

    return [pytest.param(name, marks=marks(name)) for name in sorted(PARTS) if keep(name)]


def parts_of(model_type):
    return () if IS_5_17 and model_type == "aria_text" else PARTS[model_type]


# Settings that change a block's maths.
VARIANTS = [
    ("axk2", {"n_group": None, "topk_group": None}, WHOLE),
    ("cohere2_moe", {"num_shared_experts": 0, "expert_selection_fn": "sigmoid", "norm_topk_prob": False}, NO_SHARED),
    ("cohere2_moe", {"shared_expert_combination_strategy": "sum", "expert_selection_fn": "sigmoid"}, WHOLE),
    ("deepseek_v2", {"topk_method": "greedy", "mlp_bias": True}, NO_SHARED),
    ("deepseek_v3", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}, WHOLE),
    ("deepseek_v3", {"n_shared_experts": 0}, NO_SHARED),
    ("deepseek_v4", {"scoring_func": "sigmoid"}, WHOLE),
    ("deepseek_v4", {"mlp_layer_types": ["hash_moe", "hash_moe"]}, WHOLE),
    ("ernie4_5_moe", {"moe_num_shared_experts": 0}, NO_SHARED),
    ("ernie4_5_moe", {"moe_norm_min": 0.9}, EXPERTS_ONLY),
    ("laguna", {"moe_router_logit_softcapping": 1.0}, EXPERTS_ONLY),
    ("lfm2_moe", {"norm_topk_prob": False}, NO_SHARED),
    ("lfm2_moe", {"norm_topk_prob": False, "use_expert_bias": False}, NO_SHARED),
    ("llama4_text", {"num_experts_per_tok": 1}, WHOLE),
    ("longcat_flash", {"zero_expert_num": 0}, NO_SHARED),
    ("nemotron_h", {"moe_latent_size": 32}, WHOLE),
    *[("nemotron_h", {"mlp_hidden_act": name}, WHOLE) for name in ("gelu", "relu", "silu")],
    *[("qwen2_moe", {"hidden_act": name}, WHOLE) for name in ("gelu", "gelu_new", "relu", "swish")],
    ("qwen3_moe", {"norm_topk_prob": True}, NO_SHARED),
    ("step3p5", {"swiglu_limits": None, "swiglu_limits_shared": None}, WHOLE),
    ("step3p5", {"swiglu_limits_shared": [2.0, 2.0]}, NO_SHARED),
]


@cache
def eager_results(model_type):
    return results(tiny_model(model_type))


def moe_blocks_of_this_release():
    """By their source: the classes that hold routed experts, or whose name says that they are a mixture."""
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "expert" in (source := path.read_text()):
            for body in source.split("\nclass ")[1:]:
                if re.search(r"self\.experts = |self\.(?!shared)\w+ = \w+Experts\(|self\.router_gate = ", body):
                    yield path.parent.name, re.match(r"\w+", body)[0]


def test_every_architecture_of_this_release_is_known_and_tested():
    found = set(moe_blocks_of_this_release()) - {("jetmoe", "JetMoeMoA")}  # It is JetMoeAttention's `experts`.
    folders = {model_type_to_module_name(name) for name in PARTS if name in transformers.CONFIG_MAPPING}
    assert {folder for folder, _ in found} == folders
    known = {key for key in (*BLOCKS, *UNFUSED) if key.partition(".")[0] in folders}
    assert {f"{folder}.{name}" for folder, name in found} == known
    assert IS_5_17 or all(name in transformers.CONFIG_MAPPING for name in PARTS)


def test_the_manual_lists_these_architectures():
    assert DOC.read_text() == with_table(DOC.read_text()), "run tests/integrations/architectures.py"


@pytest.mark.parametrize("model_type", cases(lambda name: PARTS[name] and name not in WITHOUT_IMPLEMENTATION))
def test_by_name(model_type):
    expected, model = eager_results(model_type), tiny_model(model_type, "moefuse")
    with fused_calls() as calls:
        assert_match(results(model), expected)
    assert calls == [EXPERTS_ONLY] * blocks_run(expected)


def blocks_run(found):
    return sum(name.startswith("block ") for name in found)


def assert_enabled_matches(model, expected, parts, calls_of_a_block=None):
    report = moefuse.enable(model)
    assert {layer.fused for layer in report.layers} == {parts}, report
    assert {layer.backend for layer in report.layers} == {"cpu" if parts else None}
    assert not any(layer.probed or "has not matched" in str(layer.reasons) for layer in report.layers) or not parts
    with fused_calls() as calls, mock.patch.object(fusion, "_fused", wraps=fusion._fused) as whole:
        assert_match(results(model), expected)
    assert blocks_run(expected) >= 2
    assert whole.call_count == ("router" in parts) * blocks_run(expected)
    assert calls == (calls_of_a_block or [parts] * bool(parts)) * blocks_run(expected)


@pytest.mark.parametrize("model_type", cases(PARTS.get))
def test_through_enable(model_type):
    """The logits, each block's output and every gradient are the stock model's."""
    expected = eager_results(model_type)
    assert_enabled_matches(tiny_model(model_type), expected, parts_of(model_type), CALLS.get(model_type))


NOT_DECODERS = {
    "nllb-moe": {"d_model": 16, "encoder_layers": 4, "decoder_layers": 0, "encoder_ffn_dim": 8, "pad_token_id": 1},
    "switch_transformers": {"d_model": 8, "d_ff": 8, "num_layers": 2, "num_sparse_encoder_layers": 1},
    "vitpose_backbone": {"part_features": 16},
}


@pytest.mark.parametrize("model_type", cases(lambda name: not PARTS[name]))
def test_what_is_left_alone_is_reported_and_unchanged(model_type):
    config = tiny_config(model_type, **NOT_DECODERS.get(model_type, {}))
    automatic = transformers.AutoBackbone if model_type == "vitpose_backbone" else transformers.AutoModel
    model = automatic.from_config(config)
    classes = [type(module) for module in model.modules()]
    layers = moefuse.enable(model).layers
    assert layers and [type(module) for module in model.modules()] == classes
    for layer in layers:
        assert not layer.fused and layer.reasons[0].removeprefix("router: ") in UNFUSED.values()


def test_a_router_that_a_later_release_has_changed_is_left_to_it(monkeypatch):
    kind = BLOCKS["qwen3_moe.Qwen3MoeSparseMoeBlock"]
    monkeypatch.setitem(vars(kind), "routing", lambda block, router: router.renamed_since)
    assert_enabled_matches(tiny_model("qwen3_moe"), eager_results("qwen3_moe"), EXPERTS_ONLY)


@pytest.mark.parametrize(("model_type", "changes", "parts"), VARIANTS, ids=str)
def test_variants(model_type, changes, parts):
    model = tiny_model(model_type, **changes)
    calls = [EXPERTS_ONLY] * 2 if "moe_latent_size" in changes else None
    assert_enabled_matches(model, results(model), parts, calls)


@pytest.mark.parametrize("model_type", cases(lambda name: "router" in parts_of(name)))
def test_blocks_keep_their_interface_in_bfloat16(model_type):
    """The shapes and dtypes of all that a block returns and records, and of what a hooked shared expert is given."""
    model, seen = tiny_model(model_type).bfloat16(), []
    for name, module in model.named_modules() if model_type.startswith("inkling2") else ():
        if name.endswith(("mlp.gate", "forget_gate_proj", "message_gate_proj")):
            module.float()  # `from_pretrained` keeps these so, and they run in no other dtype.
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
    with mock.patch.object(fusion, "_fused", wraps=fusion._fused) as whole:
        assert interface() == expected
    assert whole.call_count >= 2


# The blocks outside a language model, with the model type of their config.
OTHER_BLOCKS = {
    "dots3_note.Dots3NoteVisionMoE": ("dots3_note_vision_encoder", NO_SHARED),
    "qwen3_omni_moe.Qwen3OmniMoeTalkerTextSparseMoeBlock": ("qwen3_omni_moe_talker_text", WHOLE),
}


@pytest.mark.parametrize("key", OTHER_BLOCKS)
def test_other_blocks(key):
    (folder, name), (model_type, parts) = key.split("."), OTHER_BLOCKS[key]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("it came in a later release")
    config = tiny_config(model_type, experts_implementation="eager", shared_expert_intermediate_size=40)
    layer = [config.num_hidden_layers - 1] if "Vision" in name else []
    torch.manual_seed(0)
    block = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)(config, *layer)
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
