"""Share tuning among ranks. Whatever each has met or cached, all make the same two collective calls."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .tables import Entry


def check_group(group: Any) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group is a {type(group).__name__}; expected None or a process group that this rank is in")


def share(
    group: Any, known: dict[str, Entry], wanted: list[str], tune: Callable[[list[str]], dict[str, Entry]]
) -> dict[str, Entry]:
    """The same entries on every rank. Each key that no rank knows goes to `tune` on one of those that want it."""
    offers = _gathered(group, (known, wanted))
    agreed = {key: entry for theirs, _ in reversed(offers) for key, entry in theirs.items()}  # the lowest rank's
    loads, own = Counter[int](), []
    for key in dict.fromkeys(key for _, theirs in offers for key in theirs if key not in agreed):
        rank = min((rank for rank, (_, theirs) in enumerate(offers) if key in theirs), key=loads.__getitem__)
        loads[rank] += 1
        if rank == dist.get_rank(group):
            own.append(key)
    for found in _gathered(group, tune(own)):
        agreed |= found
    return agreed


def _gathered(group: Any, own: Any) -> list[Any]:
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone
