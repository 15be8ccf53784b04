"""Time a whole vLLM engine on one GPU, with and without moefuse's plug-in, on the same seeded weights."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .. import results, tables
from ..arguments import add_result_arguments, positive
from ..environment import h200_tile_tables, require
from ..provenance import provenance
from .models import DEFAULT_CASES, GIB_PER_LAYER
from .processes import Engine, declare_plugin, run_in_waves

PACKAGES = ("vllm", "humming-kernels", "flashinfer-python", "transformers")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m peers.engine", description=__doc__)
    parser.add_argument("--cases", nargs="+", default=DEFAULT_CASES, choices=GIB_PER_LAYER)
    parser.add_argument("--contenders", nargs="+", default=["vllm", "moefuse"], help="or names of vLLM's --moe-backend")
    parser.add_argument("--layers", type=positive, help="fewer layers start sooner, but then the host limits decoding")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--no-compile", action="store_true", help="decode from CUDA graphs, without torch.compile")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as a JSON object")
    parser.add_argument("--seconds", type=positive, default=3600, help="stop after this long, and report what is done")
    add_result_arguments(parser)
    args = parser.parse_args(arguments)
    if not isinstance(args.options, dict):
        parser.error("--options must be a JSON object")
    return args


def find_gpu() -> tuple[str, float]:
    """Return the name and the free GiB of the first visible GPU, without the memory that a CUDA context would take."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    try:
        name, mib = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL).rsplit(",", 1)
        return name.strip(), float(mib) / 1024
    except (OSError, subprocess.CalledProcessError, ValueError):
        raise SystemExit("this benchmark needs an NVIDIA GPU, and nvidia-smi finds none") from None


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 1 if any engine failed. With --json, the engines' logs are written beside the result."""
    args = parse(arguments)
    deadline = time.monotonic() + args.seconds
    gpu, free_gib = find_gpu()
    require(["vllm"])
    settings = {name: getattr(args, name) for name in ("layers", "rounds", "no_compile", "options")}
    header = {"provenance": provenance(gpu, PACKAGES, args.commit, required=bool(args.json)), "settings": settings}
    engines: list[Engine] = []

    def save() -> None:
        results.write(args.json, header, "engines", [engine.record for engine in engines])
        args.json.with_suffix(".log").write_text("\n".join(f"==== {e.name}\n{e.log()}" for e in engines))

    with ExitStack() as stack:  # Even after an interrupt, the workers are stopped and their figures are saved.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(h200_tile_tables())
        declare_plugin(scratch)
        if args.json:
            stack.callback(save)
        for case in args.cases:
            for contender in args.contenders:
                engines.append(Engine(case, contender, settings, scratch))
                stack.callback(engines[-1].stop)
        run_in_waves(engines, free_gib, deadline)
    print(tables.report([{**header, "engines": [engine.record for engine in engines]}]))
    return int(any("rates" not in engine.record for engine in engines))


if __name__ == "__main__":
    sys.exit(main())
