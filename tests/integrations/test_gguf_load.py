"""`load` on GGUF files: what it computes, what it maps, and what it refuses."""

import copy
import pickle
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from gguf_files import ARCHITECTURES, TYPES, mixed, write_gguf
from tiny_models import assert_match, assert_same_logits, tokens

import moefuse
from moefuse.cli import app
from moefuse.integrations.transformers.dense import PackedEmbedding, PackedLinear


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_file_computes_what_its_stock_model_does(path, model_type):
    stock, model = write_gguf(path, model_type), moefuse.load(path)
    assert type(model) is type(stock) and model.dtype == torch.float32 and not model.training
    assert_same_logits(model, stock)
    assert [layer.format for layer in moefuse.enable(model).layers] == ["q4_0 and q5_0", "q4_0 and q8_0"]
    assert (type(model.lm_head), type(model.model.embed_tokens)) == (PackedLinear, PackedEmbedding)
    moefuse.disable(model)
    assert_match(model.state_dict(), stock.state_dict(), 0)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stock.config.tie_word_embeddings


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_every_weight_is_mapped_and_the_file_is_never_written(path):
    write_gguf(path)
    model, before = moefuse.load(path), path.read_bytes()
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name, tensor in model.state_dict().items():
        assert any(tensor.data_ptr() in span for span in spans), name
        tensor.zero_()
    assert path.read_bytes() == before


@pytest.mark.parametrize(("kind", "dtype"), [("F32", torch.float32), ("BF16", torch.bfloat16)])
def test_an_unquantized_file_is_an_ordinary_model(path, kind, dtype):
    stock, model = write_gguf(path, type_of=lambda name: kind), moefuse.load(path)
    assert_match(model.state_dict(), stock.to(dtype).state_dict(), 0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert moefuse.enable(moefuse.load(path, quantize="int4")).layers[0].format == "int4"


def test_a_split_file_opens_by_any_part_and_from_the_hub(path, tmp_path):
    stock = write_gguf(path, split_max_tensors=9)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert_same_logits(moefuse.load(parts[1]), stock)
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=lambda id, name, **_: tmp_path / name) as download:
        assert_same_logits(moefuse.load("owner/model", gguf_file=parts[0].name, revision="v2"), stock)
    assert download.call_args_list == [mock.call("owner/model", part.name, revision="v2") for part in parts]
    with pytest.raises(ValueError, match="is part 1 of 3"):
        moefuse.load(parts[0].rename(path))
    with pytest.raises(FileNotFoundError, match=parts[0].name):
        moefuse.load(parts[2])


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
def test_a_file_opens_within_a_budget(path, model_type):
    stock, model = write_gguf(path, model_type), moefuse.load(path, budget="48KiB")
    assert_same_logits(model, stock)
    assert torch.equal(*(own.generate(tokens(batch=1), max_new_tokens=6) for own in (model, stock)))
    assert model.moefuse_cache.hits and model.moefuse_cache.misses and max(model.moefuse_cache.slots) < 8


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, "48KiB"])
def test_a_file_runs_on_a_gpu(path, budget):
    stock, model = write_gguf(path), moefuse.load(path, device="cuda", dtype="float16", budget=budget)
    with torch.no_grad():
        actual, expected = model(tokens().cuda()).logits.float().cpu(), stock(tokens()).logits
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 8 * torch.finfo(torch.float16).eps  # A near tie may route a few tokens otherwise.
    prompt = tokens(batch=1).cuda()
    graphed = model.generate(prompt, max_new_tokens=8, cache_implementation="static")
    assert torch.equal(graphed, model.generate(prompt, max_new_tokens=8))


def test_a_file_is_spread_by_a_device_map(path, tmp_path):
    stock, places = write_gguf(path), dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm"), "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    model = moefuse.load(path, device_map=places, offload_folder=tmp_path / "away")
    assert torch.equal(*(own.generate(tokens(), max_new_tokens=3) for own in (model, stock)))


def test_keywords_reach_the_model(path):
    stock = write_gguf(path)
    model = moefuse.load(path, dtype="bfloat16", attn_implementation="eager", max_position_embeddings=77)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.config.max_position_embeddings == 77 and model(tokens()).logits.dtype == torch.bfloat16
    assert_same_logits(moefuse.load(path.parent, gguf_file=path.name, device_map="auto"), stock)
    with pytest.raises(TypeError, match="colour"):
        moefuse.load(path, colour=1)
    with pytest.raises(ValueError, match="already q4_0"):
        moefuse.load(path, quantize="int4")


def test_a_type_that_moefuse_lacks_is_dequantized_or_refused(path):
    def ternary(tensors, metadata):
        tensors["token_embd.weight"] = np.zeros((96, 66), np.uint8), TYPES.TQ2_0

    from moefuse.checkpoints.gguf import GgufFile, Tensors

    write_gguf(path, edit=ternary)
    tensors = Tensors(file := GgufFile(path), {})
    assert torch.equal(file.tensor("token_embd.weight"), torch.zeros(96, 256))
    tensors.read |= file.entries.keys()
    with pytest.warns(UserWarning, match="no format for TQ2_0.*token_embd.weight"):
        tensors.finish()
    write_gguf(path, edit=lambda tensors, _: tensors.update({"output_norm.weight": (np.zeros(64, np.int32), None)}))
    with pytest.raises(ValueError, match=r"output_norm.weight .* has type I32"):
        moefuse.load(path)


