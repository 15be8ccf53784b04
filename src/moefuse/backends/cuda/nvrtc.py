"""Builds the kernels with NVRTC, which needs no GPU, and keeps the result on disk."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc

from ...cache import read_cached, write_cached
from .variant import Architecture

# Without FMA contraction every variant rounds alike, whatever the compiler inlines.
FLAGS = (b"--std=c++17", b"-default-device", b"--fmad=false", b"--ptxas-options=-v")


@cache
def kernel_sources(folder: str) -> dict[str, str]:
    """Return the common sources and those of one architecture, by the names that they are included by."""
    paths = {
        f"{own}/{p.name}": p for own in ("common", folder) for p in (files(__package__) / "kernels" / own).iterdir()
    }
    return {name: paths[name].read_text(encoding="utf-8") for name in sorted(paths) if name.endswith((".cu", ".cuh"))}


def nvrtc_version() -> tuple[int, int]:
    return _checked(nvrtc.nvrtcVersion())


def known_architectures() -> list[int]:
    return _checked(nvrtc.nvrtcGetSupportedArchs())[0]


def cached_binary(architecture: Architecture, header: str, main: str = "layer.cu") -> bytes:
    identity = repr((kernel_sources(architecture.folder), header, main, architecture.target, FLAGS, nvrtc_version()))
    name = f"{architecture.folder}/{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    binary = read_cached(name)
    if binary is None:
        binary, _ = build(architecture, header, main)
        write_cached(name, binary)
    return binary


def build(architecture: Architecture, header: str, main: str = "layer.cu") -> tuple[bytes, str]:
    """Return the cubin or PTX of `main` with `header` as variant.cuh, and the compiler's report."""
    texts = {**kernel_sources(architecture.folder), "variant.cuh": header}
    text = texts.pop(f"{architecture.folder}/{main}").encode()
    sources = {name.encode(): f"{source}\n#pragma once\n".encode() for name, source in texts.items()}
    flags = [f"--gpu-architecture={architecture.target}".encode(), *FLAGS]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text, main.encode(), len(sources), [*sources.values()], [*sources]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        report = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not build the kernels ({status.name}):\n{report}")
        if architecture.target.startswith("compute_"):
            return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), report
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
