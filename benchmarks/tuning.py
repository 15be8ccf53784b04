"""Tune layers from an empty cache: how long that takes, what it gains, and that a second process tunes nothing.

python benchmarks/tuning.py [LAYER[:FORMAT] ...] [--formats bf16,fp8,int4/128] [--buckets 1,16]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import moefuse
from moefuse import MoE, Routing
from moefuse.autotuning.keys import buckets, device_name, key_of
from moefuse.autotuning.session import Session
from moefuse.cli.common import use_device
from moefuse.cli.tune import bucket_calls, quantized_layer

LAYERS = {  # hidden, width, experts, top-k, shared width: the six of docs/performance.md, then two others
    "tilelang": (7168, 2048, 8, 4, 2048),
    "mixtral": (4096, 14336, 8, 2, 0),
    "qwen3-30b": (2048, 768, 128, 8, 0),
    "qwen3-next": (2048, 512, 512, 10, 512),
    "gpt-oss-20b": (2880, 2880, 32, 4, 0),
    "deepseek-v3-tp8": (7168, 256, 256, 8, 256),
    "glm-4.5-air": (4096, 1408, 128, 8, 1408),
    "granite-1b": (1024, 512, 32, 8, 0),
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="*", default=list(LAYERS), help=", ".join(LAYERS))
    parser.add_argument("--formats", default="bf16", help="for the layers that name none; a group size follows a slash")
    parser.add_argument("--buckets", help="their upper edges; by default all")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--given-ids", action="store_true", help="tune fused_experts, not the whole layer")
    parser.add_argument("--second", help=argparse.SUPPRESS)  # the first process's cache
    given = parser.parse_args()
    if unknown := {name.partition(":")[0] for name in given.layers} - LAYERS.keys():
        parser.error(f"there is no layer {unknown.pop()!r}; expected one of {', '.join(LAYERS)}")
    return given


def tune(name: str, format: str, given: argparse.Namespace, device: torch.device) -> list[float]:
    """Gives each bucket's untuned time over its tuned one."""
    *sizes, top_k, shared_width = LAYERS[name]
    routing = Routing(top_k, renormalize=True)
    layer = MoE(*sizes, routing=routing, shared_width=shared_width, device=device, dtype=torch.bfloat16)
    kind, _, group_size = format.partition("/")
    layer = layer if kind == "bf16" else quantized_layer(layer, kind, int(group_size) if group_size else None)
    edges = list(map(int, given.buckets.split(","))) if given.buckets else buckets(device)
    with moefuse.options(backend=given.backend, precision=given.precision):
        calls = bucket_calls(layer, torch.bfloat16, edges, given.given_ids)
    began, ended = time.perf_counter(), {}
    with Session(progress=lambda phase, *_: ended.update({phase: time.perf_counter() - began})) as session:
        session.meet(calls)
    took = f"{time.perf_counter() - began:.1f} s, of which {ended.get('Compiling', 0):.1f} s compiling"
    print(f"{name} {format} on {calls[0].backend}: {session.counts.tuned} tuned, {session.counts.hits} hits in {took}")
    labels, ratios = {}, []
    for call in calls:
        trial = session.trials.get(key_of(call))
        if trial is not None and trial.entry is not None and trial.entry.untuned_seconds is not None:
            ratios.append(trial.entry.untuned_seconds / trial.entry.seconds)
            row = f"{call.tokens:6} {ratios[-1]:.3f}x "
            for schedule, seconds in trial.seconds.items():
                mark = "*" if seconds == trial.entry.seconds else ""
                row += f" #{labels.setdefault(schedule, len(labels))} {seconds * 1e6:.1f}{mark} "
            print(row)
    for line in (*(f"#{label} is {schedule}" for schedule, label in labels.items()), *session.notes):
        print("   ", line)
    if ratios:
        print(f"    untuned over tuned: {statistics.geometric_mean(ratios):.3f}\n", flush=True)
    return ratios


@torch.no_grad()
def main() -> None:
    given, device, ratios = arguments(), use_device("auto"), []
    print("A second process:" if given.second else f"{device_name(device)}. Times in µs; * marks the choice.\n")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOEFUSE_CACHE_DIR"] = given.second or folder
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"
        for layer in given.layers:
            name, _, own = layer.partition(":")
            for format in (own or given.formats).split(","):
                try:
                    ratios += tune(name, format, given, device)
                except ValueError as error:
                    print(f"{name} {format}: {error}\n")
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"Untuned over tuned, in {len(ratios)} buckets: {mean:.3f}, at worst {max(ratios):.3f}\n", flush=True)
        if not given.second:
            torch.cuda.empty_cache()
            subprocess.run([sys.executable, *sys.argv, "--second", folder], check=True)


if __name__ == "__main__":
    main()
