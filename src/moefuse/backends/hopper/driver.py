"""The few CUDA driver calls that load and launch a kernel."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from .matrices import Matrix

Grid = tuple[int, int, int, int]  # blocks in x, y and z, and the threads of each

_MAP_BYTES = 128
_thread = threading.local()


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def ensure_context(device: int) -> None:
    """torch gives a thread its context only at that thread's first CUDA call, which cached memory puts off."""
    if not hasattr(_thread, "has_context"):
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(_primary_context(device)))
        _thread.has_context = True


@cache
def _primary_context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


@cache
def load_module(binary: bytes, device: int) -> Any:
    """Never unloaded: a captured graph may hold its kernels."""
    return checked(driver.cuModuleLoadData(binary))


class Kernel:
    """A kernel that may start while the one before it in the stream still runs. For one thread at a time."""

    def __init__(self, module: Any, name: str, shared_bytes: int, carveout: int) -> None:
        self.function = checked(driver.cuModuleGetFunction(module, name.encode()))
        attributes = driver.CUfunction_attribute
        for attribute, value in (
            (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
            # Kernels share an SM only if they split its memory between L1 and shared memory alike.
            (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, carveout),
        ):
            checked(driver.cuFuncSetAttribute(self.function, attribute, value))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config = config = driver.CUlaunchConfig()
        config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [overlap], 1
        self.place: tuple[Any, ...] = ()

    def launch(self, grid: Grid, stream: int, parameters: int) -> None:
        """`parameters` is the address of an array with each parameter's address."""
        config = self.config
        if (grid, stream) != self.place:
            (config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX), config.hStream = grid, stream
            self.place = grid, stream
        checked(driver.cuLaunchKernelEx(config, self.function, parameters, 0))


class MapArray:
    """Tensor maps in host memory, as a kernel's parameter."""

    def __init__(self, length: int) -> None:
        self.memory = ctypes.create_string_buffer((length + 1) * _MAP_BYTES)
        self.address = -(-ctypes.addressof(self.memory) // _MAP_BYTES) * _MAP_BYTES

    def encode(self, index: int, start: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> Any:
        """Sizes are in units of 16 bits, from the dense dimension on, and the others' strides in bytes. A box lies in
        swizzled lines. L2 fetches no more than 128 bytes of one: weights are marked to be evicted first, so a longer
        fetch is often lost before its turn."""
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
        place = self.address + index * _MAP_BYTES
        ctypes.memmove(place, encoded.getPtr(), _MAP_BYTES)
        return driver.CUtensorMap(_ptr=place)


class MatrixMaps(MapArray):
    """Boxes of 64 runs, each `box_widths` bytes long. Each use points them at that call's matrices."""

    def __init__(self, matrices: Sequence[Matrix], box_widths: Sequence[int]) -> None:
        super().__init__(len(box_widths))
        self.matrices, self.box_widths = matrices, box_widths
        self.maps: list[Any] = []

    def point_at(self, starts: Sequence[int]) -> None:
        for index in range(len(self.maps), len(self.matrices)):
            matrix, box = self.matrices[index], (self.box_widths[index] // 2, 64, 1)
            order = (1, 2, 0) if matrix.transposed else (2, 1, 0)
            sizes, strides = [matrix.shape[axis] for axis in order], [2 * matrix.strides[axis] for axis in order[1:]]
            self.maps.append(self.encode(index, starts[index], sizes, strides, box))
        for tensor_map, start in zip(self.maps, starts, strict=False):
            checked(driver.cuTensorMapReplaceAddress(tensor_map, start))
