"""What `moefuse quantize` writes, through vLLM's own config parser and loader of experts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FORMATS
from vllm_worker import on_cpu

# isort: split
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.utils.torch_utils import set_default_torch_dtype

from moefuse import MoE, QuantizedWeight
from moefuse.cli import main

pytestmark = [pytest.mark.slow, on_cpu, pytest.mark.usefixtures("in_a_worker")]
E, HIDDEN, WIDTH = 4, 256, 128
EXPERTS, DRAFT = "model.layers.0.mlp.experts", "mtp.layers.0.mlp.experts"


@pytest.fixture
def source(tmp_path):
    """Qwen3.5's layout: stacks, with a draft head."""
    torch.manual_seed(0)
    tensors = {"model.layers.0.mlp.gate.weight": torch.randn(E, HIDDEN)}
    for home in (EXPERTS, DRAFT):
        tensors[f"{home}.gate_up_proj"] = torch.randn(E, 2 * WIDTH, HIDDEN)
        tensors[f"{home}.down_proj"] = torch.randn(E, HIDDEN, WIDTH)
    (folder := tmp_path / "source").mkdir()
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "qwen3_5_moe", "num_experts_per_tok": 2, "shared_expert_intermediate_size": 0}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def empty_experts(scheme, name):
    with set_default_torch_dtype(torch.bfloat16):
        return FusedMoEFactory(E, 2, HIDDEN, WIDTH, quant_config=scheme, prefix=name).routed_experts


def held(layer, stack, format):
    """One of vLLM's stacks as it is loaded, before any repacking for a kernel."""
    scale = getattr(layer, f"{stack}_weight_scale").data
    if format == "fp8":
        return QuantizedWeight(format, getattr(layer, f"{stack}_weight").data, scale)
    codes = getattr(layer, f"{stack}_weight_packed").data.view(torch.uint8)
    if format == "nvfp4":
        return QuantizedWeight(format, codes, scale, 1 / getattr(layer, f"{stack}_weight_global_scale").data)
    return QuantizedWeight(format, (codes ^ 128).view(torch.int8) if format == "int8" else codes, scale)


@pytest.mark.parametrize("format", FORMATS)
def test_vllm_loads_our_values(source, format):
    out = source.with_name("out")
    assert main(["quantize", str(source), str(out), "--format", format, "--device=cpu"]) == 0
    ours, stored = MoE.from_pretrained(out, layer=0), json.loads((out / "config.json").read_text())
    with set_current_vllm_config(VllmConfig()):
        scheme = CompressedTensorsConfig.from_config(stored["quantization_config"])
        layer, draft = (empty_experts(scheme, name) for name in (EXPERTS, DRAFT))
        tensors = {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}
        for part in (layer, draft):
            home = f"{part.layer_name}."
            assert list(
                part.load_weights((name.removeprefix(home), t) for name, t in tensors.items() if name.startswith(home))
            )
    for stack, expected in (("w13", ours.gate_up), ("w2", ours.down)):
        allowed = 2**-8 if format == "int8" else 0  # vLLM holds integer formats' scales in the model's dtype.
        found = held(layer, stack, format).dequantize(torch.float32).cpu()
        torch.testing.assert_close(found, expected.dequantize(torch.float32), rtol=allowed, atol=0)
    assert torch.equal(draft.w2_weight.cpu(), tensors[f"{DRAFT}.down_proj"])
