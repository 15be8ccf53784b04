"""Files that ModelOpt and AutoRound write, and matrices that GPTQModel and AutoAWQ pack: `make test-writers`."""

import copy
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from test_published_layouts import GPTQ, ROUTED, Layout, publish
from tiny_models import assert_same_logits, tiny_model, tokens

import moefuse

tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
pytestmark = pytest.mark.slow
GROUP = 32


def source_model(model_type):
    width = "moe_intermediate_size" if "qwen" in model_type else "intermediate_size"
    shared = {"shared_expert_intermediate_size": 64} if model_type == "qwen2_moe" else {}
    model = tiny_model(model_type, **{width: 64}, **shared)
    model.config.architectures = [type(model).__name__]
    return model


def formats_of(model):
    return {layer.format for layer in moefuse.enable(model).layers}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe", "mixtral", "llama4_text", "gpt_oss"])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@torch.no_grad()
def test_modelopts_export(model_type, format, tmp_path):
    mtq, export = (pytest.importorskip(f"modelopt.torch.{part}") for part in ("quantization", "export"))
    stock = source_model(model_type)
    recipe = mtq.FP8_DEFAULT_CFG if format == "fp8" else mtq.NVFP4_DEFAULT_CFG
    theirs = mtq.quantize(copy.deepcopy(stock), recipe, lambda model: model(tokens(64)))
    export.export_hf_checkpoint(theirs, export_dir=tmp_path)
    model = moefuse.load(tmp_path)
    assert formats_of(model) == {format}
    assert_rounded_from(model, stock, 0.03 if format == "fp8" else 0.11)


@torch.no_grad()
def assert_rounded_from(model, stock, allowed):
    """Every matrix is as near its source as the format's rounding leaves it. A misread one is about 1 away."""
    moefuse.disable(model)
    found = model.state_dict()
    for name, source in stock.state_dict().items():
        for ours, theirs in zip(found[name], source, strict=True) if source.dim() == 3 else [(found[name], source)]:
            assert (ours - theirs).norm() <= allowed * theirs.norm(), name


AUTO_ROUND = """
import sys, auto_round
source, out, packing, symmetric = sys.argv[1:]
settings = {"scheme": "W4A16", "group_size": 32, "sym": symmetric == "True", "iters": 0, "disable_opt_rtn": True}
auto_round.AutoRound(source, device_map="cpu", **settings).quantize_and_save(out, format=packing)
"""


@pytest.mark.skipif(find_spec("auto_round") is None, reason="AutoRound is not installed")
@pytest.mark.parametrize(
    ("packing", "symmetric"), [("auto_round", True), ("auto_round", False), ("auto_gptq", True), ("auto_awq", False)]
)
def test_autorounds_export(packing, symmetric, tmp_path):
    """It runs in a process of its own, since it replaces Transformers' classes."""
    source, stock = tmp_path / "source", source_model("qwen3_moe")
    stock.save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, unk_token="word"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    subprocess.run([sys.executable, "-c", AUTO_ROUND, source, "out", packing, str(symmetric)], cwd=tmp_path, check=True)
    model = moefuse.load(next((tmp_path / "out").rglob("config.json")).parent, dtype=torch.float32)
    assert formats_of(model) == {"int4"}
    assert_rounded_from(model, stock, 0.11)


def on_a_grid(matrix):
    """Return a linear layer of random codes in the matrix's shape and size, its scales, and zero points of 0 to 15."""
    rows, columns = matrix.shape
    scales = (matrix.std() / 4 * (1 + torch.rand(rows, columns // GROUP))).half().float()
    zeros = torch.randint(16, scales.shape)
    linear = torch.nn.Linear(columns, rows, bias=False).requires_grad_(False)
    linear.weight.copy_(((torch.randint(16, (*scales.shape, GROUP)) - zeros[..., None]) * scales[..., None]).flatten(1))
    return linear, scales, zeros


def by_gptqmodel(matrix, first_version):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear, scales, zeros = on_a_grid(matrix)
    packed = TorchLinear(4, GROUP, False, False, linear.in_features, linear.out_features)
    packed.pack_original(linear, scales, zeros, packed.g_idx)
    if first_version:
        convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig())
    return packed.state_dict(), linear.weight


def by_autoawq(matrix):
    from awq.modules.linear.gemm import WQLinear_GEMM

    linear, scales, zeros = on_a_grid(matrix)
    return WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T).state_dict(), linear.weight


def assert_opens(write, quantization, folder):
    stock = publish(Layout("qwen3_moe", "int4", {ROUTED: write}, quantization), folder)
    model = moefuse.load(folder)
    assert formats_of(model) == {"int4"}
    assert_same_logits(model, stock)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptqmodels_packing(version, tmp_path):
    meta = {"quantizer": [f"gptqmodel:{pytest.importorskip('gptqmodel').__version__}"]}
    write = partial(by_gptqmodel, first_version=version == "gptq")
    assert_opens(write, GPTQ | {"checkpoint_format": version, "meta": meta}, tmp_path)


def test_autoawqs_packing(tmp_path):
    pytest.importorskip("awq")
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    assert_opens(by_autoawq, config, tmp_path)
