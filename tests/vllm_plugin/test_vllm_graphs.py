"""vLLM's MoE blocks with moefuse inside, captured in a CUDA graph. Nothing of vLLM is replaced here."""

import pytest
import torch
from support import allowance, assert_close, assert_same_bits
from vllm_checkpoints import SCHEMES
from vllm_models import Served, deepseek, gpt_oss, mixtral, qwen3, qwen3_shared

from moefuse.integrations.vllm import warmup

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("in_a_worker")]
# vLLM itself refuses that scheme where it prefers Humming, as on Hopper.
MODELS = [(qwen3, name) for name in SCHEMES if name != "ct-int8-channel"]
MODELS += [(family, "bf16") for family in (qwen3_shared, deepseek, gpt_oss, mixtral)] + [(gpt_oss, "mxfp4")]
ROUNDING = 2 * allowance(torch.bfloat16)
# Rounding x and the activation to e4m3's four significant bits costs an output 4 to 5%.
FP8_ROUNDING = torch.finfo(torch.float8_e4m3fn).eps / 2


@pytest.fixture(autouse=True)
def whatever_runs_with_only_the_variants_it_needs(monkeypatch):
    monkeypatch.setenv("MOEFUSE_VLLM", "always")
    monkeypatch.setattr(warmup, "compile_kernels", lambda _: None)


@pytest.mark.parametrize(("family", "scheme"), MODELS)
@pytest.mark.parametrize("tokens", [16, 600, 1])
def test_a_replay_follows_new_tokens_and_padding(family, scheme, tokens):
    served, real = Served(family, scheme), tokens - tokens // 4
    x, is_padding = served.tokens(tokens)[0], torch.zeros(tokens, dtype=torch.bool, device="cuda")
    served(x, is_padding=is_padding)  # vLLM too runs each size before it captures it.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = served(x, is_padding=is_padding)

    later, expected = served.tokens(tokens, seed=1)
    x.copy_(later)
    x[real:], is_padding[real:] = torch.nan, True
    graph.replay()

    assert served.runner.fuses_router
    assert_same_bits(y[:real], served(x, is_padding=is_padding)[:real])
    assert_close(y[:real], expected[:real], FP8_ROUNDING if "fp8" in scheme and tokens > 16 else ROUNDING)


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "modelopt-nvfp4", "ct-int4"])
def test_a_replay_follows_weights_that_are_loaded_again(scheme):
    served = Served(qwen3, scheme)
    x = served.tokens(16)[0]
    served(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = served(x)

    served.model.load_weights(served.seeded(50)[2])
    later, expected = served.tokens(16)
    x.copy_(later)
    graph.replay()

    assert_close(y, expected, ROUNDING)
