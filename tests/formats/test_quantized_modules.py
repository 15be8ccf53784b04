"""Quantized weights in a module, and under torch's compilers."""

import copy
import io

import pytest
import torch
from safetensors.torch import load, save
from support import CPU, FORMATS, assert_right, assert_same_bits, gradients, layer_case, module_of, quantized, run

import moefuse
from moefuse import QuantizedWeight

every_format = pytest.mark.parametrize("format", FORMATS)


def case_in(format, **keywords):
    return quantized(layer_case(CPU, shared_width=64, **keywords), format)


def saved_whole(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def bytes_of(module):
    return {name: (t.dtype, t.reshape(-1).view(torch.uint8).tolist()) for name, t in module.named_buffers()}


@every_format
def test_the_state_dict_holds_the_plain_layout_and_loads_back(format):
    case = case_in(format)
    module, other = module_of(case), module_of(case_in(format, seed=20))
    parts = ("data", "scale", "global_scale") if format == "nvfp4" else ("data", "scale")
    names = ("gate_up", "down", "shared_gate_up", "shared_down")
    state = module.state_dict()
    assert set(state) == {"router"} | {f"{name}.{part}" for name in names for part in parts}
    assert state["down.data"].data_ptr() == case["down"].data.data_ptr()
    other.load_state_dict(load(save(state)))
    assert_same_bits(other(case["x"]), run(case))
    assert_same_bits(run(case, down=other.down), run(case))
    empty = copy.deepcopy(module).to("meta")
    empty.load_state_dict(state, assign=True)
    assert_same_bits(empty(case["x"]), run(case))


@every_format
def test_casts_and_copies_leave_the_scales_alone(format):
    case = case_in(format)
    module = module_of(case)
    expected = bytes_of(module)
    for change in (copy.deepcopy, saved_whole, lambda m: m.half().type(torch.float32)):
        module = change(module)
        assert bytes_of(module) == expected
    assert module.router.dtype == torch.float32
    case = {**case, "x": case["x"].float(), "router": module.router}
    assert_right(CPU, case, module(case["x"]))
    module.reset_parameters()
    assert bytes_of(module) == expected
    module.to("meta", torch.bfloat16)
    assert all(t.is_meta and t.dtype == expected[name][0] for name, t in module.named_buffers())
    assert module(case["x"].to("meta", torch.bfloat16)).shape == (4, 128)


def test_zero_points_and_input_scales_are_saved():
    case = case_in("int4")
    data, scale = case["down"].data, case["down"].scale
    down = QuantizedWeight("int4", data, scale, zero=torch.full_like(scale, 7).byte(), input_scale=torch.ones(4))
    module = module_of({**case, "down": down})
    assert set(module.down.state_dict()) == {"data", "scale", "zero", "input_scale"}
    assert_right(CPU, {**case, "down": down}, module(case["x"]))
    assert "(down): QuantizedWeight(int4, [4, 128, 128], group_size=32" in repr(module)


def test_another_format_does_not_load():
    module = module_of(case_in("nvfp4"))
    expected = bytes_of(module)
    with pytest.raises(RuntimeError, match=r"down.scale is torch.bfloat16 .*; expected torch.float8_e4m3fn"):
        module.load_state_dict(module_of(case_in("int4")).state_dict(), strict=False)
    assert bytes_of(module) == expected


def test_only_one_expert_is_widened_at_a_time(monkeypatch):
    case, ranks, dequantize = case_in("int4"), set(), QuantizedWeight.dequantize
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda w, dtype: ranks.add(len(w.shape)) or dequantize(w, dtype))
    for backend in ("reference", "cpu"):
        with moefuse.options(backend=backend):
            gradients(run, case)
    assert ranks == {2}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_module_compiles_whole_with_gradients(compiler):
    torch._dynamo.reset()
    case = quantized(layer_case(CPU, 9, shared_width=64), "nvfp4", down="fp8", shared_down=None)
    module = module_of(case)
    function = torch.compile(module, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        x = case["x"][:tokens].clone().requires_grad_()
        results = [(y := f(x), *torch.autograd.grad(y.sum(), [x, *module.parameters()])) for f in (function, module)]
        assert_same_bits(results[0][0], results[1][0])
        torch.testing.assert_close(*results)


def test_a_weight_may_be_made_inside_a_compiled_function():
    case = case_in("int4")

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def layer(data, scale):
        return run(case, down=QuantizedWeight("int4", data, scale))

    assert_same_bits(layer(case["down"].data, case["down"].scale), run(case))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    case = case_in("mxfp4")
    program = torch.export.export(module_of(case), (case["x"],), strict=strict)
    assert_same_bits(program.module()(case["x"]), run(case))


def test_autocast():
    case = case_in("fp8")
    with torch.autocast("cpu", torch.bfloat16):
        y = run(case, x=case["x"].float())
    assert_same_bits(y, run(case))
