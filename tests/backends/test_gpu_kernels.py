"""Each schedule of the GPU kernels on layers of many tiles: results, bits, overlap and memory errors."""

import os
import shutil
import subprocess
import sys

import packed_layers
import pytest
import ragged_layers
import torch
from ragged_layers import LAYERS, TOKENS, ragged_case
from support import (
    adapted,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    for_tokens,
    gradients,
    layer_case,
    poison,
    quantized,
    run,
)

import moefuse


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens", TOKENS)
def test_ragged_layers(gpu_target, name, tokens):
    case = ragged_case(gpu_target, name, tokens)
    poison("cuda")
    assert_right(gpu_target, case)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens", [13, 900])
def test_gradients_of_ragged_layers(gpu_target, name, tokens):
    case = ragged_case(gpu_target, name, tokens)
    poison("cuda")
    assert_right_gradients(gpu_target, case)


ADAPTERS = {  # of a layer, each at token counts that take different schedules
    "grouped": ({"gate_up": 16, "down": 24}, None, (1, 13, 900)),
    "gpt-oss": ({"gate_up": 5, "down": 64}, torch.float32, (150,)),
    "ungated": ({"gate_up": 40, "down": 3}, torch.bfloat16, (1, 150)),
    "given": ({"down": 16}, None, (1, 2900)),
    "nvfp4_beside_a_dense_shared_expert": ({"gate_up": 16, "down": 16}, torch.float32, (1, 20)),
    "fp8_blocks": ({"gate_up": 8, "down": 8}, None, (9,)),
}


@pytest.mark.parametrize(("name", "tokens"), [(name, count) for name, own in ADAPTERS.items() for count in own[2]])
def test_adapters_on_ragged_layers(gpu_target, name, tokens):
    ranks, dtype, _ = ADAPTERS[name]
    case = ragged_case(gpu_target, name, tokens) if name in LAYERS else packed_layers.LAYERS[name](gpu_target, tokens)
    case = adapted(case, dtype, **ranks)
    if name == "gpt-oss":  # an adapter takes the pre-activations off the grid that keeps rounding from crossing a limit
        case["activation"] = "geglu_tanh"
    poison("cuda")
    assert_right(gpu_target, case)
    if name in LAYERS:
        assert_right_gradients(gpu_target, case)


def test_a_nan_stays_out_of_other_experts_gradients(gpu_target):
    case = ragged_case(gpu_target, "given", 900)
    case["ids"][7] = torch.tensor([6, -1, -1])  # local expert 7 alone
    case["x"][7] = torch.nan
    spoilt = gradients(run, case)["gate_up"].isnan().flatten(1).any(1)
    assert spoilt.nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("distinct", [1, 7, 600], ids=["all tie", "many tie", "none tie"])
def test_the_layer_ranks_many_experts_as_the_reference_does(gpu_target, tokens, distinct):
    case = layer_case(gpu_target, tokens, hidden=64, width=8, experts=600, routing=moefuse.Routing(10))
    case["router"] = case["router"][torch.arange(600) % distinct]
    logits, weights, ids, _ = run(case, return_routing=True)[1]
    with moefuse.options(backend="reference"):
        expected_weights, expected_ids = moefuse.route(logits, case["routing"])
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("name", ["grouped", "given"])
def test_batch_invariant_bits_hold_across_schedules(gpu_target, name):
    case = ragged_case(gpu_target, name, 8192)
    with moefuse.options(batch_invariant=True):
        whole = run(case)
        for tokens in (1, 17, 300):
            assert_same_bits(run(for_tokens(case, slice(-tokens, None))), whole[-tokens:])


@pytest.mark.parametrize(
    ("hidden", "router_dtype", "format"), [(520, None, None), (4744, torch.float32, None), (2848, None, "int8")]
)
def test_batch_invariant_logits_hold_across_kernels(gpu_target, hidden, router_dtype, format):
    sizes = {"hidden": hidden, "experts": 70, "width": 32, "shared_width": 32, "shared_gate": True}
    case = quantized(layer_case(gpu_target, 200, **sizes, router_dtype=router_dtype), format)
    with moefuse.options(batch_invariant=True):
        y, whole = run(case, return_routing=True)
        for tokens in (1, 16):
            own, routed = run(for_tokens(case, slice(-tokens, None)), return_routing=True)
            assert_same_bits(routed.logits, whole.logits[-tokens:])
            assert_same_bits(own, y[-tokens:])


@pytest.mark.parametrize("tokens", TOKENS)
def test_two_streams_overlap_for_a_thousand_rounds(gpu_target, tokens):
    case = ragged_case(gpu_target, "grouped", tokens)
    inputs, streams = (case["x"], -case["x"]), (torch.cuda.Stream(), torch.cuda.Stream())
    serial, graphs, differences = [run(case, x=x) for x in inputs], [], torch.zeros(2, device="cuda")
    for index, x in enumerate(inputs):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):  # a graph, since the host alone is too slow to keep both streams busy
            for _ in range(20):
                differences[index] += (run(case, x=x) != serial[index]).sum()
    torch.cuda.synchronize()
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert differences.tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    "name", [*LAYERS, "training", "mxfp4_as_gpt_oss", "zero_points_in_float16", "fp8_blocks", "q4_k_m", "q4_0 and q4_1"]
)
def test_the_sanitizer_finds_nothing(gpu_target, name):
    script = packed_layers if name in packed_layers.LAYERS | packed_layers.GGUF_LAYERS else ragged_layers
    # Without torch's cache each tensor is its own allocation, so that a read past its end shows.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # cuda-bindings asks the driver for functions that it may lack, which would count as errors. Our calls are checked.
    sanitizer = ["compute-sanitizer", "--padding=4096", "--report-api-errors=no"]
    command = [*sanitizer, sys.executable, script.__file__, gpu_target.backend, name]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout[:3000]
