"""Divides tuning among ranks. Whatever each has met or cached, all make the same two collective calls."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .tables import Entry


def tune_together(
    group: Any, known: dict[str, Entry], wanted: list[str], tune: Callable[[list[str]], dict[str, Entry]]
) -> dict[str, Entry]:
    """Return the same entries on every rank. A key that no rank knows goes to `tune` on one rank that wants it."""
    offers = all_gather(group, (known, wanted))
    agreed = {key: entry for theirs, _ in reversed(offers) for key, entry in theirs.items()}  # the lowest rank's
    loads, own = Counter[int](), []
    for key in dict.fromkeys(key for _, theirs in offers for key in theirs if key not in agreed):
        rank = min((rank for rank, (_, theirs) in enumerate(offers) if key in theirs), key=loads.__getitem__)
        loads[rank] += 1
        if rank == dist.get_rank(group):
            own.append(key)
    for found in all_gather(group, tune(own)):
        agreed |= found
    return agreed


def all_gather(group: Any, own: Any) -> list[Any]:
    """Return every rank's object, in rank order."""
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone
