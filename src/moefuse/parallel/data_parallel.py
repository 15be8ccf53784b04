"""Notices DDP and FSDP2 as they wrap sharded experts, which neither can tell from replicated ones."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..autotuning.sharing import all_gather
from .ranks import Axis, Ranks

_FSDP_DEPTH = 12  # FSDP2 asks for a module's parameters from fewer frames below `fully_shard` than this.


class Averaging(NamedTuple):
    """Says how experts get the mean gradient that data parallelism gives all other parameters."""

    copies: Axis  # the ranks that hold the same shard
    divisor: int


def averaging_over(groups: Sequence[ProcessGroup], ranks: Ranks, tokens: str, shards: Sequence[Tensor]) -> Averaging:
    """Find the copies of this rank's shard within those groups' ranks, and make them equal to the first."""
    own = ranks.experts.rank, ranks.width.rank
    peers = [(dist.get_rank(), own)]
    for group in groups:
        peers = [peer for listed in all_gather(group, peers) for peer in listed]
    copies = tuple(sorted(rank for rank, shard in peers if shard == own))
    axis = Axis.of(_group_of(copies, dist.group.WORLD)) if len(copies) > 1 else Axis()
    for shard in shards if axis.size > 1 else ():
        if not shard.is_meta:
            dist.broadcast(first := shard.contiguous(), copies[0], axis.group)
            shard.copy_(first)
    # With sharded tokens every rank has a loss of its own. With replicated ones, every copy of the layer has.
    return Averaging(axis, len(peers) if tokens == "sharded" else len(copies))


@cache
def _group_of(ranks: tuple[int, ...], world: Any) -> Any:
    """Return one group for all layers. `world` keeps it from outliving `destroy_process_group`."""
    return dist.new_group(list(ranks), use_local_synchronization=True)


def fully_shard_arguments() -> dict[str, Any] | None:
    """Return the arguments of the `fully_shard` call that is running, if any. FSDP2 has no hook that tells a module."""
    frame = inspect.currentframe()
    for _ in range(_FSDP_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            break
        in_torch = frame.f_globals.get("__name__", "").startswith("torch.distributed.")
        if (
            in_torch
            and frame.f_code.co_name in ("fully_shard", "replicate")
            and "mp_policy" in frame.f_code.co_varnames
        ):
            return {name: frame.f_locals[name] for name in ("mesh", "ignored_params", "mp_policy")}
    return None
