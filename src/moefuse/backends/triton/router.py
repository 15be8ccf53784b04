"""Runs the router: a split-K GEMM for the logits, then one warp or a few per token for the top-k."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem, Routed, RouterProblem, present
from ...routing import Routing
from ..layout import dense_as
from .device import accumulator, dot, pdl_wait, rounded, store_rounded, target_of
from .heuristics import router_tile

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
EXCLUDED = tl.constexpr(-(2**31))  # ranks below every key of `_ordered`


@triton.jit(do_not_specialize=["tokens"])
def _logits_kernel(
    x, router, partials, tokens,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, STRIDES: tl.constexpr, TILE: tl.constexpr, TF32X3: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Write token t's logits over the s-th split of K to `partials[t, s]`."""
    steps: tl.constexpr = (HIDDEN + TILE.split_k * TILE.block_k - 1) // (TILE.split_k * TILE.block_k)
    column_tiles: tl.constexpr = (EXPERTS + TILE.columns - 1) // TILE.columns
    token = (tl.program_id(0) // column_tiles).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    expert = tl.program_id(0) % column_tiles * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    split = tl.program_id(1)
    acc = accumulator(TILE.rows, TILE.columns)
    pdl_wait(PDL)
    for step in range(steps):
        k = (split * steps + step) * TILE.block_k + tl.arange(0, TILE.block_k)
        rows = tl.load(x + token * HIDDEN + k[None, :], (token < tokens) & (k[None, :] < HIDDEN), 0.0)
        weights = router + expert.to(tl.int64) * STRIDES[0] + k[:, None].to(tl.int64) * STRIDES[1]
        weights = tl.load(weights, (expert < EXPERTS) & (k[:, None] < HIDDEN), 0.0)
        if rows.dtype == tl.bfloat16 and weights.dtype == tl.float32:
            for _ in tl.static_range(3):  # Three bfloat16 terms hold float32's 24 bits, at twice TF32's rate.
                term = rounded(weights, tl.bfloat16)
                acc, weights = dot(rows, term, acc), weights - term.to(tl.float32)
        else:
            acc = dot(rows, weights, acc, TF32X3)
    tl.store(partials + (token * TILE.split_k + split) * EXPERTS + expert, acc, (token < tokens) & (expert < EXPERTS))


@triton.jit
def _ordered(values):
    """Return int32 keys that sort as the floats do, with NaN last. Integer reductions take one instruction a warp."""
    values = tl.where(values > LOWEST, values, LOWEST)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _first_best(keys, index):
    return tl.min(tl.where(keys == tl.max(keys), index, 2**30))


@triton.jit
def _scores(logits, real, ROUTING: tl.constexpr):
    if ROUTING.scoring == "softmax":
        logits = tl.where(real, logits, -float("inf"))
        powers = tl.exp(logits - tl.max(logits))
        return powers / tl.sum(powers)
    elif ROUTING.scoring == "sigmoid":
        return tl.sigmoid(logits)
    else:
        tl.static_assert(ROUTING.scoring == "sqrt_softplus")
        small = tl.exp(-tl.abs(logits))  # log(1 + small) loses it; the series does not
        log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        return tl.sqrt(tl.where(logits < 0, 0.0, logits) + log1p)


@triton.jit
def _group_merit(keys, values, real, BEST_TWO: tl.constexpr):
    """Return a key for each row of `[groups, members]`."""
    if BEST_TWO:
        member = tl.arange(0, values.shape[1])[None, :]
        values = tl.where(real, tl.where(values > LOWEST, values, LOWEST), -float("inf"))
        best, where = tl.max(values, 1, return_indices=True)
        return _ordered(best + tl.max(tl.where(member == where[:, None], -float("inf"), values), 1))
    else:
        return tl.max(keys, 1)


@triton.jit
def _select_kernel(
    partials, router_bias, selection_bias, replayed, logits_out, weights_out, ids_out, x, shared_gate, shared_scores,
    EXPERTS: tl.constexpr, SPLIT_K: tl.constexpr, HIDDEN: tl.constexpr, ROUTING: tl.constexpr,
    GROUPS: tl.constexpr, BEST_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    size: tl.constexpr = EXPERTS // GROUPS
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    member = tl.arange(0, triton.next_power_of_2(size))[None, :]
    expert, real = group[:, None] * size + member, (group[:, None] < GROUPS) & (member < size)
    pdl_wait(PDL)

    logits = tl.load(partials + token * SPLIT_K * EXPERTS + expert, real, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLIT_K):
        logits += tl.load(partials + (token * SPLIT_K + split) * EXPERTS + expert, real, 0.0)
    if router_bias is not None:
        logits += tl.load(router_bias + expert, real, 0.0).to(tl.float32)
    if logits_out is not None:
        tl.store(logits_out + token * EXPERTS + expert, logits, real)
    scores = _scores(logits, real, ROUTING)
    if selection_bias is None:
        biased, keys = scores, _ordered(logits)
    else:
        bias = tl.load(selection_bias + expert, real, 0.0).to(tl.float32)
        biased = (logits if ROUTING.bias_on == "logits" else scores) + bias
        keys = _ordered(biased)
    keys = tl.where(real, keys, EXCLUDED)

    if GROUPS > 1:
        merit = tl.where(group < GROUPS, _group_merit(keys, biased, real, BEST_TWO), EXCLUDED)
        for _ in range(ROUTING.top_groups):
            merit = tl.where(group == _first_best(merit, group), EXCLUDED, merit)
        keys = tl.where(merit[:, None] == EXCLUDED, keys, EXCLUDED)

    keys, scores, place = keys.ravel(), scores.ravel(), tl.arange(0, keys.numel)
    rank = tl.arange(0, triton.next_power_of_2(ROUTING.top_k))
    chosen = rank < ROUTING.top_k
    if replayed is None:
        places = tl.zeros_like(rank)
        for turn in range(ROUTING.top_k):
            best = _first_best(keys, place)
            keys, places = tl.where(place == best, EXCLUDED, keys), tl.where(rank == turn, best, places)
        weighs, ids = chosen, places // member.numel * size + places % member.numel
    else:
        given = tl.load(replayed + token * ROUTING.top_k + rank, chosen, -1)
        weighs = (given >= 0) & (given < EXPERTS)
        ids = tl.where(weighs, given, -1).to(tl.int32)
        places = tl.where(weighs, ids // size * member.numel + ids % size, 0)
    weights = tl.where(weighs, tl.gather(scores, places, 0), 0.0)
    if ROUTING.renormalize:
        total = tl.sum(weights)
        weights = tl.div_rn(weights, tl.where(total == 0, 1.0, total))
    tl.store(weights_out + token * ROUTING.top_k + rank, weights * ROUTING.scale, chosen)
    tl.store(ids_out + token * ROUTING.top_k + rank, ids, chosen)

    if shared_gate is not None:
        terms = tl.zeros((1024,), tl.float32)
        for start in range(0, HIDDEN, 1024):
            k = start + tl.arange(0, 1024)
            row = tl.load(x + token * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
            terms += row * tl.load(shared_gate + k, k < HIDDEN, 0.0).to(tl.float32)
        tl.store(shared_scores + token, tl.sigmoid(tl.sum(terms)))


@triton.jit
def _routing_gradient_kernel(
    grad_weights, logits, ids, out, EXPERTS: tl.constexpr, ROUTING: tl.constexpr, PDL: tl.constexpr
):
    """Compute `routing.choose_backward`, with a token's k gradients spread over all of its experts."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(EXPERTS))
    pdl_wait(PDL)
    own = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0)
    grad, times = tl.zeros_like(own), tl.zeros_like(own)  # A replayed id may repeat.
    for turn in range(ROUTING.top_k):
        here = expert == tl.load(ids + token * ROUTING.top_k + turn)
        grad += tl.where(here, tl.load(grad_weights + token * ROUTING.top_k + turn), 0.0)
        times += here.to(tl.float32)
    scores, chosen = _scores(own, expert < EXPERTS, ROUTING), times > 0
    weights, grad = tl.where(chosen, scores, 0.0), grad * ROUTING.scale
    if ROUTING.renormalize:
        total = tl.sum(times * weights)
        weights = tl.div_rn(weights, tl.where(total == 0, 1.0, total))
        grad -= times * tl.sum(grad * weights)
    grad *= weights
    if ROUTING.scoring == "sigmoid":
        grad *= tl.sigmoid(-own)
    elif ROUTING.scoring == "sqrt_softplus":
        own = tl.where(own < -30, -30.0, own)
        root = _scores(own, chosen, ROUTING)
        grad *= tl.sigmoid(own) / (2 * root * root)
    else:
        tl.static_assert(ROUTING.scoring == "softmax")
    grad = tl.where(chosen, grad, 0.0)
    if ROUTING.scoring == "softmax" and not ROUTING.renormalize:
        grad -= scores * tl.sum(grad)
    store_rounded(out + token * EXPERTS + expert, grad, expert < EXPERTS)


def _warps_for(experts: int) -> int:
    """Return the warps of a program that holds one token's logits."""
    return 1 if experts <= 512 else 8


def routing_backward(grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    (tokens, experts), out = logits.shape, logits.new_empty(logits.shape, dtype=dtype)
    launch = target_of(out.device).launch(_warps_for(experts))
    _routing_gradient_kernel[(tokens,)](*map(dense_as, (grad_weights, logits, ids)), out, experts, routing, **launch)
    return out


def route_tokens(p: Problem, routed: Routed | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return weights, ids and the shared expert's scores, if it has a gate. Fill `routed` if that is given."""
    partials = _partial_logits(p)
    if routed is None:
        weights = partials.new_empty(len(partials), p.top_k)
    outputs = routed or (None, weights, torch.empty_like(weights, dtype=torch.int32))
    scores = None if p.shared_gate is None else partials.new_empty(len(partials))
    _select(p, partials, *outputs, gate=(p.x, p.shared_gate, scores))
    return outputs[1], outputs[2], scores


def route(p: RouterProblem, routed: Routed) -> None:
    names = ("x", "router_bias", "selection_bias", "replayed_ids")
    p = p._replace(**{name: dense_as(t) for name in names if (t := getattr(p, name)) is not None})  # type: ignore[arg-type]
    if p.router is None:
        _select(p, p.x[:, None], None, routed.weights, routed.ids)
    else:
        _select(p, _partial_logits(p), *routed)


def _partial_logits(p: Problem | RouterProblem) -> Tensor:
    (tokens, hidden), router, target = p.x.shape, present(p.router), target_of(p.x.device)
    tile = router_tile(p, target.gpu)
    partials = p.x.new_empty(tokens, tile.split_k, p.experts, dtype=torch.float32)
    grid = (triton.cdiv(tokens, tile.rows) * triton.cdiv(p.experts, tile.columns), tile.split_k)
    launch = target.launch(tile.warps, tile.stages)
    _logits_kernel[grid](
        p.x, router, partials, tokens, p.experts, hidden, router.stride(), tile, target.nvidia, **launch
    )
    return partials


def _select(p: Problem | RouterProblem, partials: Tensor, *outputs: Any, gate: tuple[Any, ...] = (None,) * 3) -> None:
    """Fill `outputs`: the logits or None, weights and ids. `gate` is x, the shared expert's gate and its scores."""
    (tokens, split_k, experts), routing = partials.shape, present(p.routing)
    _select_kernel[(tokens,)](
        *(partials, p.router_bias, p.selection_bias, p.replayed_ids, *outputs, *gate),
        *(experts, split_k, 0 if gate[1] is None else len(gate[1]), routing),
        GROUPS=routing.groups if routing.top_groups < routing.groups else 1,
        BEST_TWO=routing.sums_best_two(experts, p.selection_bias is not None),
        **target_of(partials.device).launch(_warps_for(experts)),
    )
