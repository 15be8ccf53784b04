"""`fused_experts` on every backend."""

import math

import pytest
import torch
from support import GPT_OSS, assert_right, assert_same_bits, exact, experts_case, for_tokens, poison, run

from moefuse import Activation
from moefuse.activations import ACTIVATIONS, as_activation

# Each activation once, paired with the other features so that a GPU compiles few kernels.
VARIANTS = {
    "gpt-oss": {"activation": GPT_OSS, "interleaved": True, "bias": True, "transposed": True},
    "geglu-on-input-bias": {"activation": "geglu", "weight_on_input": True, "bias": True},
    "geglu_tanh-interleaved": {"activation": "geglu_tanh", "interleaved": True, "hidden": 136, "width": 72},
    "reglu-transposed": {"activation": "reglu", "transposed": True, "hidden": 72, "width": 200},
    "relu2-float16": {"activation": "relu2", "dtype": torch.float16},
    "gelu-bias-top1": {"activation": "gelu", "bias": True, "top_k": 1},
    "relu-transposed": {"activation": "relu", "transposed": True, "experts": 5, "top_k": 3},
    "silu-limit": {"activation": Activation("silu", limit=1.0, alpha=0.5)},
    "float32-ragged": {"dtype": torch.float32, "hidden": 47, "width": 33},
}
_PAIRED = {as_activation(variant.get("activation", "swiglu")).name for variant in VARIANTS.values()}
VARIANTS |= {name: {"activation": name} for name in ACTIVATIONS if name not in _PAIRED}


@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sample("many", "gpt-oss")
@pytest.mark.declines("x is float32")
def test_variant(target, variant, many):
    case = experts_case(target, target.many if many else 3, **VARIANTS[variant])
    poison(target.device)
    assert_right(target, case)


@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 100, 300, 1025], ids="{}-tokens".format)
@pytest.mark.sample("-1-tokens")
def test_token_count(target, tokens):
    if target.interpreted and tokens > 100:
        pytest.skip("too slow under Triton's interpreter")
    assert_right(target, experts_case(target, tokens))


@pytest.mark.sample
def test_no_tokens(target):
    y = run(experts_case(target, 0))
    assert (y.shape, y.dtype) == ((0, 128), torch.bfloat16)
    assert_right(target, experts_case(target))


def test_one_expert_takes_every_token(target):
    case = experts_case(target, 130 if target.interpreted else 1025, experts=64, top_k=1, hidden=64, width=32)
    case["ids"].fill_(63)
    assert_right(target, case)


@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.sample("int64")
def test_repeated_and_fake_ids(target, dtype, many):
    case = experts_case(target, target.many if many else 4)
    far = 2**32 + 1 if dtype == torch.int64 else 2**31 - 1  # cut to 32 bits, the first would be expert 1
    case["ids"] = case["ids"].to(dtype)
    case["ids"][:4] = torch.tensor([[3, 3], [-1, 2], [4, far], [0, -far]])
    case["weights"][1, 0], case["weights"][2], case["weights"][3, 1] = math.nan, math.inf, -math.inf
    poison(target.device)
    y = run(case)
    assert_right(target, case, y)
    assert not y[2].any()


def test_no_slot_has_an_expert(target):
    for tokens in (1, target.many):
        case = experts_case(target, tokens, **VARIANTS["gpt-oss"])
        poison(target.device)
        assert not run(case, ids=torch.full_like(case["ids"], -1)).any()


@pytest.mark.parametrize("fake", [-1, 4])
@pytest.mark.sample
def test_expert_map(target, fake):
    whole = experts_case(target, 2)
    whole["ids"] = torch.tensor([[2, fake], [fake, fake]], dtype=torch.int32, device=target.device)
    expert_map = torch.tensor([fake, fake, 0, 1], dtype=torch.int32, device=target.device)
    moved = {name: whole[name].roll(2, 0) for name in ("gate_up", "down")}
    poison(target.device)
    y = run(whole, **moved, expert_map=expert_map)
    assert_right(target, whole, y)
    assert not y[1].any()


def test_expert_map_longer_than_the_stack(target):
    case = experts_case(target, target.many)
    case["ids"] = torch.arange(2 * target.many, device=target.device).view(-1, 2) % 11 - 1
    case["expert_map"] = torch.tensor([3, -1, 0, 4, 2, -7, 1, 0, 2**32], device=target.device)
    assert_right(target, case)


def test_weights_in_16_bits(target):
    case = experts_case(target)
    assert_right(target, {**case, "weights": case["weights"].bfloat16()})


def test_limit_clamps_both_halves(target):
    case = experts_case(target, 1, activation=Activation("swiglu", limit=10.0), dtype=torch.float16)
    case["x"].fill_(1)
    case["gate_up"].fill_(20 / 128)
    case["down"].copy_(torch.eye(128))
    case["weights"].fill_(0.5)
    assert exact(case)[0].tolist() == pytest.approx([99.995] * 128, abs=1e-3)
    assert_right(target, case)


@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("layout", ["columns", "offset", "alternate", "transposed"])
@pytest.mark.sample("alternate-few")
def test_strided_inputs_give_the_bits_of_contiguous_ones(target, layout, many):
    def relaid(tensor):
        if layout == "transposed":
            return tensor.T.contiguous().T
        width = tensor.shape[1]
        columns = {"columns": slice(width), "offset": slice(1, width + 1), "alternate": slice(0, 2 * width, 2)}
        return tensor.new_full((len(tensor), 2 * width + 3), 3)[:, columns[layout]].copy_(tensor)

    case = experts_case(target, target.many if many else 4)
    assert_same_bits(run(case, **{name: relaid(case[name]) for name in ("x", "weights", "ids")}), run(case))


def test_broadcast_inputs(target):
    case = experts_case(target, 1)
    assert_right(target, {**case, **{name: case[name].expand(4, -1) for name in ("x", "weights", "ids")}})


@pytest.mark.parametrize("offset", [8, 1], ids=["aligned", "misaligned"])
@pytest.mark.declines("16-byte-aligned rows")
def test_weights_inside_larger_tensors(target, offset):
    case = experts_case(target)
    for name in ("gate_up", "down"):
        experts, rows, columns = case[name].shape
        larger = case[name].new_full((2 * experts, rows + 8, columns + 16), math.nan)
        case[name] = larger[::2, :rows, offset : offset + columns].copy_(case[name])
    assert_right(target, case)


@pytest.mark.parametrize("kind", ["fresh", "misaligned", "strided", "x"])
def test_out(target, kind):
    case = experts_case(target)
    expected, spare = run(case), case["x"].new_full((1025,), math.nan)
    views = {"fresh": spare[:512], "misaligned": spare[1:513], "strided": spare[:1024:2]}
    out = case["x"] if kind == "x" else views[kind].view(4, 128)
    assert run(case, out=out) is out
    assert_same_bits(out, expected)
    assert spare.isnan().sum() == (1025 if kind == "x" else 513)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_token_stays_in_its_row(target, bad):
    for tokens in (8, target.many):
        case = experts_case(target, tokens)
        expected, good = run(case), [row for row in range(tokens) if row not in (5, 6, 7)]
        case["x"][5:7], case["weights"][7] = bad, bad
        y = run(case)
        assert_same_bits(y[good], expected[good])
        assert not y[5:8].isfinite().any()


def test_an_unchosen_expert_is_not_read(target):
    case = experts_case(target, target.many)
    case["ids"][case["ids"] == 1] = 2
    case["gate_up"][1], case["down"][1] = math.nan, math.nan
    assert_right(target, case)
    assert_right(target, for_tokens(case, slice(1)))
