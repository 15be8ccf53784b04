"""A whole checkpoint: its routed experts a layer at a time, and everything else."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS
from ..formats import Weight
from ..formats.weight import widened
from .config import text_config
from .files import Files, Location, read_config, read_modelopt_config
from .matrices import refuse_scales
from .quantised import QuantisedReader
from .schemes import scheme_of
from .shards import StoredTensors, moe_blocks
from .spec import describe
from .stored import StoredMatrix
from .weights import routed_stacks

_ROUTED = re.compile(r"(.*\.(?<!shared_mlp\.))(?:experts|input_linear|output_linear)\.(?!\w+_proj_bias$)")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale")  # for a quantised KV cache; no weight depends on them


def is_quantised(location: Location) -> bool:
    """Whether its configs say so."""
    config = text_config(read_config(location))
    return bool(config.get("quantization_config") or config.get("compression_config") or read_modelopt_config(location))


class Checkpoint:
    """`blocks` gives the prefix of each MoE block, by its layer's number."""

    def __init__(self, location: Location) -> None:
        self.files, self.config = Files(location), read_config(location)
        self.spec = spec = describe(self.config)
        if not spec.quantization or spec.quantization == {"quant_method": "modelopt"}:
            self.spec = replace(spec, quantization=read_modelopt_config(location) or spec.quantization)
        self.scheme = scheme_of(self.spec.quantization)
        self.tensors = StoredTensors(self.files)
        self.blocks: dict[int, str] = {}
        for layer, (prefix, *others) in sorted(moe_blocks(self.tensors).items()):
            if others:
                raise ValueError(f"layer {layer} of {location} could be {prefix} or {others[0]}; expected one block")
            self.blocks[layer] = prefix
        if not self.blocks:
            raise ValueError(f"no layer of {location} has experts")
        self._routed: dict[str, list[str]] = {prefix: [] for prefix in self.blocks.values()}
        self.other_names: list[str] = []  # biases, routers and shared experts among them
        for name in self.tensors:
            match = _ROUTED.match(name)
            self._routed.get(match[1] if match else "", self.other_names).append(name)

    def stored_dtype(self) -> torch.dtype:
        """That of the embeddings, which no scheme quantises."""
        dtypes = (self.tensors[name].dtype for name in self.other_names if "embed" in name)
        return next((dtype for dtype in dtypes if dtype in FLOATS), torch.bfloat16)

    def experts(self, layer: int, device: Any, dtype: torch.dtype | None) -> tuple[Weight, Weight]:
        """Copies of `gate_up` and `down`, as `[E, out, in]`. Those that are stored packed stay so."""
        prefix = self.blocks[layer]
        return routed_stacks(self.tensors, self.spec, prefix, self._routed[prefix], device, dtype)

    def others(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Copies of all but the routed experts' matrices, with quantised ones widened to `dtype`."""
        if self.scheme is None:
            refuse_scales([name for name in self.other_names if name.endswith(("weight_scale", "weight_scale_inv"))])
        modules: dict[str, dict[str, Tensor]] = {}
        for name in self.other_names:
            if self.scheme is None or not name.endswith(_CACHE_SCALES):
                modules.setdefault(name.rpartition(".")[0], {})[name] = self.tensors[name]
        found: dict[str, Tensor] = {}
        for module, parts in modules.items():
            if self.scheme is not None and StoredMatrix(parts, set(), module).quantised_part():
                found |= self._widened(module, parts, dtype)
                continue
            for name, tensor in parts.items():
                if tensor.is_floating_point() and tensor.itemsize == 1:
                    raise ValueError(f"{name} has dtype {tensor.dtype}; expected a scale and a config that explain it")
                found[name] = tensor.clone()
        return found

    def _widened(self, module: str, parts: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        assert self.scheme is not None
        bias = parts.pop(f"{module}.bias", None)  # the schemes allow none, as an expert has none
        reader = QuantisedReader(parts, None, dtype, False, self.scheme)
        weight = widened(reader.matrix(module, reader.shape(module, 2), False), dtype)
        if unread := sorted(parts.keys() - reader.used):
            raise ValueError(f"the config's quantisation has no use for {unread[0]}")
        return {f"{module}.weight": weight} | ({} if bias is None else {f"{module}.bias": bias.clone()})
