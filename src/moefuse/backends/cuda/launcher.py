"""Launches one variant's kernels."""

import struct
import threading
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import accumulate

import torch

from ...formats import QuantizedWeight
from ...problem import Problem
from ...torch_compat import raw_stream
from ..streams import on_forked_streams
from . import abi, driver
from .abi import ARGUMENTS
from .matrices import Gemms, Matrix
from .nvrtc import cached_binary
from .variant import Architecture, Grid, Kernel, Variant


class Launcher:
    """Holds a sequence of kernels on one device, and the host memory that their parameters pass through."""

    partitions = 1

    def __init__(
        self,
        architecture: Architecture,
        binary: bytes,
        kernels: Sequence[Kernel],
        device: int,
        arguments: abi.Struct,
        maps: int = 0,
    ) -> None:
        *self.first, self.last = (driver.Function(binary, kernel, device, architecture.pdl) for kernel in kernels)
        self.device, self.parameters, self.lock = device, driver.Parameters(arguments.size, maps), threading.Lock()

    def launch(self, grids: Sequence[Grid], arguments: bytearray, starts: Sequence[int] = ()) -> None:
        """Launch each kernel on its grid. `starts` are the addresses of the tensor maps, if the arguments lack them."""
        stream, parameters = raw_stream(self.device), self.parameters
        driver.ensure_context(self.device)
        with self.lock:
            parameters.arguments.raw = arguments
            self._point_maps(arguments, starts)
            for function, grid in zip(self.first, grids, strict=False):
                function.launch(grid, stream, parameters)
            if self.partitions > 1:
                self._launch_partitions(grids[-1], arguments)
            self.last.launch(grids[-1], stream, parameters)

    def _point_maps(self, arguments: bytearray, starts: Sequence[int]) -> None:
        self.parameters.point_maps((), starts)

    def _launch_partitions(self, whole: Grid, arguments: bytearray) -> None:
        """Run each GEMM as one launch for each partition. That leaves the last launch only the combine."""
        grid = (max(1, whole[0] // self.partitions), *whole[1:])

        def launch(first: int, index: int) -> None:
            self.parameters.arguments.raw = ARGUMENTS.update(arguments, {"partition": first + index})
            self.last.launch(grid, torch.cuda.current_stream().cuda_stream, self.parameters)

        for first in (0, self.partitions):
            on_forked_streams(partial(launch, first), self.partitions, whole[0])
        self.parameters.arguments.raw = ARGUMENTS.update(arguments, {"partition": 2 * self.partitions})


class LayerLauncher(Launcher):
    """Launches one variant of layer.cu."""

    def __init__(self, variant: Variant, kernels: Sequence[Kernel], matrices: Sequence[Matrix], device: int) -> None:
        architecture, self.partitions = variant.architecture, variant.partitions
        binary, box_widths = cached_binary(architecture, variant.header()), architecture.tma_box_widths(variant)
        super().__init__(architecture, binary, kernels, device, ARGUMENTS, len(box_widths))
        self.boxes = list(zip(matrices, box_widths, strict=False))

    def _point_maps(self, arguments: bytearray, starts: Sequence[int]) -> None:
        if self.boxes:
            self.parameters.point_maps(
                self.boxes, struct.unpack_from("6Q", arguments, ARGUMENTS.offsets["matrices[0]"])
            )


launcher_for = cache(LayerLauncher)


def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def table_words(p: Problem, variant: Variant) -> dict[str, int]:
    """Return the 32-bit words of the scheduler's tables, by argument, for as many groups as there can be."""
    tokens, slots, schedule = len(p.x), len(p.x) * p.top_k, variant.schedule
    groups = min(slots, p.experts) + (slots + tokens) // (schedule.group_tiles * schedule.tile_tokens) + 2
    counters = abi.counter_head_words(variant.partitions, p.experts) + groups * abi.PROGRESS.size // 4
    return {"counters": counters, "groups": groups * abi.GROUP.size // 4, "group_count": 1}


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Return where buffers of those bytes start in one allocation, and then its size."""
    return list(accumulate((-(-size // 256) * 256 for size in sizes), initial=0))


def weight_arguments(p: Problem, gemms: Gemms, variant: Variant) -> dict[str, tuple[str, int]]:
    """Return each argument that points into a weight: its tensor's path in the problem, and its offset in bytes."""
    found = {}
    for index, (field, offset, *_) in enumerate((gemms.matrices * 2)[:6]):
        found[f"matrices[{index}]"] = (
            f"{field}.data" if isinstance(getattr(p, field), QuantizedWeight) else field,
            2 * offset,
        )
    for tensor, (field, layout) in enumerate(zip(gemms.fields, variant.layouts, strict=False)):
        parts = enumerate(layout.params, len(layout.params) * tensor)
        found |= {f"params[{index}]": (f"{field}.{part}", 0) for index, part in parts if part}
    return found
