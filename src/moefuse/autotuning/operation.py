"""What the tuner needs of anything that it tunes, and the makings of its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..formats import Weight
from ..settings import Options

SKEW = 0.3  # the spread of what all tokens' logits have in common, over that of the rest: some experts are popular


class Operation(ABC):
    """One checked call on one backend."""

    backend: str
    options: Options
    tokens: int
    device: torch.device
    dtype: torch.dtype  # of plain activations
    matrices: dict[str, Weight]  # the experts', by name

    @abstractmethod
    def key_fields(self) -> list[str]:
        """Its name, and what else changes the work. Nothing that follows from T, and nothing of a caller's outputs."""

    @abstractmethod
    def schedules(self) -> Sequence[Any]:
        """As `Backend.schedules`."""

    @abstractmethod
    def with_own_inputs(self, tokens: int, seed: int = 0) -> Self:
        """About that many tokens, with realistic routing. Of the caller's tensors it keeps only the experts'."""

    # The rest is for an operation that has its own inputs.

    @abstractmethod
    def with_new_outputs(self) -> Self:
        """Full of NaN, so that whatever is not written fails the check."""

    @abstractmethod
    def prepare(self, schedule: Any) -> Callable[[Self], None]:
        """A function that fills the outputs of any operation of this one's sizes."""

    @abstractmethod
    def result(self) -> Tensor:
        """The outputs' values, with a row for each token."""

    @abstractmethod
    def expected(self, tokens: Tensor) -> Tensor:
        """The reference's `result()[tokens]`."""

    def rounded_to(self) -> list[str]:
        """The formats that activations take whatever the precision."""
        return []

    def is_capturable(self) -> bool:
        return self.device.type == "cuda" and self.backend != "reference"


class Draws:
    """Random float32 tensors, from a generator of their own."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=self._generator, device=self._device, dtype=torch.float32)

    def skewed(self, tokens: int, columns: int) -> Tensor:
        return self.normal(tokens, columns).add_(self.normal(1, columns), alpha=SKEW)

    def choice(self, tokens: int, top_k: int, experts: int) -> tuple[Tensor, Tensor]:
        """Weights and int64 ids. The first token takes expert 0, so that a rank with the first experts has work."""
        logits = self.skewed(tokens, max(experts, top_k))
        logits[0, 0] = logits.max() + 1
        best, ids = logits.topk(top_k)
        return best.softmax(-1), ids


def for_reference(rows: Tensor) -> Tensor:
    """float32 becomes float64, since torch's own float32 products may be set to TF32."""
    return rows.double() if rows.dtype == torch.float32 and not rows.is_mps else rows
