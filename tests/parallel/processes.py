"""Run a module's `check_*` functions in real processes, which meet through a file and talk over the loopback interface.

Starting a process costs seconds, so one launch runs every check, and each check is then reported as a test.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def environment():
    paths = os.pathsep.join(sys.path)
    return {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}


def checks_of(module):
    return [name for name in vars(module) if name.startswith("check_")]


class Launch:
    """Each check is called on every rank, with a folder that they share. They stop at the first failure."""

    def __init__(self, module, ranks, folder):
        command = [sys.executable, __file__, module.__name__, str(ranks), folder]
        # No GPU: Transformers would choose NCCL.
        subprocess.run(command, env=environment() | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
        files = [folder / f"{rank}.json" for rank in range(ranks)]
        self.outcomes = [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def assert_passed(self, check):
        failures = [f"rank {rank}: {found[check]}" for rank, found in enumerate(self.outcomes) if found.get(check)]
        assert not failures, "\n".join(failures)
        assert all(check in found for found in self.outcomes), "a rank stopped before this check ended"


def run_rank(module, rank, ranks, folder):
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=300))
    outcomes = {}
    for check in checks_of(module):
        outcomes[check] = None
        try:
            getattr(module, check)(folder)
        except SystemExit:  # the check has this rank die
            break
        except BaseException:
            outcomes[check] = traceback.format_exc()
            break
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    os._exit(0)  # at once, so that a rank still waiting for this one fails too


def main(module, ranks, folder):
    """Imports take seconds, so this fresh process makes them once and forks."""
    import_module("torch._dynamo")
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=run_rank, args=(module, rank, ranks, folder), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=400)


if __name__ == "__main__":
    main(import_module(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
