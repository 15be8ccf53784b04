"""`generate` with a static cache replays its step from a graph. On the CPU, a recording stands in for the graph."""

import copy
import gc
import pickle
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from tiny_models import assert_match, quantizable_model, tiny_model, tokens, transformers

import moefuse

from recorded_graphs import decoding, recorded_graphs  # isort: skip

GROUPED = {"num_key_value_heads": 2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(decoding, "SHORTEST_SPAN", 8)


def enabled(model_type="qwen3_moe", **changes):
    model = tiny_model(model_type, **changes)
    moefuse.enable(model)
    return model


@contextmanager
def counted_replays(device):
    """Yield a function that returns the number of replays so far."""
    if device.type == "cpu":
        with recorded_graphs() as graphs:
            yield lambda: sum(graph.replays for graph in graphs)
    else:
        with mock.patch.object(
            decoding.CudaGraph, "replay", autospec=True, side_effect=decoding.CudaGraph.replay
        ) as spy:
            yield lambda: spy.call_count


def generated(model, length=5, new=10, **options):
    """Generate from a batch whose first row is padded."""
    prompt = tokens(length).to(model.device)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    torch.manual_seed(3)
    options = {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True, **options}
    return model.generate(prompt, attention_mask=mask, max_new_tokens=new, **options)


def replays_of_a_matching_run(model, **options):
    expected = generated(model, **options, disable_compile=True)
    with counted_replays(model.device) as replays:
        actual = generated(model, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_match(*({"logits": torch.stack(run.logits)} for run in (actual, expected)))
    return replays()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_moe", GROUPED),
        ("mixtral", {"sliding_window": 8, **GROUPED}),  # The window fills while decoding.
        ("gpt_oss", {"sliding_window": 4}),  # The prompt overflows it, and attention is eager.
        ("deepseek_v3", {}),
        ("granitemoehybrid", {}),
    ],
)
def test_replays_give_the_eager_logits(model_type, changes, device):
    """Of nine steps, one warms up the span of 8 and one that of 16."""
    assert replays_of_a_matching_run(enabled(model_type, **changes).to(device)) == 7


@pytest.mark.parametrize("device", DEVICES)
def test_packed_experts_sampling_and_calls_of_other_lengths(device):
    model = quantizable_model("qwen3_moe").to(device)
    moefuse.enable(model, quantize="int4")
    for length, new in ((3, 5), (17, 6), (4, 4)):
        assert replays_of_a_matching_run(model, length=length, new=new, do_sample=True) == new - 2


@pytest.mark.gpu
def test_bfloat16_replays_stay_close_to_eager_steps():
    model = enabled(**GROUPED).to("cuda", torch.bfloat16)
    with counted_replays(model.device) as replays, torch.no_grad():
        run = generated(model, length=9)
        expected = model(run.sequences[1:, :-1]).logits[0, -10:].float()
    errors = (torch.stack(run.logits)[:, 1] - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert replays() == 7 and errors.median() < 3 * torch.finfo(torch.bfloat16).eps


def test_streamers_stopping_criteria_and_hidden_states():
    model, streamer = enabled(), mock.Mock()
    options = {"stopping_criteria": [lambda ids, _: torch.tensor(ids.shape[1] >= 8)], "output_hidden_states": True}
    expected = generated(model, length=3, **options)
    with counted_replays(model.device) as replays:
        actual = generated(model, length=3, streamer=streamer, **options)
    assert replays() == 3
    assert torch.equal(torch.column_stack([call.args[0] for call in streamer.put.call_args_list]), expected.sequences)
    assert_match(*({n: torch.cat(step) for n, step in enumerate(run.hidden_states)} for run in (actual, expected)))


def test_a_users_cache_goes_on_in_the_next_call():
    model = enabled("mixtral", sliding_window=8)
    expected = model.generate(tokens(3), max_new_tokens=14)
    cache, text = transformers.StaticCache(model.config, 32), tokens(3)
    with counted_replays(model.device) as replays:
        for new in (4, 5, 5):
            text = model.generate(text, max_new_tokens=new, past_key_values=cache)
    assert replays() >= 6 and torch.equal(text, expected)


def test_a_chunked_prefill_runs_eagerly():
    assert replays_of_a_matching_run(enabled(), prefill_chunk_size=2) >= 7


def test_the_step_has_no_unfused_norm_and_reads_only_its_span():
    with recorded_graphs() as graphs:
        generated(enabled(**GROUPED))
    shapes = [[args[1].shape for op, args, *_ in graph.calls if "scaled_dot" in str(op)] for graph in graphs]
    assert shapes == [[(2, 2, 8, 16)] * 2, [(2, 2, 14, 16)] * 2]
    with mock.patch.object(torch.nn.functional, "rms_norm", wraps=torch.nn.functional.rms_norm) as fused:
        replays_of_a_matching_run(enabled(), new=2)
    assert fused.call_count == 2 * 4 + 1


def hooked():
    model = enabled()
    model.model.norm.register_forward_hook(lambda *_: None)
    return model


def with_dynamic_rope():
    return enabled(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("make", "reason"), [(hooked, "model.norm has a hook"), (with_dynamic_rope, "waits for the")])
def test_what_cannot_be_captured_runs_eagerly_and_says_why_once(make, reason, device, caplog):
    model = make().to(device)
    assert [replays_of_a_matching_run(model) for _ in range(2)] == [0, 0]
    (message,) = (record.getMessage() for record in caplog.records if record.name == "moefuse")
    assert reason in message


def test_a_cache_that_counts_on_the_host_is_not_replayed(monkeypatch, caplog):
    update = transformers.StaticLayer.update

    def counting(layer, *arguments, **options):
        layer.updates = getattr(layer, "updates", 0) + 1
        return update(layer, *arguments, **options)

    monkeypatch.setattr(transformers.StaticLayer, "update", counting)
    assert replays_of_a_matching_run(enabled()) == 0
    assert "changes the cache on the host" in caplog.text


@pytest.mark.gpu
def test_a_graph_that_becomes_garbage_does_not_break_a_capture():
    x = torch.ones(4, device="cuda")
    old, new = [decoding.CudaGraph(x.device)], decoding.CudaGraph(x.device)
    old[0].capture(lambda: x + 1)

    def step():
        cycle = [old.pop()]
        cycle.append(cycle)
        del cycle
        return x * len([[] for _ in range(1_000_000)])  # So many objects would start a full collection.

    y = new.capture(step)
    new.replay()
    assert y.tolist() == [1e6] * 4 and gc.isenabled()


def test_a_failed_capture_loses_no_token(caplog):
    with mock.patch("recorded_graphs.RecordedGraph.capture", side_effect=RuntimeError("no room")):
        assert replays_of_a_matching_run(enabled("mixtral", sliding_window=8)) == 0
    assert "the capture failed: no room" in caplog.text


def test_an_explicit_compile_config_is_left_to_transformers():
    model = enabled()
    with recorded_graphs() as graphs, mock.patch.object(torch, "compile", side_effect=lambda call, **_: call) as spy:
        generated(model, compile_config=transformers.CompileConfig())
    assert spy.call_count == 1 and not graphs


def test_copies_decode_themselves_and_nothing_keeps_a_model_alive():
    model = enabled()
    copies, alive = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
    assert [replays_of_a_matching_run(model, new=4) for model in copies] == [2, 2]
    moefuse.disable(copies[0])
    assert "get_compiled_call" not in vars(copies[0])