def test_halves_of_two_types_are_dequantized_with_a_warning(path):
    stock = write_gguf(path, type_of=lambda name: "Q8_0" if name == "blk.1.ffn_up_exps.weight" else mixed(name))
    with pytest.warns(UserWarning, match=r"layers.1.*gate_up_proj.*q4_0 and q8_0"):
        assert_same_logits(moefuse.load(path), stock)


def _shorter(tensors, name):
    tensors[name] = tensors[name][0][:-1].copy(), tensors[name][1]


DAMAGE = {
    "lacks the tensor blk.1.attn_k.weight": lambda t, m: t.pop("blk.1.attn_k.weight"),
    "lacks the tensor blk.0.ffn_up_exps.weight": lambda t, m: t.pop("blk.0.ffn_up_exps.weight"),
    r"blk.1.ffn_up_exps.weight .* \[7, 32, 64\]; expected \[8": lambda t, m: _shorter(t, "blk.1.ffn_up_exps.weight"),
    r"blk.0.attn_q.weight .* \[63, 64\]; expected \[64": lambda t, m: _shorter(t, "blk.0.attn_q.weight"),
    "holds blk.2.attn_norm.weight": lambda t, m: t.update({"blk.2.attn_norm.weight": t["blk.1.attn_norm.weight"]}),
    r"blk.0.ffn_gate_exps.weight .* expected \[9": lambda t, m: m.update({"granitemoe.expert_count": 9}),
    "lacks granitemoe.expert_count": lambda t, m: m.pop("granitemoe.expert_count"),
    "granitemoe.block_count .* is 'two'": lambda t, m: m.update({"granitemoe.block_count": "two"}),
    "block_count .* expected 1 to 4096": lambda t, m: m.update({"granitemoe.block_count": 2**30}),
    "architecture 'gpt2'": lambda t, m: m.update({"general.architecture": "gpt2"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_inconsistent_file_is_refused(path, message):
    write_gguf(path, edit=DAMAGE[message])
    with pytest.raises(ValueError, match=message):
        moefuse.load(path)


def test_a_damaged_file_is_refused(path):
    write_gguf(path)
    whole, name = path.read_bytes(), b"output_norm.weight"
    entry = whole.index(name) + len(name) + 12  # Its type and its offset follow one dimension.
    cases = {
        "truncated: .* output_norm.weight ends": whole[:-100],
        "output_norm.weight .* has type 999": whole[:entry] + struct.pack("<I", 999) + whole[entry + 4 :],
        "output_norm.weight overlaps token_embd": whole[: entry + 4] + bytes(8) + whole[entry + 12 :],
        "magic": b"PK" + whole[2:],
    }
    for message, content in [*cases.items(), *(("model.gguf", whole[:size]) for size in range(0, entry + 40, 37))]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            moefuse.load(path)
    with pytest.raises(FileNotFoundError, match=r"other\.gguf"):
        moefuse.load(path.with_name("other.gguf"))


def test_the_model_copies_pickles_and_saves(path, tmp_path):
    stock, model = write_gguf(path), moefuse.load(path)
    model.generate(tokens(), max_new_tokens=2)
    model.tie_weights()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(model.state_dict())
        assert_same_logits(twin, stock)
    with pytest.raises(ValueError, match=r"moefuse\.disable"):
        model.save_pretrained(tmp_path / "saved")
    moefuse.disable(model)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(type(stock).from_pretrained(tmp_path / "saved"), stock)


def test_the_tokenizer_splits_as_the_file_says(path):
    write_gguf(path)
    tokenizer = moefuse.load_tokenizer(path)
    assert tokenizer.tokenize("ab ab12<|im_end|>") == ["ab", "Ġab", "1", "2", "<|im_end|>"]
    assert tokenizer.decode(tokenizer.apply_chat_template([{"content": "ab ab"}]).input_ids) == "<s>ab ab:"
    assert moefuse.load(path).generation_config.eos_token_id == [1]
    write_gguf(path, edit=lambda t, m: m.update({"tokenizer.ggml.pre": "llama-bpe"}))
    assert moefuse.load_tokenizer(path)("12").input_ids == [0, 4]
    write_gguf(path, edit=lambda t, m: m.update({"tokenizer.ggml.pre": "future"}))
    with pytest.raises(ValueError, match="pre-tokenizer 'future'"):
        moefuse.load_tokenizer(path)


def test_the_commands_take_a_file(path, tmp_path):
    from typer.testing import CliRunner

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    write_gguf(path)
    assert "the same text" in run("generate", path, "ab", "-n", 4, "--compare", "--device", "cpu")
    assert "caching 8 of each" in run("generate", path, "ab", "-n", 4, "--budget", "1GiB", "--device", "cpu")
    from moefuse.cli.bench.layers import spec_of

    spec = spec_of(str(path))
    assert (spec.hidden, spec.width, spec.experts, spec.routing) == (64, 32, 8, moefuse.Routing(3, renormalize=True))
    with pytest.raises(ValueError, match="already q4_0"):
        run("quantize", path, tmp_path / "out", "--format", "int8")
    write_gguf(path, type_of=lambda name: "BF16")
    run("quantize", path, tmp_path / "out", "--format", "int8", "--device", "cpu")
    assert_same_logits(moefuse.load(tmp_path / "out"), moefuse.load(path, quantize="int8"))
    assert moefuse.load_tokenizer(tmp_path / "out").tokenize("ab ab") == ["ab", "Ġab"]
