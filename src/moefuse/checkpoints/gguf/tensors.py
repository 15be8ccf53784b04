"""Read a Transformers model's tensors from a file, undoing what llama.cpp's converter did to each."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.weight import dequantized
from .file import GgufFile
from .keys import Config
from .names import gguf_names

_PAIRED_ROTATION = ("llama", "granitemoe", "granitehybrid")  # Their q and k rotate neighbours, not halves of a head.
_GATED_DELTA = ("qwen3next", "qwen35moe")  # Their norms multiply by 1 + w, and the file has that sum.
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class Matrix(NamedTuple):
    """Describes a tensor as `cat(parts)[rows]`, whose input is read in the order `columns`, without a copy.

    The parts of a stack are joined along each expert's rows, as are their biases.
    """

    parts: tuple[Weight, ...]
    rows: Tensor | None = None
    columns: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return any(isinstance(part, QuantizedWeight) for part in self.parts)

    def dense(self, dtype: torch.dtype, axis: int = 0) -> Tensor:
        """Return the tensor, which is the file's own memory if nothing changes. `axis` is that of the rows."""
        parts = [dequantized(part, dtype) for part in self.parts]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
        whole = whole if self.rows is None else whole.index_select(axis, self.rows)
        return whole if self.columns is None else whole.index_select(-1, self.columns.argsort())


class Tensors:
    """Reads tensors by their names in the model that `config` describes, and notes which of the file's it took."""

    def __init__(self, file: GgufFile, config: Config) -> None:
        self.file, self.config, self.read = file, config, set(_IN_CONFIG)

    def matrix(self, name: str, shape: Sequence[int]) -> Matrix:
        """Return a tensor that has this shape in the model. A stack's is `[E, out, in]`."""
        file, names = self.file, gguf_names(name, self.file.architecture)
        if not names:
            raise ValueError(f"GGUF has no name for {name}, which the model of {file.name} needs")
        kind = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", names[0])
        if kind == "attn_kv_b" and names[0] not in file.entries:
            return Matrix((self._joined_kv(names[0].removesuffix("attn_kv_b.weight")),))
        for whole in (names[0].replace("ffn_gate_exps", "ffn_gate_up_exps"), names[0].replace("attn_qkv", "ssm_in")):
            if len(names) == 2 and whole != names[0] and whole in file.entries:
                return Matrix((self._part(whole, shape),))
        axis = int("_exps" in kind and len(names) > 1)
        sizes = [shape[axis] // len(names)] * len(names)
        if kind == "attn_qkv" and len(names) > 1:
            sizes = [shape[0] - (gate := file.get(".ssm.inner_size", int)), gate]
        parts = tuple(map(self._part, names, [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]))
        if kind == "ssm_a":
            parts = (dequantized(parts[0], torch.float32).neg().log(),)
        elif file.architecture in _GATED_DELTA and kind.endswith("norm") and kind != "ssm_norm":
            parts = (dequantized(parts[0], torch.float32) - 1,)
        if file.architecture == "qwen35moe" and kind == "ssm_out":
            return Matrix(parts, columns=self._value_heads(shape[1]).argsort())
        return Matrix(parts, self._rows(kind, shape))

    def finish(self) -> None:
        """Raise for a tensor that the model has no place for, and warn of those that could not stay packed."""
        for name in self.file.entries.keys() - self.read:
            layer = re.match(r"blk\.(\d+)\.", name)
            if not layer or not self.config["num_hidden_layers"] <= int(layer[1]) < self.file.get(".block_count", int):
                raise ValueError(f"{self.file.name} holds {name}, which its model has no place for")
        if lacking := self.file.dequantized:
            types = " and ".join(sorted(set(lacking.values())))
            what = f"{len(lacking)} tensors of {self.file.name}, such as {next(iter(lacking))}"
            warnings.warn(f"moefuse has no format for {types}, and dequantized {what}", stacklevel=2)

    def _part(self, name: str, shape: Sequence[int]) -> Weight:
        stored, shape = self.file.shape(name), tuple(shape)
        # The converter drops and adds axes of size 1, and splits a Mamba norm into its groups.
        alike = [size for size in stored if size > 1] == [size for size in shape if size > 1]
        if not alike and not (name.endswith("ssm_norm.weight") and math.prod(stored) == math.prod(shape)):
            expected = f"{list(shape)}, by the file's metadata"
            raise ValueError(f"{name} in {self.file.name} has shape {list(stored)}; expected {expected}")
        self.read.add(name)
        part = self.file.tensor(name)
        return part if stored == shape else dequantized(part, torch.float32).view(shape)

    def _joined_kv(self, prefix: str) -> Tensor:
        """Join MLA's `kv_b`, whose keys' part is stored transposed, and so cannot stay packed."""
        keys = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
        heads, rank, key_size, value_size = (self.config[key] for key in keys)
        key = dequantized(self._part(f"{prefix}attn_k_b.weight", (heads, rank, key_size)), torch.float32)
        value = dequantized(self._part(f"{prefix}attn_v_b.weight", (heads, value_size, rank)), torch.float32)
        return torch.cat([key.mT, value], 1).flatten(0, 1)

    def _rows(self, kind: str, shape: Sequence[int]) -> Tensor | None:
        """Return where the file has each of the model's rows, or None if they are in order."""
        architecture, config, rows = self.file.architecture, self.config, torch.arange(shape[0] if shape else 0)
        if architecture in _PAIRED_ROTATION and kind in ("attn_q", "attn_k"):
            return rows.view(-1, config["head_dim"] // 2, 2).mT.flatten()
        if architecture == "gpt-oss" and kind == "ffn_gate_exps":
            return torch.arange(shape[1]).view(2, -1).T.flatten()
        if architecture not in _GATED_DELTA:
            return None
        heads = config["linear_num_key_heads"]
        keys = heads * config["linear_key_head_dim"]
        if architecture == "qwen3next" and kind == "attn_qkv":  # The model has q, k, v and z for each head in turn.
            runs = rows.split([keys, keys, *[len(rows) // 2 - keys] * 2])
            return torch.cat([run.view(heads, -1) for run in runs], 1).flatten()
        if architecture == "qwen35moe" and kind in ("attn_qkv", "ssm_conv1d"):
            return torch.cat([rows[: 2 * keys], 2 * keys + self._value_heads(len(rows) - 2 * keys)])
        if architecture == "qwen35moe" and kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return self._value_heads(len(rows))
        return None

    def _value_heads(self, size: int) -> Tensor:
        """Locate Qwen3.5's value heads. The model groups them by key head, and the file cycles through those."""
        keys, values = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        return torch.arange(size).view(values // keys, keys, -1).transpose(0, 1).flatten()
