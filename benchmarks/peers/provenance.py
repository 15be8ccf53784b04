"""A result records which code, card and libraries produced it, and when."""

import importlib.metadata
import importlib.util
import platform
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

TOOLCHAIN = ("torch", "triton", "nvidia-cuda-nvrtc")


def source_root() -> Path:
    """Return the folder above the src/ from which moefuse is imported, which may not be this file's checkout."""
    spec = importlib.util.find_spec("moefuse")
    if spec is None or spec.origin is None:
        raise SystemExit("moefuse is not importable: add src to PYTHONPATH")
    return Path(spec.origin).resolve().parents[2]


def revision(root: Path, stated: str | None) -> dict[str, Any]:
    """Return the commit of the tree at `root`, and whether the tree differs from it. None means unknown.

    A stated commit is taken on trust. It is dirty if it ends in "-dirty", as from `git describe --dirty`.
    """
    if stated:
        return {"commit": stated.removesuffix("-dirty"), "dirty": stated.endswith("-dirty")}

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", str(root), *arguments], text=True, stderr=subprocess.DEVNULL)

    if (root / ".git").exists():  # Otherwise git would answer for an enclosing repository.
        with suppress(OSError, subprocess.CalledProcessError):
            return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain"))}
    return {"commit": None, "dirty": None}


def provenance(gpu: str, packages: Iterable[str], commit: str | None, required: bool) -> dict[str, Any]:
    """Describe a run that starts now. Exit if the commit is `required` and cannot be found."""
    source = revision(source_root(), commit)
    if required and source["commit"] is None:
        raise SystemExit("moefuse is not in a git checkout: name its commit with --commit")
    versions = {"python": platform.python_version()}
    for package in (*TOOLCHAIN, *packages):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {**source, "gpu": gpu, "date": datetime.now(UTC).isoformat(timespec="seconds"), "versions": versions}
