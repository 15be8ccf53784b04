"""Launch the kernels: two for up to 16 tokens, else four."""

import ctypes
import struct
import threading
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from ...problem import Problem, Routed
from ...tuning import hopper as tuning
from ..layout import VECTORS, not_dense, with_dense_copies
from . import driver, source
from .compiler import cached_binary
from .matrices import Matrix, matrices_of, transposed_mask

Grid = tuple[int, int, int]

_THREADS = 512
_MATRICES = 6
_ARGUMENTS = struct.Struct("32Q3i4x")  # `Arguments` of arguments.cuh
_GIVEN = tuple(  # the tensors that follow `out` there
    Problem._fields.index(name)
    for name in (
        *("x", "gate_up_bias", "down_bias", "weights", "ids", "expert_map"),
        *("router", "router_bias", "selection_bias", "shared_gate"),
    )
)


class Launcher:
    """One variant's kernels on one device, and the host memory that their parameters pass through."""

    def __init__(self, variant: source.Variant, matrices: tuple[Matrix, ...], device: int) -> None:
        driver.ensure_context(device)
        module, schedule = driver.load_module(cached_binary(variant.headers()), device), variant.schedule
        if not variant.routes:
            kernels = [("clear", 256, 0)]
        else:
            kernels = [("few_logits", 256, 0) if schedule.few_tokens else ("logits", 256, source.LOGITS_SHARED_BYTES)]
        if not schedule.few_tokens:
            kernels += [("select", _THREADS, 0), ("sort", _THREADS, 0)]
        last = ("stream", _THREADS, 0) if schedule.streams else ("experts", _THREADS, source.pipeline_bytes(schedule))
        carveout = 28 if schedule.streams else 100  # percent; the streaming kernel's loads in flight need L1
        self.kernels = [driver.Kernel(module, *kernel, carveout) for kernel in (*kernels, last)]

        self.device, self.lock = device, threading.Lock()
        self.maps = driver.TensorMaps(() if schedule.streams else matrices, _MATRICES)
        self.arguments = ctypes.create_string_buffer(_ARGUMENTS.size)
        self.parameters = (ctypes.c_void_p * 2)(ctypes.addressof(self.arguments), self.maps.address)

    def launch(self, grids: list[Grid], arguments: list[int]) -> None:
        stream, parameters = torch._C._cuda_getCurrentRawStream(self.device), ctypes.addressof(self.parameters)
        driver.ensure_context(self.device)
        with self.lock:
            _ARGUMENTS.pack_into(self.arguments, 0, *arguments)
            if self.maps.matrices:
                self.maps.point_at(arguments)
            for kernel, grid in zip(self.kernels, grids, strict=True):
                kernel.launch(grid, stream, parameters)


_launcher = cache(Launcher)


class Call:
    """Computes the problems that have this one's sizes, strides and dtypes. Keeps none of its tensors."""

    def __init__(self, p: Problem) -> None:
        schedule, matrices = tuning.schedule(p, transposed_mask(p) != 0), matrices_of(p)
        processors = torch.cuda.get_device_properties(p.x.device).multi_processor_count
        self.launcher = _launcher(source.variant_of(p, schedule, processors), matrices, p.x.device.index)
        self.starts = [(matrix.field, 2 * matrix.offset) for matrix in (matrices * 2)[:_MATRICES]]
        self.copied = not_dense(p, (*VECTORS, "router"))

        (tokens, hidden), logits, side = p.x.shape, source.logit_count(p), tuning.ROUTER_TILE
        slots = tokens * p.top_k
        if p.routing is None:
            splits, self.grids = 0, [(1, 1, 1)]
        elif schedule.few_tokens:
            splits = tuning.few_token_splits(hidden, logits)
            self.grids = [(-(-logits // 8), splits, 1)]
        else:
            splits = tuning.router_splits(tokens, hidden, logits, processors, p.options.batch_invariant)
            self.grids = [(-(-logits // side), -(-tokens // side), splits)]
        if not schedule.few_tokens:
            self.grids += [(-(-32 * tokens // _THREADS), 1, 1), (-(-slots // _THREADS), 1, 1)]
        self.grids.append((processors // schedule.cluster * schedule.cluster, 1, 1))

        groups = min(slots, p.experts) + (slots + tokens) // (schedule.group_tiles * schedule.tile_tokens) + 2
        counter_words = 96 + p.experts + groups
        words = (counter_words, tokens * splits * logits, slots, slots, tokens, slots, slots, 1, 5 * groups)
        elements = (slots * p.width, tokens * p.shared_width, slots * hidden)
        sizes = [4 * count for count in words] + [2 * count for count in elements]  # of `counters` to `parts`
        *self.offsets, total = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
        self.scratch_elements, self.scalars = total // 2, (tokens, splits, counter_words)

    def __call__(self, problem: Problem, out: Tensor, routed: Routed | None) -> None:
        tensors: tuple = with_dense_copies(problem, self.copied) if self.copied else problem
        aligned = out if out.data_ptr() % 16 == 0 else torch.empty_like(out)
        scratch = out.new_empty(self.scratch_elements)
        base = scratch.data_ptr()
        arguments = [
            *[tensors[field].data_ptr() + offset for field, offset in self.starts],
            aligned.data_ptr(),
            *[0 if tensors[field] is None else tensors[field].data_ptr() for field in _GIVEN],
            *((0, 0, 0) if routed is None else [part.data_ptr() for part in routed]),
            *[base + offset for offset in self.offsets],
            *self.scalars,
        ]
        self.launcher.launch(self.grids, arguments)
        if aligned is not out:
            out.copy_(aligned)
