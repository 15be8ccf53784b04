"""Whichever command meets a damaged checkpoint says what is wrong in one line, and writes nothing."""

import json
import logging
import os
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file
from word_models import save_model

from moefuse.cli import main

EXPERT, INDEX = "model.layers.0.block_sparse_moe.experts.1.w1.weight", "model.safetensors.index.json"
COMMANDS = {
    "generate": ["generate", "model", "w1", "-n1"],
    "packed": ["generate", "model", "w1", "-n1", "--quantize=int8"],
    "quantize": ["quantize", "model", "out", "--format=int8"],
    "stored": ["tune", "model", "--stored", "--max-tokens=1"],
    "tune": ["tune", "model", "--max-tokens=1"],
    "bench": ["bench", "model", "--json=out.json"],
}
ALL, WEIGHTS, MODEL = list(COMMANDS), list(COMMANDS)[:4], list(COMMANDS)[:2]


def shard_of(folder, name=EXPERT):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def text(file, content):
    return lambda folder: (folder / file).write_text(content)


def config(**changes):
    def damage(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return damage


def tensor(name, change):
    def damage(folder):
        tensors = {key: held.clone() for key, held in load_file(shard_of(folder, name)).items()}
        changed = change(tensors.pop(name))
        save_file(tensors | ({} if changed is None else {name: changed}), shard_of(folder, name), {"format": "pt"})

    return damage


def a_file(folder):
    shutil.rmtree(folder)
    folder.write_text("")


def dense(folder):
    shutil.rmtree(folder)
    save_model(folder, "llama")


def cut_short(folder):
    shard_of(folder).write_bytes(shard_of(folder).read_bytes()[:-9])


def neither_shard_nor_index(folder):
    shard_of(folder, "lm_head.weight").unlink()
    (folder / INDEX).unlink()


DAMAGE = {
    "a file": (a_file, ALL, "model is a file"),
    "dense": (dense, ALL, "has no experts|has no layer that moefuse can run"),
    "no config": (lambda folder: (folder / "config.json").unlink(), ALL, r"no config\.json"),
    "config cut short": (text("config.json", '{"a":'), ALL, r"config\.json is not valid JSON"),
    "a size in words": (config(hidden_size="big"), ALL, "hidden_size"),
    "text_config": (config(text_config=3), ALL, "text_config is 3"),
    "activation": (config(hidden_act="zigzag"), ALL, "zigzag"),
    "model_type": (config(model_type="zigzag"), ALL, "zigzag"),
    "no heads": (config(num_attention_heads=0), MODEL, r"config\.json"),
    "wider config": (config(intermediate_size=48), WEIGHTS, r"has shape \[.*16.*\]; expected \[.*48"),
    "vocabulary": (config(vocab_size=64), MODEL, r"lm_head\.weight .*\[32, 32\]; expected \[64, 32\]"),
    "index": (text(INDEX, "{}"), WEIGHTS, "no usable weight_map"),
    "no shard": (lambda folder: shard_of(folder).unlink(), WEIGHTS, r"model-\d+-of-\d+\.safetensors"),
    "no shard or index": (neither_shard_nor_index, ["quantize"], r"has \d shards; expected the \d"),
    "shard cut short": (cut_short, WEIGHTS, r"model-\d+-of-\d+\.safetensors is truncated"),
    "no expert": (tensor(EXPERT, lambda _: None), WEIGHTS, r"layers\.0\..*experts\."),
    "short expert": (tensor(EXPERT, lambda held: held[:-1]), WEIGHTS, r"layers\.0\..*experts\..*shape"),
    "float64 expert": (tensor(EXPERT, lambda held: held.double()), WEIGHTS[1:], r"w1\.weight has dtype torch\.float64"),
    "no norm": (tensor("model.norm.weight", lambda _: None), MODEL, r"model\.norm\.weight"),
    "tokenizer": (text("tokenizer.json", "{}"), MODEL, "cannot read the tokenizer of model"),
    "template": (text("chat_template.jinja", "{% if"), MODEL, "chat template of model"),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("whole"), "mixtral", shard_size="20KB")
    return folder


@pytest.fixture
def model(whole, tmp_path, monkeypatch, caplog):
    """Transformers logs to the standard error that it found on import, so `caplog` listens in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return shutil.copytree(whole, tmp_path / "model")


@pytest.mark.parametrize(
    ("case", "command"), [(case, command) for case, (_, commands, _) in DAMAGE.items() for command in commands]
)
def test_one_line_and_no_file(model, case, command, capfd, caplog):
    damage, _, message = DAMAGE[case]
    damage(model)
    capfd.readouterr()
    caplog.clear()
    assert main([*COMMANDS[command], "--device=cpu"]) == 1
    out, err = capfd.readouterr()
    assert re.fullmatch(rf"moefuse: .*({message}).*\n", err)
    assert (out, caplog.messages, list(model.parent.iterdir())) == ("", [], [model])


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
@pytest.mark.parametrize("command", WEIGHTS)
def test_an_unreadable_shard_is_not_called_missing(model, command, capsys):
    shard_of(model).chmod(0)
    assert main([*COMMANDS[command], "--device=cpu"]) == 1
    assert "Permission denied" in capsys.readouterr().err


def test_tensors_that_go_unused_are_still_reported(model, caplog):
    shard = shard_of(model)
    tensors = {name: held.clone() for name, held in load_file(shard).items()}
    save_file(tensors | {"stray.weight": tensors[EXPERT].clone()}, shard, {"format": "pt"})
    assert main([*COMMANDS["generate"], "--device=cpu"]) == 0
    assert "stray.weight" in caplog.text
