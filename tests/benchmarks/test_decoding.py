import re

import pytest

pytest.importorskip("transformers")

import decoding


@pytest.mark.parametrize("flags", [[], ["--int4"]])
def test_the_benchmark_runs_at_a_small_size(monkeypatch, capsys, flags):
    small = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16, "vocab_size": 96, "head_dim": 8}
    monkeypatch.setattr(decoding, "SHAPE", small)
    decoding.main(["--device", "cpu", "--layers", "2", "--prompt", "4", "--tokens", "6", *flags])
    assert re.findall(r"^(.+): [\d.]+ tokens/s", capsys.readouterr().out, re.M) == ["eager", "graph"]
