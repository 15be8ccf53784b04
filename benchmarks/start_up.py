"""Time `moefuse quantize` on Granite, and measure the unmapped memory after loading the result. Linux only."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4")
    format, source = parser.parse_args().format, snapshot_download(GRANITE)
    with tempfile.TemporaryDirectory() as out:
        entry = "import sys, _moefuse_command; sys.exit(_moefuse_command.main())"  # as the installed command starts
        command = [sys.executable, "-c", entry, "quantize", source, out, "--format", format, "--device", "cpu"]
        start = time.perf_counter()
        subprocess.run(command, check=True)
        used = os.times().children_user + os.times().children_system
        print(f"quantize: {time.perf_counter() - start:.1f} s, and {used:.1f} s of processor time", flush=True)

        import torch

        import moefuse

        model = moefuse.load(out)
        with torch.no_grad():
            model(torch.arange(16)[None])
        anonymous = int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        print(f"after loading and one call: {anonymous / 1024:.0f} MiB that is not mapped from a file")


if __name__ == "__main__":
    main()
