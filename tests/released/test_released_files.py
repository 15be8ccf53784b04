"""What users stored with a released commit opens whole, and gives the results that it gave then."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from support import CPU, allowance, assert_close
from write_files import FORMATS, TOKEN_IDS, layer

import moefuse
from moefuse.autotuning import Layer, keys, schedule_for

V1 = Path(__file__).with_name("v1")
RESULTS = torch.load(V1 / "results.pt")
ALLOWED = allowance(torch.float32, CPU)  # Another CPU may add in another order.
WHOLE_MODEL = 1e-4


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_state_dicts_and_pickled_modules(format):
    name, fresh = format or "dense", layer(format)
    fresh.load_state_dict(state := torch.load(V1 / f"state-{name}.pt"))
    pickled = torch.load(V1 / f"module-{name}.pt", weights_only=False)
    for moe in (fresh, pickled):
        assert moe.state_dict().keys() == state.keys()
        assert_close(moe(RESULTS["x"]), RESULTS[name], ALLOWED)


def test_a_pickled_weight():
    weight = torch.load(V1 / "weight.pt", weights_only=False)
    assert torch.equal(weight.dequantize(torch.float32), RESULTS["weight"])
    assert torch.equal(weight[1].dequantize(torch.float32), RESULTS["weight"][1])


@pytest.mark.parametrize("name", ["layer", "quantized", "halves", "trainable", "adapted"])
def test_exported_programs(name):
    module, trains = torch.export.load(V1 / f"export-{name}.pt2").module(), f"gradient-{name}" in RESULTS
    x = RESULTS["x"].clone().requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
            assert_close(y := run(x), RESULTS[f"export-{name}"], ALLOWED)
            if trains:
                assert_close(torch.autograd.grad(y, x, x.detach())[0], RESULTS[f"gradient-{name}"], 2 * ALLOWED)


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_checkpoints(format):
    assert_close(moefuse.load(V1 / f"model-{format}")(TOKEN_IDS).logits, RESULTS[f"model-{format}"], WHOLE_MODEL)


def test_a_packed_model_pickled_and_as_a_state_dict():
    pickled, fresh = torch.load(V1 / "model-pickled.pt", weights_only=False), moefuse.load(V1 / "model-int4")
    for tensor in (*fresh.parameters(), *(buffer for name, buffer in fresh.named_buffers() if "experts" in name)):
        tensor.detach().zero_()
    fresh.load_state_dict(torch.load(V1 / "model-state.pt"))
    for model in (pickled, fresh):
        assert_close(model(TOKEN_IDS).logits, RESULTS["model-int4"], WHOLE_MODEL)


def test_an_adapter():
    model = moefuse.load(V1 / "model-int4", adapter=V1 / "adapter").eval()
    assert_close(model(TOKEN_IDS).logits, RESULTS["adapter"], WHOLE_MODEL)


def test_the_wrapper_that_pickled_peft_models_name():
    found = pickle.loads(b"cmoefuse.integrations.transformers.wrapper\nParamWrapper\n.")
    model = moefuse.load(V1 / "model-int4", adapter=V1 / "adapter")
    assert found in map(type, model.modules())


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("backend", ["cpu", "triton", "hopper"])
def test_a_tuning_cache(backend, format, monkeypatch):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("Triton's schedules for CPU tensors need its interpreter")
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(V1 / "tuning"))
    monkeypatch.setattr(keys, "device_name", lambda device: "any device")
    call = Layer(backend, layer(format).bfloat16()._problem(64))
    stored = json.loads((V1 / "tuning/tuning-v1.json").read_text())["entries"]
    (name,) = [e["schedule"] for key, e in stored.items() if f"; {backend};" in key and ("int4" in key) == bool(format)]
    chosen = schedule_for(call)[0]
    assert chosen != call.schedules()[0]
    for now, then in zip(*(re.findall(r"\([^()]*\)", text) for text in (repr(chosen), name)), strict=True):
        values = re.findall(r"=(\w+)", then)
        assert re.findall(r"=(\w+)", now)[: len(values)] == values  # A record may have gained fields since.
