"""Says which rank holds which expert, and turns shared experts into extra columns of the routing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .checks import FLOATS, INTEGERS, check_tensor

STACKS = ("gate_up", "down", "gate_up_bias", "down_bias")  # a layer's tensors that have a slice for each expert


@dataclass(frozen=True, init=False)
class Placement:
    """Names the experts of rank `rank` of `ranks`. Its stack has its own in rising order, then the `shared` ones.

    `owners` is `"contiguous"` (the first ranks take one more if the count is uneven), `"round_robin"`, or each
    expert's rank.
    """

    experts: int
    ranks: int
    rank: int
    shared: int
    owners: tuple[int, ...]

    def __init__(
        self,
        *,
        experts: int,
        ranks: int,
        rank: int,
        shared: int = 0,
        owners: str | Sequence[int] | Tensor = "contiguous",
    ) -> None:
        _check_count("experts", experts, 1)
        _check_count("ranks", ranks, 1)
        _check_count("rank", rank, 0, ranks - 1)
        _check_count("shared", shared, 0)
        table = _named_table(owners, experts, ranks) if isinstance(owners, str) else _listed("owners", owners)
        if len(table) != experts:
            raise ValueError(f"owners has {len(table)} entries; expected a rank for each of the {experts} experts")
        for expert, owner in enumerate(table):
            _check_count(f"owners[{expert}]", owner, 0, ranks - 1)
        vars(self).update(experts=experts, ranks=ranks, rank=rank, shared=shared, owners=tuple(table))

    @classmethod
    def balanced(cls, counts: Sequence[float] | Tensor, *, ranks: int, rank: int, shared: int = 0) -> Self:
        """Even out the tokens, given how many each expert got. A rank holds as many experts as a contiguous one."""
        loads = _listed("counts", counts)
        for expert, load in enumerate(loads):
            if not (isinstance(load, int | float) and 0 <= load < math.inf):
                raise ValueError(f"counts[{expert}] is {load!r}; expected a finite number of at least 0")
        owners = list(cls(experts=len(loads), ranks=ranks, rank=rank).owners)
        room, totals = [owners.count(owner) for owner in range(ranks)], [0.0] * ranks
        for expert in sorted(range(len(loads)), key=lambda expert: -loads[expert]):
            _, _, owner = min((totals[owner], room[owner], owner) for owner in range(ranks) if room[owner])
            owners[expert] = owner
            room[owner] -= 1
            totals[owner] += loads[expert]
        return cls(experts=len(loads), ranks=ranks, rank=rank, shared=shared, owners=owners)

    @property
    def local_experts(self) -> list[int]:
        """Return the ids of this rank's routed experts."""
        return [expert for expert, owner in enumerate(self.owners) if owner == self.rank]

    @property
    def expert_mask(self) -> Tensor | None:
        """Return int32 `[E + S + 1]`: 1 for each id of this rank's, and 0 for the fake id. A lone rank has None."""
        held = [owner == self.rank for owner in self.owners] + [True] * self.shared + [False]
        return None if self.ranks == 1 else torch.tensor(held, dtype=torch.int32)

    @property
    def expert_map(self) -> Tensor | None:
        """Return int32 `[E + S]`: each id's place in this rank's stack, or -1. A lone rank has None."""
        mask = self.expert_mask
        return None if mask is None else (mask.cumsum(0, dtype=torch.int32) * mask - 1)[:-1]


def fuse_shared_experts(
    weights: Tensor, ids: Tensor, placement: Placement, *, score: float | Tensor = 1.0
) -> tuple[Tensor, Tensor]:
    """Return float32 weights and int32 ids with S more columns for the shared experts, of ids E to E + S - 1.

    Over several ranks, token t has them only on rank t mod P. Elsewhere, and in one further column, it has the fake
    id E + S. `score` is their weight: a number, or a tensor `[T]`, `[T, 1]` or `[T, S]`.
    """
    check_placement(placement)
    check_tensor("ids", ids, ("T", "k"), INTEGERS, None)
    check_tensor("weights", weights, tuple(ids.shape), FLOATS, ids.device)
    tokens, first, fake = ids.shape[0], placement.experts, placement.experts + placement.shared
    columns = placement.shared + (placement.ranks > 1)
    if isinstance(score, Tensor):
        each = (placement.shared,) if score.dim() == 2 and score.shape[1] != 1 else (1,) * (score.dim() > 1)
        check_tensor("score", score, (tokens, *each), FLOATS, ids.device)
        scores = (score if each else score[:, None]).float()
        scores = torch.cat([scores.expand(-1, placement.shared), scores[:, :1]], 1)[:, :columns]
    elif isinstance(score, int | float):
        scores = weights.new_full((tokens, columns), score, dtype=torch.float32)
    else:
        raise TypeError(f"score is a {type(score).__name__}; expected a number or a tensor")
    here = torch.arange(tokens, device=ids.device)[:, None] % placement.ranks == placement.rank
    tail = torch.where(here, torch.arange(first, first + columns, dtype=torch.int32, device=ids.device), fake)
    routed = ids.clamp(min=-1).masked_fill(ids >= first, fake)  # an id out of range must not turn into a shared one
    return torch.cat([weights.float(), scores], 1), torch.cat([routed.int(), tail], 1)


def check_placement(placement: Any) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement is a {type(placement).__name__}; expected a Placement")


def held_experts(placement: Placement) -> list[int]:
    """Return `local_experts` for a layer, whose stack cannot be empty."""
    check_placement(placement)
    if not (held := placement.local_experts):
        raise ValueError(f"rank {placement.rank} gets none of the {placement.experts} experts; expected at least one")
    return held


def _named_table(name: str, experts: int, ranks: int) -> list[int]:
    if name not in ("contiguous", "round_robin"):
        raise ValueError(f"owners is {name!r}; expected 'contiguous', 'round_robin' or each expert's rank")
    dealt = [expert % ranks for expert in range(experts)]
    return sorted(dealt) if name == "contiguous" else dealt


def _listed(name: str, values: Any) -> list[Any]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence):
        raise TypeError(f"{name} is {values!r}; expected a list or a tensor, with an entry for each expert")
    return list(listed)


def _check_count(name: str, count: Any, least: int, most: int | None = None) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{name} is {count!r}; expected an int")
    if count < least or (most is not None and count > most):
        raise ValueError(f"{name} is {count}; expected {f'at least {least}' if most is None else f'{least} to {most}'}")
