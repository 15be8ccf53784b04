"""Offers the layer with its experts spread over ranks."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ..activations import Activation
from ..checks import FLOATS, check_tensor
from ..formats import QuantizedWeight, Weight
from ..formats.activation import ACTIVATION_FORMATS, shared_activation_format
from ..formats.scaled import has_block_scales
from ..functional import RoutingResult, fused_experts, route_tokens
from ..layer import MATRICES, PARAMETERS, MoE
from ..placement import STACKS, Placement, check_placement, fuse_shared_experts
from ..problem import LoRA, Routed
from ..routing import Routing, count_tokens
from ..settings import current_options, options
from .adapters import own_adapter
from .collectives import Exchange, FixedExchange, completing_gradients, sum_over
from .ranks import agree, all_gather, ranks_of
from .sharding import shard_of
from .state import ShardedWeights

_GATE = Routing(1, scoring="sigmoid")  # a shared expert's gate is a router with one choice


class ExpertParallel(ShardedWeights):
    """Holds this rank's shard of `moe`, under the same names. All ranks build it and call it together.

    group: a process group, or a DeviceMesh whose dimension "ep" deals out the experts and "tp" cuts their width.
    tokens: "replicated" if every rank passes the same x, or "sharded" if each passes its own.
    placement: by default the one that `moe` was loaded with, or else contiguous.
    capacity: with sharded tokens, the most that a rank sends to any one rank in a call, which then never waits for the
        host. A token that finds no room comes out as NaN, and is counted in `overflowed`.
    """

    def __init__(
        self,
        moe: MoE,
        group: ProcessGroup | DeviceMesh | None = None,
        *,
        tokens: str = "replicated",
        placement: Placement | None = None,
        capacity: int | None = None,
    ) -> None:
        super().__init__()
        self._ranks, self.tokens, self.capacity = ranks_of(group), tokens, capacity
        settings: dict[str, Any] | Exception
        try:
            self.placement = self._checked_placement(moe, placement)
            settings = self._adopt(moe)
        except Exception as error:
            settings = error
        agree(settings, self._ranks.everyone)
        self._expert_ranks = all_gather(self._ranks.everyone.group, self.placement.rank)
        self._build_tables(self.down.device)
        self._distribute(group)

    def forward(
        self,
        x: Tensor,
        *,
        return_routing: bool = False,
        gate_up_lora: LoRA | None = None,
        down_lora: LoRA | None = None,
    ) -> Any:
        """Act as `MoE.forward` does. The routing is of this rank's x, with ids and counts over all the experts.

        An adapter's factors are those of all experts, the same on every rank, or of `placement.local_experts` alone.
        """
        own = self._local_stacks()
        rows = self._checked_rows(x, own)
        for name, lora in (("gate_up", gate_up_lora), ("down", down_lora)):
            if lora is not None:
                where = self.placement, self._cut, self._ranks, self.tokens
                own[f"{name}_lora"] = own_adapter(name, lora, rows.shape[1], *where)
        if self._holders.device != rows.device:
            self._build_tables(rows.device)
        routed = route_tokens(rows, self.router, self.routing, self.router_bias, self.selection_bias)
        shared: dict[str, Any] = {}
        if self.shared_gate_up is not None and self.shared_down is not None:
            shared.update(shared_gate_up=self.shared_gate_up, shared_down=self.shared_down)
        if self.shared_gate is not None:
            shared["score"] = route_tokens(rows, self.shared_gate[None], _GATE).weights
        run = self._replicated if self.tokens == "replicated" else self._sharded
        y = run(rows, routed, own, shared).view(x.shape).to(rows.dtype)
        return (y, RoutingResult(*routed, count_tokens(routed.ids, self.placement.experts))) if return_routing else y

    def extra_repr(self) -> str:
        hidden, width = self.down.shape[1], len(self._cut.columns)
        held = f"{len(self.placement.local_experts)} of {self.placement.experts}"
        return f"{hidden=}, {width=}, experts={held}, top_k={self.routing.top_k}, tokens={self.tokens}"

    def _replicated(self, x: Tensor, routed: Routed, own: dict[str, Any], shared: dict[str, Any]) -> Tensor:
        everyone, invariant = self._ranks.everyone, current_options().batch_invariant
        # The router lies upstream of this sum. So its gradient is whole, and an auxiliary loss counts once.
        shared = completing_gradients(everyone, {"x": x, "weights": routed.weights, **shared})
        x, weights, ids = shared.pop("x"), shared.pop("weights"), routed.ids
        if self.placement.shared:
            if invariant:
                raise ValueError("batch_invariant is True; expected False, since the placement fuses shared experts")
            weights, ids = fuse_shared_experts(weights, ids, self.placement, score=shared.get("score", 1.0))
            stacks, first = {name: own[name] for name in ("gate_up", "down")}, len(self.placement.local_experts)
            own = own | completing_gradients(self._ranks.experts, stacks, from_row=first)
        part = self._experts(x, weights, ids, own).float()
        if "shared_down" in shared:
            turn = slice(everyone.rank, None, everyone.size)
            if invariant:  # a token's place in the batch must not decide which part it is added to
                turn = slice(0 if everyone.rank else None)
            part[turn] += self._shared_expert(x, turn, **shared)
        return sum_over(everyone, part, in_rank_order=invariant)

    def _sharded(self, x: Tensor, routed: Routed, own: dict[str, Any], shared: dict[str, Any]) -> Tensor:
        wanted = self._holders[routed.ids].any(1)
        if self.capacity is not None:
            return self._with_capacity(
                x, routed, own, shared, FixedExchange(self._ranks.everyone, wanted, self.capacity)
            )
        choice = torch.cat([routed.weights, routed.ids.float()], 1)  # one message: every id is exact in float32
        exchange = Exchange(self._ranks.everyone, wanted, torch.is_grad_enabled() and x.requires_grad, x.dtype)
        rows, choice = exchange.dispatch(x, choice)
        at_home = self._shared_expert(x, slice(None), **shared) if shared else None
        exchange.wait()
        weights, ids = choice.chunk(2, 1)
        y = exchange.combine(self._experts(rows, weights, ids.int(), own))
        return y if at_home is None else y + at_home

    def _with_capacity(
        self, x: Tensor, routed: Routed, own: dict[str, Any], shared: dict[str, Any], exchange: FixedExchange
    ) -> Tensor:
        """Run sharded tokens without the host. What would raise there turns a token's output into NaN here."""
        # A negative number names x's dtype. It fills a last column, and the spare rows, where it is no expert's id.
        top_k, dtype = self.routing.top_k, -1.0 - FLOATS.index(x.dtype)
        choice = F.pad(torch.cat([routed.weights, routed.ids.float()], 1), (0, 1), value=dtype)
        rows, choice = exchange.dispatch(x, choice, dtype)
        weights, ids, dtypes = choice.split([top_k, top_k, 1], 1)
        y = exchange.combine(self._experts(rows, weights, ids.int().clamp(min=-1), own))
        y = y + self._shared_expert(x, slice(None), **shared) if shared else y
        self.overflowed.add_(exchange.overflowed.sum())
        return y + torch.where(exchange.overflowed | (dtypes != dtype).any(), torch.nan, 0.0)[:, None]

    def _experts(self, x: Tensor, weights: Tensor, ids: Tensor, own: dict[str, Any]) -> Tensor:
        keywords = own | {name: getattr(self, name) for name in ("activation", "interleaved", "weight_on_input")}
        empty = keywords.pop("down_bias") if self._ranks.width.rank else None
        y = fused_experts(x, weights=weights, ids=ids, expert_map=self._expert_map, **keywords)
        return y if empty is None else y + empty.sum()  # With a gradient, it joins the ranks' norm of that bias.

    def _shared_expert(
        self, x: Tensor, rows: slice, shared_gate_up: Weight, shared_down: Weight, score: Tensor | None = None
    ) -> Tensor:
        x, precision = x[rows], current_options().precision
        ids = x.new_zeros(x.shape[0], 1, dtype=torch.int32)
        weights = torch.ones_like(ids, dtype=torch.float32) if score is None else score[rows]
        # As in `MoE`, a shared expert in another format than the routed ones keeps x's dtype.
        format = shared_activation_format(precision, (self.gate_up, self.down), shared_gate_up, shared_down)
        with options(precision="a16") if precision in ACTIVATION_FORMATS and not format else nullcontext():
            return fused_experts(x, shared_gate_up[None], shared_down[None], weights, ids, activation=self.activation)

    def _checked_rows(self, x: Tensor, own: dict[str, Any]) -> Tensor:
        """Return x as `[T, H]`, refused or cast before anything is sent."""
        check_tensor("x", x, getattr(x, "shape", ()), FLOATS, self.down.device)
        if x.dim() == 0 or x.shape[-1] != self.down.shape[1]:
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {self.down.shape[1]}]")
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        else:
            for name in MATRICES:
                if isinstance(matrix := own.get(name, getattr(self, name)), Tensor) and x.dtype != matrix.dtype:
                    raise TypeError(f"x has dtype {x.dtype}; expected {matrix.dtype}")
        return x.reshape(-1, x.shape[-1])

    def _checked_placement(self, moe: MoE, placement: Placement | None) -> Placement:
        if not isinstance(moe, MoE):
            raise TypeError(f"moe is a {type(moe).__name__}; expected a MoE")
        other = [*moe._extras, *(f"{name} as a pair" for name in moe._pairs)]
        if not isinstance(moe.activation, Activation):
            other.append("a function as its activation")
        if other:
            raise ValueError(f"moe has {other[0]}; expected a layer without, which is all that can be sharded")
        if self.tokens not in ("replicated", "sharded"):
            raise ValueError(f"tokens is {self.tokens!r}; expected 'replicated' or 'sharded'")
        if self.capacity is not None:
            if not isinstance(self.capacity, int) or isinstance(self.capacity, bool) or self.capacity < 1:
                raise ValueError(f"capacity is {self.capacity!r}; expected a positive int or None")
            if self.tokens != "sharded":
                raise ValueError(f"capacity is {self.capacity}; expected None, since replicated tokens need no buffer")
        axis, experts = self._ranks.experts, moe.router.shape[0]
        if placement is None:
            placement = moe.placement or Placement(experts=experts, ranks=axis.size, rank=axis.rank)
        check_placement(placement)
        for name, expected in (("experts", experts), ("ranks", axis.size), ("rank", axis.rank)):
            if (given := getattr(placement, name)) != expected:
                raise ValueError(f"the placement has {name}={given}; expected {expected}, as the layer and group do")
        if moe.placement is not None and (held := moe.placement.local_experts) != placement.local_experts:
            raise ValueError(f"moe holds the experts {held}; expected the placement's {placement.local_experts}")
        if placement.shared and self.tokens == "sharded":
            raise ValueError(f"the placement has shared={placement.shared}; expected 0 with sharded tokens")
        return placement

    def _adopt(self, moe: MoE) -> dict[str, Any]:
        """Take this rank's shard, and return what the ranks must agree on."""
        self.routing, self.activation, self.router_dtype = moe.routing, moe.activation, moe.router_dtype
        self.interleaved, self.weight_on_input = moe.interleaved, moe.weight_on_input
        settings = {
            name: getattr(self, name) for name in ("tokens", "capacity", "routing", "activation", "interleaved")
        }
        settings |= {"weight_on_input": self.weight_on_input, "the number of ranks along tp": self._ranks.width.size}
        shard, self._cut = shard_of(moe, self.placement, self._ranks.width)
        self._hold(shard)
        self.train(moe.training)
        for name in (*PARAMETERS, "selection_bias"):
            settings[name] = _described(getattr(moe, name), self.placement.experts if name in STACKS else None)
        return settings | {"placement.owners": self.placement.owners, "placement.shared": self.placement.shared}

    def _build_tables(self, device: torch.device) -> None:
        """Build the maps. As buffers, `to_empty` would wipe them and DistributedDataParallel would copy rank 0's."""
        with torch.inference_mode(False), torch.device(device):
            self.overflowed = torch.zeros((), dtype=torch.int64)
            self._expert_map = self.placement.expert_map
            self._holders = torch.tensor(self.placement.owners)[:, None] == torch.tensor(self._expert_ranks)


def _described(tensor: Weight | None, experts: int | None) -> str:
    if tensor is None:
        return "absent"
    shape = [experts or tensor.shape[0], *tensor.shape[1:]]
    if isinstance(tensor, QuantizedWeight):
        return f"{tensor.format} {shape} in {'blocks' if has_block_scales(tensor) else 'groups'} of {tensor.group_size}"
    return f"{tensor.dtype} {shape}{'' if tensor.requires_grad else ', frozen'}"
