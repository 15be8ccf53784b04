"""Launch the kernels. All that follows from shapes, strides and dtypes is worked out once, for a call's host time."""

import ctypes
import struct
import threading
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem, Routed, present
from ...tuning import hopper as tuning
from ..layout import with_contiguous_vectors
from . import driver, source
from .compiler import cached_binary
from .matrices import matrices_of

_THREADS = 512
_ARGUMENTS = struct.Struct("32Q3i")  # `Arguments` of arguments.cuh
_MAPS_BYTES = 6 * driver.MAP_BYTES


class _Batch(NamedTuple):
    """What follows from the number of tokens."""

    grids: list[tuple[int, int, int]]
    offsets: list[int]  # of each scratch array
    scratch_bytes: int
    scalars: tuple[int, int, int]


class Variant:
    """The kernels for one layout of a layer and one schedule, and the buffer that their parameters pass through."""

    def __init__(self, p: Problem, schedule: tuning.Schedule) -> None:
        self.schedule, self.device, self.matrices = schedule, p.x.device.index, matrices_of(p)
        self.routes, self.invariant, self.logits = p.routing is not None, p.options.batch_invariant, source.logit_count(p)
        self.sizes = p.x.shape[1], p.width, p.shared_width, p.experts, p.top_k
        self.processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        driver.ensure_context(self.device)
        module = driver.load_module(cached_binary(source.generated_headers(p, schedule, self.processors)), self.device)
        self.kernels = [driver.Kernel(module, *kernel, 28 if schedule.streams else 100) for kernel in self._kernels()]
        self.batch = lru_cache(maxsize=256)(self._batch)

        self.lock = threading.Lock()
        self.buffer = ctypes.create_string_buffer(64 + _MAPS_BYTES + _ARGUMENTS.size + 8)
        maps = -(-ctypes.addressof(self.buffer) // 64) * 64
        self.arguments_offset = maps + _MAPS_BYTES - ctypes.addressof(self.buffer)
        self.parameters = (ctypes.c_void_p * 2)(maps + _MAPS_BYTES, maps)
        self.maps = []
        for index, matrix in enumerate(self.matrices):
            encoded = driver.encode_map(matrix, present(p.tensors[matrix.field]).data_ptr() + 2 * matrix.offset)
            ctypes.memmove(maps + index * driver.MAP_BYTES, encoded.getPtr(), driver.MAP_BYTES)
            self.maps.append((driver.map_at(maps + index * driver.MAP_BYTES), matrix.field, 2 * matrix.offset))

    def _kernels(self) -> list[tuple[str, int, int]]:
        experts = ("experts", _THREADS, source.experts_shared_bytes(self.schedule))
        if self.schedule.streams:
            experts = ("stream", _THREADS, 0)
        if self.schedule.few_tokens:
            return [("few_logits" if self.routes else "clear", 256, 0), experts]
        first = ("logits", 256, source.LOGITS_SHARED_BYTES) if self.routes else ("clear", 256, 0)
        return [first, ("select", _THREADS, 0), ("sort", _THREADS, 0), experts]

    def _batch(self, tokens: int) -> _Batch:
        (hidden, width, shared_width, experts, top_k), schedule = self.sizes, self.schedule
        slots, side = tokens * top_k, tuning.ROUTER_TILE
        if not self.routes:
            splits, first = 0, (1, 1, 1)
        elif schedule.few_tokens:
            splits = tuning.few_token_splits(hidden, self.logits)
            first = (-(-self.logits // 8), splits, 1)
        else:
            splits = tuning.router_splits(tokens, hidden, self.logits, self.processors, self.invariant)
            first = (-(-self.logits // side), -(-tokens // side), splits)
        sorting = [] if schedule.few_tokens else [(-(-32 * tokens // _THREADS), 1, 1), (-(-slots // _THREADS), 1, 1)]

        groups = min(slots, experts) + (slots + tokens) // (schedule.group_tiles * schedule.tile_tokens) + 2
        counter_words = 96 + experts + groups
        words = (counter_words, tokens * splits * self.logits, slots, slots, tokens, slots, slots, 1, 5 * groups)
        elements = (slots * width, tokens * shared_width, slots * hidden)
        sizes = [4 * count for count in words] + [2 * count for count in elements]
        *offsets, total = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
        return _Batch([first, *sorting, (self.processors // schedule.cluster * schedule.cluster, 1, 1)], offsets, total, (tokens, splits, counter_words))

    def run(self, problem: Problem, out: Tensor, routed: Routed | None) -> None:
        p = with_contiguous_vectors(problem)
        batch, router = self.batch(out.shape[0]), p.router
        if router is not None and (not router.is_contiguous() or router.data_ptr() % 16):
            router = router.clone(memory_format=torch.contiguous_format)
        aligned = out if out.data_ptr() % 16 == 0 else torch.empty_like(out)
        scratch = out.new_empty(batch.scratch_bytes // 2)
        tensors = (
            *(p.x, aligned, p.gate_up_bias, p.down_bias, p.weights, p.ids, p.expert_map),
            *(router, p.router_bias, p.selection_bias, p.shared_gate, *(routed or (None, None, None))),
        )
        base, stream = scratch.data_ptr(), torch._C._cuda_getCurrentRawStream(self.device)
        starts = [p[field].data_ptr() + offset for _, field, offset in self.maps]  # type: ignore[attr-defined]
        addresses = starts + [0] * (6 - len(starts))
        addresses += [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        addresses += [base + offset for offset in batch.offsets]
        driver.ensure_context(self.device)
        with self.lock:
            _ARGUMENTS.pack_into(self.buffer, self.arguments_offset, *addresses, *batch.scalars)
            for (tensor_map, _, _), start in zip(() if self.schedule.streams else self.maps, starts, strict=False):
                driver.checked(driver.point_map_at(tensor_map, start))
            for kernel, grid in zip(self.kernels, batch.grids, strict=True):
                kernel.launch(grid, stream, ctypes.addressof(self.parameters))
        if aligned is not out:
            out.copy_(aligned)
