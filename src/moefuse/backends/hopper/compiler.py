"""Build the kernels with NVRTC, which needs no GPU, and keep the result on disk."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc

from ...cache import read_cached, write_cached

# Without contraction every variant rounds alike, whatever the compiler inlines.
FLAGS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"-default-device", b"--fmad=false", b"--ptxas-options=-v")


@cache
def kernel_sources() -> dict[str, str]:
    paths = sorted((files(__package__) / "kernels").iterdir(), key=lambda path: path.name)
    return {path.name: path.read_text(encoding="utf-8") for path in paths if path.name.endswith((".cu", ".cuh"))}


def nvrtc_version() -> tuple[int, int]:
    return _checked(nvrtc.nvrtcVersion())


def cached_binary(headers: dict[str, str], main: str = "layer.cu") -> bytes:
    identity = repr((kernel_sources(), headers, main, FLAGS, nvrtc_version()))
    name = f"hopper/{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    binary = read_cached(name)
    if binary is None:
        binary, _ = build(headers, main)
        write_cached(name, binary)
    return binary


def build(headers: dict[str, str], main: str = "layer.cu") -> tuple[bytes, str]:
    """The machine code of `main` under these generated headers, and the compiler's report."""
    sources = {name.encode(): text.encode() for name, text in {**kernel_sources(), **headers}.items()}
    text = sources.pop(main.encode())
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text, main.encode(), len(sources), [*sources.values()], [*sources]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(FLAGS), list(FLAGS))
        report = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not build the Hopper kernels ({status.name}):\n{report}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, size_of: Any, copy: Any) -> bytes:
    buffer = bytearray(*_checked(size_of(program)))
    _checked(copy(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[1:]
