"""The layer, one token at a time in float64. It shares no arithmetic with the package."""

import math

import torch


def _sigmoid(value):
    return 1 / (1 + math.exp(-value)) if value >= 0 else math.exp(value) / (1 + math.exp(value))


def route_token(logits, routing, bias=None):
    """Weights and ids, as lists."""
    if routing.scoring == "softmax":
        peak = max(logits)
        total = math.fsum(math.exp(logit - peak) for logit in logits)
        scores = [math.exp(logit - peak) / total for logit in logits]
    elif routing.scoring == "sigmoid":
        scores = [_sigmoid(logit) for logit in logits]
    else:
        scores = [math.sqrt(math.log1p(math.exp(logit))) for logit in logits]
    biased = scores if bias is None else [score + shift for score, shift in zip(scores, bias, strict=True)]
    ranks = logits if bias is None else biased  # the order of the true scores, which even float64 cannot always keep

    size = len(logits) // routing.groups
    groups = [range(start, start + size) for start in range(0, len(logits), size)]
    if routing.group_score == "top2" or (routing.group_score == "auto" and bias is not None):
        groups.sort(key=lambda group: -sum(sorted(biased[expert] for expert in group)[-2:]))
    else:
        groups.sort(key=lambda group: -max(ranks[expert] for expert in group))
    eligible = [expert for group in groups[: routing.top_groups] for expert in group]
    ids = sorted(eligible, key=lambda expert: (-ranks[expert], expert))[: routing.top_k]
    total = (sum(scores[expert] for expert in ids) or 1) if routing.renormalize else 1
    return [scores[expert] / total * routing.scale for expert in ids], ids


def _activate(preact, activation, interleaved):
    name, limit = activation.name, activation.limit or math.inf
    g, factor = preact, 1
    if "glu" in name:
        g, up = preact.view(-1, 2).T if interleaved else preact.view(2, -1)
        factor = torch.where(up.abs() > limit, up.clamp(-limit, limit), up) + activation.up_offset
    g = torch.where(g > limit, g.clamp(max=limit), g)
    if name in ("swiglu", "silu"):
        return factor * g / (1 + (-activation.alpha * g).exp())
    if name in ("geglu", "gelu"):
        return factor * g * (1 + (g / math.sqrt(2)).erf()) / 2
    if name == "geglu_tanh":
        return factor * g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2
    return factor * g.clamp(min=0) ** (2 if name == "relu2" else 1)


def _slots(case, token):
    if "router" not in case:
        return case["weights"][token].tolist(), case["ids"][token].tolist()
    logits = case["router"] @ case["x"][token] + case.get("router_bias", 0)
    bias = case["selection_bias"].tolist() if "selection_bias" in case else None
    return route_token(logits.tolist(), case["routing"], bias)


def layer_by_token(case):
    """Of a float64 case whose activation is an `Activation`."""
    y, activation = torch.zeros_like(case["x"]), case["activation"]
    local = dict(enumerate(case["expert_map"].tolist() if "expert_map" in case else range(len(case["down"]))))
    for token, x in enumerate(case["x"]):
        for weight, chosen in zip(*_slots(case, token), strict=True):
            expert = local.get(chosen, -1)
            if not 0 <= expert < len(case["down"]):
                continue
            before, after = (weight, 1) if case.get("weight_on_input") else (1, weight)
            biases = [case[name][expert] if name in case else 0 for name in ("gate_up_bias", "down_bias")]
            h = _activate(case["gate_up"][expert] @ (before * x) + biases[0], activation, case.get("interleaved"))
            y[token] += after * (case["down"][expert] @ h + biases[1])
        if "shared_down" in case:
            gate = _sigmoid(case["shared_gate"] @ x) if "shared_gate" in case else 1
            y[token] += gate * (case["shared_down"] @ _activate(case["shared_gate_up"] @ x, activation, False))
    return y
