"""The stages under `autotune`."""

import pytest
import torch
from support import CPU, assert_right, experts_case, for_tokens, quantized

from moefuse import autotune, backends, options, stages
from moefuse.autotuning import clocks, keys, session, trials
from moefuse.backends.torch import stages as torch_stages

pytestmark = pytest.mark.filterwarnings("error:moefuse.autotune")


@pytest.fixture(autouse=True)
def brief(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "_ROUNDS", 2)
    monkeypatch.setattr(clocks, "_LEAST_FLUSH_BYTES", 64)


def in_stages(case, shares=1, out_format=None, **of_h):
    """The first share allocates the outputs, and the others are given them."""
    plan, h, y = stages.plan(case["ids"], case["down"].shape[0], expert_map=case.get("expert_map")), (), None
    up = {"out_format": out_format, "gate_up_bias": case.get("gate_up_bias"), **of_h}
    for share in range(shares):
        given = dict(zip(("out", "out_scale"), h if isinstance(h, tuple) else (h,), strict=False))
        h = stages.gather_gemm_activation(case["x"], case["gate_up"], plan, partition=(share, shares), **up, **given)
    for share in range(shares):
        down = {"out": y, "partition": (share, shares), "down_bias": case.get("down_bias"), **of_h}
        y = stages.gemm_finalize(h, case["down"], plan, case["weights"], **down)
    return y


@pytest.mark.parametrize(
    ("format", "precision", "keywords"),
    [
        (None, "auto", {"shares": 2}),
        ("fp8", "a8", {"out_format": "fp8"}),
        ("nvfp4", "a4", {"out_format": "nvfp4"}),
        ("nvfp4", "auto", {"shares": 2, "out_format": "nvfp4", "swizzle": True, "global_scale": torch.tensor(0.01)}),
    ],
)
def test_every_kind_of_output_passes_with_one_key_for_each_stage(format, precision, keywords):
    case = quantized(experts_case(CPU, 200, bias=True, expert_map=torch.tensor([-1, 3, 0, 1, 2, -1])), format)
    with options(precision=precision), autotune() as tuner:
        for tokens in (129, 200):
            in_stages(for_tokens(case, slice(tokens)), **keywords)
    assert (tuner.tuned, tuner.hits) == (2, 0)


def test_each_stage_has_as_many_keys_as_buckets_for_each_number_of_shares(monkeypatch):
    met, case = set(), experts_case(CPU, 4096, hidden=32, width=64)
    idle = torch_stages.STAGES._make([lambda *arguments: None] * 4)
    monkeypatch.setitem(vars(backends.load("cpu")), "stages", lambda device: idle)
    monkeypatch.setattr(session, "key_of", lambda operation: met.add(keys.key_of(operation)) or "")
    for tokens in range(1, 4097):
        in_stages(for_tokens(case, slice(tokens)), 2, "nvfp4", swizzle=True)
    assert len(met) == 2 * len(keys.buckets(case["x"].device))
    in_stages(case, 1, "nvfp4", swizzle=True)
    assert len(met) == 2 * len(keys.buckets(case["x"].device)) + 2


def test_a_candidate_that_writes_nothing_is_rejected(monkeypatch):
    def unless_idle(stage):
        return lambda record, schedule: None if schedule == "idle" else stage(record)

    plan, up, down, _ = torch_stages.STAGES
    offered = torch_stages.Stages(plan, unless_idle(up), unless_idle(down), lambda record: ["plain", "idle"])
    monkeypatch.setitem(vars(backends.load("cpu")), "stages", lambda device: offered)
    case = experts_case(CPU)
    with pytest.warns(RuntimeWarning, match="skipped 'idle'") as caught, autotune():
        assert_right(CPU, case, in_stages(case))
    assert len(caught) == 2
