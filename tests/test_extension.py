"""A new activation is one function, and a new format one file. Either runs at once, and no kernel runs it wrongly."""

import logging
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    Target,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    gradients,
    layer_case,
    module_of,
    normal,
    quantized,
    run,
)

import moefuse
from moefuse import activations, backends, options, stages
from moefuse.formats.base import FORMATS, parts_of
from moefuse.formats.slicing import concatenate, select_columns, select_rows

AUTO = [Target("auto", "cpu"), pytest.param(Target("auto", "cuda"), marks=pytest.mark.gpu)]


@pytest.fixture
def mish():
    @activations.register(gated="mishglu", ungated="mish")
    def mish(gate):
        return F.mish(gate)

    yield
    del activations.ACTIVATIONS["mishglu"], activations.ACTIVATIONS["mish"]


@pytest.fixture
def bit_planes():
    runpy.run_path(str(Path(__file__).with_name("bit_planes.py")))
    yield
    del FORMATS["bit_planes"]


@pytest.mark.parametrize("where", AUTO)
@pytest.mark.parametrize(("name", "limit"), [("mishglu", None), ("mish", None), ("mishglu", 1.5)])
def test_a_new_activation_is_right(mish, where, name, limit):
    case = layer_case(where, shared_width=128, activation=moefuse.Activation(name, limit=limit), dtype=torch.float32)
    case["shared_gate_up"].mul_(32).round_().div_(32)
    assert_right(where, case)
    assert_right_gradients(where, case)
    gate = normal(3, 8).clamp(max=1)
    expected = F.mish(gate[:, :4]) * gate[:, 4:].clamp(min=-(limit or 9)) if name == "mishglu" else F.mish(gate)
    assert_same_bits(case["activation"](gate), expected)


@pytest.mark.parametrize("where", AUTO)
def test_a_new_format_is_right(bit_planes, where):
    dense = layer_case(where, shared_width=128)
    case = quantized(dense, "bit_planes")
    torch.testing.assert_close(case["down"].dequantize(torch.bfloat16), dense["down"], rtol=0.01, atol=1e-5)
    assert_right(where, case)
    assert_right_gradients(where, case)
    module, other = module_of(case), module_of(quantized(layer_case(where, shared_width=128, seed=1), "bit_planes"))
    other.load_state_dict(module.state_dict())
    assert_same_bits(other(case["x"]), run(case))


def test_a_new_format_is_sliced(bit_planes):
    whole = moefuse.quantize(normal(2, 6, 32), "bit_planes")
    values = whole.dequantize(torch.float32)
    assert_same_bits(select_rows(whole, [4, 1]).dequantize(torch.float32), values[:, [4, 1]])
    assert_same_bits(select_columns(whole, range(8, 24)).dequantize(torch.float32), values[..., 8:24])
    assert_same_bits(concatenate([whole[1:], whole[:1]]).dequantize(torch.float32), values.flip(0))


def test_a_forced_backend_declines_them_by_name(mish, bit_planes, target):
    if target.backend == "reference":
        return assert_right(target, quantized(layer_case(target, activation="mishglu"), "bit_planes"))
    for case, name in (
        (layer_case(target, activation="mishglu"), "the activation mishglu"),
        (quantized(layer_case(target, shared_width=128), shared_down="bit_planes"), "the format bit_planes"),
    ):
        with pytest.raises(ValueError, match=f"{target.backend}: it does not implement {name}"):
            run(case)
    plan = stages.plan(torch.zeros(4, 1, dtype=torch.int32, device=target.device), 4)
    with pytest.raises(ValueError, match="does not implement the activation mishglu"):
        stages.gather_gemm_activation(case["x"], case["gate_up"], plan, activation="mishglu")


def test_a_fallback_is_explained_and_logged_once(mish, caplog):
    backends._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "moefuse.backends"), options(backend="auto"):
        for tokens in (1, 2):
            run(case := layer_case(CPU, tokens, activation="mish"))
    assert sum("'cpu' declines it: it does not implement the activation mish" in m for m in caplog.messages) == 1
    choice = module_of(case).explain()
    assert (choice.backend, choice.backward) == ("reference", "torch")
    assert "activation mish" in choice.declined["cpu"]


def test_the_codec_has_room_for_many_more_tensors(bit_planes):
    case = quantized(layer_case(CPU, shared_width=128), "bit_planes")
    assert len(parts_of(case["down"])) > 20
    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_bits(compiled(case), run(case))
    for name, expected in gradients(run, case).items():  # With gradients, an eager call crosses the codec too.
        assert_same_bits(gradients(compiled, case)[name], expected)
