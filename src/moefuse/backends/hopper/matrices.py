"""The weight matrices as TMA sees them, in the order of the kernels' `Matrix`."""

from typing import NamedTuple

from torch import Tensor

from ...problem import Problem


class Matrix(NamedTuple):
    """A stack `[experts, rows, depth]` within one of a problem's tensors. Offset and strides are in elements."""

    field: int  # of Problem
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

    def unreadable(self, tensor: Tensor) -> bool:
        """TMA needs one dimension dense, and the others' strides and the start on 16-byte boundaries."""
        experts, rows, depth = self.strides
        dense, other = (rows, depth) if self.transposed else (depth, rows)
        return dense != 1 or any(step == 0 or step % 8 for step in (experts, other)) or tensor.data_ptr() % 16 != 0


def matrices_of(p: Problem) -> tuple[Matrix, ...]:
    """Gate, up and down, then the shared expert's. An ungated expert's first matrix stands twice."""
    gate = up = _whole(p, "gate_up")
    if p.activation.gated and not (p.interleaved and gate.transposed):
        (experts, _, depth), (per_expert, per_row, per_k) = gate.shape, gate.strides
        gate = gate._replace(shape=(experts, p.width, depth), strides=(per_expert, per_row << p.interleaved, per_k))
        up = gate._replace(offset=per_row if p.interleaved else p.width * per_row)
    if p.shared_down is None:
        return gate, up, _whole(p, "down")
    shared = ("shared_activated", "shared_linear" if p.activation.gated else "shared_activated", "shared_down")
    return gate, up, *(_whole(p, name) for name in ("down", *shared))


def transposed_mask(p: Problem) -> int:
    """A bit for each gate and down matrix that is stored `[in, out]`. An up matrix lies as its gate does."""
    return sum(matrix.transposed << index for index, matrix in enumerate(matrices_of(p)) if index % 3 != 1)


def _whole(p: Problem, name: str) -> Matrix:
    tensor = getattr(p, name)
    experts, rows, depth = (1, *tensor.shape)[-3:]
    per_row, per_k = tensor.stride()[-2:]
    per_expert = tensor.stride(0) if experts > 1 else max(rows * per_row, depth * per_k)
    return Matrix(Problem._fields.index(name), 0, (experts, rows, depth), (per_expert, per_row, per_k))
