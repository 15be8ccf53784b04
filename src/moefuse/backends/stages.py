"""Describes the routed experts as three stages: the records that they take, and how partitions divide their columns.

A slot is one (token, choice) pair, numbered `token · k + choice`. A row is its place when slots are sorted by expert.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..activations import Activation
from ..formats import Weight
from ..formats.activation import GROUPS, Rows
from ..settings import Options

Partition = tuple[int, int]  # partition p of n
ALIGNMENT = 128  # The public plan starts each expert's rows on this: a tile of swizzled scales then has one expert.

INVARIANT_ROWS = 64  # `batch_invariant` has this one token tile, since other heights use other MMA instructions.


class Plan(NamedTuple):
    """Holds a stable sort of the slots by expert, in int32 tables whose sizes depend on shapes alone.

    `rows` and `row_of` are public. The other fields are for the stages.
    """

    row_of: Tensor  # [T, k]: each slot's row, or -1 if it has no expert
    slots: Tensor  # [M]: each row's slot, where it has one
    bounds: Tensor  # [E + 2]: 0; where each expert's rows end; the number of tiles in use
    tiles: Tensor  # [most tiles, 3]: a tile's expert, its first row and its end
    tile_rows: int
    global_experts: int  # how many the ids spread over

    @property
    def rows(self) -> int:
        return self.slots.shape[0]

    @property
    def experts(self) -> int:
        return self.bounds.shape[0] - 2

    @property
    def top_k(self) -> int:
        return self.row_of.shape[1]

    @classmethod
    def empty(cls, ids: Tensor, experts: int, global_experts: int, tile_rows: int, alignment: int) -> "Plan":
        """Allocate a plan in which each expert's rows start at a multiple of `alignment`."""

        def most_tiles(height: int) -> int:
            return torch.sym_min(ids.numel(), (ids.numel() + (height - 1) * experts) // height)

        shapes = (ids.shape, alignment * most_tiles(alignment), experts + 2, (most_tiles(tile_rows), 3))
        row_of, slots, bounds, tiles = (ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
        return cls(row_of, slots, bounds, tiles, tile_rows, global_experts)


def fill_plan(ids: Tensor, expert_map: Tensor | None, plan: Plan, alignment: int) -> None:
    """Sort in plain torch, which waits for the device."""
    groups = dict(reference.slots_by_expert(reference.local_ids(ids, expert_map, plan.experts)))
    plan.row_of.fill_(-1)
    ends, tiles = [0], []
    for expert in range(plan.experts):
        start = end = ends[-1] + -ends[-1] % alignment
        if (slots := groups.get(expert)) is not None:
            end += len(slots)
            plan.slots[start:end] = slots
            plan.row_of.view(-1)[slots] = torch.arange(start, end, dtype=torch.int32, device=ids.device)
        tiles += [(expert, row, min(end, row + plan.tile_rows)) for row in range(start, end, plan.tile_rows)]
        ends.append(end)
    plan.bounds.copy_(plan.bounds.new_tensor([*ends, len(tiles)]))
    plan.tiles[: len(tiles)] = plan.tiles.new_tensor(tiles).view(-1, 3)


class Up(NamedTuple):
    """Holds the checked arguments of `gather_gemm_activation`. All but the weight are contiguous."""

    x: Tensor  # [T, H]
    gate_up: Weight
    bias: Tensor | None
    weights: Tensor | None  # [T, k]: they multiply the input
    plan: Plan
    h: Rows  # [M, I]
    activation: Activation
    interleaved: bool
    partitions: tuple[Partition, ...]  # the partitions to compute
    options: Options
    up: Weight | None = None  # as in `Problem`


class Down(NamedTuple):
    """Holds the checked arguments of `gemm_finalize`. All but the weight are contiguous."""

    h: Rows
    down: Weight
    bias: Tensor | None
    weights: Tensor | None  # [T, k]: they multiply the output
    plan: Plan
    out: Tensor  # [T, H]
    partitions: tuple[Partition, ...]
    options: Options


class Stages(NamedTuple):
    """Holds a backend's three stages, for at least one token. Each fills its record's output."""

    plan: Callable[[Tensor, Tensor | None, Plan, int], None]  # ids, expert_map, an empty plan and its alignment
    gather_gemm_activation: Callable[[Up, Any], None]  # also one of its schedules, or None for the first
    gemm_finalize: Callable[[Down, Any], None]
    schedules: Callable[[Up | Down], Sequence[Any]] = lambda stage: (None,)  # as `Backend.schedules`


def partition_columns(partition: Partition, columns: int, format: str | None = None) -> range:
    """Cut the columns equally if that splits no scale's group, and otherwise on groups or on multiples of 16."""
    index, count = partition
    unit = GROUPS[format] if format else 16 if columns % count else 1
    units = -(-columns // unit)
    return range(unit * (units * index // count), min(columns, unit * (units * (index + 1) // count)))


def token_tile(tokens: int, top_k: int, experts: int) -> int:
    """Return a tile height at which, under real routing's skew, most experts' weights are read once."""
    average = tokens * top_k / experts
    return 16 if tokens <= 16 or average <= 4 else 64 if average <= 64 else 128
