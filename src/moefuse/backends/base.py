"""What a backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..problem import Problem
from ..routing import Routing
from . import torch_stages
from .backward import IN_TORCH, Backward
from .staging import Stages

Forward = Callable[..., None]  # (problem, out, routed), and in training a fourth, `saved`: see `Backend.saves`

SCRATCH_BYTES = 3 * 2**29  # of one `Forward`; leaves room under 2 GiB for tables and copies of strided inputs
MOST_TOKENS = 2**22  # their tiles must fit a launch grid's second dimension


class Backend(ABC):
    """Computes checked problems of at least one token, outside autograd, on the current device and stream."""

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Why nothing can run on this device, or None."""

    @abstractmethod
    def declines(self, problem: Problem) -> str | None:
        """Why this problem, with all of its options, cannot run on a device that is available, or None."""

    def tokens_per_call(self, problem: Problem) -> int:
        """The most tokens that a `Forward` is given at once."""
        p = problem
        rows = (p.top_k + 1) * p.x.shape[1] + p.top_k * p.width + p.shared_width
        tables = 16 * p.experts + 32 * p.top_k  # logits in up to four partial sums, and the sort
        return max(1, min(MOST_TOKENS, SCRATCH_BYTES // (rows * p.x.itemsize + tables)))

    def schedules(self, problem: Problem) -> Sequence[Any]:
        """The ways to run it that are worth timing, the cost model's choice first. Each is known by its `repr`.

        Under `batch_invariant` they all give the same bits.
        """
        return (None,)

    @abstractmethod
    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        """A function for all problems that have this one's options, sizes, strides, dtypes and alignment.

        It fills `out`, and `routed` if that is given. Both are contiguous and share no memory with an input.
        `schedule` is one of `schedules(problem)`, or None for the first.
        """

    def saves(self, problem: Problem) -> bool:
        """Whether `prepare`'s function takes a `Saved` as an optional fourth argument, and fills it.

        It is given one only if gradients are wanted, 16-byte aligned, and `out` must get the same bits as without.
        Where this is False the function never sees one, and `Backward.project` computes the first GEMM again.
        """
        return False

    def backward(self, device: torch.device) -> Backward:
        """What runs the backward pass on a device that is available: by default the portable kernels.

        To take over one half, subclass `triton.backward.TritonBackward`. `through_down` and `through_gate_up` are the
        activations' half, and `outer` is the weights'.
        """
        from . import triton  # which derives from this class

        return IN_TORCH if triton.backend.unavailable(device) else triton.backend.backward(device)

    def for_adapters(self) -> "Backend | None":
        """What computes the problems that have a `LoRA`, and `saves` for them. With None, dispatch passes them on."""
        return None

    def stages(self, device: torch.device) -> Stages:
        """What runs `moefuse.stages` on a device that is available."""
        return torch_stages.STAGES

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, selection_bias: Tensor | None, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        """As `routing.choose`."""
