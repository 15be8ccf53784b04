"""Layers whose every size is ragged and spans several tiles.

`python ragged_layers.py BACKEND NAME` checks one, and with the name `training` the gradients of an adapted one.
"""

import sys

import torch
from support import GPT_OSS, Target, adapted, assert_right, assert_right_gradients, experts_case, layer_case

import moefuse

SIZES = {"hidden": 520, "width": 328, "experts": 12}
GROUPED = moefuse.Routing(3, scoring="sigmoid", groups=4, top_groups=2, renormalize=True, scale=2.5)
LAYERS = {
    "grouped": {"routing": GROUPED, "selection_bias": True, "shared_width": 200, "shared_gate": True},
    "gpt-oss": {"activation": GPT_OSS, "interleaved": True, "transposed": True, "bias": True, "router_bias": True},
    "ungated": {"activation": "relu2", "dtype": torch.float16, "shared_width": 264, "weight_on_input": True},
    "given": {"top_k": 3, "bias": True, "interleaved": True},
}
TOKENS = (1, 13, 150, 2900)  # one for each of the Hopper schedules


def ragged_case(target, name, tokens):
    if name != "given":
        return layer_case(target, tokens, **SIZES, **LAYERS[name])
    case = experts_case(target, tokens, **SIZES, **LAYERS[name])
    ids = torch.randint(-2, 16, (tokens, 3), generator=torch.Generator().manual_seed(tokens))
    ids[:, :2] = 5  # a repeated id, and an expert with more rows than one group of tiles takes
    return {**case, "ids": ids.to(target.device), "expert_map": torch.arange(13, -1, -1, device=target.device)}


if __name__ == "__main__":
    backend, name = sys.argv[1:]
    moefuse.set_options(backend=backend)
    target = Target(backend, "cuda")
    if name == "training":
        for tokens in (1, 900):
            assert_right_gradients(target, adapted(ragged_case(target, "grouped", tokens), gate_up=16, down=24))
    else:
        for tokens in TOKENS:
            assert_right(target, ragged_case(target, name, tokens))
