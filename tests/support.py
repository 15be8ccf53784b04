"""Seeded cases, their exact results, and the measure of error.

A case is a dict: the arguments of `fused_moe` if it has a router, else those of `fused_experts`. Most tests keep the
default sizes, since a GPU compiles kernels for each new shape.
"""

from typing import NamedTuple

import torch

import moefuse
from moefuse import Activation, LoRA, QuantizedWeight, Routing, formats, reference
from moefuse.activations import as_activation
from moefuse.formats.blocks import BlockFormat
from moefuse.problem import Problem

GPT_OSS = Activation("swiglu", limit=1.5, alpha=1.702, up_offset=1.0)  # with a limit that these cases reach
# Some of GGUF's formats need sizes of 256, so formats/test_gguf_formats.py runs them all through the layer.
GGUF_FORMATS = tuple(name for name, spec in formats.base.FORMATS.items() if isinstance(spec, BlockFormat))
FORMATS = tuple(name for name in formats.base.FORMATS if name not in GGUF_FORMATS)
LORA_SCALE = 1.5
TOP_2 = Routing(2, renormalize=True)
TINY_CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    @property
    def many(self):
        """Enough tokens for the schedule of large batches, as far as the target's speed allows."""
        return 300 if self.device == "cuda" else 19 if self.interpreted else 70


CPU = Target("cpu", "cpu")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def experts_case(
    target,
    tokens=4,
    *,
    hidden=128,
    width=128,
    experts=4,
    top_k=2,
    dtype=torch.bfloat16,
    bias=False,
    transposed=False,
    seed=0,
    **keywords,
):
    """Outputs are near 1. The experts depend on the seed, but not on the number of tokens."""
    activation = as_activation(keywords.get("activation", "swiglu"))
    preact = width * (2 if activation.gated else 1)
    case = {
        "x": normal(tokens, hidden, seed=seed),
        "gate_up": _matrix((experts, preact, hidden), transposed, seed + 1),
        "down": _matrix((experts, hidden, width), transposed, seed + 2),
    }
    if bias:
        case["gate_up_bias"] = normal(experts, preact, seed=seed + 3) / 2
        case["down_bias"] = normal(experts, hidden, seed=seed + 4) / 2
    if activation.limit is not None:
        # The slope jumps at the limit. On this grid the first GEMM is exact, so no rounding crosses the jump.
        case["x"].round_()
        for name in {"gate_up", "gate_up_bias"} & set(case):
            case[name].mul_(32).round_().div_(32)
    case = {name: tensor.to(target.device, dtype) for name, tensor in case.items()}
    scores, ids = normal(tokens, experts, seed=seed + 5).to(target.device).topk(top_k)
    return {**case, "weights": scores.sigmoid(), "ids": ids.int(), **keywords}


def layer_case(
    target,
    tokens=4,
    *,
    routing=TOP_2,
    shared_width=0,
    shared_gate=False,
    router_bias=False,
    selection_bias=False,
    router_dtype=None,
    seed=0,
    **keywords,
):
    case = experts_case(target, tokens, top_k=routing.top_k, seed=seed, **keywords)
    del case["weights"], case["ids"]
    (experts, hidden, width), x = case["down"].shape, case["x"]
    case["router"] = _matrix((experts, hidden), False, seed + 6).to(x.device, router_dtype or x.dtype)
    if shared_width:
        preact, transposed = case["gate_up"].shape[1] // width * shared_width, keywords.get("transposed", False)
        case["shared_gate_up"] = _matrix((preact, hidden), transposed, seed + 7).to(x)
        case["shared_down"] = _matrix((hidden, shared_width), transposed, seed + 8).to(x)
    if shared_gate:
        case["shared_gate"] = _matrix((hidden,), False, seed + 9).to(x)
    if router_bias:
        case["router_bias"] = (normal(experts, seed=seed + 10) / 2).to(x)
    if selection_bias:
        case["selection_bias"] = (normal(experts, seed=seed + 11) / 8).to(x.device)
    return {**case, "routing": routing}


def _matrix(shape, transposed, seed):
    weight = normal(*shape, seed=seed) * shape[-1] ** -0.5
    return weight.mT.contiguous().mT if transposed else weight


def quantized(case, format=None, **by_name):
    """With every expert matrix in `format`, but for those that are given a format of their own, or None."""
    chosen = {**dict.fromkeys(("gate_up", "down", "shared_gate_up", "shared_down"), format), **by_name}
    return {name: moefuse.quantize(v, chosen[name]) if chosen.get(name) else v for name, v in case.items()}


def random_blocks(format, *shape, seed=0):
    """Make a weight in one of GGUF's formats, whose codes and groups' scales take all values. Outputs are near 1."""
    spec, generator = formats.base.FORMATS[format], torch.Generator().manual_seed(seed)
    fitted = moefuse.quantize(_matrix(shape, False, seed), format).data.view(-1, spec.block_bytes)
    kept = torch.tensor([field.count == 1 for field in spec.layout for _ in range(field.bytes)])
    noise = torch.randint(256, fitted.shape, generator=generator, dtype=torch.uint8)
    return QuantizedWeight(format, torch.where(kept, fitted, noise).view(*shape[:-1], -1))


