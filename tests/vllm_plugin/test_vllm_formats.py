"""Each checkpoint scheme, through vLLM's model, quantization method and loaders."""

import pytest
import torch
from support import allowance, assert_close
from vllm_checkpoints import SCHEMES
from vllm_models import EXPERTS, Served, gpt_oss, qwen3
from vllm_worker import on_cpu

# isort: split
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.quantization.online import fp8 as online
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from moefuse import ops
from moefuse.formats.weight import tensors_in

pytestmark = [pytest.mark.slow, on_cpu, pytest.mark.usefixtures("in_a_worker")]
MODELS = [pytest.param(qwen3, name, id=name) for name in SCHEMES]
MODELS += [pytest.param(gpt_oss, name, id=f"gpt-oss-{name}") for name in ("bf16", "mxfp4")]
every_model = pytest.mark.parametrize(("family", "scheme"), MODELS)


@pytest.fixture(autouse=True)
def also_where_vllm_may_be_faster(monkeypatch):
    monkeypatch.setenv("MOEFUSE_VLLM", "always")


def stored(served):
    found = served.experts.quant_method.moe_kernel.fused_experts.stored()
    return found["gate_up"], found["down"]


def addresses(served):
    return [tensor.data_ptr() for tensor in tensors_in(*stored(served))]


@every_model
def test_the_layer_is_right_from_one_copy_of_the_weights(family, scheme, log, monkeypatch):
    monkeypatch.delattr(ops, "call_operator")  # vLLM's subclasses of Parameter must not cost a call its fast path.
    served = Served(family, scheme)
    for tokens in (1, 16, 513):
        served.assert_right(tokens)
    assert "moefuse takes the" in log()[0] and "the router and the experts as one call" in log()[1]
    assert [getattr(weight, "format", None) for weight in stored(served)] == [SCHEMES[scheme].format] * 2
    assert set(addresses(served)) <= {parameter.data_ptr() for parameter in served.experts.parameters()}
    held = sum(parameter.untyped_storage().nbytes() for parameter in served.experts.parameters())
    assert held < 1.03 * sum(weight.nbytes for weight in stored(served))


@every_model
@pytest.mark.parametrize("way", ["layerwise", "direct"])
def test_vllms_reload_takes_effect_at_the_addresses_that_graphs_hold(family, scheme, way, monkeypatch):
    if (family, scheme, way) == (gpt_oss, "bf16", "layerwise"):
        pytest.skip("vLLM's own loader for it copies past the hooks of its layerwise reload")
    if way == "direct":
        direct = pytest.importorskip("vllm.model_executor.model_loader.reload.direct", reason="vLLM 0.33 has none")
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    served, cpu = Served(family, scheme, loaded=False), torch.device("cpu")
    with served.building():
        served.model.load_weights(served.seeded(0)[2])
        if way == "direct":
            direct.record_checkpoint_layout(served.block)
        process_weights_after_loading(served.block, served.config.model_config, cpu)
        served.assert_right(4)
        before = addresses(served)
        (direct.begin_direct_reload if way == "direct" else reload.initialize_layerwise_reload)(served.block)
        served.model.load_weights(served.seeded(50)[2])
        if way == "direct":
            direct.finish_direct_reload(served.block, served.config.model_config, cpu)
        else:
            reload.finalize_layerwise_reload(served.block, served.config.model_config)
    assert addresses(served) == before
    served.assert_right(4)


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "mxfp4", "modelopt-nvfp4", "ct-int4"])
def test_weights_that_need_no_conversion_can_simply_be_loaded_again(scheme):
    served = Served(qwen3, scheme)
    served.assert_right(4)
    served.model.load_weights(served.seeded(50)[2])
    served.assert_right(4)


@every_model
def test_experts_that_are_rebalanced_in_place_move_with_all_their_parts(family, scheme):
    served = Served(family, scheme)
    x, expected = served.tokens(16)
    served(x)
    order = torch.arange(EXPERTS).roll(3)
    gate = served.block.router if family is gpt_oss else served.block.gate
    for rows in (*served.experts.get_expert_weights(), *gate.parameters()):
        rows.data.view(torch.uint8).view(EXPERTS, -1).copy_(rows.data.view(torch.uint8).view(EXPERTS, -1)[order])
    assert served.experts.quant_method.supports_eplb
    assert_close(served(x), expected, allowance(torch.bfloat16))


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "ct-int4", "gptq-4", "awq"])
def test_float16_models(scheme):
    served = Served(qwen3, scheme, dtype=torch.float16)
    x, expected = served.tokens(16)
    y = served(x)
    assert served.runner.fuses_router and y.dtype == torch.float16
    assert_close(y, expected, allowance(torch.float16))


def test_gpt_oss_is_not_padded_as_vllms_kernels_need_it():
    served = Served(gpt_oss, "mxfp4", width=96)
    assert served.experts.w2_weight.shape == (EXPERTS, 256, 48)
    served.assert_right(4)


def scaled_fp8_quant(matrix, scale, use_per_token_if_dynamic=False):
    scale = matrix.abs().amax(1, keepdim=True).float() / 448 if scale is None else scale
    return (matrix / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize("name", ["fp8_per_tensor", "fp8_per_block", "fp8_per_channel"])
def test_weights_that_vllm_quantizes_as_it_loads_them(name, monkeypatch):
    monkeypatch.setattr(online.ops, "scaled_fp8_quant", scaled_fp8_quant)  # vLLM has it only for GPUs.
    settings = resolve_quantization_config(name, {"ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"]})
    with torch.compiler.set_stance("force_eager"):
        served = Served(online={"quantization": name, "quantization_config": settings})
    for key, weight in zip(("gate_up", "down"), stored(served), strict=True):
        assert_close(weight.dequantize(torch.float64), served.case[key], torch.finfo(torch.float8_e4m3fn).eps / 2)
        served.case[key] = weight
    served.assert_right(16)
