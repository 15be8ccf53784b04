"""`moefuse.stages` on every backend. A GPU compiles for each format, so the tests share a few shapes."""

import pytest
import torch
from support import (
    CPU,
    FORMATS,
    GPT_OSS,
    allowance,
    assert_close,
    assert_right,
    assert_same_bits,
    exact,
    experts_case,
    for_tokens,
    poison,
    quantized,
    widened,
)

import moefuse
from moefuse import Activation, QuantizedWeight, stages

RAGGED = {"hidden": 160, "width": 96}
WIDE = {"width": 256, "experts": 2}  # two partitions of swizzled scales interleave from 256 rows on


def first(case, plan, **keywords):
    own = {name: case[name] for name in ("activation", "interleaved", "gate_up_bias") if name in case}
    weights = case["weights"] if case.get("weight_on_input") else None
    return stages.gather_gemm_activation(case["x"], case["gate_up"], plan, weights=weights, **own, **keywords)


def second(case, plan, h, **keywords):
    weights = None if case.get("weight_on_input") else case["weights"]
    return stages.gemm_finalize(h, case["down"], plan, weights, down_bias=case.get("down_bias"), **keywords)


def plan_of(case):
    return stages.plan(case["ids"], case["down"].shape[0], expert_map=case.get("expert_map"))


def in_stages(case):
    plan = plan_of(case)
    return second(case, plan, first(case, plan))


def exact_h(case):
    """`[T·k, I]`, by slot."""
    wide = widened(case)
    return Activation("swiglu")(torch.einsum("tjnk,tk->tjn", wide["gate_up"][wide["ids"]], wide["x"])).flatten(0, 1)


