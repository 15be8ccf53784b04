import json
import os
from dataclasses import replace

import pytest
import torch
from support import TINY_CONFIG

from moefuse import Activation, Routing, backends, options
from moefuse.cli import main, outputs
from moefuse.cli.bench import layers, timing
from moefuse.cli.bench.cases import Subject, roofline_seconds
from moefuse.cli.bench.stock import stock_forwards

CPU = torch.device("cpu")


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    return str(path)


@pytest.fixture
def quick(monkeypatch):
    """Fixed rates and single rounds, where the measuring is not what is tested."""
    monkeypatch.setattr(timing.Timer, "rates", lambda self, dtype: timing.Rates(1e9, 1e9))
    monkeypatch.setattr(timing, "_rounds", lambda one_round, *most: [one_round(0)])


def small(name, dtype=torch.float32, width=16):
    spec = layers.spec_of(name)
    spec = replace(spec, hidden=32, width=width, experts=32, shared_width=24 if spec.shared_width else 0)
    torch.manual_seed(0)
    return layers.build(spec, CPU, dtype, tokens=16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_results_as_a_table_json_and_a_plot(config, tmp_path, capsys, device):
    pytest.importorskip("matplotlib")
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    assert main(["bench", config, "-t", "4, 1", "--device", device, "--json", str(results), "--plot", str(plot)]) == 0
    report, table = json.loads(results.read_text()), capsys.readouterr().out
    assert (report["hidden"], report["experts"], report["routing"]["top_k"]) == (128, 4, 2)
    assert [case["tokens"] for case in report["cases"]] == [1, 4]
    for case in report["cases"]:
        assert case["from_graph"] == (device == "cuda")
        assert case["speedup"] == case["stock_seconds"] / case["seconds"]
        assert case["floor_share"] == case["floor_seconds"] / case["seconds"]
        assert f"{case['speedup']:.2f}x" in table
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "results.json", "plot.png"}


def test_formats_are_set_against_the_dense_layer(config, quick, tmp_path, capsys):
    arguments = ["-t", "1,3", "--format", "int4,fp8", "--format", "int4", "--plot", str(tmp_path / "plot.svg")]
    assert main(["bench", config, "--device", "cpu", "--json", "-", *arguments]) == 0
    out, table = capsys.readouterr()
    dense, quantized = {case["tokens"]: case for case in json.loads(out)["cases"]}, json.loads(out)["quantized"]
    assert [(case["tokens"], case["format"]) for case in quantized] == [
        (1, "int4"),
        (1, "fp8"),
        (3, "int4"),
        (3, "fp8"),
    ]
    for case in quantized:
        assert case["speedup"] == dense[case["tokens"]]["seconds"] / case["seconds"]
        assert f"{case['speedup']:.2f}x" in table
    assert "moefuse, int4" in (tmp_path / "plot.svg").read_text()


def test_a_predecessor_runs_on_other_weights_before_each_call(quick):
    subject, calls = Subject.of(small("olmoe")), []
    assert subject.replica.down.data_ptr() != subject.layer.down.data_ptr()
    contender = timing.Contender(lambda x: calls.append(("timed", len(x))), lambda x: calls.append(("before", len(x))))
    timing.Timer(CPU).compare([contender], [torch.ones(3, 1)])
    assert calls[1:] == [("before", 1), ("timed", 3)]


def test_json_alone_is_on_standard_output(config, quick, capsys):
    assert main(["bench", os.path.dirname(config), "-t", "2", "--device", "cpu", "--json", "-"]) == 0
    assert json.loads(capsys.readouterr().out)["cases"][0]["backend"] == "cpu"


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_one_wrong_token_stops_the_run(config, quick, tmp_path, monkeypatch, capsys, factor):
    backend = backends.load("cpu")
    prepare = backend.prepare

    def faulty(problem, out, routed):
        prepare(problem)(problem, out, routed)
        out[-1] *= factor

    monkeypatch.setattr(backend, "prepare", lambda problem, schedule: faulty)
    assert main(["bench", config, "-t", "64", "--device", "cpu", "--json", str(tmp_path / "results.json")]) == 1
    assert "the cpu backend is wrong at 64 tokens" in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("name", layers.NAMED)
@pytest.mark.parametrize("tokens", [1, 9])
def test_every_stock_way_computes_the_same_layer(name, tokens):
    layer = small(name)
    x, ways = torch.randn(tokens, 32), stock_forwards(layer, tokens)
    assert set(ways) >= {"loop", "grouped_mm"} and ("batched_mm" in ways) == (tokens == 1)
    with options(backend="reference"):
        for forward in ways.values():
            torch.testing.assert_close(forward(x), layer(x), rtol=1e-4, atol=1e-4)


