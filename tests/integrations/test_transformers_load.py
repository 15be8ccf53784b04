"""`load`, against stock models that hold the same values."""

import json
import re
import shutil
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_logits, blocks_of, quantizable_model, rounded, tiny_config, transformers

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.integrations.transformers.packing import StackRef


def declare(folder, **quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def formats_of(model):
    return {layer.format for layer in moefuse.enable(model).layers}


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("mixtral", "nvfp4"),
        ("granitemoeshared", "int4"),
        ("gpt_oss", "mxfp4"),
        ("llama4_text", "fp8"),
        ("nemotron_h", "int8"),
        ("deepseek_v3", None),
    ],
)
def test_quantizing_while_loading(model_type, format, tmp_path):
    stock = quantizable_model(model_type)
    if model_type == "gpt_oss":
        stock.config.swiglu_limit = 7.0  # Transformers 5.17 loads no other
        for block in blocks_of(stock):
            block.experts.limit = 7.0
    stock.generation_config.max_new_tokens = 5
    stock.save_pretrained(tmp_path, max_shard_size="300KB")
    model = moefuse.load(tmp_path, quantize=format)
    assert_same_logits(model, rounded(stock, format) if format else stock)
    assert isinstance(model, type(stock)) and not model.training and model.generation_config.max_new_tokens == 5
    assert formats_of(model) == {format}


def test_one_layer_at_most_is_unpacked(tmp_path, monkeypatch):
    quantizable_model("qwen3_moe").save_pretrained(tmp_path)
    read, fill, stacks, stand_ins = Checkpoint.experts, StackRef.fill, [], []

    def watched_read(*arguments):
        assert all(stack() is None for stack in stacks)
        found = read(*arguments)
        stacks.extend(map(weakref.ref, found))
        return found

    def watched_fill(ref, weight):
        stand_ins.append(ref.held.untyped_storage().nbytes())
        fill(ref, weight)

    monkeypatch.setattr(Checkpoint, "experts", watched_read)
    monkeypatch.setattr(StackRef, "fill", watched_fill)
    model = moefuse.load(str(tmp_path), quantize="int8", dtype=torch.bfloat16)
    assert len(stacks) == 4 and stand_ins == [2] * 4
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


@pytest.fixture
def fp8_checkpoint(tmp_path):
    """DeepSeek's layout: every projection in blocks, but for the second layer's experts. Gives the model it means."""
    quantizable_model("qwen2_moe").save_pretrained(tmp_path)
    tensors, meant = {}, {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        tensors[name] = meant[name] = torch.randn_like(tensor) if name.endswith("bias") else tensor
        if name.endswith("_proj.weight") and "layers.1.mlp.experts" not in name:
            weight = moefuse.quantize(tensor, "fp8")
            tensors |= {name: weight.data, f"{name}_scale_inv": weight.scale}
            meant[name] = weight.dequantize(torch.float32)
    save_file(meant, tmp_path / "model.safetensors")
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="eager", disable_mmap=True
    )
    save_file(tensors, tmp_path / "model.safetensors")
    declare(tmp_path, quant_method="fp8", weight_block_size=[128, 128])
    return stock


def test_experts_stay_packed_and_the_rest_is_dequantized(fp8_checkpoint, tmp_path):
    model = moefuse.load(tmp_path)
    assert_same_logits(model, fp8_checkpoint)
    assert formats_of(model) == {"fp8", None}
    assert blocks_of(model)[0].experts.down_proj.data.dtype == torch.float8_e4m3fn
    assert formats_of(moefuse.load(tmp_path, quantize="fp8")) == {"fp8"}
    with pytest.raises(ValueError, match="already fp8"):
        moefuse.load(tmp_path, quantize="int4")
    with pytest.warns(UserWarning, match="Transformers would misread"):
        model.save_pretrained(tmp_path / "again")
    again = moefuse.load(tmp_path / "again")
    assert formats_of(again) == {"fp8", None}
    assert_same_logits(again, fp8_checkpoint)
    assert_same_logits(model, fp8_checkpoint)
    shutil.rmtree(tmp_path / "again")
    moefuse.disable(model)
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again"), fp8_checkpoint)


