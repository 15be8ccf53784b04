"""The grouped GEMMs that a call runs, and their weight matrices as the kernels address them."""

from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...problem import LoRA, Problem
from . import gguf


class Matrix(NamedTuple):
    """Describes a stack `[experts, rows, K]` within one of a problem's tensors, in 16-bit units, packed or not."""

    field: str  # This names the tensor in `Problem`.
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    @property
    def transposed(self) -> bool:
        return self.strides[2] != 1

    @property
    def run_stride(self) -> int:
        """Return the stride from one contiguous run to the next: a row, or a column if transposed."""
        return self.strides[2 if self.transposed else 1]

    def unreadable(self, weight: Weight) -> bool:
        """Return whether it lacks a contiguous dimension, or the alignment that TMA and vector loads need."""
        experts, rows, k = self.strides
        dense, other = (rows, k) if self.transposed else (k, rows)
        misaligned, unit = _data_of(weight).data_ptr() % 16 != 0, gguf.stride_step(weight)
        return dense != 1 or any(step == 0 or step % unit for step in (experts, other)) or misaligned


class Role(Enum):
    """Says what the kernels compute. Each name is also a constant in C++."""

    INFERENCE = auto()
    SAVES = auto()  # This forward pass also stores the pre-activations.
    DOWN_DGRAD = auto()  # The first GEMM takes grad_y through down, and its epilogue back through the activation.
    GATE_UP_DGRAD = auto()  # The second GEMM takes grad_preact through gate_up, and the combine has no weights.

    @property
    def dgrad(self) -> bool:
        return self in (Role.DOWN_DGRAD, Role.GATE_UP_DGRAD)


class Gemms(NamedTuple):
    """Describes the kernels' two grouped GEMMs: the first from H to `width` columns, and the second back."""

    role: Role
    matrices: tuple[Matrix, ...]  # Gate, up and down, then the shared expert's. Without a gate the first stands twice.
    width: int
    loras: tuple[LoRA | None, LoRA | None]
    adds_to_out: bool = False

    @classmethod
    def forward(cls, p: Problem) -> "Gemms":
        first = _halves(p, "gate_up", bool(p.interleaved)) if p.up is None else (_whole(p, "gate_up"), _whole(p, "up"))
        matrices = [*first, _whole(p, "down")]
        if p.shared_up is not None:
            matrices += (_whole(p, name) for name in ("shared_gate_up", "shared_up", "shared_down"))
        elif p.shared_down is not None:
            matrices += *_halves(p, "shared_gate_up", False), _whole(p, "shared_down")
        return cls(Role.INFERENCE, tuple(matrices), p.width, (p.gate_up_lora, p.down_lora))

    @classmethod
    def dgrad(cls, p: Problem, role: Role) -> "Gemms":
        """Describe a dgrad, which runs one GEMM on a weight's transpose. The idle GEMM has the weight itself."""
        name = {Role.DOWN_DGRAD: "down", Role.GATE_UP_DGRAD: "gate_up"}[role]
        stored, lora = _whole(p, name), transposed_lora(getattr(p, f"{name}_lora"))
        (experts, rows, k), (per_expert, per_row, per_k) = stored.shape, stored.strides
        matrix = Matrix(name, 0, (experts, k, rows), (per_expert, per_k, per_row))
        if role is Role.DOWN_DGRAD:
            return cls(role, (matrix, matrix, stored), p.width, (lora, None))
        return cls(role, (stored, stored, matrix), rows, (None, lora))

    @property
    def fields(self) -> list[str]:
        """Name the tensor of each gate and down matrix. An up matrix has its gate's format and layout."""
        return [matrix.field for index, matrix in enumerate(self.matrices) if index % 3 != 1]

    def weights(self, p: Problem) -> list[Weight]:
        return [getattr(p, field) for field in self.fields]

    @property
    def transposed_mask(self) -> int:
        """Return a bit for each gate and down matrix whose K dimension is strided."""
        return sum(matrix.transposed << index for index, matrix in enumerate(self.matrices) if index % 3 != 1)


def transposed_lora(lora: LoRA | None) -> LoRA | None:
    return lora and LoRA(lora.b.mT, lora.a.mT, lora.scale)


def _data_of(weight: Weight) -> Tensor:
    return weight.data if isinstance(weight, QuantizedWeight) else weight


def _halves(p: Problem, name: str, interleaved: bool) -> tuple[Matrix, Matrix]:
    both = _whole(p, name)
    if not p.activation.gated or (interleaved and both.transposed):
        return both, both
    (experts, rows, k), (per_expert, per_row, per_k) = both.shape, both.strides
    gate = both._replace(shape=(experts, rows // 2, k), strides=(per_expert, per_row << interleaved, per_k))
    return gate, gate._replace(offset=per_row if interleaved else rows // 2 * per_row)


def _whole(p: Problem, name: str) -> Matrix:
    tensor = _data_of(getattr(p, name))
    experts, rows, k = (1, *tensor.shape)[-3:]
    per_row, per_k = tensor.stride()[-2:]
    per_expert = tensor.stride(0) if experts > 1 else max(rows * per_row, k * per_k)
    if tensor.itemsize == 1:  # Rows that are not dense, or start on an odd byte, get a stride that is `unreadable`.
        per_expert, per_row = (0 if step % 2 or per_k != 1 else step // 2 for step in (per_expert, per_row))
        k, per_k = k // 2, 1
    return Matrix(name, 0, (experts, rows, k), (per_expert, per_row, per_k))
