"""An architecture that moefuse has never seen is fused if a probe shows the same maths, and never otherwise."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from architectures import PARTS
from tiny_models import (
    EXPERTS,
    EXPERTS_ONLY,
    HIDDEN,
    NO_SHARED,
    WHOLE,
    assert_match,
    fused_calls,
    randomize,
    results,
    tiny_config,
    tiny_model,
    transformers,
)
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import moefuse
from moefuse.integrations.transformers import blocks, gates

WIDTH = 32


@use_experts_implementation
class Experts(nn.Module):
    def __init__(self, config, twist):
        super().__init__()
        self.num_experts, self.limit, self.twist, self.act_fn = EXPERTS, 7.0, twist, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.empty(EXPERTS, 2 * WIDTH, HIDDEN))
        self.down_proj = nn.Parameter(torch.empty(EXPERTS, HIDDEN, WIDTH))

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        if self.twist == "new gate":
            return F.softsign(gate) * up
        return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)

    def forward(self, x, ids, weights):
        hidden = self._apply_gate(torch.einsum("th,tknh->tkn", x, self.gate_up_proj[ids]))
        outputs = torch.einsum("tki,tkhi->tkh", hidden, self.down_proj[ids])
        return ((outputs.clamp(-30, 30) if self.twist == "undeclared step" else outputs) * weights[..., None]).sum(1)


class Router(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.top_k, self.routed_scale, self.twist = 3, 2.5, twist
        self.weight = nn.Parameter(torch.empty(EXPERTS, HIDDEN))
        self.balance = nn.Buffer(torch.zeros(EXPERTS))
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        logits = F.linear(x, self.weight)
        scores = (30 * (logits / 30).tanh() if self.twist == "soft cap" else logits).sigmoid()
        ids = (scores + self.balance).topk(self.top_k).indices
        weights = (scores + self.balance if self.twist == "bias in the weights" else scores).gather(1, ids)
        total = weights.sum(-1, keepdim=True)
        if self.twist == "statistics" and self.training:
            self.calls += 1
        return logits, self.routed_scale * weights / (total.detach() if self.twist == "detached" else total), ids


class Shared(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit
        self.gate_proj, self.up_proj = (nn.Linear(HIDDEN, WIDTH, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(WIDTH, HIDDEN, bias=False)

    def forward(self, x):
        gate, up = self.gate_proj(x).clamp(max=self.limit), self.up_proj(x).clamp(-self.limit, self.limit)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, twist=""):
        super().__init__()
        self.twist, self.router = twist, Router(twist)
        self.experts = Experts(tiny_config("mixtral", experts_implementation="eager"), twist)
        self.shared_mlp = Shared(50.0 if twist == "another limit" else 7.0)
        torch.manual_seed(0)
        randomize(self)
        self.experts.limit = 7.0

    def forward(self, x):
        rows = x.flatten(0, 1)
        _, weights, ids = self.router(rows)
        y = self.experts(rows, ids, weights).view_as(x) + self.shared_mlp(x)
        return F.dropout(y, 0.1, self.training) if self.twist == "dropout" else y


def block_results(block):
    torch.manual_seed(1)
    x = (4 * torch.randn(2, 7, HIDDEN)).requires_grad_()
    y = block(x)
    return dict(enumerate((y, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()]))))


@pytest.mark.parametrize(
    ("twist", "parts", "reason"),
    [
        ("", WHOLE, "a new architecture, matched on a probe"),
        ("another limit", NO_SHARED, "not a plain MLP with the routed experts' activation"),
        ("new gate", NO_SHARED, "the model's own runs between two grouped GEMMs"),
        ("soft cap", EXPERTS_ONLY, "no routing of moefuse's gave its results"),
        ("bias in the weights", EXPERTS_ONLY, "no routing of moefuse's gave its results"),
        ("detached", EXPERTS_ONLY, "no routing of moefuse's gave its results"),
        ("statistics", EXPERTS_ONLY, "it keeps state"),
        ("dropout", EXPERTS_ONLY, "something else in training"),
        ("undeclared step", (), "Experts computed something else on a probe"),
    ],
)
def test_what_the_live_weights_hide_is_found(twist, parts, reason):
    stock, block = Block(twist), Block(twist)
    state, before = torch.get_rng_state(), copy.deepcopy(block.state_dict())
    with torch.inference_mode():
        report = moefuse.enable(block)
    assert report.layers[0].fused == parts and reason in str(report)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)
    for each in (stock, block):
        each.router.balance.copy_(torch.linspace(0, 0.5, EXPERTS))
    with fused_calls() as calls:
        assert_match(block_results(block), block_results(stock))
    assert calls == ([parts] if parts and twist != "new gate" else [])


def test_a_changed_setting_counts_at_once_and_is_probed_again():
    stock, block = Block(), Block()
    moefuse.enable(block)
    stock.router.top_k = block.router.top_k = 2
    for parts in (EXPERTS_ONLY, WHOLE):
        with fused_calls() as calls:
            assert_match(block_results(block), block_results(stock))
        assert calls == [parts]
        moefuse.enable(block)


def test_a_probed_block_is_copied_compiled_quantized_and_disabled():
    block, expected = Block(), block_results(Block())
    moefuse.enable(block)
    torch.compiler.reset()
    for other in (pickle.loads(pickle.dumps(block)), torch.compile(block, fullgraph=True, backend="aot_eager")):
        with fused_calls() as calls:
            assert_match(block_results(other), expected)
        assert calls == [WHOLE]
    moefuse.enable(block.bfloat16(), quantize="int8")
    assert moefuse.enable(block).layers[0].fused == WHOLE
    moefuse.disable(block)
    assert type(block) is Block and not [
        name for module in block.modules() for name in vars(module) if "moefuse" in name
    ]


def test_the_probe_runs_no_hook():
    block, seen = Block(), []
    for module in block.modules():
        module.register_forward_pre_hook(lambda module, args: seen.append(module))
    moefuse.enable(block)
    assert not seen


# Their blocks have more than a router, experts and a shared expert, or take or return more than the hidden states.
UNUSUAL = """axk1 cohere2_moe dbrx deepseek_v4 ernie4_5_vl_moe_text gpt_oss inkling_text llama4_text longcat_flash
    muse_spark_text nemotron_h openai_privacy_filter"""


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in ("deepseek_v3", "qwen2_moe") else pytest.mark.slow)
        for name, parts in PARTS.items()
        if "router" in parts and name in transformers.CONFIG_MAPPING
    ],
)
def test_each_known_architecture_as_if_it_were_new(model_type, monkeypatch):
    model = tiny_model(model_type)
    expected = results(model)
    for key in [*blocks.BLOCKS]:
        monkeypatch.delitem(blocks.BLOCKS, key)
    for key in gates.GATES.keys() - {gates.INTERLEAVED, "_default_apply_gate"}:
        monkeypatch.setitem(gates.GATES, f"another model's {key}", gates.GATES[key])
        monkeypatch.delitem(gates.GATES, key)
    report = moefuse.enable(model)
    assert_match(results(model), expected)
    if model_type not in UNUSUAL.split() and report.layers[0].fused:
        assert {(layer.fused, layer.probed) for layer in report.layers} == {(PARTS[model_type], True)}, report
        assert "grouped GEMMs" not in str(report)
