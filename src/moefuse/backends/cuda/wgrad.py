"""Launches sm90/wgrad.cu, which computes the gradient of a stack of weights."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import present
from ..backward import Operand
from ..layout import is_dense
from ..stages import Plan
from . import wgmma
from .abi import WGRAD_ARGUMENTS
from .formats import C_TYPES
from .launcher import Launcher, sm_count
from .limits import MAX_ELEMENTS
from .nvrtc import cached_binary
from .variant import THREADS, Architecture, Kernel, declared

# TMA can only clip a box at the end of a dimension. So rows are addressed from the end of a window, which two more
# dimensions move to the end of the expert's rows: one forward by that many rows, and one back by the window's length.
WINDOW = 2**30
_KERNEL = Kernel("wgrad", 227 * 1024)
_MIN_COLUMNS = 128  # Narrower operands, such as a LoRA's, would be mostly padding.


class Variant(NamedTuple):
    experts: int
    sorted_columns: int
    gathered_columns: int
    sharing: int
    gathers_left: bool
    dtype: torch.dtype

    def header(self) -> str:
        constants = {**self._asdict(), "window": WINDOW, "pipeline_bytes": _KERNEL.shared_bytes}
        element = f"using Element = {C_TYPES[constants.pop('dtype')]};"
        wrappers = wgmma.wrappers([128], self.dtype)
        return "\n".join((element, *declared(constants), WGRAD_ARGUMENTS.declaration(), *wrappers))


def unsupported(out: Tensor, rows: int, weighted: bool) -> str | None:
    """Return why the kernel cannot sum so many rows into a gradient like `out`, or None."""
    if weighted:
        return "the routing weights are on the input"
    if out.dtype not in wgmma.PTX_TYPES:
        return "the weights are not bfloat16 or float16"
    if any(size < _MIN_COLUMNS or size % 8 for size in out.shape[1:]):
        return f"a size is under {_MIN_COLUMNS} or no multiple of 8"
    fits = 0 < rows < WINDOW and rows * max(out.shape[1:]) < MAX_ELEMENTS
    return None if fits else "there are no slots, or too many"


def reads(left: Operand, right: Operand, out: Tensor) -> bool:
    """Return whether exactly one operand is by row, and all three tensors are dense and of one dtype."""
    dense = all(t.dtype == out.dtype and is_dense(t) for t in (left.rows, right.rows, out))
    return dense and (left.sharing is None) != (right.sharing is None)


class Wgrad:
    """Computes `Backward.wgrad` for operands of one set of shapes, which pass `unsupported` and `reads`."""

    def __init__(self, architecture: Architecture, left: Operand, right: Operand, out: Tensor) -> None:
        self.gathers_left = right.sharing is None
        (by_token, sharing), (by_row, _) = (left, right) if self.gathers_left else (right, left)
        variant = Variant(len(out), by_row.shape[1], by_token.shape[1], present(sharing), self.gathers_left, out.dtype)
        self.launcher = Launcher(
            architecture, _binary(architecture, variant), [_KERNEL], out.device.index, WGRAD_ARGUMENTS, 2
        )
        row_bytes, (experts, rows, columns), parameters = 2 * by_row.shape[1], out.shape, self.launcher.parameters
        sizes, steps = (by_row.shape[1], WINDOW, len(by_row) + 1, WINDOW + 1), (row_bytes, row_bytes)
        parameters.add_map(by_row.data_ptr(), sizes, (*steps, 2**64 // WINDOW - row_bytes), (64, 64, 1, 1))
        parameters.add_map(out.data_ptr(), (columns, rows, experts), (2 * columns, 2 * rows * columns), (64, 16, 1))
        self.grids = [(sm_count(out.device) // 2 * 2, 1, 1, THREADS)]

    def __call__(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: None) -> None:
        by_token, by_row = (left.rows, right.rows) if self.gathers_left else (right.rows, left.rows)
        tensors = by_token, plan.slots, plan.bounds, plan.slots.new_zeros(1)
        self.launcher.launch(self.grids, _pack([*map(Tensor.data_ptr, tensors)]), (by_row.data_ptr(), out.data_ptr()))


_pack = WGRAD_ARGUMENTS.packer(["gathered", "slots", "bounds", "next_index"])


@cache
def _binary(architecture: Architecture, variant: Variant) -> bytes:
    return cached_binary(architecture, variant.header(), "wgrad.cu")
