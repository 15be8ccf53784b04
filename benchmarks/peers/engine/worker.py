"""One engine runs in this process. It waits for its turn before it takes GPU memory, and again before it is timed."""

import faulthandler
import json
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from ..results import spread
from .models import config_of
from .workload import BATCHES, PREFILL, STEPS, experts_of, logprobs, speeds


def _llm_options(folder: Path, contender: str, no_compile: bool) -> dict[str, Any]:
    compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} if no_compile else {}
    return {
        "model": str(folder),
        "load_format": "seeded",
        "skip_tokenizer_init": True,
        "max_model_len": PREFILL + 16,
        "max_num_batched_tokens": PREFILL,
        "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 2**31,
        "gpu_memory_utilization": 0.02,  # With the cache's size given, this is only checked against what is free.
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES), **compilation},
        "moe_backend": "auto" if contender in ("vllm", "moefuse") else contender,
    }


def serve(answers: TextIO, folder: Path, case: str, contender: str, settings: dict[str, Any]) -> None:
    """Send a line of JSON after each of the three phases, and wait for a line on stdin before going on."""

    def answer(**figures: object) -> None:
        print(json.dumps(figures), file=answers, flush=True)
        input()

    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)  # This logs where a late engine was.
    import torch
    import vllm.v1.worker.gpu_worker  # noqa: F401  (All engines pay for this import at once, before their turns.)
    from vllm import LLM, EngineArgs
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    from .checkpoints import NamedTensors, checkpoint

    model, mode = case.split("/")
    config = config_of(model, mode, settings["layers"])
    (folder / "config.json").write_text(json.dumps(config))

    @register_model_loader("seeded")
    class Seeded(DefaultModelLoader):
        def get_all_weights(self, *_: object) -> NamedTensors:
            self.counter_before_loading_weights = time.perf_counter()
            return checkpoint(config, mode)

    options = {**_llm_options(folder, contender, settings["no_compile"]), **settings["options"]}
    EngineArgs(**options).create_model_config()  # vLLM inspects the model's class in a process of its own, once.
    answer()

    started = time.perf_counter()
    llm = LLM(**options)
    start_up = time.perf_counter() - started
    speeds(llm, 4)  # This compiles whatever is left.
    answer(start_up=start_up, logprobs=logprobs(llm), **experts_of(llm), gib=torch.cuda.max_memory_reserved() / 2**30)

    rounds = [speeds(llm, STEPS) for _ in range(settings["rounds"])]
    series = {name: [rates[name] for rates in rounds] for name in rounds[0]}
    medians = {name: statistics.median(rates) for name, rates in series.items()}
    answer(rates=medians, spread={name: spread(rates) for name, rates in series.items()}, rounds=series)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as pipe:
        serve(pipe, Path(sys.argv[2]), *json.loads(sys.argv[3]))
