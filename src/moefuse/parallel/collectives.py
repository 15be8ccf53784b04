"""Defines communication that autograd can follow. Sums are in float32."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..checks import FLOATS
from .ranks import Axis


def sum_over(axis: Axis, part: Tensor, *, in_rank_order: bool) -> Tensor:
    """Sum the ranks' float32 parts, for a loss that they have in common.

    An all-reduce adds in an order that depends on an element's position. `in_rank_order` gathers the parts instead.
    """
    return _Sum.apply(axis, in_rank_order, part)


def completing_gradients(axis: Axis, tensors: dict[str, Any], *, from_row: int = 0) -> dict[str, Any]:
    """Pass on tensors of which each rank uses a part. Backward, one all-reduce sums their gradients' rows."""
    trained = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor) and tensor.requires_grad}
    if axis.size == 1 or not trained or not torch.is_grad_enabled():
        return tensors
    return {**tensors, **dict(zip(trained, _SumGradients.apply(axis, from_row, *trained.values()), strict=True))}


def averaging_gradients(copies: Axis, divisor: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Pass on tensors that `copies` all hold. Backward, their gradients are summed and divided."""
    return {name: _Average.apply(copies, divisor, t) if t.requires_grad else t for name, t in tensors.items()}


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Axis, divisor: int, tensor: Tensor) -> Tensor:
        ctx.group, ctx.divisor = copies.group, divisor
        return tensor.view_as(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.group is None:
            return None, None, grad / ctx.divisor
        total = grad.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return None, None, total.div_(ctx.divisor).to(grad.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: Axis, in_rank_order: bool, part: Tensor) -> Tensor:
        if in_rank_order:
            parts = [torch.empty_like(part) for _ in range(axis.size)]
            dist.all_gather(parts, part, group=axis.group)
            return sum(parts, torch.zeros_like(part))
        total = part.clone()
        dist.all_reduce(total, group=axis.group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, grad


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: Axis, from_row: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.from_row = axis.group, from_row
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        parts = [grad[ctx.from_row :] for grad in grads]
        flat = torch.cat([part.flatten().float() for part in parts])
        dist.all_reduce(flat, group=ctx.group)
        totals = flat.split([part.numel() for part in parts])
        whole = [
            torch.cat([grad[: ctx.from_row], total.view(part.shape).to(grad.dtype)])
            for grad, part, total in zip(grads, parts, totals, strict=True)
        ]
        return None, None, *whole


class Exchange:
    """Sends each token once to each rank that `wanted` `[T, ranks]` marks, and brings a row back, by all-to-all.

    Building it waits for the device, to read the sizes. `trains` says whether this rank's tokens need gradients.
    Every rank raises unless all send the same `dtype`, which quantized weights do not settle.
    """

    def __init__(self, axis: Axis, wanted: Tensor, trains: bool, dtype: torch.dtype) -> None:
        counts = wanted.sum(0)
        mine = torch.stack([counts, torch.full_like(counts, trains), torch.full_like(counts, FLOATS.index(dtype))], 1)
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine, group=axis.group)
        self.sent, _, _, self.received, training, dtypes = torch.cat([mine, theirs], 1).T.tolist()
        for rank, other in enumerate(dtypes):
            if other != dtypes[0]:
                raise TypeError(
                    f"x has dtype {FLOATS[dtypes[0]]} on rank 0 and {FLOATS[other]} on rank {rank}; expected the same"
                )
        self.group, self.tokens, self.trains = axis.group, len(wanted), any(training)
        self.rows = wanted.T.nonzero_static(size=sum(self.sent))[:, 1]  # by rank, then by token
        self._in_flight: list[Any] = []

    def dispatch(self, x: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        """Start sending each token's row of both. The rows that come here may be read after `wait`."""
        if self.trains and not x.requires_grad:  # another rank will wait for this one's backward pass
            x = x.detach().requires_grad_()
        return _Dispatch.apply(self, x, choice)

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight.pop().wait()

    def combine(self, results: Tensor) -> Tensor:
        """Return float32 `[T, H]`, the sum of what the ranks made of each token."""
        return _Combine.apply(self, results)

    def _send(self, tensor: Tensor) -> Tensor:
        arriving = tensor.new_empty(sum(self.received), tensor.shape[1])
        leaving = tensor.index_select(0, self.rows)
        self._in_flight.append(dist.all_to_all_single(arriving, leaving, self.received, self.sent, self.group, True))
        return arriving

    def _return(self, tensor: Tensor) -> Tensor:
        returned = tensor.new_empty(len(self.rows), tensor.shape[1])
        dist.all_to_all_single(returned, tensor.contiguous(), self.sent, self.received, self.group)
        total = tensor.new_zeros(self.tokens, tensor.shape[1], dtype=torch.float32)
        for rows, part in zip(self.rows.split(self.sent), returned.split(self.sent), strict=True):
            total.index_add_(0, rows, part.float())  # one rank's rows are distinct, so the order is fixed
        return total


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        return tuple(map(exchange._send, tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(ctx.exchange._return(grad).to(grad.dtype) for grad in grads)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, results: Tensor) -> Tensor:
        ctx.exchange, ctx.dtype = exchange, results.dtype
        return exchange._return(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arriving = ctx.exchange._send(grad.to(ctx.dtype))
        ctx.exchange.wait()
        return None, arriving


class FixedExchange:
    """Acts as `Exchange` does, with `capacity` rows for each pair of ranks, so that no size is read on the host.

    `overflowed` marks the tokens that found no room at some rank. A spare row of x arrives as zeros, and one of
    `choice` as `filler`.
    """

    def __init__(self, axis: Axis, wanted: Tensor, capacity: int) -> None:
        tokens, spare = len(wanted), axis.size * capacity
        places = wanted.cumsum(0) - 1
        fits = wanted & (places < capacity)
        firsts = capacity * torch.arange(axis.size, device=wanted.device)
        self.group, self.overflowed = axis.group, (wanted & ~fits).any(1)
        self.slots = torch.where(fits, firsts + places, spare)  # [T, ranks]: each token's row in the buffer
        owners = torch.arange(tokens, device=wanted.device).repeat_interleave(axis.size)
        self.rows = owners.new_full((spare + 1,), tokens).scatter(0, self.slots.flatten(), owners)[:spare]

    def dispatch(self, x: Tensor, choice: Tensor, filler: float) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and not x.requires_grad and not torch.compiler.is_compiling():
            x = x.detach().requires_grad_()  # Another rank may wait for this one's backward pass.
        return _FixedDispatch.apply(self.group, self.rows, self.slots, filler, x, choice)

    def combine(self, results: Tensor) -> Tensor:
        return _FixedCombine.apply(self.group, self.rows, self.slots, results)


def _all_to_all(group: Any, leaving: Tensor) -> Tensor:
    arriving = leaving.new_empty(leaving.shape)
    dist.all_to_all_single(arriving, leaving.contiguous(), group=group)
    return arriving


def _send_rows(group: Any, rows: Tensor, tensor: Tensor, filler: float = 0.0) -> Tensor:
    return _all_to_all(group, F.pad(tensor, (0, 0, 0, 1), value=filler).index_select(0, rows))


def _return_rows(group: Any, slots: Tensor, tensor: Tensor) -> Tensor:
    returned = F.pad(_all_to_all(group, tensor), (0, 0, 0, 1))
    total = returned.index_select(0, slots[:, 0]).float()
    for rank in range(1, slots.shape[1]):
        total = total + returned.index_select(0, slots[:, rank])
    return total


class _FixedDispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: Any, rows: Tensor, slots: Tensor, filler: float, x: Tensor, choice: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.group = group
        ctx.save_for_backward(slots)
        return _send_rows(group, rows, x), _send_rows(group, rows, choice, filler)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (slots,) = ctx.saved_tensors
        return None, None, None, None, *(_return_rows(ctx.group, slots, grad).to(grad.dtype) for grad in grads)


class _FixedCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, rows: Tensor, slots: Tensor, results: Tensor) -> Tensor:
        ctx.group, ctx.dtype = group, results.dtype
        ctx.save_for_backward(rows)
        return _return_rows(group, slots, results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, _send_rows(ctx.group, ctx.saved_tensors[0], grad.to(ctx.dtype))
