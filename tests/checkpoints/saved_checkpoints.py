"""Write small checkpoints."""

import json

from safetensors.torch import save_file


def save_checkpoint(folder, tensors, config, shards=1):
    """Neighbouring tensors go to the same shard. Gives each tensor's shard."""
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    shard_of = {name: files[position * shards // len(tensors)] for position, name in enumerate(tensors)}
    for file in files:
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if shard_of[name] == file}
        save_file(own, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return shard_of
