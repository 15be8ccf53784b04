"""Limits, paths, control characters and broken sources, in every entry point."""

import json
import re
import shutil
import traceback
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import moefuse
from moefuse import MoE, Routing
from moefuse.checkpoints import describe, files, shards
from moefuse.checkpoints.schemes.patterns import Wildcards
from moefuse.cli import main

transformers = pytest.importorskip("transformers")

INDEX, ESCAPES = "model.safetensors.index.json", "\x1b]0;title\x07\x9b2J"
OPENERS = {
    "layer": partial(MoE.from_pretrained, layer=0),
    "load": lambda folder: moefuse.load(folder),
    "packed": lambda folder: moefuse.load(folder, quantize="int8"),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 32}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("whole"), max_shard_size="30KB")
    return folder


@pytest.fixture
def model(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def weight_map(model):
    return json.loads((model / INDEX).read_text())["weight_map"]


def quantize(model):
    return main(["quantize", str(model), str(model.with_name("out")), "--format=int8", "--device=cpu"])


def assert_refused(model, message, capsys, openers=OPENERS):
    for name in openers:
        with pytest.raises((ValueError, FileNotFoundError), match=message) as raised:
            OPENERS[name](model)
        assert not set("\x1b\x07\x9b") & set("".join(traceback.format_exception(raised.value)))
    capsys.readouterr()
    assert quantize(model) == 1
    error = capsys.readouterr().err
    assert re.search(message, error) and error.removesuffix("\n").isprintable()
    assert not model.with_name("out").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_local_experts", 10**9),
        ("num_local_experts", "1e9"),
        ("num_hidden_layers", 10**9),
        ("hidden_size", 10**400),
        ("moe_intermediate_size", 1e12),
        ("num_attention_heads", 10**9),
        ("vocab_size", 10**10),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_size_past_its_limit(model, key, value, capsys):
    edit(model / "config.json", **{key: value})
    assert_refused(model, rf"config\.json.*{key} is .*limit", capsys)
    with pytest.raises(ValueError, match=f"text_config.{key} is"):
        describe({"text_config": {"model_type": "qwen3_moe", key: value}})


def test_sizes_within_the_limits_that_the_files_do_not_have(model, capsys):
    edit(model / "config.json", hidden_size=2**20, vocab_size=2**24)
    assert_refused(model, r"\b1048576\b", capsys)


@pytest.mark.parametrize("sizes", [(8, 8, 10**9), (10**9, 8, 8), (8, 10**9, 8), (2**20, 2**20, 8)])
def test_a_layer_past_the_limits(sizes):
    with pytest.raises(ValueError, match="limit"):
        MoE(*sizes, routing=Routing(1))


@pytest.mark.parametrize(("file", "depth"), [("config.json", 40), ("config.json", 10**5), (INDEX, 10**5)])
def test_deep_nesting(model, file, depth, capsys):
    (model / file).write_text(f'{(model / file).read_text().rstrip()[:-1]}, "deep": {"[" * depth}{"]" * depth}}}')
    assert_refused(model, f"{file}.* nested too deeply", capsys)


def test_a_file_past_its_limit(model, monkeypatch, capsys):
    monkeypatch.setattr(shards, "MAX_INDEX_BYTES", 100)
    assert_refused(model, rf"{INDEX} has \d+ bytes", capsys)
    with (model / "config.json").open("ab") as file:
        file.truncate(files.MAX_CONFIG_BYTES + 1)
    assert_refused(model, r"config\.json has \d+ bytes", capsys)


def test_a_block_larger_than_its_matrix_costs_no_memory():
    tensors = {"gate.weight": torch.ones(1, 8)}
    for name in ("gate_proj", "up_proj", "down_proj"):
        tensors[f"experts.0.{name}.weight"] = torch.ones(8, 8).to(torch.float8_e4m3fn)
        tensors[f"experts.0.{name}.weight_scale_inv"] = torch.full((1, 1), 3.0)
    quantization = {"quant_method": "fp8", "weight_block_size": [10**12, 10**12]}
    layer = MoE.from_state_dict(
        tensors, {"model_type": "mixtral", "num_experts_per_tok": 1, "quantization_config": quantization}
    )
    assert torch.equal(layer.down.dequantize(torch.float32), torch.full((1, 8, 8), 3.0))
    assert layer(torch.ones(2, 8)).isfinite().all()


@pytest.mark.parametrize(
    "name", ["../other.safetensors", "inner/../../other.safetensors", "..\\other.safetensors", None]
)
def test_a_shard_outside_the_folder(model, name, capsys):
    shard_of = weight_map(model)
    outside = (model / shard_of["lm_head.weight"]).replace(model.with_name("other.safetensors"))
    moved = {key: name or str(outside) for key in shard_of if shard_of[key] == shard_of["lm_head.weight"]}
    edit(model / INDEX, weight_map=shard_of | moved)
    assert_refused(model, "other.safetensors'; expected a file inside", capsys)


def test_links_as_the_hubs_cache_has_them(model):
    (blobs := model.with_name("blobs")).mkdir()
    for number, file in enumerate(list(model.iterdir())):
        file.replace(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")
    for open_it in OPENERS.values():
        open_it(model)
    assert quantize(model) == 0
    assert not any(file.is_symlink() for file in model.with_name("out").iterdir())


@pytest.mark.parametrize("place", ["shard", "model_type", "key"])
def test_control_characters_are_shown_as_escapes(model, place, capsys):
    if place == "shard":
        edit(model / INDEX, weight_map=dict.fromkeys(weight_map(model), f"{ESCAPES}.safetensors"))
    elif place == "model_type":
        edit(model / "config.json", model_type=ESCAPES)
    else:
        edit(model / "config.json", **{ESCAPES: {"num_experts": 10**9}})
    assert_refused(model, r"\\x1b\]0;title\\x07\\x9b2J", capsys)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (r"layers\.1\.", r"layers\.1\b"),
        (r"layers\.2\.", r"layers\.2\b"),
        (r"layers\.1\.mlp\.", r"layers\.1\b"),
        (r"layers\.1\.mlp\.experts", r"layers\.1\b"),
        (r"layers\.1\.mlp\.gate\.", r"layers\.1\.mlp\.gate"),
        (r"layers\.1\.self_attn\.q_proj", r"layers\.1\.self_attn\.q_proj"),
        ("model.norm", "model.norm"),
    ],
)
def test_quantize_refuses_a_source_that_lacks_something(model, lost, message, capsys):
    shard_of = weight_map(model)
    edit(model / INDEX, weight_map={name: shard for name, shard in shard_of.items() if not re.search(lost, name)})
    assert_refused(model, message, capsys, openers=())
    if "attn" not in lost and "norm" not in lost:  # Only a model's code knows what else a model needs.
        for shard in set(shard_of.values()):
            kept = {name: t.clone() for name, t in load_file(model / shard).items() if not re.search(lost, name)}
            save_file(kept, model / shard)
        assert_refused(model, message, capsys, openers=("load", "packed"))


def test_quantize_copies_all_but_the_old_weights(model, capsys):
    kept = ["USE_POLICY.md", "README.md", ".gitattributes", "additional_chat_templates/tools.jinja", "figures/a/b.png"]
    kept += ["original/params.json", "audio_tokenizer/model.safetensors", "training_args.bin"]
    weights = ["original/consolidated.00.pth", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"]
    for name in (*kept, *weights, ".git/config"):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(name)
    assert quantize(model) == 0
    out = model.with_name("out")
    assert [(out / name).read_text() for name in kept] == kept
    assert not any((out / name).exists() for name in (*weights, ".git"))
    assert ", ".join(sorted(weights)) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entry", "covered"),
    [
        *((entry, True) for entry in ("mlp", "layers.10", "model.layers.1*", "*.mlp.*", "*proj", "layers.?0.mlp.")),
        *((entry, False) for entry in ("gate", "layers.1", "layers.1.*", "odel.*", "proj", "gate_proj.weight")),
    ],
)
def test_an_exclusion_is_whole_parts_of_a_name(entry, covered):
    assert Wildcards(["lm_head", entry]).find("model.layers.10.mlp.gate_proj") == (entry if covered else None)
