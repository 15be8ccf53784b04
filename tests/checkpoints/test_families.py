"""Every family's layer against Transformers' own block: live, as saved, and with its config's keys left out."""

import importlib
import re

import pytest
import torch
from saved_checkpoints import save_checkpoint
from torch import nn

from moefuse import MoE
from moefuse.checkpoints import describe
from moefuse.checkpoints.families import ALIASES, FAMILIES

transformers = pytest.importorskip("transformers")
from transformers.core_model_loading import revert_weight_conversion  # noqa: E402

HIDDEN = 32
SIZES = {
    "hidden_size": HIDDEN,
    "moe_intermediate_size": 12,
    "intermediate_size": 20,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 32),
    **dict.fromkeys(
        ("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"), 28
    ),
    "share_expert_dim": 28,
}
UNUSUAL = {
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"), 3),
    **dict.fromkeys(
        ("routed_scaling_factor", "route_scale", "router_scaling_factor", "moe_router_scaling_factor"), 1.75
    ),
    **dict.fromkeys(("n_group", "num_expert_group"), 4),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"), 3),
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "swiglu_limit": 0.8,
    "swiglu_alpha": 1.3,
    "use_expert_bias": False,
}
NO_DEFAULT = {"num_experts_per_tok": 2, "n_shared_experts": 1}
IN_TRANSFORMERS = sorted(set(FAMILIES) - {*ALIASES, "deepseek_ref"})


def config_class(family):
    mapping = transformers.CONFIG_MAPPING
    if family == "step3p7":
        return mapping[family].sub_configs["text_config"]
    return mapping[f"{family}_text" if f"{family}_text" in mapping else family]


def tiny_config(family, changes):
    """Only keys that the family has are set, so the rest keep Transformers' defaults."""
    config = config_class(family)()
    own = config.to_dict()
    unset = {key: value for key, value in NO_DEFAULT.items() if own.get(key, 0) is None}
    stated = {key: value for key, value in (SIZES | unset | changes).items() if key in own}
    if family == "deepseek_v4":
        stated.pop("n_shared_experts", None)  # its block has one whatever the config says
    for key, value in stated.items():
        setattr(config, key, value)
    config._experts_implementation = "eager"
    return config, {"model_type": config.model_type, **stated}


class DecoderLayer(nn.Module):
    """A family's block and, for Granite, the shared expert beside it, under the names that they have in a model."""

    def __init__(self, family, config):
        super().__init__()
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        classes = {name: value for name, value in vars(module).items() if isinstance(value, type)}
        (block,) = [value for name, value in classes.items() if re.search(r"(Mo[eE](Block)?|GptOssMLP)$", name)]
        self.name = {"jamba": "feed_forward", "lfm2_moe": "feed_forward", "llama4": "feed_forward"}.get(family, "mlp")
        self.name = "block_sparse_moe" if "granite" in family else "mixer" if family == "nemotron_h" else self.name
        self.add_module(self.name, block(config, 10) if family in ("deepseek_v4", "step3p7") else block(config))
        if family in ("granitemoeshared", "granitemoehybrid"):
            (mlp,) = [value for name, value in classes.items() if re.fullmatch(r"GraniteMoe\w+MLP", name)]
            self.shared_mlp = mlp(config)
        torch.manual_seed(0)
        for name, tensor in self.state_dict().items():
            selects = re.search("correction_bias|expert_bias", name)
            tensor.normal_(std=0.03 if selects else HIDDEN**-0.5)

    def forward(self, x):
        y = getattr(self, self.name)(x)
        y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
        return y + self.shared_mlp(x) if hasattr(self, "shared_mlp") else y


def assert_same(layer, stock):
    x = 3 * torch.randn(2, 24, HIDDEN, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        torch.testing.assert_close(layer(x), stock.eval()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_keys_that_are_left_out_take_the_familys_defaults(family):
    config, stated = tiny_config(family, {})
    stock = DecoderLayer(family, config)
    assert_same(MoE.from_state_dict(stock.state_dict(), stated, prefix=stock.name), stock)
    assert describe(stated) == describe(config)


@pytest.mark.filterwarnings("ignore:the config's norm_topk_prob is ignored")
@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_every_routing_key_is_read_as_transformers_reads_it(family):
    defaults = config_class(family)().to_dict()
    flipped = {key: not defaults.get(key) for key in ("norm_topk_prob", "moe_renormalize")}
    config, _ = tiny_config(family, UNUSUAL | flipped)
    stock = DecoderLayer(family, config)
    assert_same(MoE.from_state_dict(stock.state_dict(), config.to_dict(), prefix=f"{stock.name}."), stock)


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_names_on_disk(family, tmp_path):
    config, _ = tiny_config(family, {})
    stock = DecoderLayer(family, config)
    model = transformers.PreTrainedModel(config)
    model.model = nn.ModuleDict({"layers": nn.ModuleList([stock])})
    saved = revert_weight_conversion(model, model.state_dict())
    save_checkpoint(tmp_path, saved, config.to_dict(), shards=3)
    assert_same(MoE.from_pretrained(tmp_path, layer=0), stock)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4", "deepseek_v3", "nemotron_h"])
def test_sizes_that_are_left_out_come_from_the_tensors(family):
    config, _ = tiny_config(family, {})
    stock = DecoderLayer(family, config)
    assert_same(MoE.from_state_dict(stock.state_dict(), {"model_type": family}, prefix=stock.name), stock)


@pytest.mark.parametrize("width", [HIDDEN // 2, HIDDEN, 12])
@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vl_stacks_load_either_way_round_even_when_square(width, transposed):
    config, stated = tiny_config("qwen3_vl_moe", {"moe_intermediate_size": width})
    stock = DecoderLayer("qwen3_vl_moe", config)
    tensors = {n: t.mT.contiguous() if transposed and t.dim() == 3 else t for n, t in stock.state_dict().items()}
    nested = {"model_type": "qwen3_vl_moe", "hidden_size": 7, "text_config": stated}
    assert_same(MoE.from_state_dict(tensors, nested, prefix="mlp"), stock)


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "swish"])
def test_hidden_act(name):
    config, stated = tiny_config("mixtral", {"hidden_act": name})
    stock = DecoderLayer("mixtral", config)
    assert_same(MoE.from_state_dict(stock.state_dict(), stated, prefix="mlp"), stock)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe"])
def test_a_shared_expert_of_no_width_is_none(family):
    config, stated = tiny_config(family, {"n_shared_experts": 0, "shared_expert_intermediate_size": 0})
    stock = DecoderLayer(family, config)
    layer = MoE.from_state_dict(stock.state_dict(), stated, prefix="mlp")
    assert layer.shared_down is None
    assert_same(layer, stock)


@pytest.mark.parametrize("family", ["mixtral", "granitemoeshared", "qwen2_moe"])
def test_a_whole_model_saved_by_transformers(family, tmp_path):
    small = {"num_hidden_layers": 2, "vocab_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    _, stated = tiny_config(family, small)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stated))
    stock = DecoderLayer(family, tiny_config(family, small)[0])
    assert not model.model.layers[1].load_state_dict(stock.state_dict(), strict=False).unexpected_keys
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same(MoE.from_pretrained(tmp_path, layer=1), stock)
