"""Launches one variant's kernels."""

import struct
import threading
from collections.abc import Sequence
from functools import cache, partial

import torch

from ...problem import Problem
from ...torch_compat import raw_stream
from ..streams import on_forked_streams
from . import abi, driver
from .abi import ARGUMENTS
from .matrices import Matrix
from .nvrtc import cached_binary
from .variant import Grid, Kernel, Variant


class Launcher:
    """Holds one variant's kernels on one device, and the host memory that their parameters pass through."""

    def __init__(self, variant: Variant, kernels: Sequence[Kernel], matrices: Sequence[Matrix], device: int) -> None:
        architecture, self.device, self.partitions = variant.architecture, device, variant.partitions
        binary, box_widths = cached_binary(architecture, variant.header()), architecture.tma_box_widths(variant)
        *self.first, self.last = (driver.Function(binary, kernel, device, architecture.pdl) for kernel in kernels)
        self.parameters, self.lock = driver.Parameters(ARGUMENTS.size, len(box_widths)), threading.Lock()
        self.boxes = list(zip(matrices, box_widths, strict=False))

    def launch(self, grids: Sequence[Grid], arguments: bytearray) -> None:
        stream, parameters = raw_stream(self.device), self.parameters
        driver.ensure_context(self.device)
        with self.lock:
            parameters.arguments.raw = arguments
            if self.boxes:
                parameters.point_maps(self.boxes, struct.unpack_from("6Q", arguments, ARGUMENTS.offsets["matrices[0]"]))
            for function, grid in zip(self.first, grids, strict=False):
                function.launch(grid, stream, parameters)
            if self.partitions > 1:
                self._launch_partitions(grids[-1], arguments)
            self.last.launch(grids[-1], stream, parameters)

    def _launch_partitions(self, whole: Grid, arguments: bytearray) -> None:
        """Run each GEMM as one launch for each partition. That leaves the last launch only the combine."""
        grid = (max(1, whole[0] // self.partitions), *whole[1:])

        def launch(first: int, index: int) -> None:
            self.parameters.arguments.raw = ARGUMENTS.update(arguments, {"partition": first + index})
            self.last.launch(grid, torch.cuda.current_stream().cuda_stream, self.parameters)

        for first in (0, self.partitions):
            on_forked_streams(partial(launch, first), self.partitions, whole[0])
        self.parameters.arguments.raw = ARGUMENTS.update(arguments, {"partition": 2 * self.partitions})


launcher_for = cache(Launcher)


def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def table_words(p: Problem, variant: Variant) -> dict[str, int]:
    """Return the 32-bit words of the scheduler's tables, by argument, for as many groups as there can be."""
    tokens, slots, schedule = len(p.x), len(p.x) * p.top_k, variant.schedule
    groups = min(slots, p.experts) + (slots + tokens) // (schedule.group_tiles * schedule.tile_tokens) + 2
    counters = abi.counter_head_words(variant.partitions, p.experts) + groups * abi.PROGRESS.size // 4
    return {"counters": counters, "groups": groups * abi.GROUP.size // 4, "group_count": 1}
