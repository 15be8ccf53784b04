"""Describes the processes that share a layer, and checks that they build the same one."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ..autotuning.sharing import all_gather


class Axis(NamedTuple):
    """Describes one way in which the layer is sharded. An axis of one rank may have no group."""

    group: ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: ProcessGroup) -> "Axis":
        return cls(group, group.rank(), group.size())


class Ranks(NamedTuple):
    everyone: Axis
    experts: Axis
    width: Axis


def ranks_of(group: ProcessGroup | DeviceMesh | None) -> Ranks:
    """Return the axes. A mesh's "tp" shards the width, and its other dimension or a plain group the experts."""
    if not dist.is_initialized():
        raise ValueError("there is no process group; expected torch.distributed.init_process_group to have been called")
    if isinstance(group, DeviceMesh):
        names = group.mesh_dim_names or ()
        if group.ndim == 1:
            axis = Axis.of(group.get_group())
            return Ranks(axis, Axis(), axis) if "tp" in names else Ranks(axis, axis, Axis())
        if sorted(names) != ["ep", "tp"]:
            raise ValueError(f"the mesh has the dimensions {names or group.shape}; expected one, or 'ep' and 'tp'")
        groups = group._flatten().get_group(), group.get_group("ep"), group.get_group("tp")
        return Ranks(*map(Axis.of, groups))
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group is {group!r}; expected a DeviceMesh, or a process group that this process is in")
    return Ranks(Axis.of(group), Axis.of(group), Axis())


def agree(settings: dict[str, Any] | Exception, axis: Axis) -> None:
    """Raise on every rank unless all have the same settings. A rank that failed passes its error, so none waits."""
    reports = all_gather(axis.group, str(settings) if isinstance(settings, Exception) else settings)
    if isinstance(settings, Exception):
        raise settings
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ValueError(f"rank {rank} cannot build its part of the layer: {report}")
        for name, first in reports[0].items():
            if report[name] != first:
                raise ValueError(f"{name} is {first} on rank 0 and {report[name]} on rank {rank}; expected the same")
