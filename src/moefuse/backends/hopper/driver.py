"""The few CUDA driver calls that load and launch a kernel."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from .matrices import Matrix

_MAP_BYTES = 128
_BOX = (64, 64, 1)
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

    def __init__(self, module: Any, name: str, threads: int, shared_bytes: int, carveout: int) -> None:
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
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [overlap], 1
        self.place: tuple[Any, ...] = ()

    def launch(self, grid: tuple[int, int, int], stream: int, parameters: int) -> None:
        """`parameters` is the address of an array with each parameter's address."""
        config = self.config
        if (grid, stream) != self.place:
            (config.gridDimX, config.gridDimY, config.gridDimZ), config.hStream = self.place = grid, stream
        checked(driver.cuLaunchKernelEx(config, self.function, parameters, 0))


class TensorMaps:
    """An array of `length` tensor maps in host memory. Each use points them at that call's matrices."""

    def __init__(self, matrices: Sequence[Matrix], length: int) -> None:
        self.memory = ctypes.create_string_buffer((length + 1) * _MAP_BYTES)
        self.address = -(-ctypes.addressof(self.memory) // _MAP_BYTES) * _MAP_BYTES
        self.matrices = matrices
        self.maps: list[Any] = []

    def point_at(self, starts: Sequence[int]) -> None:
        for matrix in self.matrices[len(self.maps) :]:
            encoded, place = _encode_map(matrix, starts[len(self.maps)]), self.address + len(self.maps) * _MAP_BYTES
            ctypes.memmove(place, encoded.getPtr(), _MAP_BYTES)
            self.maps.append(driver.CUtensorMap(_ptr=place))
        for tensor_map, start in zip(self.maps, starts, strict=False):
            checked(driver.cuTensorMapReplaceAddress(tensor_map, start))


def _encode_map(matrix: Matrix, address: int) -> Any:
    """Copies 64 rows by 64 of the reduction into swizzled lines. L2 fetches no more than those lines: weights are
    marked to be evicted first, so a longer fetch is often lost before its turn."""
    order = (1, 2, 0) if matrix.transposed else (2, 1, 0)
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(order),
            address,
            [driver.cuuint64_t(matrix.shape[axis]) for axis in order],
            [driver.cuuint64_t(2 * matrix.strides[axis]) for axis in order[1:]],
            [driver.cuuint32_t(size) for size in _BOX],
            [driver.cuuint32_t(1) for _ in order],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
