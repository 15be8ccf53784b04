"""Open a checkpoint's files, to read one MoE layer or the whole model."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, checked_device
from ..formats import Weight
from ..formats.weight import dequantized
from .config import text_config
from .files import Files, Location, read_config, read_json
from .matrix_parts import StoredMatrix
from .readers import QuantizedReader, refuse_scales
from .schemes import scheme_of
from .shards import StoredTensors, block_prefix, moe_blocks
from .spec import LayerSpec, describe
from .weights import layer_arguments, routed_stacks

_ROUTED = re.compile(r"(.*\.(?<!shared_mlp\.))(?:experts|input_linear|output_linear)\.(?!\w+_proj_bias$)")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale")  # for a quantized KV cache; no weight depends on them


def is_quantized(location: Location) -> bool:
    """Tell whether the checkpoint's configs say that it is quantized."""
    config, files = text_config(read_config(location)), Files(location)
    return bool(config.get("quantization_config") or config.get("compression_config") or _modelopt_config(files))


def pretrained_arguments(location: Location, layer: int, **options: Any) -> dict[str, Any]:
    """Read one layer as the arguments of `MoE.from_weights`, in copies. The options are `layer_arguments`'s."""
    checked_device(options.get("device"))
    if not isinstance(layer, int) or isinstance(layer, bool):
        raise TypeError(f"layer is {layer!r}; expected an int")
    config = read_config(location)
    spec, tensors = _open(Files(location), config)
    return layer_arguments(tensors, spec, block_prefix(tensors, layer, location), copy=True, **options)


def _open(files: Files, config: dict[str, Any]) -> tuple[LayerSpec, StoredTensors]:
    """Return the layers' spec and the tensors. ModelOpt may describe its quantization in a file of its own."""
    spec = describe(config)
    if spec.quantization == {"quant_method": "modelopt"}:
        spec = replace(spec, quantization=_modelopt_config(files) or spec.quantization)
    scheme = scheme_of(spec.quantization)  # An unsupported scheme is refused before any weight is downloaded.
    tensors = StoredTensors(files)
    if scheme is None and any(name.endswith("weight_scale") for name in tensors):
        spec = replace(spec, quantization=_modelopt_config(files))
    return spec, tensors


def _modelopt_config(files: Files) -> dict[str, Any] | None:
    found = files.find("hf_quant_config.json")
    return None if found is None else read_json(found)


class Checkpoint:
    """This reads a whole model, its routed experts a layer at a time. `blocks` has each MoE layer's prefix."""

    def __init__(self, location: Location) -> None:
        self.files, self.config = Files(location), read_config(location)
        self.spec, self.tensors = _open(self.files, self.config)
        self.scheme = scheme_of(self.spec.quantization)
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
        """Return the dtype of the embeddings, which no scheme quantizes."""
        dtypes = (self.tensors[name].dtype for name in self.other_names if "embed" in name)
        return next((dtype for dtype in dtypes if dtype in FLOATS), torch.bfloat16)

    def experts(self, layer: int, device: Any, dtype: torch.dtype | None) -> tuple[Weight, Weight]:
        """Return copies of a layer's `gate_up` and `down` as `[E, out, in]`. Quantized ones stay packed."""
        prefix = self.blocks[layer]
        return routed_stacks(self.tensors, self.spec, prefix, self._routed[prefix], device, dtype)

    def others(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return copies of all but the routed experts' matrices, dequantizing any quantized ones to `dtype`."""
        if self.scheme is None:
            refuse_scales([name for name in self.other_names if name.endswith(("weight_scale", "weight_scale_inv"))])
        modules: dict[str, dict[str, Tensor]] = {}
        for name in self.other_names:
            if self.scheme is None or not name.endswith(_CACHE_SCALES):
                modules.setdefault(name.rpartition(".")[0], {})[name] = self.tensors[name]
        found: dict[str, Tensor] = {}
        for module, parts in modules.items():
            if self.scheme is not None and StoredMatrix(parts, set(), module).quantized_part():
                found |= self._dequantized(module, parts, dtype)
                continue
            for name, tensor in parts.items():
                if tensor.is_floating_point() and tensor.itemsize == 1:
                    raise ValueError(f"{name} has dtype {tensor.dtype}; expected a scale and a config that explain it")
                found[name] = tensor.clone()
        return found

    def _dequantized(self, module: str, parts: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        assert self.scheme is not None
        bias = parts.pop(f"{module}.bias", None)  # the schemes allow none, as an expert has none
        reader = QuantizedReader(self.scheme, parts, None, dtype, False)
        weight = dequantized(reader.matrix(module, reader.shape(module, 2), False), dtype)
        if unread := sorted(parts.keys() - reader.used):
            raise ValueError(f"the config's quantization has no use for {unread[0]}")
        return {f"{module}.weight": weight} | ({} if bias is None else {f"{module}.bias": bias.clone()})
