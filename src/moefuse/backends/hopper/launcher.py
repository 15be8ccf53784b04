"""Launch one variant's kernels: two for up to 16 tokens, else four, and more in partitions."""

import ctypes
import struct
import threading
from functools import cache, partial
from typing import Any

import torch

from ...problem import QUANTIZABLE
from ...torch_compat import raw_stream
from ..streams import on_forked_streams
from . import driver, source
from .compiler import cached_binary
from .matrices import Matrix

THREADS = 512
MATRICES = 6
SIDES = 3  # of each tensor: scales, zero points, and factors for the sums
NO_SIDES = (0,) * SIDES * len(QUANTIZABLE)
_GIVEN = (
    *("x", "gate_up_bias", "down_bias", "weights", "ids", "expert_map"),
    *("router", "router_bias", "selection_bias", "shared_gate"),
)
GIVEN_FIELDS = _GIVEN
POINTERS = (  # `Arguments` of arguments.cuh, between the weights and the adapters
    *("out", *_GIVEN, "kept_logits", "kept_weights", "kept_ids", "saved", "shared_saved"),
    *("bounds", "grad_saved", "grad_weights"),
    *("counters", "partial_logits", "experts", "slot_weights", "shared_scores", "ranks", "slots", "group_count"),
    *("groups", "routed_x", "shared_x", "h", "shared_h", "parts"),
)
NO_ADAPTERS = (0,) * 8
_ARGUMENTS = struct.Struct(f"{MATRICES + len(NO_SIDES) + len(POINTERS)}Q6Q2f4i")


class Launcher:
    """One variant's kernels on one device, and the host memory that their parameters pass through."""

    def __init__(self, variant: source.Variant, matrices: tuple[Matrix, ...], device: int) -> None:
        driver.ensure_context(device)
        module, schedule = driver.load_module(cached_binary(variant.headers()), device), variant.schedule
        if not variant.routes:
            kernels = [("adopt_plan" if variant.role.one_gemm else "clear", 0)]
        else:
            kernels = [("few_logits", 0) if schedule.few_tokens else ("logits", source.LOGITS_SHARED_BYTES)]
        if not (schedule.few_tokens or variant.role.one_gemm):
            kernels += [("select", 0), ("sort", 0)]
        last = ("stream", 0) if schedule.streams else ("experts", source.pipeline_bytes(schedule))
        carveout = 28 if schedule.streams else 100  # percent; the streaming kernel's loads in flight need L1
        self.kernels = [driver.Kernel(module, *kernel, carveout) for kernel in (*kernels, last)]

        self.device, self.partitions, self.lock = device, variant.partitions, threading.Lock()
        box_widths = [
            min(128, schedule.packed_bytes) if variant.codings[i].widened else 128 for i in (0, 0, 1, 2, 2, 3)
        ]
        self.maps = driver.MatrixMaps(() if schedule.streams else matrices, box_widths)
        self.arguments = ctypes.create_string_buffer(_ARGUMENTS.size)
        self.parameters = (ctypes.c_void_p * 2)(ctypes.addressof(self.arguments), self.maps.address)

    def launch(self, grids: list[driver.Grid], arguments: list[Any]) -> None:
        stream, parameters = raw_stream(self.device), ctypes.addressof(self.parameters)
        driver.ensure_context(self.device)
        with self.lock:
            _ARGUMENTS.pack_into(self.arguments, 0, *arguments)
            if self.maps.matrices:
                self.maps.point_at(arguments)
            for kernel, grid in zip(self.kernels[:-1], grids, strict=False):
                kernel.launch(grid, stream, parameters)
            if self.partitions > 1:
                self._launch_shares(grids[-1][0], arguments)
            self.kernels[-1].launch(grids[-1], stream, parameters)

    def _launch_shares(self, processors: int, arguments: list[Any]) -> None:
        """Both GEMMs, each as one launch for each share. That leaves the last launch only the sum."""
        grid = (max(1, processors // self.partitions), 1, 1, THREADS)

        def launch(first: int, index: int) -> None:
            _ARGUMENTS.pack_into(self.arguments, 0, *arguments[:-1], first + index)
            self.kernels[-1].launch(grid, torch.cuda.current_stream().cuda_stream, ctypes.addressof(self.parameters))

        for first in (0, self.partitions):
            on_forked_streams(partial(launch, first), self.partitions, processors)
        _ARGUMENTS.pack_into(self.arguments, 0, *arguments[:-1], 2 * self.partitions)


launcher_for = cache(Launcher)