def adapted(case, dtype=None, **ranks):
    """With an adapter of each named stack, whose factors are `gate_up_a` and so on. Its term is not faint."""
    case, x = dict(case), case["x"]
    for seed, (name, rank) in enumerate(ranks.items()):
        experts, rows, columns = case[name].shape
        a, b = _matrix((experts, rank, columns), False, 20 + seed), _matrix((experts, rows, rank), False, 30 + seed) / 2
        b = b.permute(1, 2, 0).contiguous().permute(2, 0, 1)  # as PEFT stores it
        case[f"{name}_a"], case[f"{name}_b"] = (factor.to(x.device, dtype or x.dtype) for factor in (a, b))
    return case


def _with_loras(case):
    for name in ("gate_up", "down"):
        if f"{name}_a" in case:
            case[f"{name}_lora"] = LoRA(case.pop(f"{name}_a"), case.pop(f"{name}_b"), LORA_SCALE)
    return case


def run(case, **changes):
    return (moefuse.fused_moe if "router" in case else moefuse.fused_experts)(**_with_loras({**case, **changes}))


def module_of(case):
    return moefuse.MoE.from_weights(**{name: value for name, value in case.items() if name != "x"})


def for_tokens(case, rows):
    return {name: value[rows] if name in ("x", "weights", "ids") else value for name, value in case.items()}


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def widened(case):
    """On the CPU, in float64."""
    packed = {name: value for name, value in case.items() if isinstance(value, QuantizedWeight)}
    case = {**case, **{name: weight.dequantize(torch.float64) for name, weight in packed.items()}}
    on_cpu = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in case.items()}
    return {name: value.double() if is_float(value) else value for name, value in on_cpu.items()}


def exact(case, *, return_routing=False, **changes):
    """The specification in float64, differentiable by autograd."""
    fields = widened({**case, **changes})
    for name in ("gate_up", "down"):
        if f"{name}_a" in fields:
            fields[name] = fields[name] + LORA_SCALE * fields.pop(f"{name}_b") @ fields.pop(f"{name}_a")
    fields["activation"] = as_activation(fields.get("activation", "swiglu"))
    if "router" in fields:
        fields["replayed_ids"] = fields.pop("ids", None)
    y, routed = reference.layer(Problem(**fields))
    return (y, routed) if return_routing else y


def trainable(case, names=None):
    """The case with fresh leaves, and those by name."""
    names = names or [name for name, value in case.items() if is_float(value) and name != "selection_bias"]
    leaves = {name: case[name].detach().requires_grad_() for name in names}
    return {**case, **leaves}, leaves


def gradients(function, case, grad_y=None, names=None):
    """Of `function(case)`, by argument. The default `grad_y` has the same values in every dtype."""
    case, leaves = trainable(case, names)
    y = function(case)
    grad_y = normal(*y.shape, seed=99).bfloat16() if grad_y is None else grad_y
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad_y.to(y)), strict=True))


def allowance(dtype, target=CPU):
    """The relative error of a few roundings to 16 bits, or of float32 sums. The interpreter truncates to bfloat16."""
    roundings = 16 if dtype == torch.float32 else 2 if target.interpreted and dtype == torch.bfloat16 else 1
    return roundings * torch.finfo(dtype).eps


def assert_close(actual, expected, allowed, name="the result"):
    """Overall, and for each row at twice that: one bad row hides in a whole tensor's norm."""
    assert actual.shape == expected.shape, name
    if not actual.numel():
        return
    actual, expected = (torch.atleast_2d(t.detach().cpu().double()).flatten(0, -2) for t in (actual, expected))
    assert actual.isfinite().all(), f"{name} is not finite"
    errors, norms = (actual - expected).norm(dim=1), expected.norm(dim=1)
    assert errors.norm() <= allowed * norms.norm(), f"{name} is off by {errors.norm() / norms.norm():.2e} overall"
    typical = norms.norm() / norms.count_nonzero().clamp(min=1).sqrt()
    scales = norms.clamp(min=typical)  # a row that cancels to nearly zero keeps the error of its terms
    bad = (errors > 2 * allowed * scales).nonzero().flatten()
    assert not len(bad), f"{name} is off by up to {(errors / scales).max():.2e} in rows {bad[:8].tolist()}"


def assert_right(target, case, y=None):
    """`y`, by default the case's result, is as exact as x's dtype allows."""
    y = run(case) if y is None else y
    assert (y.dtype, y.device) == (case["x"].dtype, case["x"].device)
    assert_close(y, exact(case), allowance(y.dtype, target))


def assert_right_gradients(target, case, actual=None, expected=None):
    """A backward pass has twice the roundings of a forward one."""
    actual = gradients(run, case) if actual is None else actual
    expected = gradients(exact, widened(case)) if expected is None else expected
    for name, grad in actual.items():
        assert grad.dtype == case[name].dtype
        assert_close(grad, expected[name], 2 * allowance(case["x"].dtype, target), f"the gradient of {name}")


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    differing = (actual.detach().view(as_integers) != expected.detach().view(as_integers)).nonzero()
    assert not len(differing), f"{len(differing)} elements differ, from {differing[0].tolist()}"


def poison(device):
    """Leave NaN in freed blocks of many sizes, for the next allocations to find."""
    blocks = [torch.full((2**power,), -1, dtype=torch.int8, device=device) for power in range(9, 23) for _ in range(4)]
    blocks.clear()
