"""Turns router logits into each token's experts and weights, in plain torch."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_EXPERTS = 8192
MAX_TOP_K = 64
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
GROUP_SCORES = ("auto", "max", "top2")


@dataclass(frozen=True)
class Routing:
    """Chooses `top_k` experts by `scoring`, from the best `top_groups` of `groups`, then renormalizes and scales.

    A group's score is its best expert's (`group_score="max"`) or the sum of its best two (`"top2"`).
    `"auto"` takes the sum where there is a selection bias. `bias_on` adds that bias to the "scores" or the "logits".
    """

    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    group_score: str = "auto"
    bias_on: str = "scores"

    def __post_init__(self) -> None:
        for name, count in (("top_k", self.top_k), ("groups", self.groups), ("top_groups", self.top_groups)):
            if not isinstance(count, int) or isinstance(count, bool):
                raise TypeError(f"{name} is {count!r}; expected an int")
        if not 1 <= self.top_k <= MAX_TOP_K:
            raise ValueError(f"top_k is {self.top_k}; expected 1 to {MAX_TOP_K}")
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring is {self.scoring!r}; expected one of {', '.join(SCORINGS)}")
        if not 1 <= self.top_groups <= self.groups:
            raise ValueError(f"top_groups is {self.top_groups}; expected 1 to groups, which is {self.groups}")
        if not isinstance(self.renormalize, bool):
            raise TypeError(f"renormalize is {self.renormalize!r}; expected True or False")
        if not isinstance(self.scale, int | float):
            raise TypeError(f"scale is {self.scale!r}; expected a float")
        if not abs(self.scale) < math.inf:
            raise ValueError(f"scale is {self.scale}; expected a finite number")
        if self.group_score not in GROUP_SCORES:
            raise ValueError(f"group_score is {self.group_score!r}; expected one of {', '.join(GROUP_SCORES)}")
        if self.bias_on not in ("scores", "logits"):
            raise ValueError(f"bias_on is {self.bias_on!r}; expected scores or logits")

    def check_experts(self, experts: int) -> None:
        """Raise unless this routing can choose among that many experts."""
        if not 1 <= experts <= MAX_EXPERTS:
            raise ValueError(f"there are {experts} experts; expected 1 to {MAX_EXPERTS}")
        if experts % self.groups:
            raise ValueError(f"groups is {self.groups}; expected a divisor of the {experts} experts")
        if self.top_k > (eligible := experts // self.groups * self.top_groups):
            raise ValueError(f"top_k is {self.top_k}; expected at most the {eligible} experts that can win")

    def sums_best_two(self, experts: int, biased: bool) -> bool:
        """Return whether groups are ranked by the sum of their best two experts."""
        wanted = self.group_score == "top2" or (self.group_score == "auto" and biased)
        return wanted and self.top_groups < self.groups < experts


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else F.softplus(logits).sqrt()


def choose(
    logits: Tensor, routing: Routing, selection_bias: Tensor | None = None, replayed_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return weights `[T, k]` and int32 ids `[T, k]`, best first, with ties going to the lower id.

    `replayed_ids` stand in for the best. One that is out of range becomes -1, with a weight of 0.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    scores = scores_of(logits, routing.scoring)
    if replayed_ids is None:
        weights = scores.gather(-1, ids := _rank(logits, scores, routing, selection_bias))
    else:
        ids = replayed_ids.long().masked_fill((replayed_ids < 0) | (replayed_ids >= logits.shape[-1]), -1)
        weights = scores.gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, 0)
    if routing.renormalize:
        weights = weights / _nonzero(weights.sum(-1, keepdim=True))
    return weights if routing.scale == 1 else weights * routing.scale, ids.int()


def _rank(logits: Tensor, scores: Tensor, routing: Routing, selection_bias: Tensor | None) -> Tensor:
    # Logits rank as their scores do, and stay apart where float32 scores saturate.
    biased = logits if routing.bias_on == "logits" else scores
    ranks = _comparable(logits if selection_bias is None else biased + selection_bias)
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(-1, (routing.groups, -1))
        if routing.sums_best_two(logits.shape[-1], selection_bias is not None):
            members = _comparable(scores).view_as(grouped) if selection_bias is None else grouped
            merit = _comparable(members.topk(2).values.sum(-1))
        else:
            merit = grouped.amax(-1)
        rejected = torch.ones_like(merit, dtype=torch.bool).scatter(-1, _best(merit, routing.top_groups), False)
        ranks = grouped.masked_fill(rejected[..., None], -math.inf).flatten(-2)
    return _best(ranks, routing.top_k)


def choose_backward(grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
    """Return the float32 gradient of the logits, given that of the weights."""
    logits, absent, ids = logits.float(), ids < 0, ids.long().clamp(min=0)
    scores = scores_of(logits, routing.scoring)
    weights, grad = scores.gather(-1, ids).masked_fill(absent, 0), grad_weights * routing.scale
    if routing.renormalize:
        weights = weights / _nonzero(weights.sum(-1, keepdim=True))
        grad = grad - (grad * weights).sum(-1, keepdim=True)
    grad = grad * weights  # This gradient of the scores' logarithms stays finite however small they are.
    if routing.scoring == "sigmoid":
        grad = grad * (-logits.gather(-1, ids)).sigmoid()
    elif routing.scoring == "sqrt_softplus":
        chosen = logits.gather(-1, ids).clamp(min=-30)  # Below that the ratio is 1, and then 0 / 0.
        grad = grad * chosen.sigmoid() / (2 * F.softplus(chosen))
    # A replayed id may repeat. Each place gets the sum of all, and one that has no expert goes to a spare column.
    ids = ids.masked_fill(absent, scores.shape[-1])
    sums = (grad[:, None] * (ids[:, None] == ids[..., None])).sum(-1)
    spread = F.pad(torch.zeros_like(scores), (0, 1)).scatter(-1, ids, sums)[:, :-1]
    if routing.scoring == "softmax" and not routing.renormalize:
        return spread - scores * grad.sum(-1, keepdim=True)
    return spread


def count_tokens(ids: Tensor, experts: int) -> Tensor:
    """Count each expert's tokens, as int32 `[E]`. Unlike `bincount`, this does not wait for the device."""
    flat = ids.flatten()
    return flat.new_zeros(experts).scatter_add(0, flat.long().clamp(min=0), (flat >= 0).to(flat.dtype))


def balance_of(logits: Tensor, counts: Tensor, scoring: str) -> Tensor:
    """Return the load-balancing loss, which is 0 without tokens."""
    scores, counts = scores_of(logits.float(), scoring), counts.float()
    fractions = scores if scoring == "softmax" else scores / _nonzero(scores.sum(-1, keepdim=True))
    load = counts / _nonzero(counts.sum())
    return (fractions.sum(0) * load).sum() * logits.shape[1] / torch.sym_max(logits.shape[0], 1)


def _comparable(values: Tensor) -> Tensor:
    """Make NaN rank last, yet above -inf, which marks an expert that cannot win."""
    lowest = torch.finfo(values.dtype).min
    return values.detach().nan_to_num(nan=lowest, neginf=lowest, posinf=math.inf)


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _nonzero(divisor: Tensor) -> Tensor:
    return divisor.masked_fill(divisor == 0, 1)
