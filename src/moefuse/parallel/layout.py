"""Says where a rank's shard lies in the whole stack of experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Slices = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """Lists the indices that a rank holds along each dimension. `Shard` can describe only equal, contiguous ones."""

    shape: torch.Size  # of the whole
    indices: tuple[Sequence[int], ...]
    distinct: int  # The experts from this index on are copies of another rank's, as fused shared experts are.
    groups: tuple[Any, ...]  # A reduction over each in turn reaches every shard.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the groups out. The process that writes an asynchronous checkpoint needs none."""
        return Layout, (self.shape, self.indices, self.distinct, None)

    @cached_property
    def local_shape(self) -> torch.Size:
        return torch.Size(map(len, self.indices))

    @cached_property
    def chunks(self) -> dict[torch.Size, tuple[Slices, Slices]]:
        """Return each box that is contiguous in both the whole and the shard, by its offset. None spans two experts."""
        experts = [(slice(index, index + 1), slice(place, place + 1)) for place, index in enumerate(self.indices[0])]
        boxes = [tuple(zip(*box, strict=True)) for box in product(experts, *map(_runs, self.indices[1:]))]
        return {torch.Size(part.start for part in whole): (whole, local) for whole, local in boxes}

    def take(self, whole: Tensor) -> Tensor:
        local = whole.new_empty(self.local_shape)
        for source, target in self.chunks.values():
            local[target] = whole[source]
        return local

    def gather(self, local: Tensor) -> Tensor:
        """Return the whole on every rank. It travels as bytes, which keeps every bit of any dtype."""
        whole, local = local.new_zeros(self.shape), local.reshape(self.local_shape)
        for target, source in self.chunks.values():
            whole[target] = local[source]
        self.all_reduce(whole.view(torch.uint8), dist.ReduceOp.MAX)
        return whole

    def norm(self, local: Tensor, order: float, dtype: torch.dtype | None) -> Tensor:
        """Return the whole's norm of a positive order, on every rank."""
        own = local[: sum(index < self.distinct for index in self.indices[0])]
        part = torch.linalg.vector_norm(own if own.numel() else local.new_zeros(1), order, dtype=dtype)
        parts = part[None]
        for group in self.groups:  # Gathered parts give every rank the same bits, and keep a NaN.
            gathered = [torch.empty_like(parts) for _ in range(group.size())]
            dist.all_gather(gathered, parts, group=group)
            parts = torch.cat(gathered)
        return torch.linalg.vector_norm(parts, order)

    def all_reduce(self, tensor: Tensor, operation: Any) -> None:
        for group in self.groups:
            dist.all_reduce(tensor, operation, group)

    def chunked(self, dim: int, group: Any) -> "Layout":
        """Return the layout once a group has cut this shard further, as `torch.chunk` does."""
        size = -(-len(self.indices[dim]) // group.size())
        own = self.indices[dim][group.rank() * size : (group.rank() + 1) * size]
        return replace(self, indices=(*self.indices[:dim], own, *self.indices[dim + 1 :]), groups=(*self.groups, group))


def _runs(indices: Sequence[int]) -> list[tuple[slice, slice]]:
    runs = [list(run) for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return [(slice(run[0][1], run[-1][1] + 1), slice(run[0][0], run[-1][0] + 1)) for run in runs]
