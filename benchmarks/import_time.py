"""What `import moefuse` adds to `import torch`, in fresh processes with compiled bytecode.

python benchmarks/import_time.py
"""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

import moefuse

RUNS = 9
SCRIPT = """
from time import perf_counter
began = perf_counter()
import torch
between = perf_counter()
import moefuse
print(between - began, perf_counter() - between)
"""


def measure() -> list[float]:
    return [float(seconds) for seconds in subprocess.check_output([sys.executable, "-c", SCRIPT]).split()]


def main() -> None:
    compileall.compile_dir(Path(moefuse.__file__).parent, quiet=1)  # as pip does on install
    runs = [measure() for _ in range(RUNS)]
    for name, times in zip(("torch", "moefuse"), zip(*runs, strict=True), strict=True):
        print(f"import {name}: median {statistics.median(times):.3f} s, from {min(times):.3f} to {max(times):.3f}")


if __name__ == "__main__":
    main()
