"""Bad input is refused with its name, what came and what was expected."""

import math
import re

import pytest
import torch
from support import CPU, experts_case, layer_case, run

from moefuse import Activation, Routing, options, route, set_options


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def ids(*shape):
    return zeros(*shape, dtype=torch.int32)


def refusals(*rows):
    return pytest.mark.parametrize(("changes", "kind", "message"), rows, ids=[row[2][:40] for row in rows])


@refusals(
    ({"x": [1.0]}, TypeError, "x is a list; expected a tensor"),
    ({"x": zeros(4, 64)}, ValueError, "x has shape [4, 64]; expected [T, 128]"),
    ({"x": zeros(1, 4, 128)}, ValueError, "x has shape [1, 4, 128]; expected [T, 128]"),
    ({"x": zeros(4, 128).float()}, TypeError, "x has dtype torch.float32; expected torch.bfloat16"),
    ({"x": zeros(4, 128, device="meta")}, ValueError, "x is on meta; expected cpu"),
    ({"x": zeros(4, 128).to_sparse()}, TypeError, "x has layout torch.sparse_coo; expected a dense tensor"),
    ({"down": zeros(4, 128, 128).double()}, TypeError, "down has dtype torch.float64; expected torch.bfloat16 or"),
    ({"down": zeros(4, 128, 0)}, ValueError, "down has shape [4, 128, 0]; expected"),
    ({"down": zeros(8193, 128, 128)}, ValueError, "expected 1 to 8192 experts"),
    ({"gate_up": zeros(4, 128, 256)}, ValueError, "gate_up has shape [4, 128, 256]; expected [4, 256, 128]"),
    ({"activation": "relu"}, ValueError, "gate_up has shape [4, 256, 128]; expected [4, 128, 128]"),
    ({"activation": "swish"}, ValueError, "activation is 'swish'; expected one of swiglu"),
    ({"activation": torch.nn.SiLU()}, TypeError, "activation is a SiLU; expected a name or an Activation"),
    ({"interleaved": "no"}, TypeError, "interleaved is 'no'; expected True or False"),
    ({"weight_on_input": None}, TypeError, "weight_on_input is None; expected True or False"),
    ({"ids": zeros(4, 2)}, TypeError, "ids has dtype torch.bfloat16; expected torch.int32 or torch.int64"),
    ({"ids": ids(3, 2)}, ValueError, "ids has shape [3, 2]; expected [4, k]"),
    ({"ids": ids(4, 65)}, ValueError, "ids has 65 columns; expected 1 to 64"),
    ({"ids": ids(4, 0)}, ValueError, "ids has 0 columns; expected 1 to 64"),
    ({"weights": zeros(4, 3)}, ValueError, "weights has shape [4, 3]; expected [4, 2]"),
    ({"x": zeros(2**30, 128), "ids": ids(2**30, 2), "weights": zeros(2**30, 2)}, ValueError, "fewer than 2^31"),
    ({"gate_up_bias": zeros(256)}, ValueError, "gate_up_bias has shape [256]; expected [4, 256]"),
    ({"down_bias": zeros(4, 256)}, ValueError, "down_bias has shape [4, 256]; expected [4, 128]"),
    ({"expert_map": [0, 1]}, TypeError, "expert_map is a list; expected a tensor"),
    ({"expert_map": ids(0)}, ValueError, "expert_map is empty"),
    ({"out": zeros(5, 128)}, ValueError, "out has shape [5, 128]; expected [4, 128]"),
    ({"out": zeros(4, 128).half()}, TypeError, "out has dtype torch.float16; expected torch.bfloat16"),
    ({"out": zeros(4, 128)}, ValueError, "out has strides [0, 0]; expected"),
)
def test_fused_experts(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        run(experts_case(CPU), **changes)


@refusals(
    ({"x": zeros()}, ValueError, "x has shape []; expected [..., 128]"),
    ({"x": zeros(2, 3, 64)}, ValueError, "x has shape [2, 3, 64]; expected [..., 128]"),
    ({"router": None}, TypeError, "router is a NoneType; expected a tensor"),
    ({"router": zeros(128, 4)}, ValueError, "router has shape [128, 4]; expected [4, 128]"),
    ({"routing": 2}, TypeError, "routing is a int; expected a Routing"),
    ({"routing": None}, TypeError, "routing is None; expected a Routing"),
    ({"routing": Routing(5)}, ValueError, "top_k is 5; expected at most the 4 experts"),
    ({"router_bias": zeros(5)}, ValueError, "router_bias has shape [5]; expected [4]"),
    ({"selection_bias": zeros(1, 4)}, ValueError, "selection_bias has shape [1, 4]; expected [4]"),
    ({"shared_down": None}, TypeError, "shared_down is a NoneType; expected a tensor"),
    ({"shared_gate_up": None}, TypeError, "shared_gate_up is a NoneType; expected a tensor"),
    ({"shared_gate_up": zeros(15, 128)}, ValueError, "shared_gate_up has shape [15, 128]; expected [16, 128]"),
    ({"shared_gate_up": zeros(32, 128)}, ValueError, "shared_gate_up has shape [32, 128]; expected [16, 128]"),
    ({"shared_gate_up": (zeros(8, 128),) * 3}, ValueError, "shared_gate_up is a tuple of 3; expected"),
    ({"shared_gate_up": (zeros(8, 128), zeros(9, 128))}, ValueError, "up half has shape [9, 128]; expected [8, 128]"),
    ({"shared_gate": zeros(1, 128)}, ValueError, "shared_gate has shape [1, 128]; expected [128]"),
    ({"shared_gate": zeros(128), "shared_gate_up": None, "shared_down": None}, ValueError, "without a shared expert"),
)
def test_the_layer(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        run(layer_case(CPU, shared_width=8), **changes)


@refusals(
    ({"logits": zeros(8)}, ValueError, "logits has shape [8]; expected [T, E]"),
    ({"logits": ids(2, 8)}, TypeError, "logits has dtype torch.int32; expected"),
    ({"logits": zeros(2, 8193)}, ValueError, "there are 8193 experts; expected 1 to 8192"),
    ({"logits": zeros(2**30, 8)}, ValueError, "fewer than 2^31"),
    ({"routing": Routing(2, groups=3)}, ValueError, "groups is 3; expected a divisor of the 8 experts"),
    ({"routing": Routing(3, groups=4)}, ValueError, "top_k is 3; expected at most the 2 experts that can win"),
)
def test_route(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        route(**{"logits": zeros(2, 8), "routing": Routing(2), **changes})


@refusals(
    ({"top_k": 0}, ValueError, "top_k is 0; expected 1 to 64"),
    ({"top_k": 65}, ValueError, "top_k is 65; expected 1 to 64"),
    ({"top_k": 2.0}, TypeError, "top_k is 2.0; expected an int"),
    ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'; expected one of softmax"),
    ({"renormalize": "no"}, TypeError, "renormalize is 'no'; expected True or False"),
    ({"groups": 2, "top_groups": 3}, ValueError, "top_groups is 3; expected 1 to groups, which is 2"),
    ({"scale": math.nan}, ValueError, "scale is nan; expected a finite number"),
    ({"scale": None}, TypeError, "scale is None; expected a float"),
    ({"group_score": "mean"}, ValueError, "group_score is 'mean'; expected one of"),
)
def test_routing(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        Routing(**{"top_k": 2, **changes})


@refusals(
    ({"limit": 0}, ValueError, "limit is 0; expected a positive number or None"),
    ({"limit": "7"}, TypeError, "limit is '7'; expected a float"),
    ({"alpha": math.inf}, ValueError, "alpha is inf"),
    ({"name": "geglu", "alpha": 2}, ValueError, "only swiglu and silu have one, not geglu"),
    ({"name": "silu", "up_offset": 1}, ValueError, "silu is ungated"),
)
def test_activation(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        Activation(**{"name": "swiglu", **changes})


@refusals(
    ({"backend": "cuda"}, ValueError, "backend is 'cuda'; expected one of auto"),
    ({"precision": "fp8"}, ValueError, "precision is 'fp8'; expected one of auto"),
    ({"batch_invariant": "yes"}, ValueError, "batch_invariant is 'yes'; expected one of False, True"),
    ({"partitions": 0}, ValueError, "partitions is 0; expected a positive int"),
    ({"fast": True}, TypeError, "there is no option 'fast'; expected one of backend"),
)
def test_options(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        set_options(**changes)
    with pytest.raises(kind, match=re.escape(message)), options(**changes):
        pass
