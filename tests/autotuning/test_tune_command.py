"""`moefuse tune`."""

import json
import os
from pathlib import Path

import pytest
import torch
from support import CPU, experts_case, layer_case, quantized, run
from toy_schedules import forget, toy  # noqa: F401

import moefuse
from moefuse.autotuning import tables
from moefuse.cli import main

# ruff: noqa: F811 (a fixture's name is imported, then taken as an argument)

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def tune(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", **SIZES}))
    return lambda *more, layer=config: main(["tune", str(layer), "--device", "cpu", "--backend", "reference", *more])


def test_it_tunes_every_bucket_once(toy, tune, capsys):
    for summary in ("12 tuned and 0 already", "0 tuned and 12 already"):
        toy.ran.clear()
        assert tune() == 0
        lines = capsys.readouterr().out.splitlines()
        rows = [line.split() for line in lines[4:-2]]
        assert rows == [[str(2**power), "2.00", "s", "1.00", "s", "2.00x", "'quick'"] for power in range(12)]
        assert lines[-1].startswith(summary)
        forget()
    assert not toy.ran
    assert tune("--again", "--max-tokens", "3") == 0 and "3 tuned and 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "make", "format", "options"),
    [
        ([], layer_case, None, {}),
        (["--given-ids", "--format", "int4"], experts_case, "int4", {}),
        (["--format", "fp8", "--precision", "a8"], layer_case, "fp8", {"precision": "a8"}),
        (["--batch-invariant"], layer_case, None, {"batch_invariant": True}),
    ],
)
def test_a_real_call_finds_its_choices(toy, tune, flags, make, format, options):
    assert tune("--max-tokens", "2", *flags) == 0
    forget()
    with moefuse.options(**options):
        assert toy.taken(lambda: run(quantized(make(CPU, 1, hidden=32, width=64), format))) == "quick"


def test_a_checkpoint_as_it_is_stored(toy, tune, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "integrations")
    from tiny_models import quantizable_model

    quantizable_model("mixtral").save_pretrained(tmp_path / "source")
    out = tmp_path / "out"
    assert main(["quantize", str(tmp_path / "source"), str(out), "--format", "nvfp4"]) == 0
    assert tune("--stored", "--max-tokens", "1", layer=out) == 0
    model = moefuse.load(out, dtype=torch.bfloat16)
    with torch.no_grad(), moefuse.autotune() as tuner:
        model(torch.tensor([[1]]))
    assert (tuner.tuned, tuner.hits) == (0, 1)


def test_ctrl_c_gives_one_line_and_keeps_the_finished_buckets(toy, tune, capsys, monkeypatch):
    saves = []

    def interrupted_third(descriptor):  # after the save that tries the cache
        saves.append(descriptor)
        if len(saves) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted_third)
    assert tune() == 130
    assert capsys.readouterr().err == "moefuse: interrupted\n"
    assert len(tables.read(toy.file)) == 2
    assert {path.name for path in toy.file.parent.iterdir()} <= {toy.file.name, "tuning-v2.lock"}


def test_what_goes_wrong_is_named(toy, tune, capsys):
    def error(*arguments, **keywords):
        assert tune("--max-tokens", "1", *arguments, **keywords) != 0
        return capsys.readouterr().err.splitlines()[-1]

    assert "there is no layer 'absent'" in error(layer="absent")
    assert "--max-tokens" in error("--max-tokens", "0")
    assert "expected fp8" in error("--precision", "a8")
    assert "expected --format" in error("--group-size", "16")
    assert "expected 16" in error("--format", "nvfp4", "--group-size", "32")
    assert "--stored" in error("--stored", "--format", "fp8")
    assert "backend='hopper' cannot run" in error("--backend", "hopper")
    toy.faults = dict.fromkeys(toy.seconds, torch.Tensor.zero_)
    assert "1 of 1 buckets could not be tuned" in error()


def test_an_unwritable_cache_is_refused_before_any_timing(toy, tune, capsys):
    toy.file.parent.write_text("a file, where a folder should be")
    assert tune() == 1 and not toy.ran
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write {toy.file}" in line and "MOEFUSE_CACHE_DIR" in line


def test_a_disk_that_fills_during_tuning_takes_one_line(toy, tune, capsys, monkeypatch):
    def full(descriptor):
        if toy.ran:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert tune("--max-tokens", "2") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write {toy.file}: No space" in line
