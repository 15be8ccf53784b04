"""The weight matrices as TMA sees them, in the order of the kernels' `Matrix`."""

from typing import NamedTuple

from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...problem import Problem


class Matrix(NamedTuple):
    """A stack `[experts, rows, depth]` within one of a problem's tensors. All is in units of 16 bits, packed or not."""

    field: str  # of Problem
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    @property
    def transposed(self) -> bool:
        return self.strides[2] != 1

    @property
    def run_stride(self) -> int:
        """From one dense run to the next: a row, or a column if transposed."""
        return self.strides[2 if self.transposed else 1]

    def unreadable(self, weight: Weight) -> bool:
        """TMA needs one dimension dense, and the others' strides and the start on 16-byte boundaries."""
        experts, rows, depth = self.strides
        dense, other = (rows, depth) if self.transposed else (depth, rows)
        misaligned = data_of(weight).data_ptr() % 16 != 0
        return dense != 1 or any(step == 0 or step % 8 for step in (experts, other)) or misaligned


def data_of(weight: Weight) -> Tensor:
    return weight.data if isinstance(weight, QuantizedWeight) else weight


def matrices_of(p: Problem) -> tuple[Matrix, ...]:
    """Gate, up and down, then the shared expert's. An ungated expert's first matrix stands twice."""
    routed = *_halves(p, "gate_up", bool(p.interleaved)), _whole(p, "down")
    if p.shared_down is None:
        return routed
    if p.shared_up is None:
        return *routed, *_halves(p, "shared_gate_up", False), _whole(p, "shared_down")
    return *routed, *(_whole(p, name) for name in ("shared_gate_up", "shared_up", "shared_down"))


def transposed_mask(p: Problem) -> int:
    """A bit for each gate and down matrix that is stored `[in, out]`. An up matrix lies as its gate does."""
    return sum(matrix.transposed << index for index, matrix in enumerate(matrices_of(p)) if index % 3 != 1)


def _halves(p: Problem, name: str, interleaved: bool) -> tuple[Matrix, Matrix]:
    both = _whole(p, name)
    if not p.activation.gated or (interleaved and both.transposed):
        return both, both
    (experts, rows, depth), (per_expert, per_row, per_k) = both.shape, both.strides
    gate = both._replace(shape=(experts, rows // 2, depth), strides=(per_expert, per_row << interleaved, per_k))
    return gate, gate._replace(offset=per_row if interleaved else rows // 2 * per_row)


def _whole(p: Problem, name: str) -> Matrix:
    tensor = data_of(getattr(p, name))
    experts, rows, depth = (1, *tensor.shape)[-3:]
    per_row, per_k = tensor.stride()[-2:]
    per_expert = tensor.stride(0) if experts > 1 else max(rows * per_row, depth * per_k)
    if tensor.itemsize == 1:  # rows that are not dense, or start on an odd byte, get a stride that is `unreadable`
        per_expert, per_row = (0 if step % 2 or per_k != 1 else step // 2 for step in (per_expert, per_row))
        depth, per_k = depth // 2, 1
    return Matrix(name, 0, (experts, rows, depth), (per_expert, per_row, per_k))
