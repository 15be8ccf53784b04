"""Cut one rank's share out of a layer's weights."""

import torch
from torch import Tensor

from ..layer import PARAMETERS, MoE
from .placement import STACKS, Placement, held_experts
from .ranks import Axis

ALIGNMENT = 8  # columns: 16 bytes of 16-bit weights, which a GPU loads at once


@torch.no_grad()
def share_of(moe: MoE, placement: Placement, width: Axis) -> dict[str, Tensor]:
    """By name. They are copies, so that `moe` can be freed, except for stacks that are this rank's share already."""
    held = held_experts(placement)
    tensors = {name: getattr(moe, name) for name in (*PARAMETERS, "selection_bias")}
    share = {
        name: tensor.detach().clone() if name not in STACKS else tensor.detach() if moe.placement else tensor[held]
        for name, tensor in tensors.items()
        if tensor is not None
    }
    if placement.shared:
        _append_shared(share, moe, placement.shared)
    if width.size > 1:
        _cut_width(share, moe, width)
    return share


def _append_shared(share: dict[str, Tensor], moe: MoE, count: int) -> None:
    width, shared_width = moe.down.shape[2], 0 if moe.shared_down is None else moe.shared_down.shape[1]
    if shared_width != count * width:
        raise ValueError(
            f"the placement has shared={count}, and the shared expert's width is {shared_width}; "
            f"expected {count} times the routed experts' {width}"
        )
    if "gate_up_bias" in share or "down_bias" in share or (moe.weight_on_input and "shared_gate" in share):
        raise ValueError(
            f"the placement has shared={count}; expected 0, since with expert biases, or with both weight_on_input "
            "and shared_gate, the shared expert is not computed as the routed ones are"
        )
    halves = share.pop("shared_gate_up").unflatten(0, (-1, count, width))
    gate_up = halves.movedim(0, 2 if moe.interleaved else 1).flatten(1, 2)
    down = share.pop("shared_down").unflatten(1, (count, width)).movedim(1, 0)
    share.update(gate_up=torch.cat([share["gate_up"], gate_up]), down=torch.cat([share["down"], down]))


def _cut_width(share: dict[str, Tensor], moe: MoE, axis: Axis) -> None:
    width = moe.down.shape[2]
    if width < axis.size:
        raise ValueError(f"the experts' width is {width}; expected at least the {axis.size} ranks that cut it")
    step = ALIGNMENT if width % ALIGNMENT == 0 and width >= ALIGNMENT * axis.size else 1
    columns = torch.arange(width, device=moe.down.device).view(-1, step).tensor_split(axis.size)[axis.rank].flatten()
    rows = columns
    if moe.activation.gated:
        pairs = torch.stack([2 * columns, 2 * columns + 1], 1).flatten()
        rows = pairs if moe.interleaved else torch.cat([columns, columns + width])
    share["down"] = share["down"].index_select(2, columns)
    for name in {"gate_up", "gate_up_bias"} & share.keys():
        share[name] = share[name].index_select(1, rows)
    if axis.rank:
        share.pop("down_bias", None)  # it must enter the sum once
