"""vLLM's layer with moefuse inside, captured in a CUDA graph, against vLLM's own Triton kernel."""

import pytest
import torch
from support import Target, allowance, assert_close, assert_same_bits, exact, experts_case, quantized
from vllm_layers import SECOND_OF_TWO_RANKS, block_fp8, config_of, forward, layer_of, load, worker

# isort: split
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU = Target("auto", "cuda")
# Rounding x and the activation to e4m3's four significant bits costs an output 4 to 5%.
ALLOWED = {None: allowance(torch.bfloat16), "fp8": torch.finfo(torch.float8_e4m3fn).eps / 2}


@pytest.fixture(scope="module", autouse=True)
def in_a_worker():
    with pytest.MonkeyPatch.context() as patch, worker():
        patch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")  # or vLLM rounds its activations' scales to powers of two
        yield


def case_of(tokens, format, seed):
    case = quantized(experts_case(GPU, tokens, hidden=256, width=256, seed=seed), format)
    case["ids"][0] = torch.tensor([3, 0])  # one expert of each rank
    case["ids"][1::5] = -1  # padding
    return case


def by_vllm(layer, case):
    """The function is not for padding ids, so those become an expert with no weight."""
    weights, ids = case["weights"].masked_fill(case["ids"] < 0, 0), case["ids"].clamp(min=0)
    return fused_experts(
        case["x"],
        layer.w13_weight,
        layer.w2_weight,
        weights,
        ids,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        quant_config=layer.quant_method.moe_quant_config,
    )


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("parallel", [None, SECOND_OF_TWO_RANKS], ids=["whole", "mapped"])
@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_replay_follows_new_tokens_and_weights_and_agrees_with_vllm(format, parallel, tokens):
    captured, later = case_of(tokens, format, seed=0), case_of(tokens, format, seed=50)
    layer = layer_of(captured, config_of(captured, parallel=parallel), format and block_fp8())
    forward(layer, captured)  # vLLM too runs each size before it captures it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = forward(layer, captured)

    load(layer, later)
    for name in ("x", "weights", "ids"):
        captured[name].copy_(later[name])
    graph.replay()

    assert_same_bits(y, forward(layer, later))
    assert not y[1::5].any()
    owned = later["ids"].masked_fill(later["ids"] < (2 if parallel else 0), -1)
    assert_close(y, exact(later, ids=owned), ALLOWED[format])
    assert_close(y, by_vllm(layer, later), 2 * ALLOWED[format])  # each has an error of its own
