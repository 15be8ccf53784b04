"""The few CUDA driver calls that load and launch a kernel."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from .matrices import Matrix
from .variant import Grid, Kernel

_MAP_BYTES = 128
_thread = threading.local()


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def ensure_context(device: int) -> None:
    """Give this thread a context. torch does so only at the thread's first CUDA call, which cached memory puts off."""
    if not hasattr(_thread, "has_context"):
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(_primary_context(device)))
        _thread.has_context = True


@cache
def _primary_context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


@cache
def load_module(binary: bytes, device: int) -> Any:
    """Load a cubin or PTX for good, since a captured graph may hold its kernels."""
    return checked(driver.cuModuleLoadData(binary))


class Function:
    """Launches a kernel, from one thread at a time. With `pdl` it may start while the one before it still runs."""

    def __init__(self, binary: bytes, kernel: Kernel, device: int, pdl: bool) -> None:
        ensure_context(device)
        self.function = checked(driver.cuModuleGetFunction(load_module(binary, device), kernel.name.encode()))
        attributes = driver.CUfunction_attribute
        for attribute, value in (
            (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes),
            # Kernels share an SM only if they split its memory between L1 and shared memory alike.
            (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, kernel.carveout),
        ):
            checked(driver.cuFuncSetAttribute(self.function, attribute, value))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config = config = driver.CUlaunchConfig()
        config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.attrs, config.numAttrs = kernel.shared_bytes, [overlap], int(pdl)
        self.place: tuple[Any, ...] = ()

    def launch(self, grid: Grid, stream: int, parameters: "Parameters") -> None:
        config = self.config
        if (grid, stream) != self.place:
            (config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX), config.hStream = grid, stream
            self.place = grid, stream
        checked(driver.cuLaunchKernelEx(config, self.function, parameters.address, 0))


class Parameters:
    """Holds a kernel's two parameters in host memory: its `Arguments`, and an array of TMA tensor maps."""

    def __init__(self, argument_bytes: int, max_maps: int) -> None:
        self.arguments: Any = ctypes.create_string_buffer(argument_bytes)
        self.map_memory = ctypes.create_string_buffer((max_maps + 1) * _MAP_BYTES)
        self.first_map = -(-ctypes.addressof(self.map_memory) // _MAP_BYTES) * _MAP_BYTES
        self.pointers = (ctypes.c_void_p * 2)(ctypes.addressof(self.arguments), self.first_map)
        self.address = ctypes.addressof(self.pointers)
        self.maps: list[Any] = []
        self.starts: Sequence[int] = ()

    def add_map(self, start: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        """Encode the next map. Sizes count 16-bit units, from the contiguous dimension on; strides count bytes.

        L2 promotion stops at 128 bytes: weights are marked evict-first, so a longer fetch is often lost before its use.
        """
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(sizes),
                start,
                [driver.cuuint64_t(size) for size in sizes],
                [driver.cuuint64_t(stride) for stride in strides],
                [driver.cuuint32_t(size) for size in box],
                [driver.cuuint32_t(1) for _ in sizes],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B"),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        place = self.first_map + len(self.maps) * _MAP_BYTES
        ctypes.memmove(place, encoded.getPtr(), _MAP_BYTES)
        self.maps.append(driver.CUtensorMap(_ptr=place))

    def point_maps(self, boxes: Sequence[tuple[Matrix, int]], starts: Sequence[int]) -> None:
        """Point a map at each matrix, encoding it at the first call. A box is 64 runs, each of the given bytes."""
        for matrix, width in boxes[len(self.maps) :]:
            order = (1, 2, 0) if matrix.transposed else (2, 1, 0)
            sizes, strides = [matrix.shape[axis] for axis in order], [2 * matrix.strides[axis] for axis in order[1:]]
            if width:
                self.add_map(starts[len(self.maps)], sizes, strides, (width // 2, 64, 1))
            else:
                self.maps.append(None)
        if starts == self.starts:  # A call of the driver takes microseconds.
            return
        self.starts = starts
        for tensor_map, start in zip(self.maps, starts, strict=False):
            if tensor_map is not None:
                checked(driver.cuTensorMapReplaceAddress(tensor_map, start))
