"""Measure the time and memory of opening a checkpoint, for an index of 100,000 tensors and one of a tenth of that.

The checkpoints are Qwen3-MoE with tiny NVFP4 experts, under a ModelOpt config whose exclusions grow with the layers.
Each figure comes from a process of its own, after its imports. Time is the processor's. Linux only.
"""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import moefuse
import moefuse.integrations.transformers
from moefuse.checkpoints import Checkpoint

HIDDEN, EXPERTS = 32, 208  # A layer then has about 2,500 tensors.


def write(folder, layers):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": HIDDEN, "vocab_size": 32, "num_hidden_layers": layers}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=EXPERTS, num_attention_heads=2, num_key_value_heads=2)
    state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    others = {name: tensor for name, tensor in state.items() if ".experts." not in name}
    ignored = [f"{name.removesuffix('.weight')}*" for name in others]
    config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    config.save_pretrained(folder)
    parts = {
        "weight": torch.zeros(HIDDEN, HIDDEN // 2, dtype=torch.uint8),
        "weight_scale": torch.ones(HIDDEN, HIDDEN // 16).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.ones(()),
        "input_scale": torch.ones(()),
    }
    shards = {"others.safetensors": others}
    for layer in range(layers):
        shards[f"layer-{layer}.safetensors"] = {
            f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.{part}": tensor.clone()
            for expert in range(EXPERTS)
            for matrix in ("gate", "up", "down")
            for part, tensor in parts.items()
        }
    for shard, tensors in shards.items():
        save_file(tensors, folder / shard)
    shard_of = {name: shard for shard, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return len(shard_of)


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(call, folder):
    """Return the seconds, and how far resident memory rose at its peak."""
    torch.set_num_threads(1)
    before, start = mebibytes("VmRSS"), time.process_time()
    CALLS[call](folder)
    return time.process_time() - start, mebibytes("VmHWM") - before


CALLS = {
    "the index": Checkpoint,
    "MoE.from_pretrained": lambda folder: moefuse.MoE.from_pretrained(folder, layer=1),
    "load": lambda folder: moefuse.load(folder),
}


def main():
    transformers.logging.disable_progress_bar()
    transformers.Qwen3MoeForCausalLM  # noqa: B018 (It is imported before the processes fork.)
    fork = multiprocessing.get_context("fork")
    for layers in (4, 40):
        with tempfile.TemporaryDirectory() as name, fork.Pool(1, maxtasksperchild=1) as pool:
            tensors = pool.apply(write, (Path(name), layers))
            for call in CALLS:
                seconds, memory = pool.apply(measure, (call, name))
                print(f"{tensors:>7,} tensors, {call}: {seconds:.2f} s, {memory:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
