"""Cuts one rank's shard out of a layer's weights."""

from collections.abc import Sequence
from math import lcm
from typing import Any, NamedTuple

import torch

from ..formats import QuantizedWeight, Weight
from ..formats.base import FORMATS
from ..formats.scaled import has_block_scales
from ..formats.slicing import clone, concatenate, kind_of, select_columns, select_rows
from ..layer import PARAMETERS, MoE
from ..placement import STACKS, Placement, held_experts
from .ranks import Axis

ALIGNMENT = 8  # columns: 16 bytes of 16-bit weights, which a GPU loads at once
SMALL_GROUP = 32  # columns: below this, the float32 scales of split groups add more than an eighth to FP8 weights


class Cut(NamedTuple):
    """Says which `columns` of `down`'s `width`, and which `rows` of `gate_up`'s `height`, a rank holds."""

    width: int
    height: int
    columns: range
    rows: Sequence[int]

    def trailing(self, name: str, shape: Sequence[int], hidden: int) -> tuple[list[int], list[Sequence[int]]]:
        """Return a stack's whole sizes after the first, and the indices of them that its shard of that shape has."""
        if name == "down_bias":
            return [hidden], [range(shape[1])]
        if name == "down":
            return [hidden, self.width], [range(hidden), self.columns]
        return [self.height, *shape[2:]], [self.rows, *map(range, shape[2:])]


@torch.no_grad()
def shard_of(moe: MoE, placement: Placement, width: Axis) -> tuple[dict[str, Any], Cut]:
    """Return the shard by name, as copies so that `moe` can be freed. Stacks that are the shard already are kept."""
    held, shard = held_experts(placement), dict[str, Any]()
    for name in (*PARAMETERS, "selection_bias"):
        if (whole := getattr(moe, name)) is None:
            continue
        whole = whole if isinstance(whole, QuantizedWeight) else whole.detach()
        if name in STACKS:
            shard[name] = whole if moe.placement else whole[held]
        else:
            shard[name] = clone(whole)
    if placement.shared:
        _append_shared(shard, moe, placement.shared)
    height, columns = moe.gate_up.shape[1], moe.down.shape[2]
    cut = _cut_width(shard, moe, width) if width.size > 1 else Cut(columns, height, range(columns), range(height))
    for name in PARAMETERS:
        if isinstance(shard.get(name), torch.Tensor):
            shard[name] = torch.nn.Parameter(shard[name], getattr(moe, name).requires_grad)
    return shard, cut


def _append_shared(shard: dict[str, Any], moe: MoE, count: int) -> None:
    width, shared_width = moe.down.shape[2], 0 if moe.shared_down is None else moe.shared_down.shape[1]
    if shared_width != count * width:
        raise ValueError(
            f"the placement has shared={count}, and the shared expert's width is {shared_width}; "
            f"expected {count} times the routed experts' {width}"
        )
    if "gate_up_bias" in shard or "down_bias" in shard or (moe.weight_on_input and "shared_gate" in shard):
        raise ValueError(
            f"the placement has shared={count}; expected 0, since with expert biases, or with both weight_on_input "
            "and shared_gate, the shared expert is not computed as the routed ones are"
        )
    for name in ("gate_up", "down"):
        if (routed := kind_of(shard[name])) != (shared := kind_of(shard[f"shared_{name}"])):
            raise ValueError(
                f"the placement has shared={count}; expected 0, since {name} is {routed} and shared_{name} is "
                f"{shared}, which cannot share a stack"
            )
    gate_up, down = shard.pop("shared_gate_up"), shard.pop("shared_down")
    gate_ups, downs = [shard["gate_up"]], [shard["down"]]
    for first in range(0, shared_width, width):
        columns = range(first, first + width)
        rows: Sequence[int] = columns
        if moe.activation.gated:
            pairs = [(column, column + shared_width) for column in columns]
            rows = [row for group in (pairs if moe.interleaved else zip(*pairs, strict=True)) for row in group]
        gate_ups.append(select_rows(gate_up[None], rows))
        downs.append(select_columns(down[None], columns))
    shard.update(gate_up=concatenate(gate_ups), down=concatenate(downs))


def _cut_width(shard: dict[str, Any], moe: MoE, axis: Axis) -> Cut:
    width, step = moe.down.shape[2], _step(shard["down"], axis.size)
    each, extra = divmod(-(-width // step), axis.size)
    start, stop = (min(width, step * (rank * each + min(rank, extra))) for rank in (axis.rank, axis.rank + 1))
    rows: Sequence[int] = range(start, stop)
    if moe.activation.gated:
        rows = range(2 * start, 2 * stop) if moe.interleaved else [*rows, *range(width + start, width + stop)]
    shard["down"] = select_columns(shard["down"], range(start, stop))
    shard["gate_up"] = select_rows(shard["gate_up"], rows)
    if "gate_up_bias" in shard:
        shard["gate_up_bias"] = shard["gate_up_bias"][:, list(rows)]
    if axis.rank and "down_bias" in shard:  # It must enter the sum once. All ranks need the same list of parameters.
        shard["down_bias"] = shard["down_bias"].new_empty(len(shard["down_bias"]), 0)
    return Cut(width, moe.gate_up.shape[1], range(start, stop), rows)


def _step(down: Weight, ranks: int) -> int:
    """Return what cuts fall on multiples of: the first choice that leaves each rank some columns."""
    width, least, preferred = down.shape[2], 1, []
    if isinstance(down, QuantizedWeight):
        spec = FORMATS[down.format]
        least = spec.fixed_group or spec.block_columns
        if has_block_scales(down):  # whole blocks could leave one rank twice the work of another
            preferred = [SMALL_GROUP]
        elif down.group_size < width:
            preferred = [down.group_size, SMALL_GROUP]
    for choice in (*preferred, *([] if width % ALIGNMENT else [ALIGNMENT]), 1):
        if (step := lcm(choice, least)) * (ranks - 1) < width:
            return step
    each = f"{least} columns of {down.format} for each of " if isinstance(down, QuantizedWeight) and least > 1 else ""
    raise ValueError(f"the experts' width is {width}; expected at least {each}the {ranks} ranks that cut it")
