"""The peers are run with these settings, stubs and tile tables."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

VARIABLES = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",  # The weights' scales are not powers of two.
    "QUACK_FORCE_CACHE_UPDATE": "1",
    "QUACK_COMPILE_WORKERS": "1",
    "CUDA_CACHE_MAXSIZE": str(2**32),
}


class _Stub(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


class _VllmStubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """This finder stubs vLLM's attention kernels and chat parsers, which its MoE code imports and never calls.

    Their dependencies then need not be installed.
    """

    PARTS = ("reasoning", "tool_parsers", "parser", "v1.structured_output", "vllm_flash_attn")

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        stubbed = name.startswith(tuple(f"vllm.{part}" for part in self.PARTS))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if stubbed else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def prepare_for_kernels() -> None:
    """Set this process up to call the peers' kernels. Call it before CUDA starts, and never in a whole engine."""
    os.environ.update(VARIABLES)
    sys.meta_path.insert(0, _VllmStubs())


def require(modules: Iterable[str]) -> None:
    """Exit with one line if any of the modules is missing, without importing them."""
    if missing := [module for module in dict.fromkeys(modules) if importlib.util.find_spec(module) is None]:
        raise SystemExit(f"cannot import {', '.join(missing)}: run `make peers`, or add the peers to PYTHONPATH")


@contextmanager
def h200_tile_tables() -> Iterator[None]:
    """Give vLLM its H200 tile tables for the shapes that it has not tuned on the H100, which has the same SMs.

    Child processes inherit the tables. Those of the user's own `VLLM_TUNED_CONFIG_FOLDER` are used instead.
    """
    spec, variable = importlib.util.find_spec("vllm"), "VLLM_TUNED_CONFIG_FOLDER"
    if spec is None or spec.origin is None or variable in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        for table in Path(spec.origin).parent.glob("model_executor/layers/fused_moe/configs/*NVIDIA_H200[,.]*"):
            name = table.name.replace("NVIDIA_H200", "NVIDIA_H100_80GB_HBM3")
            if not table.with_name(name).exists():
                shutil.copy(table, Path(folder, name))
        os.environ[variable] = folder
        try:
            yield
        finally:
            del os.environ[variable]