def test_gpt_oss_as_it_is_published(tmp_path):
    quantizable_model("gpt_oss").save_pretrained(tmp_path)
    stock = rounded(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "mxfp4")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = moefuse.quantize(tensors.pop(name).mT, "mxfp4")
        tensors |= {f"{name}_blocks": weight.data.unflatten(2, (-1, 16)), f"{name}_scales": weight.scale}
    save_file(tensors, tmp_path / "model.safetensors")
    declare(tmp_path, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    model = moefuse.load(tmp_path)
    assert formats_of(model) == {"mxfp4"}
    assert_same_logits(model, stock)


def test_damage_is_named(fp8_checkpoint, tmp_path):
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    first = "model.layers.0."
    lost = [f"{first}self_attn.q_proj.weight_scale_inv", f"{first}mlp.experts.3.up_proj.weight", "model.norm.weight"]
    extra = [f"{first}self_attn.q_proj.pre_quant_scale", f"{first}mlp.experts.8.up_proj.weight"]
    for name in lost + extra:
        damaged = {key: tensors[key] for key in tensors if key != name} | (
            {name: torch.ones(1)} if name in extra else {}
        )
        save_file(damaged, file)
        with pytest.raises(ValueError, match=re.escape(name)):
            moefuse.load(tmp_path)


def test_a_dense_model_loads_with_a_warning(tmp_path):
    transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="has no MoE layer"):
        assert isinstance(moefuse.load(tmp_path), transformers.LlamaForCausalLM)


def test_a_wrong_adapter_is_refused_before_the_model_is_read(tmp_path):
    pytest.importorskip("peft")
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        moefuse.load(tmp_path, adapter=tmp_path)


@pytest.mark.parametrize("device", ["auto", "cuda:99", 99])
def test_a_device_that_is_not_there(tmp_path, device):
    for open_it in (moefuse.load, partial(moefuse.MoE.from_pretrained, layer=0)):
        with pytest.raises(ValueError, match=f"device is {device!r}"):
            open_it(tmp_path, device=device)


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        moefuse.load(tmp_path)
    with pytest.raises(ValueError, match="format is 'fp3'"):
        moefuse.load(tmp_path, quantize="fp3")
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        moefuse.load(tmp_path, dtype=torch.int8)


@pytest.mark.parametrize("format", [None, "int4"])
def test_from_pretraineds_keywords(tmp_path, format):
    stock = quantizable_model("qwen3_moe")
    stock.save_pretrained(tmp_path / "inner", variant="own", max_shard_size="300KB")
    where = {"subfolder": "inner", "variant": "own", "revision": "main", "local_files_only": True, "token": False}
    load = partial(moefuse.load, tmp_path, quantize=format, **where)
    model, info = load(dtype="bfloat16", attn_implementation="eager", use_cache=False, output_loading_info=True)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.bfloat16, "eager", False)
    assert not info["missing_keys"] and formats_of(model) == {format}
    assert load(torch_dtype=torch.float16, config=stock.config, low_cpu_mem_usage=True).dtype == torch.float16
    assert len(blocks_of(load(num_hidden_layers=1, dtype="auto", trust_remote_code=True))) == 1
    with pytest.raises(TypeError, match="colour"):
        load(colour="red")
    with pytest.raises(ValueError, match="only one of them"):
        load(device="cpu", device_map="auto")


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("device_map", ["auto", "cpu", {"": "cpu"}, "disk"], ids=str)
def test_device_map(tmp_path, format, device_map):
    stock = quantizable_model("qwen3_moe")
    stock.save_pretrained(tmp_path)
    if offloaded := device_map == "disk":
        kept = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
        device_map = dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk"}
    model = moefuse.load(tmp_path, quantize=format, device_map=device_map, offload_folder=tmp_path / "away")
    assert (blocks_of(model)[1].experts.down_proj.device.type == "meta") == offloaded
    assert_same_logits(model.cpu() if device_map == "auto" else model, rounded(stock, format) if format else stock)


def test_hub_keywords_reach_every_download(tmp_path):
    quantizable_model("qwen3_moe").save_pretrained(snapshot := tmp_path / "models--a--b" / "snapshots" / ("c" * 40))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "old").write_text(snapshot.name)
    for format in (None, "int8"):
        model = moefuse.load("a/b", quantize=format, cache_dir=tmp_path, revision="old", local_files_only=True)
        assert formats_of(model) == {format}
