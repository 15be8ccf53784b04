"""A layer of each recent model in its published format, against a plain SwiGLU layer with the same bytes and FLOPs.

python benchmarks/new_models.py [NAME ...]

The plain layer has a bfloat16 router, and the same hidden size and routed experts as seen from the routed GEMMs. Its
shared expert is as much wider as it takes to hold the model's latent projections and the rest of its router too.
"""

import sys
from typing import Any, NamedTuple

import torch
from gpu_layers import batches, compare, report, stack, weights
from torch import nn

from moefuse import Activation, MoE, Routing


class Model(NamedTuple):
    format: str
    hidden: int
    width: int
    experts: int
    shared: int
    routing: Routing
    activation: Activation = Activation("swiglu")
    latent: int = 0
    latent_norm: bool = False


def sigmoid(top_k: int, scale: float = 1.0) -> Routing:
    return Routing(top_k, scoring="sigmoid", renormalize=True, scale=scale)


SITU, RELU2 = Activation("swiglu", gate_softcap=4.0, up_softcap=25.0), Activation("relu2")
V4_ROUTING = Routing(6, scoring="sqrt_softplus", renormalize=True, scale=1.5)
MODELS = {
    "kimi-k3": Model("mxfp4", 7168, 3072, 448, 6144, sigmoid(16), SITU, 3584, True),  # It has half of the 896 experts.
    "deepseek-v4-flash": Model("mxfp4", 4096, 2048, 256, 2048, V4_ROUTING, Activation("swiglu", limit=10.0)),
    "step-3.7": Model("fp8", 4096, 1280, 288, 1280, sigmoid(8, 3.0), Activation("swiglu", limit=7.0, limit_after=True)),
    "minimax-m2": Model("fp8", 3072, 1536, 256, 0, sigmoid(8)),
    "nemotron-3-nano": Model("nvfp4", 2688, 1856, 128, 3712, sigmoid(6, 2.5), RELU2),
    "nemotron-3-super": Model("nvfp4", 4096, 2688, 512, 5376, sigmoid(22, 5.0), RELU2, 1024),
}


def published(m: Model) -> MoE:
    halves, on_gpu = 1 + m.activation.gated, {"device": "cuda", "dtype": torch.bfloat16}
    own: dict[str, Any] = weights("bf16", m.hidden, 8, 1, m.shared, halves)
    own |= weights(m.format, m.latent or m.hidden, m.width, m.experts, 0, halves)
    own |= {"router": stack("bf16", 1, m.experts, m.hidden)[0].float(), "selection_bias": torch.zeros(m.experts).cuda()}
    if m.latent:
        out = nn.Linear(m.latent, m.hidden, False, **on_gpu)
        own["latent_in"] = nn.Linear(m.hidden, m.latent, False, **on_gpu)
        own["latent_out"] = nn.Sequential(nn.RMSNorm(m.latent, **on_gpu), out) if m.latent_norm else out
    return MoE.from_weights(**own, routing=m.routing, activation=m.activation)


def plain(m: Model) -> MoE:
    hidden, matrices = m.latent or m.hidden, 2 + m.activation.gated
    dense = matrices * m.hidden * m.shared + 2 * m.hidden * m.latent + m.experts * (m.hidden - hidden)
    width, shared = round(matrices * m.width / 3 / 32) * 32, round(dense / (3 * hidden) / 32) * 32
    return MoE.from_weights(
        **weights(m.format, hidden, width, m.experts, shared), routing=Routing(m.routing.top_k, renormalize=True)
    )


@torch.no_grad()
def main(name: str) -> None:
    torch.manual_seed(0)
    m = MODELS[name]
    moe, other = published(m), plain(m)
    for tokens in (1, 128, 8192):
        inputs = batches(tokens, m.hidden)
        narrow = {x.data_ptr(): x[:, : m.latent or m.hidden].contiguous() for x in inputs}
        calls = {"plain": lambda x, narrow=narrow: other(narrow[x.data_ptr()]), "published": moe}
        report(f"{name}, {tokens} tokens, on {moe.explain(tokens).backend}", compare(calls, inputs))


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for name in sys.argv[1:] or MODELS:
        main(name)
        torch.cuda.empty_cache()