def unswizzled(scale, rows):
    tiles = scale.view(torch.uint8).view(rows // 128, -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, -1).view(scale.dtype)


def by_slot(tensor, plan):
    """As bytes, on the CPU."""
    return tensor.view(torch.uint8).view(plan.rows, -1).cpu()[plan.row_of.flatten().cpu()]


def decoded(h, plan, global_scale=1.0):
    data, scale = (by_slot(part, plan).view(part.dtype) for part in h)
    if data.dtype == torch.uint8:
        return QuantizedWeight("nvfp4", data, scale, torch.tensor(global_scale)).dequantize(torch.float64)
    return QuantizedWeight("fp8", data, scale, group_size=128).dequantize(torch.float64)


def filled(like):
    """With bytes of 255, which are NaN in every float type."""
    return torch.full_like(like.view(torch.uint8), 255).view(like.dtype)


@pytest.mark.sample("5", "150")
@pytest.mark.parametrize("tokens", [0, 5, 150, 700])
def test_a_plan_gives_each_slot_a_row_among_its_experts(target, tokens):
    ids = torch.randint(-1, 8, (tokens, 2), generator=torch.Generator().manual_seed(0))
    expert_map = torch.tensor([3, -1, 0, 4, 1, 1])
    plan = stages.plan(ids.to(target.device), 4, expert_map=expert_map.to(target.device))
    local = torch.tensor([3, -1, 0, -1, 1, 1, -1, -1, -1])[ids]
    expected, start = torch.full_like(ids, -1), 0
    for expert in range(4):
        count = int((local == expert).sum())
        expected[local == expert] = torch.arange(start, start + count)
        start += count + -count % 128
    assert plan.row_of.dtype == torch.int32 and torch.equal(plan.row_of.cpu().long(), expected)
    assert plan.rows % 128 == 0 and plan.rows >= start
    assert plan.rows == stages.plan(torch.zeros_like(ids, device=target.device), 4).rows


@pytest.mark.sample("None", "nvfp4")
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_the_stages_make_the_layer(target, format):
    case = quantized(experts_case(target, **RAGGED), format)
    case["ids"][0], case["weights"][0, 1] = torch.tensor([3, -1]), torch.nan
    poison(target.device)
    assert_right(target, case, in_stages(case))
    assert in_stages(for_tokens(case, slice(0))).shape == (0, 160)


@pytest.mark.sample("True")
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_every_option_on_strided_tensors(target, weight_on_input):
    options = {"activation": GPT_OSS, "interleaved": True, "bias": True, "transposed": True}
    case = experts_case(target, 9, hidden=47, width=47, weight_on_input=weight_on_input, **options)
    case["expert_map"] = torch.tensor([2, -1, 0, 1], device=target.device)
    strided = {name: torch.stack([case[name]] * 2, -1)[..., 0] for name in ("x", "ids", "weights", "down_bias")}
    assert_right(target, case, in_stages({**case, **strided}))


def test_one_expert_takes_every_token(target):
    case = experts_case(target, 300)
    case["ids"].fill_(3)
    assert_right(target, case, in_stages(case))


@pytest.mark.sample("fp8", "0.01")
@pytest.mark.parametrize(("format", "global_scale"), [("fp8", None), ("nvfp4", None), ("nvfp4", 0.01)])
def test_h_is_requantized_and_multiplied_as_it_stands(target, format, global_scale):
    case = quantized(experts_case(target, **WIDE), format)
    case["x"][1] = 0
    scaled = {} if global_scale is None else {"global_scale": torch.tensor(global_scale, device=target.device)}
    plan = plan_of(case)
    h = first(case, plan, out_format=format, **scaled)
    values, wanted = decoded(h, plan, global_scale or 1.0), exact_h(case)
    # Half the widest step: of e4m3 at 448, or of e2m1 at 6 under a scale that rounded up. Weights round to x's dtype.
    group, half_step = (128, 1 / 28) if format == "fp8" else (16, 1 / 6 * 17 / 16)
    largest = wanted.abs().unflatten(1, (-1, group)).amax(2).repeat_interleave(group, 1)
    assert ((values - wanted).abs() <= (half_step + 2 * allowance(torch.bfloat16, target)) * largest).all()

    wide = widened(case)
    expected = torch.einsum("tj,tjnk,tjk->tn", wide["weights"], wide["down"][wide["ids"]], values.view(4, 2, -1))
    assert_close(second(case, plan, h, **scaled), expected, allowance(torch.bfloat16, target))


@pytest.mark.sample
def test_partitions_share_one_swizzled_buffer(target):
    case = quantized(experts_case(target, 200 if target.device == "cuda" else 6, **WIDE), "nvfp4")
    plan = plan_of(case)
    assert plan.row_of.max() >= 128 and plan.rows >= 256
    with moefuse.options(batch_invariant=True):
        data, scale = first(case, plan, out_format="nvfp4")
        assert (data.shape, scale.shape) == ((plan.rows, 128), (plan.rows * 16,))
        out, out_scale = filled(data), filled(scale)
        for share in (1, 0):
            h = first(case, plan, out_format="nvfp4", swizzle=True, out=out, out_scale=out_scale, partition=(share, 2))
            assert h[0] is out and h[1] is out_scale
            for actual, whole in ((out, data), (unswizzled(out_scale, plan.rows), scale)):
                expected = by_slot(whole, plan)
                expected[:, : share * expected.shape[1] // 2] = 255
                assert torch.equal(by_slot(actual, plan), expected)
        assert_same_bits(second(case, plan, h, swizzle=True), second(case, plan, (data, scale)))


def test_the_swizzle_has_the_published_offsets():
    offsets = unswizzled(torch.arange(2048).remainder(251).byte(), 256)
    for (row, column), offset in {(0, 1): 1, (1, 0): 16, (32, 0): 4, (0, 4): 512, (33, 5): 533, (129, 5): 1553}.items():
        assert offsets[row, column] == offset % 251


@pytest.mark.sample("3")
@pytest.mark.parametrize("edges", [(0, 64, 128), (0, 32, 80, 128)], ids=["2 even", "3 uneven"])
def test_a_partition_takes_only_its_share_of_weights_and_outputs(target, edges):
    case, shares = experts_case(target), len(edges) - 1
    plan = plan_of(case)
    with moefuse.options(batch_invariant=True):
        h = first(case, plan)
        y = second(case, plan, h)
        for share in range(shares):
            others = torch.ones(128, dtype=torch.bool, device=target.device)
            others[edges[share] : edges[share + 1]] = False
            own = {**case, "gate_up": case["gate_up"].masked_fill(others.repeat(2)[:, None], torch.nan)}
            own["down"] = case["down"].masked_fill(others[:, None], torch.nan)
            part = first(own, plan, out=torch.full_like(h, 7), partition=(share, shares))
            assert_same_bits(part[plan.row_of], h.masked_fill(others, 7)[plan.row_of])
            part = second(own, plan, h, out=torch.full_like(y, 7), partition=(share, shares))
            assert_same_bits(part, y.masked_fill(others, 7))


def test_a_plan_serves_any_backend_and_outlives_its_ids(target):
    case = experts_case(target, 40)
    with moefuse.options(backend="reference"):
        plan = stages.plan(ids := case["ids"].clone(), 4)
    ids.fill_(-1)
    assert_right(target, case, second(case, plan, first(case, plan)))


def test_the_stages_give_the_bits_of_tritons_layer(gpu_target):
    case = experts_case(gpu_target, 300)
    with moefuse.options(backend="triton"):
        expected = moefuse.fused_experts(**case)
    assert_same_bits(in_stages(case), expected)


def test_a_graph_follows_new_ids_and_weights(gpu_target):
    case, graph = experts_case(gpu_target, 300), torch.cuda.CUDAGraph()
    in_stages(case)
    with torch.cuda.graph(graph):
        y = in_stages(case)
    case["ids"].copy_(3 - case["ids"])
    case["down"].mul_(2)
    graph.replay()
    assert_right(gpu_target, case, y)


def test_buffers_may_be_carved_from_one_workspace():
    case = experts_case(CPU)
    plan = plan_of(case)
    h, y = case["x"].new_empty(plan.rows + 4, 128).split(plan.rows)
    assert second(case, plan, first(case, plan, out=h), out=y) is y
    assert_right(CPU, case, y)


def test_bad_arguments_are_named():
    case = experts_case(CPU)
    plan, narrow = plan_of(case), experts_case(CPU, width=48)
    h, pair = first(case, plan), first(case, plan, out_format="nvfp4")
    for message, call in {
        r"experts is 0": lambda: stages.plan(case["ids"], 0),
        r"ids has dtype torch.float32": lambda: stages.plan(case["weights"], 4),
        r"expert_map is empty": lambda: stages.plan(case["ids"], 4, expert_map=case["ids"][:0, 0]),
        r"plan is a Tensor": lambda: first(case, plan.row_of),
        r"gate_up has shape \[4, 256, 128\]; expected \[5,": lambda: first(case, stages.plan(case["ids"], 5)),
        r"expected an even number of rows": lambda: first({**case, "gate_up": case["gate_up"][:, 1:]}, plan),
        r"x has shape \[3, 128\]; expected \[4, 128\]": lambda: first(for_tokens(case, slice(3)), plan),
        r"x requires a gradient": lambda: first({**case, "x": case["x"].clone().requires_grad_()}, plan),
        r"partition is \(2, 2\)": lambda: first(case, plan, partition=(2, 2)),
        r"out_format is 'int4'": lambda: first(case, plan, out_format="int4"),
        r"swizzle was given": lambda: first(case, plan, swizzle=True),
        r"multiple of 64 for swizzled nvfp4": lambda: first(narrow, plan, out_format="nvfp4", swizzle=True),
        r"out has shape \[511, 128\]; expected \[512, 128\]": lambda: first(case, plan, out=h[1:]),
        r"out has strides": lambda: first(case, plan, out=h.T.contiguous().T),
        r"out_scale was given": lambda: first(case, plan, out_scale=pair[1]),
        r"out_scale has shape \[4095\]": lambda: first(case, plan, out_format="nvfp4", out_scale=pair[1][1:]),
        r"global_scale has shape \[3\]": lambda: first(case, plan, out_format="nvfp4", global_scale=torch.ones(3)),
        r"h has shape \[8, 128\]; expected \[512, 128\]": lambda: second(case, plan, h[:8]),
        r"h has dtype torch.uint8": lambda: second(case, plan, pair[0]),
        r"h's scale has shape \[512, 8\]": lambda: second(case, plan, (pair[0], pair[1].view(512, 8))),
        r"weights has shape \[4, 1\]": lambda: second({**case, "weights": case["weights"][:, :1]}, plan, h),
        r"the output's dtype is torch.float16": lambda: second(case, plan, h, dtype=torch.float16),
        r"out shares memory": lambda: second(case, plan, h, out=h[-4:]),
        r"down is torch.bfloat16; expected fp8": moefuse.options(precision="a8")(lambda: second(case, plan, h)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_the_stages_compile_once_for_every_token_count(format):
    def layer(case):
        plan = plan_of(case)
        h = first(case, plan, out_format=format, swizzle=bool(format))
        y = second(case, plan, h, swizzle=bool(format), partition=(0, 2))
        return second(case, plan, h, swizzle=bool(format), partition=(1, 2), out=y)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for turn, tokens in enumerate((3, 5, 17, 40)):
        case = quantized(experts_case(CPU, tokens, activation=GPT_OSS, bias=True), format)
        with torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"):
            assert_same_bits(compiled(case), layer(case))


@pytest.mark.filterwarnings("error:moefuse.autotune")
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4"])
def test_tuning_keys_ignore_the_callers_buffers(target, format, tmp_path, monkeypatch):
    if target.device == "cuda" and (format != "nvfp4" or target.backend != "triton"):
        pytest.skip("each candidate is a compilation, so one case serves")
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    swizzle = format == "nvfp4"
    with moefuse.autotune() as tuner:
        for tokens in (5, 7, 8):  # one bucket
            case = quantized(experts_case(target, tokens, **WIDE), format)
            plan = plan_of(case)
            h = first(case, plan, out_format=format, swizzle=swizzle, partition=(0, 2))
            out, out_scale = h if format else (h, None)
            first(case, plan, out_format=format, swizzle=swizzle, partition=(1, 2), out=out, out_scale=out_scale)
            y = second(case, plan, h, swizzle=swizzle)
    assert (tuner.tuned, tuner.hits) == (2, 0)
    assert_close(y, exact(case), {None: allowance(y.dtype, target), "fp8": 0.04, "nvfp4": 0.12}[format])
