"""The engines' processes start together, and are timed one at a time."""

import importlib.metadata
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..provenance import source_root
from .models import gib_of

WORKER = [sys.executable, "-m", f"{__package__}.worker"]
PLUGIN_GROUP = "vllm.general_plugins"
VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The engine stays in the process that holds the seeded loader.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Sampling is then the same with and without FlashInfer.
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # It would compile for every batch size.
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # Engines that start together would write the same files.
    "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache")),
    "OMP_NUM_THREADS": "2",
    "PYTHONUNBUFFERED": "1",
}


def declare_plugin(folder: Path) -> None:
    """Declare moefuse's entry point for vLLM in `folder`, unless an installed moefuse declares it already."""
    if importlib.metadata.entry_points(group=PLUGIN_GROUP, name="moefuse"):
        return
    project = tomllib.loads((source_root() / "pyproject.toml").read_text())["project"]
    info = folder / "moefuse_plugin-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: moefuse-plugin\nVersion: 0\n")
    target = project["entry-points"][PLUGIN_GROUP]["moefuse"]
    (info / "entry_points.txt").write_text(f"[{PLUGIN_GROUP}]\nmoefuse = {target}\n")


class Engine:
    """An engine is the handle on one worker process, whose figures gather in `record`.

    The worker keeps its files under `scratch`, and has that folder on its PYTHONPATH for `declare_plugin`.
    """

    def __init__(self, case: str, contender: str, settings: dict[str, Any], scratch: Path) -> None:
        self.name, self.gib = f"{case}/{contender}", gib_of(case, settings["layers"])
        self.record: dict[str, Any] = {"case": case, "contender": contender}
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._log = folder.with_suffix(".log")
        paths = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
        plugins = "moefuse" if contender == "moefuse" else ""
        read, write = os.pipe()  # Answers have a pipe of their own, since vLLM logs to stdout.
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*WORKER, str(write), str(folder), json.dumps([case, contender, settings])],
                env={**os.environ, **VARIABLES, "PYTHONPATH": paths, "VLLM_PLUGINS": plugins},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[write],
                bufsize=0,
            )
        os.close(write)
        self._answers = os.fdopen(read)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def proceed(self) -> None:
        """Let the worker start its next phase, if it is alive."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    def wait(self, deadline: float) -> None:
        """Wait for the end of a phase. A worker that dies or is late gets an "error" in its record."""
        if "error" in self.record:
            return
        in_time = select.select([self._answers], [], [], max(0, deadline - time.monotonic()))[0]
        if in_time and (line := self._answers.readline()):
            self.record.update(json.loads(line))
            return
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.stop()
        stack = self.log().rpartition("call first):")[2][:500]
        self.record["error"] = self.log()[-1500:] if in_time else f"{stack}\nit ran out of time"
        print(f"  {self.name} failed: {self.record['error']}", file=sys.stderr)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()


def waves(sizes: Sequence[float], free: float) -> list[list[int]]:
    """Group the indices of engines that fit in memory together, each in the first group that has room."""
    groups: list[list[int]] = []
    for index, size in enumerate(sizes):
        for group in groups:
            if sum(sizes[other] for other in group) + size <= free:
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def run_in_waves(engines: Sequence[Engine], free_gib: float, deadline: float) -> None:
    """Take every engine through its phases. The deadline is a value of `time.monotonic`."""
    for indices in waves([engine.gib for engine in engines], free_gib):
        wave = [engines[index] for index in indices]
        for engine in wave:
            engine.wait(deadline)
            engine.proceed()
        for engine in wave:
            engine.wait(deadline)
        for engine in wave:  # The others are idle now.
            engine.proceed()
            engine.wait(deadline)
            engine.stop()
        print(f"finished {' '.join(engine.name for engine in wave)}", file=sys.stderr)
