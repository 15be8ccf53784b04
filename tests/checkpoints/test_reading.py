"""Files, configs and tensors as they come, whole or broken."""

import json
import re

import httpx
import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub.utils import hf_raise_for_status
from saved_checkpoints import save_checkpoint

from moefuse import MoE, Routing
from moefuse.checkpoints import describe

H, WIDTH, E = 16, 24, 4
CONFIG = {
    "model_type": "deepseek_v3",
    "hidden_size": H,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": E,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
ROUTING = Routing(2, scoring="sigmoid", renormalize=True, groups=2, top_groups=1, scale=1.5)
BLOCK = "model.layers.1.mlp."


def mlp(prefix):
    shapes = {"gate_proj": (WIDTH, H), "up_proj": (WIDTH, H), "down_proj": (H, WIDTH)}
    return {f"{prefix}{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def block(prefix):
    tensors = {f"{prefix}gate.weight": torch.randn(E, H), f"{prefix}gate.e_score_correction_bias": torch.randn(E)}
    for home in (*(f"experts.{expert}." for expert in range(E)), "shared_experts."):
        tensors |= mlp(prefix + home)
    return tensors


@pytest.fixture
def tensors():
    """Layer 0 is dense. Layers 1, 10 and a draft head's own layer 1 have experts."""
    torch.manual_seed(0)
    return mlp("model.layers.0.mlp.") | block(BLOCK) | block("model.layers.10.mlp.") | block("mtp.layers.1.mlp.")


def assert_is_layer_one(layer, tensors):
    assert layer.routing == ROUTING
    for expert in range(E):
        halves = [tensors[f"{BLOCK}experts.{expert}.{name}_proj.weight"] for name in ("gate", "up")]
        assert torch.equal(layer.gate_up[expert].cpu(), torch.cat(halves).to(layer.gate_up.dtype))
    assert torch.equal(layer.router.cpu(), tensors[f"{BLOCK}gate.weight"])


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("shared", [0, 1, 2])
@pytest.mark.parametrize("width", [H, WIDTH])
def test_tilelang_weights_and_config(top_k, shared, width):
    torch.manual_seed(0)
    config = {"d_hidden": H, "d_expert": width, "n_routed_experts": E, "n_shared_experts": shared}
    config |= {"n_experts_per_token": top_k, "batch_size": 1, "seq_len": 9}
    weights = {"router.weight": torch.randn(E, H) / 4}
    for home, inner in [*((f"experts.{e}", width) for e in range(E)), *[("shared_experts", shared * width)] * shared]:
        weights |= {f"{home}.{n}.weight": torch.randn((inner, H) if n == 2 else (H, inner)) / 4 for n in range(3)}

    def ffn(home, row):
        gate, up, down = (weights[f"{home}.{n}.weight"] for n in range(3))
        return (F.silu(row @ gate) * (row @ up)) @ down

    def expected(row):
        best = (weights["router.weight"] @ row).softmax(-1).topk(top_k)
        routed = sum(score * ffn(f"experts.{int(expert)}", row) for score, expert in zip(*best, strict=True))
        return routed + ffn("shared_experts", row) if shared else routed

    layer, first = MoE.from_state_dict(weights, config), torch.randn(1, 9, H)
    for x in (first, first, torch.randn(1, 5, H)):
        torch.testing.assert_close(layer(x)[0], torch.stack([expected(row) for row in x[0]]))


def test_stacked_tensors_are_shared_not_copied():
    stacked = {"experts.gate_up_proj": torch.randn(E, H, 2 * WIDTH), "experts.down_proj": torch.randn(E, WIDTH, H)}
    shared = {name: tensor.float() for name, tensor in mlp("shared_expert.").items()}
    layer = MoE.from_state_dict({"router.weight": torch.randn(E, H), **stacked, **shared}, {"model_type": "llama4"})
    assert layer.gate_up.data_ptr() == stacked["experts.gate_up_proj"].data_ptr()
    assert layer.down.shape == (E, H, WIDTH)


@pytest.mark.parametrize(("shards", "indexed"), [(1, False), (5, True), (5, False)])
def test_folders(tensors, tmp_path, shards, indexed):
    save_checkpoint(tmp_path, tensors, CONFIG, shards)
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink(missing_ok=True)
    layer = MoE.from_pretrained(str(tmp_path), layer=1)
    for file in tmp_path.glob("*.safetensors"):  # the layer must not be a view of its files
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    assert layer.down.dtype == torch.bfloat16
    assert_is_layer_one(layer, tensors)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dtype_and_device(tensors, tmp_path, device):
    save_checkpoint(tmp_path, tensors, CONFIG)
    layer = MoE.from_pretrained(tmp_path, layer=1, device=device, dtype=torch.float16)
    wide = {name for name, tensor in layer.state_dict().items() if tensor.dtype != torch.float16}
    assert wide == {"router", "selection_bias"}
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {device}
    assert_is_layer_one(layer, tensors)


def test_only_the_layers_shards_are_downloaded(tensors, tmp_path, monkeypatch):
    shard_of, asked = save_checkpoint(tmp_path, tensors, CONFIG, shards=9), set()

    def download(repository, file):
        assert repository == "someone/model"
        asked.add(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_is_layer_one(MoE.from_pretrained("someone/model", layer=1), tensors)
    needed = {shard for name, shard in shard_of.items() if name.startswith(BLOCK)}
    assert len(needed) < 9
    assert asked == needed | {"config.json", "model.safetensors.index.json"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-7]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda path: path.write_bytes((path.parent / "model-00005-of-00005.safetensors").read_bytes()),
    ],
    ids=["missing", "truncated", "empty", "lfs pointer", "another shard"],
)
def test_a_broken_shard_is_named(tensors, tmp_path, damage):
    shard = save_checkpoint(tmp_path, tensors, CONFIG, shards=5)[f"{BLOCK}experts.3.up_proj.weight"]
    damage(tmp_path / shard)
    with pytest.raises(ValueError, match=shard):
        MoE.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize(("layer", "message"), [(0, "layer 0 .* dense.* 1, 10"), (2, "missing"), (-1, "missing")])
def test_a_layer_without_experts(tensors, tmp_path, layer, message):
    save_checkpoint(tmp_path, tensors, CONFIG)
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(tmp_path, layer=layer)


def test_a_wrong_location(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a Hub id"):
        MoE.from_pretrained(tmp_path / "absent", layer=0)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        MoE.from_pretrained(tmp_path, layer=0)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(ValueError, match="no weights"):
        MoE.from_pretrained(tmp_path, layer=0)


@pytest.mark.parametrize(
    ("prefix", "message"), [("model.layers.0.mlp", "dense"), ("layers.1", "no tensor's name"), ("", "the router")]
)
def test_a_wrong_prefix(tensors, prefix, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_state_dict(tensors, CONFIG, prefix=prefix)


@pytest.mark.parametrize("name", list(block("")))
def test_each_missing_or_misshapen_tensor_is_named(tensors, name):
    name = BLOCK + name
    tensor = tensors.pop(name)
    for broken in (tensors, tensors | {name: tensor[:-1]}, tensors | {name: tensor[..., None]}):
        with pytest.raises(ValueError, match=re.escape(name)):
            MoE.from_state_dict(broken, CONFIG, prefix=BLOCK)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("experts.4.up_proj.weight", torch.ones(WIDTH, H), "no use for"),
        ("experts.0.up_proj.bias", torch.ones(WIDTH), "no use for"),
        ("experts.0.up_proj.lora_A.weight", torch.ones(2, H), "no use for"),
        ("shared_expert_gate.weight", torch.ones(1, H), "no use for"),
        ("gate.bias", torch.ones(E), "no use for"),
        ("experts.0.up_proj.weight_scale_inv", torch.ones(1, 1), "quantized"),
        ("experts.1.up_proj.weight", torch.ones(WIDTH, H).to(torch.float8_e4m3fn), "quantized"),
        ("experts.1.up_proj.weight", torch.ones(WIDTH, H // 2, dtype=torch.uint8), "quantized"),
        ("experts.1.up_proj.weight", torch.ones(WIDTH, H), "expected torch.bfloat16"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named(tensors, name, tensor, message):
    with pytest.raises((ValueError, TypeError), match=message) as raised:
        MoE.from_state_dict(tensors | {BLOCK + name: tensor}, CONFIG, prefix=BLOCK)
    assert BLOCK + name in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "phimoe"}, "phimoe"),
        ({"model_type": None}, "no model_type"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'; expected sigmoid"),
        ({"topk_method": "sinkhorn"}, "topk_method is 'sinkhorn'"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"model_type": "deepseek_v4", "hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"num_experts_per_tok": 2.5}, "num_experts_per_tok is 2.5"),
        ({"num_experts_per_tok": True}, "num_experts_per_tok is True"),
        ({"num_experts_per_tok": [1, 2]}, r"num_experts_per_tok is \[1, 2\]"),
        ({"norm_topk_prob": "maybe"}, "norm_topk_prob is 'maybe'"),
        ({"routed_scaling_factor": "1,5"}, "routed_scaling_factor is '1,5'"),
        ({"num_local_experts": 8}, "num_local_experts is 8 and n_routed_experts is 4"),
        ({"topk_group": 3}, "topk_group is 3"),
        ({"n_shared_experts": None}, "no use for .*shared_experts"),
        ({"n_shared_experts": 2}, "shared_experts.gate_proj.weight has shape"),
        ({"moe_latent_size": 8}, "moe_latent_size"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method is .bitsandbytes"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tensors, changes, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_state_dict(tensors, CONFIG | changes, prefix=BLOCK)


@pytest.mark.parametrize(
    "config",
    [
        CONFIG | {"num_experts_per_tok": 2.0, "n_group": "2", "routed_scaling_factor": "1.5", "norm_topk_prob": "True"},
        CONFIG | {"num_experts_per_tok": [2, 2], "quantization_config": None, "hidden_act": None, "text_config": None},
        CONFIG | {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        {"model_type": "kimi_vl", "hidden_size": 3, "text_config": CONFIG},
        {"model_type": "deepseek_v3", "text_config": CONFIG | {"model_type": ""}},
        CONFIG
        | {"model_type": None, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        | {"norm_topk_prob": True, "n_shared_experts": 1},
    ],
)
def test_other_spellings_of_a_config(tensors, config):
    assert_is_layer_one(MoE.from_state_dict(tensors, config, prefix=BLOCK), tensors)


def test_a_config_without_a_model_type_keeps_its_groups():
    spelled_out = CONFIG | {"model_type": None, "scoring_func": "sigmoid", "norm_topk_prob": True}
    assert describe(spelled_out).routing == ROUTING


def test_a_key_that_the_family_ignores_warns():
    with pytest.warns(UserWarning, match="norm_topk_prob is ignored"):
        assert describe({"model_type": "mixtral", "norm_topk_prob": False}).routing.renormalize


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_configs_saved_on_windows(tensors, tmp_path, encoding):
    save_checkpoint(tmp_path, tensors, CONFIG)
    text = json.dumps(CONFIG | {"_name_or_path": "C:\\Zoë"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert_is_layer_one(MoE.from_pretrained(tmp_path, layer=1), tensors)


@pytest.mark.parametrize(
    ("text", "message"), [('{"a": 1,\n', "line 2"), ("[]", "JSON object"), ('{"a": 1, "a": 2}', "a is given twice")]
)
def test_a_broken_config_file(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        MoE.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize(
    ("status", "code", "offline", "reason"),
    [
        (None, None, False, "Check your connection"),
        (None, None, True, "HF_HUB_OFFLINE is set"),
        (404, "RepoNotFound", False, "Repository Not Found"),
        (403, "GatedRepo", False, "Cannot access gated repo"),
    ],
)
def test_a_model_that_the_hub_cannot_give(monkeypatch, status, code, offline, reason):
    def refuse(repository, file):
        if status is None:
            raise huggingface_hub.errors.LocalEntryNotFoundError("Not in the cache.\nCheck your connection.")
        request = httpx.Request("HEAD", huggingface_hub.hf_hub_url(repository, file))  # It is never sent.
        hf_raise_for_status(httpx.Response(status, headers={"X-Error-Code": code}, request=request))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(FileNotFoundError, match=rf"(?s)someone/model is no folder.*config\.json: .*{reason}"):
        MoE.from_pretrained("someone/model", layer=1)
