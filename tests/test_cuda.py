"""What only a GPU can get wrong: graphs, streams, devices, memory and 32-bit offsets."""

import pytest
import torch
from support import (
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    exact,
    experts_case,
    for_tokens,
    gradients,
    layer_case,
    module_of,
    normal,
    poison,
    run,
    widened,
)

few_and_many = pytest.mark.parametrize("tokens", [1, 17, 300])
huge = pytest.mark.xdist_group("huge")


@pytest.fixture(autouse=True)
def release_memory():
    """Other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@few_and_many
def test_a_replay_follows_its_inputs(gpu_target, tokens):
    case = layer_case(gpu_target, tokens, shared_width=128)
    run(case)
    graph, (y, routed) = capture(lambda: run(case, return_routing=True))
    for seed in (20, 21, 22):
        case["x"].copy_(normal(tokens, 128, seed=seed))
        graph.replay()
        expected_y, expected_routed = run(case, return_routing=True)
        for actual, expected in zip((y, *routed), (expected_y, *expected_routed), strict=True):
            assert_same_bits(actual, expected)


def test_a_graph_owns_its_memory(gpu_target):
    case = layer_case(gpu_target, 1, shared_width=128)
    expected = run(case)
    graph, y = capture(lambda: run(case))
    run(layer_case(gpu_target, 4096, shared_width=128))
    poison("cuda")
    others = [torch.full((2**power,), 7, device="cuda") for power in range(4, 20) for _ in range(4)]
    graph.replay()
    assert_same_bits(y, expected)
    assert (torch.cat(others) == 7).all()


@pytest.mark.parametrize(("tokens", "width"), [(1, 88), (300, 104)])  # widths that no other test has
def test_the_first_call_is_captured(gpu_target, tokens, width):
    case = layer_case(gpu_target, tokens, width=width)
    graph, y = capture(lambda: run(case))
    assert_right(gpu_target, case)  # before any replay: nothing that the capture set up has run yet
    graph.replay()
    assert_right(gpu_target, case, y)


@pytest.mark.parametrize("tokens", [1, 300])
def test_backward_is_captured(gpu_target, tokens):
    case, grad_y = layer_case(gpu_target, tokens, shared_width=128), normal(tokens, 128).to("cuda", torch.bfloat16)
    gradients(run, case, grad_y)
    graph, grads = capture(lambda: gradients(run, case, grad_y))
    case["x"].copy_(normal(tokens, 128, seed=20))
    graph.replay()
    for name, expected in gradients(run, case, grad_y).items():
        assert_same_bits(grads[name], expected)


@torch.no_grad()
def test_a_replay_uses_updated_weights(gpu_target):
    case = layer_case(gpu_target)
    module = module_of(case)
    before = module(case["x"])
    graph, y = capture(lambda: module(case["x"]))
    module.load_state_dict({**module.state_dict(), "down": 2 * module.down})
    graph.replay()
    assert_same_bits(y, 2 * before)


@few_and_many
def test_streams_do_not_meet(gpu_target, tokens):
    case = layer_case(gpu_target, tokens, shared_width=128)
    inputs, streams = (case["x"], -case["x"]), (torch.cuda.Stream(), torch.cuda.Stream())
    serial, results = [run(case, x=x) for x in inputs], ([], [])
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # lets both queues fill, so that they do overlap
    for _ in range(200):
        for x, stream, outputs in zip(inputs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(run(case, x=x))
    torch.cuda.synchronize()
    for outputs, expected in zip(results, serial, strict=True):
        assert_same_bits(torch.stack(outputs), expected.expand(200, -1, -1))


def test_two_graphs_replay_at_once(gpu_target):
    case = layer_case(gpu_target, 1, shared_width=128)
    inputs, streams = (case["x"], -case["x"]), (torch.cuda.Stream(), torch.cuda.Stream())
    serial = [run(case, x=x) for x in inputs]
    captured = [capture(lambda x=x: torch.stack([run(case, x=x) for _ in range(50)])) for x in inputs]
    torch.cuda.synchronize()
    for (graph, _), stream in zip(captured, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for (_, y), expected in zip(captured, serial, strict=True):
        assert_same_bits(y, expected.expand(50, -1, -1))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(gpu_target):
    case = layer_case(gpu_target._replace(device="cuda:1"), shared_width=128)
    assert_right(gpu_target, case)
    assert_right_gradients(gpu_target, case)
    assert torch.cuda.current_device() == 0


@huge
def test_more_than_2_to_the_31_activations(gpu_target):
    case, ends = experts_case(gpu_target, 131073, hidden=64, width=1024, experts=8, top_k=8), [0, 1, -2, -1]
    torch.cuda.reset_peak_memory_stats()
    y = run(case)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**31
    assert_right(gpu_target, for_tokens(case, ends), y[ends])

    grad_y = torch.zeros_like(y)
    grad_y[ends] = normal(4, 64).to(y)
    expected = gradients(exact, widened(for_tokens(case, ends)), grad_y[ends])
    assert_right_gradients(gpu_target, case, for_tokens(gradients(run, case, grad_y), ends), expected)


@huge
def test_more_than_2_to_the_31_weights(gpu_target):
    alone = experts_case(gpu_target, hidden=4096, width=1024, experts=1, top_k=1)
    stacked = {**alone, "ids": alone["ids"] + 256}
    for name in ("gate_up", "down"):
        stacked[name] = alone[name].new_zeros(257, *alone[name].shape[1:])
        stacked[name][256:] = alone[name]
    assert_right(gpu_target, alone, run(stacked))

    grads = gradients(run, stacked)
    for name in ("gate_up", "down"):
        assert not grads[name][:256].any()
        grads[name] = grads[name][256:]
    assert_right_gradients(gpu_target, alone, grads)
