"""Write a checkpoint's files: its shards, its index, and the files that come with a model."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .files import Files

INDEX = "model.safetensors.index.json"

_ALIGNMENT = 64  # The tensors start on a cache line.
_DTYPES = {
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
}
_WEIGHTS = ("safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack", "onnx", "onnx_data", "index*.json")
_STEMS = ("model", "model[-.]*", "pytorch_model*", "tf_model*", "flax_model*", "consolidated*")
_FOLDERS = ("original/*", "metal/*", "onnx/*", "checkpoint-*/*")  # Any other may hold a part of the model.
_OLD_WEIGHTS = [
    *(f"{start}.{ending}" for start in (*_STEMS, *_FOLDERS) for ending in _WEIGHTS),
    "*.gguf",
]


class ShardWriter:
    """This writes `count` numbered shards into a folder, and then their index and the config."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._shard_of, self._bytes = folder, dict[str, str](), 0
        self._paths = (folder / f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count))

    def write(self, tensors: dict[str, Tensor]) -> None:
        path = next(self._paths)
        try:
            save_file(tensors, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {path.name}: {error}") from error
        self._add(path)

    def write_runs(self, runs: Iterable[dict[str, Tensor]]) -> None:
        """Write a shard in which each run's tensors lie end to end, so that a reader can map them as one stack.

        safetensors' own writer sorts tensors by name, which puts a scale between any two experts.
        """
        sized = [(sum(tensor.nbytes for tensor in run.values()), run) for run in runs]
        sized.sort(key=lambda item: -(item[0] & -item[0]))  # The format allows no padding, so the roundest sizes lead.
        tensors = {name: tensor for _, run in sized for name, tensor in run.items()}
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, tensor in tensors.items():
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        path = next(self._paths)
        try:
            with path.open("wb") as file:
                file.write(len(text).to_bytes(8, "little") + text)
                for tensor in tensors.values():
                    file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise OSError(f"cannot write {path.name}: {error}") from error
        self._add(path)

    def adopt(self, shard: Path) -> None:
        """Give a shard that is already written its number."""
        self._add(shard.replace(next(self._paths)))

    def finish(self, config: dict[str, Any]) -> None:
        index = {"metadata": {"total_size": self._bytes}, "weight_map": self._shard_of}
        for name, content in ((INDEX, index), ("config.json", config)):
            (self._folder / name).write_text(json.dumps(content, indent=2) + "\n")

    def _add(self, path: Path) -> None:
        with suppress(OSError):  # safetensors lets only the owner read it; some file systems have no modes
            path.chmod(self._folder.stat().st_mode & 0o666)
        with safe_open(path, framework="pt") as shard, path.open("rb") as file:
            self._shard_of.update(dict.fromkeys(shard.keys(), path.name))
            self._bytes += path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def copy_companions(files: Files, shards: list[str], target: Path) -> list[str]:
    """Copy all but the weights and hidden folders, such as `.git`. Return what is left out besides the `shards`."""
    patterns, left_out = [*_OLD_WEIGHTS, *map(escape, shards)], []
    source = files.download_all(ignored=patterns)
    for parent, folders, names in os.walk(source):
        folders[:] = [name for name in folders if not name.startswith(".") and Path(parent, name) != target]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*names, *links)):
            name = path.relative_to(source).as_posix()
            if name in (*shards, INDEX):
                continue
            if not path.is_file() or any(fnmatchcase(name, pattern) for pattern in _OLD_WEIGHTS):
                left_out.append(name)
                continue
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / name)
    return sorted(left_out)
