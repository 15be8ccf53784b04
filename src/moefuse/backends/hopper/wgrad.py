"""Launch outer.cu, which sums the gradient of a stack of weights."""

import ctypes
import struct
import threading
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..backward import Operand
from ..layout import is_dense
from ..stages import Plan
from . import driver, source
from .compiler import cached_binary
from .formats import C_TYPES
from .launcher import THREADS
from .limits import MOST_ELEMENTS
from .wgmma import transposed_wgmma_in

# TMA can only cut a box short at the end of a dimension. So rows are addressed from the end of a window, which two
# more dimensions move to the end of the expert's rows: one by that many rows on, and one by the window's length back.
WINDOW = 2**30
_PIPELINE_BYTES = 227 * 1024
_LEAST_COLUMNS = 128  # narrower operands, such as an adapter's, would be mostly padding


class Variant(NamedTuple):
    experts: int
    sorted_columns: int
    gathered_columns: int
    sharing: int
    gathers_left: bool
    dtype: torch.dtype

    def headers(self) -> dict[str, str]:
        constants = {**self._asdict(), "window": WINDOW, "pipeline_bytes": _PIPELINE_BYTES}
        element = f"using Element = {C_TYPES[constants.pop('dtype')]};"
        wgmma = transposed_wgmma_in([128], source.PTX_TYPES[self.dtype])
        return source.as_headers((element, *source.declared(constants)), wgmma)


def takes(left: Operand, right: Operand, plan: Plan, out: Tensor) -> bool:
    tensors = (left.rows, right.rows, out)
    return (
        (left.sharing is None) != (right.sharing is None)
        and all(t.dtype == out.dtype and is_dense(t) for t in tensors)
        and out.dtype in source.PTX_TYPES
        and all(size >= _LEAST_COLUMNS and size % 8 == 0 for size in out.shape[1:])
        and 0 < plan.rows < WINDOW
        and max(left.rows.numel(), right.rows.numel()) < MOST_ELEMENTS
    )


def grouped_wgrad(left: Operand, right: Operand, plan: Plan, out: Tensor) -> None:
    """As `Backward.outer`, for operands that `takes` accepts."""
    (by_token, sharing), (by_row, _) = (left, right) if right.sharing is None else (right, left)
    assert sharing is not None
    variant = Variant(len(out), by_row.shape[1], by_token.shape[1], sharing, right.sharing is None, out.dtype)
    kernel, lock = _kernel(variant, out.device.index)
    tickets = plan.slots.new_zeros(1)
    arguments = struct.pack("4Q", *(tensor.data_ptr() for tensor in (by_token, plan.slots, plan.bounds, tickets)))

    driver.ensure_context(out.device.index)
    maps, row_bytes, (experts, rows, columns) = driver.MapArray(2), 2 * by_row.shape[1], out.shape
    sizes, steps = (by_row.shape[1], WINDOW, len(by_row) + 1, WINDOW + 1), (row_bytes, row_bytes)
    maps.encode(0, by_row.data_ptr(), sizes, (*steps, 2**64 // WINDOW - row_bytes), (64, 64, 1, 1))
    maps.encode(1, out.data_ptr(), (columns, rows, experts), (2 * columns, 2 * rows * columns), (64, 16, 1))

    held = ctypes.create_string_buffer(arguments)
    parameters = (ctypes.c_void_p * 2)(ctypes.addressof(held), maps.address)
    blocks = torch.cuda.get_device_properties(out.device).multi_processor_count // 2 * 2
    with lock:
        kernel.launch((blocks, 1, 1, THREADS), torch.cuda.current_stream().cuda_stream, ctypes.addressof(parameters))


@cache
def _kernel(variant: Variant, device: int) -> tuple[driver.Kernel, threading.Lock]:
    driver.ensure_context(device)
    module = driver.load_module(cached_binary(variant.headers(), "outer.cu"), device)
    return driver.Kernel(module, "outer", _PIPELINE_BYTES, 100), threading.Lock()
