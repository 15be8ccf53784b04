"""The engine benchmark's checkpoints and its control of worker processes are tested here without vLLM."""

import sys

import pytest
import torch
from peers import results
from peers.engine import __main__ as engine
from peers.engine import checkpoints, models, processes
from peers.engine.report import logprob_gaps

# It speaks the worker's protocol. The contender "dies" ends in its second phase.
WORKER = """
import json, os, sys
contender = json.loads(sys.argv[3])[1]
rate = 150 if os.environ["VLLM_PLUGINS"] == "moefuse" else 100
rates = dict.fromkeys(["decode 1", "decode 16", "decode 128", "prefill"], rate)
ready = dict(start_up=1, kernels=contender, touched={16: [3], 128: [4]}, logprobs={"decode": [[[7, -rate / 100]]]})
for figures in ({}, ready, dict(rates=rates, spread={"prefill": 0.02})):
    if figures and contender == "dies":
        sys.exit("out of memory")
    os.write(int(sys.argv[1]), json.dumps(figures).encode() + b"\\n")
    input()
"""


def test_engines_are_compared_with_stock_vllm_and_a_failure_loses_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(processes, "WORKER", [sys.executable, "-c", WORKER])
    monkeypatch.setattr(engine, "find_gpu", lambda: ("A card", 80.0))
    monkeypatch.setattr(engine, "require", lambda modules: None)
    path = tmp_path / "engine.json"
    arguments = ["--cases", "qwen3-30b/fp8", "--contenders", "vllm", "dies", "moefuse", "--commit", "abc"]
    assert engine.main([*arguments, "--json", str(path)]) == 1
    report = capsys.readouterr().out
    assert "| qwen3-30b/fp8 | moefuse | 150.0 (1.500x) |" in report and "| decode | 1 | 0.500 |" in report
    assert "qwen3-30b/fp8/dies failed: out of memory" in report
    assert ["rates" in record for record in results.read(path)["engines"]] == [True, False, True]
    assert "out of memory" in path.with_suffix(".log").read_text()


def test_engines_start_together_if_they_fit():
    assert processes.waves([60, 60, 15, 30, 15], 80) == [[0, 2], [1, 4], [3]]


def test_logprobs_are_compared_until_the_tokens_differ():
    assert logprob_gaps([[(1, -1.0), (2, -1.0), (3, -1.0)]], [[(1, -1.5), (9, -2.0), (3, -3.0)]]) == [0.5]


@pytest.mark.parametrize("case", models.GIB_PER_LAYER)
def test_every_engine_of_a_case_gets_the_same_checkpoint(case, monkeypatch):
    name, mode = case.split("/")
    small = models.MODELS[name]._replace(hidden=128, heads=2, kv_heads=2, experts=2, width=128, vocabulary=8)
    monkeypatch.setitem(models.MODELS, name, small)
    first, second = (dict(checkpoints.checkpoint(models.config_of(name, mode, 2), mode, "cpu")) for _ in range(2))
    assert any(key.startswith("model.layers.1.mlp.experts") for key in first)
    assert all(torch.equal(first[key].double(), second[key].double()) for key in first | second)
