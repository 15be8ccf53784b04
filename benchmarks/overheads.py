"""What the host pays on a GPU: a process's first call, with an empty and a full kernel cache, and each later call.

python benchmarks/overheads.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import moefuse

CALLS = 200  # few enough to fit the GPU's queue, so that the host never waits


@torch.no_grad()
def measure(backend: str, tokens: int) -> None:
    routing = moefuse.Routing(10, renormalize=True)
    layer = moefuse.MoE(2048, 512, 512, routing=routing, shared_width=512, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(tokens, 2048, device="cuda", dtype=torch.bfloat16)
    moefuse.set_options(backend=backend)

    def seconds(calls: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            layer(x)
        return (time.perf_counter() - began) / calls

    first = seconds(1)
    later = f"; later {1e6 * statistics.median(seconds(CALLS) for _ in range(9)):.0f} µs" if tokens == 1 else ""
    print(f"{first:.2f} s{later}")


def main() -> None:
    for backend in sys.argv[1:] or ("hopper", "triton"):
        for tokens in (1, 8192):
            with tempfile.TemporaryDirectory() as cache:
                environment = {**os.environ, "MOEFUSE_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
                environment["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
                command = [sys.executable, __file__, "--measure", backend, str(tokens)]
                empty, full = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
            print(f"{backend}, {tokens} tokens: empty cache {empty} | full cache {full}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        main()