def test_grouped_mm_is_left_out_where_it_cannot_run():
    assert set(stock_forwards(small("olmoe", torch.bfloat16, width=47), 2)) == {"loop"}


@pytest.mark.parametrize(
    ("name", "routing", "shared_width"),
    [
        ("deepseek-v3", Routing(8, scoring="sigmoid", renormalize=True, groups=8, top_groups=4, scale=2.5), 2048),
        ("deepseek-v2-lite", Routing(6), 2816),
        ("kimi-k2", Routing(8, scoring="sigmoid", renormalize=True, scale=2.827), 2048),
        ("llama-4-scout", Routing(1, scoring="sigmoid"), 8192),
        ("nemotron-3-nano", Routing(6, scoring="sigmoid", renormalize=True, scale=2.5), 3712),
        ("qwen3-30b", Routing(8, renormalize=True), 0),
        ("tilelang", Routing(4), 2048),
    ],
)
def test_named_layers_route_as_their_models_do(name, routing, shared_width):
    spec = layers.spec_of(name)
    assert (spec.routing, spec.shared_width) == (routing, shared_width)


def test_gpt_oss_keeps_its_activation_and_layout():
    layer = small("gpt-oss-20b")
    assert layer.activation == Activation("swiglu", limit=7, alpha=1.702, up_offset=1)
    assert layer.interleaved and layer.down.mT.is_contiguous() and layer.down_bias.count_nonzero()


def test_the_roofline_counts_touched_bytes_or_flops():
    layer, counts = small("tilelang"), torch.tensor([3] * 4 + [0] * 28)
    expert, dense = 3 * 32 * 16, 32 * 32 + 3 * 32 * 24
    assert roofline_seconds(layer, counts, timing.Rates(1, 1e30)) == 4 * (4 * expert + dense)
    assert roofline_seconds(layer, counts, timing.Rates(1e30, 1)) == 2 * 3 * (4 * expert + dense)
    packed = 4 * (expert + 4 * (2 * 16 + 32))  # a byte a weight, and a scale a row
    assert roofline_seconds(layers.quantized_layer(layer, "int8"), counts, timing.Rates(1, 1e30)) == packed + 4 * dense


@pytest.mark.gpu
def test_only_calls_that_never_wait_are_captured():
    x = torch.ones(4, device="cuda")
    assert timing._waits_for_host(x.tolist)
    assert not timing._waits_for_host(x.sum)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["qwen"], "qwen3-30b"),
        (["absent.json"], "no file absent.json"),
        (["--tokens", "0"], "--tokens is '0'"),
        (["--tokens", "1,024"], "--tokens is '1,024'"),
        (["--tokens", "many"], "--tokens is 'many'"),
        (["--tokens", "2000000000"], "GiB"),
        (["--format", "int4,int3"], "--format is 'int4,int3'; expected some of fp8"),
        (["--dtype", "int8"], "bfloat16"),
        (["--device", "cuda:99"], "--device is 'cuda:99'"),
        (["--backend", "quick"], "backend is 'quick'"),
        (["--backend", "hopper", "--device", "cpu"], "backend='hopper' cannot run"),
        (["--json", "absent/results.json"], "cannot write"),
        (["--json", "."], "it is a folder"),
        (["--plot", "plot.txt"], ".png"),
        (["--quick"], "--quick"),
    ],
)
def test_a_user_error_takes_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments]) != 0
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and message in err


def test_a_layer_that_would_barely_fit_is_refused_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(layers, "memory_bytes", lambda device: 24 * 2**30)
    monkeypatch.setattr(torch.nn.Module, "to_empty", lambda self, device: pytest.fail("allocated 21 GiB"))
    with pytest.raises(ValueError, match=r"cpu offers 24\.0 GiB"):
        layers.build(layers.spec_of("deepseek-v3"), CPU, torch.bfloat16, tokens=1)


def test_a_config_without_a_size(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral", "hidden_size": 8, "num_local_experts": 4}')
    assert main(["bench", str(tmp_path)]) == 1
    assert "no intermediate_size" in capsys.readouterr().err


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "results.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"results\.json: No space"):
        outputs.write_atomically(path, b"new")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_writing_follows_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    outputs.write_atomically(link, b"new")
    assert link.is_symlink() and link.read_bytes() == b"new"
