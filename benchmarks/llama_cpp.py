"""A whole model on the CPU, beside llama.cpp on the same GGUF files and threads. Prints docs/gguf.md's tables.

python benchmarks/llama_cpp.py FOLDER_OF_LLAMA_BENCH FILE.gguf... [--only speed|perplexity]

Both sides take turns, and each figure is the best of the rounds. moefuse runs through `model.generate`, so its times
include Transformers' sampling loop; llama-bench's do not include sampling.
"""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path

import torch

import moefuse

TEXT = Path(__file__).with_name("opticks.txt")
PROMPT, NEW, CONTEXT, CHUNKS = 256, 32, 512, 4
PRECISIONS = ("auto", "a8")


class Clock:
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def our_rates(model: torch.nn.Module, ids: torch.Tensor, precision: str) -> tuple[float, float]:
    """Returns tokens per second for a prompt, and for decoding from an empty context, as llama-bench does."""
    prompt, decoding = Clock(), Clock()
    with moefuse.options(precision=precision):
        model.generate(ids[:, :PROMPT], max_new_tokens=1, do_sample=False, streamer=prompt)
        model.generate(ids[:, :1], max_new_tokens=NEW + 1, eos_token_id=None, do_sample=False, streamer=decoding)
    return PROMPT / (prompt.times[1] - prompt.times[0]), NEW / (decoding.times[-1] - decoding.times[1])


def their_rates(programs: Path, file: Path, extra: list[str]) -> tuple[float, float]:
    sizes = ("-p", PROMPT, "-n", NEW, "-r", 1, "-t", torch.get_num_threads())
    rows = json.loads(run(programs / "llama-bench", "-m", file, *sizes, "-o", "json", *extra).stdout)
    return rows[0]["avg_ts"], rows[1]["avg_ts"]


@torch.no_grad()
def our_perplexity(model: torch.nn.Module, ids: torch.Tensor, bos: list[int], precision: str) -> float:
    """Scores the second half of each chunk, as llama-perplexity does."""
    losses = []
    for chunk in ids[0, : CHUNKS * CONTEXT].view(CHUNKS, CONTEXT).clone():
        chunk[: len(bos)] = chunk.new_tensor(bos)
        with moefuse.options(precision=precision):
            logits = model(chunk[None], use_cache=False, logits_to_keep=CONTEXT // 2).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), chunk[CONTEXT // 2 + 1 :]))
    return torch.stack(losses).mean().exp().item()


def their_perplexity(programs: Path, file: Path) -> float:
    sizes = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "-t", torch.get_num_threads())
    done = run(programs / "llama-perplexity", "-m", file, "-f", TEXT, *sizes, "--no-op-offload")
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def unmapped_mib() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--only", choices=("speed", "perplexity"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bench-flags", default="", help="further arguments of llama-bench")
    given = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for file in given.files:
        model = moefuse.load(file)
        with torch.no_grad():
            model(torch.arange(1, 9)[None])
        if file is given.files[0]:
            print(f"Memory that is not mapped from the file, after loading and one call: {unmapped_mib():.0f} MiB")
        tokenizer = moefuse.load_tokenizer(file)
        ids = tokenizer(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
        if given.only != "perplexity":
            rates: dict[str, list[tuple[float, float]]] = {name: [] for name in ("llama.cpp", *PRECISIONS)}
            for _ in range(given.rounds):
                rates["llama.cpp"].append(their_rates(given.programs, file, given.bench_flags.split()))
                for precision in PRECISIONS:
                    rates[precision].append(our_rates(model, ids, precision))
            best = {name: [max(phase) for phase in zip(*found, strict=True)] for name, found in rates.items()}
            for name, own in best.items():
                cells = (f"{rate:.1f} ({rate / base:.2f}x)" for rate, base in zip(own, best["llama.cpp"], strict=True))
                print("| {} | {} | prompt {} | decoding {} |".format(file.name, name, *cells), flush=True)
        if given.only != "speed":
            theirs = their_perplexity(given.programs, file)
            print(f"| {file.name} | llama.cpp | perplexity {theirs:.3f} |")
            for precision in PRECISIONS:
                ours = our_perplexity(model, ids, tokenizer("").input_ids[:1], precision)
                print(f"| {file.name} | {precision} | perplexity {ours:.3f} ({ours / theirs - 1:+.2%}) |", flush=True)


if __name__ == "__main__":
    main()
