"""Open a checkpoint's files, to read one MoE layer or the whole model."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, checked_device
from ..formats import Weight
from ..formats.weight import dequantized
from ..text import printable_errors
from .config import Config, text_config
from .files import Files, Location, files_of, read_config, read_json
from .limits import check_limits
from .matrix_parts import StoredMatrix
from .readers import QuantizedReader, refuse_scales
from .shards import DRAFT_HEAD, StoredTensors, block_prefix, moe_blocks
from .spec import LayerSpec, describe, quantization_of
from .weights import check_block, layer_arguments, routed_stacks

_ROUTED = re.compile(
    r"(.*\.(?<!shared_mlp\.))(?:experts|input_linear|output_linear|(?<=\.moe\.)\w+_proj)\.(?!\w+_proj_bias$)"
)
_IN_LAYER = re.compile(r"(.*?layers\.)(\d{1,9})\.(.*)")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale")  # for a quantized KV cache; no weight depends on them


def is_quantized(location: Location | Files) -> bool:
    """Tell whether the checkpoint's configs say that it is quantized."""
    config = text_config(read_config(location))
    return bool(quantization_of(config) or _modelopt_config(files_of(location)))


@printable_errors()
def pretrained_arguments(location: Location, layer: int, **options: Any) -> dict[str, Any]:
    """Read one layer as the arguments of `MoE.from_weights`, in copies. The options are `layer_arguments`'s."""
    checked_device(options.get("device"))
    if not isinstance(layer, int) or isinstance(layer, bool):
        raise TypeError(f"layer is {layer!r}; expected an int")
    config = read_config(location)
    spec, tensors = _open(Files(location), describe(config))
    return layer_arguments(tensors, spec, block_prefix(tensors, layer, location), copy=True, **options)


def _open(files: Files, spec: LayerSpec) -> tuple[LayerSpec, StoredTensors]:
    """Return the layers' spec and the tensors. ModelOpt may describe its quantization in a file of its own."""
    if spec.quantization == {"quant_method": "modelopt"}:
        spec = replace(spec, quantization=_modelopt_config(files) or spec.quantization)
    scheme = spec.scheme  # An unsupported scheme is refused before any weight is downloaded.
    tensors = StoredTensors(files)
    if scheme is None and any(name.endswith("weight_scale") for name in tensors):
        spec = replace(spec, quantization=_modelopt_config(files))
    return spec, tensors


def _modelopt_config(files: Files) -> dict[str, Any] | None:
    if (found := files.find("hf_quant_config.json")) is None:
        return None
    check_limits(config := read_json(found), found.name)
    return config


class Checkpoint:
    """This reads a whole model, its routed experts a layer at a time. `blocks` has each MoE layer's prefix.

    A `spec` stands in for the config's. With `copy=False`, tensors stay mapped from the files where they can.
    """

    @printable_errors()
    def __init__(self, location: Location | Files, spec: LayerSpec | None = None, *, copy: bool = True) -> None:
        self.files, self.config, self.copy = files_of(location), read_config(location), copy
        self.spec, self.tensors = _open(self.files, spec or describe(self.config))
        self.scheme = self.spec.scheme
        self.blocks: dict[int, str] = {}
        for layer, (prefix, *others) in sorted(moe_blocks(self.tensors).items()):
            if others:
                raise ValueError(
                    f"layer {layer} of {self.files.name} could be {prefix} or {others[0]}; expected one block"
                )
            self.blocks[layer] = prefix
        if not self.blocks:
            raise ValueError(f"no layer of {self.files.name} has experts")
        self._routed: dict[str, list[str]] = {prefix: [] for prefix in self.blocks.values()}
        self.other_names: list[str] = []  # biases, routers and shared experts among them
        for name in self.tensors:
            match = _ROUTED.match(name)
            self._routed.get(match[1] if match else "", self.other_names).append(name)

    def check_whole(self) -> None:
        """Raise for what the checkpoint can be seen to lack: a shard, a layer, or a part of an MoE block."""
        self.tensors.check_shards()
        self.tensors.check_index()
        first = _IN_LAYER.match(next(iter(self.blocks.values())))
        assert first is not None
        parts: dict[int, set[str]] = {}
        for match in map(_IN_LAYER.match, self.other_names):
            if match and match[1] == first[1]:
                parts.setdefault(int(match[2]), set()).add(match[3])
        stated = Config(text_config(self.config), {}).count("num_hidden_layers", 0, least=0)
        sparse = {frozenset(parts.get(layer, ())) for layer in self.blocks}
        for layer in sorted(set(range(stated)) - self.blocks.keys()):
            # A dense layer has an MLP or a mixer that no MoE layer has.
            if any(parts.get(layer, set()) <= names for names in sparse):
                what = "the experts" if layer in parts else "every tensor"
                raise ValueError(
                    f"{self.files.name} lacks {what} of {first[1]}{layer}; "
                    f"expected layer {layer} whole, since num_hidden_layers is {stated}"
                )
        for prefix in self.blocks.values():
            check_block(self.tensors, self.spec, prefix)

    def stored_dtype(self) -> torch.dtype:
        """Return the dtype of the embeddings, which no scheme quantizes."""
        dtypes = (self.tensors[name].dtype for name in self.other_names if "embed" in name)
        return next((dtype for dtype in dtypes if dtype in FLOATS), torch.bfloat16)

    def experts(
        self, layer: int, device: Any, dtype: torch.dtype | None, only: list[int] | None = None
    ) -> tuple[Weight, Weight]:
        """Return a layer's `gate_up` and `down` as `[E, out, in]`, packed if stored so. `only` names some experts."""
        prefix = self.blocks[layer]
        return routed_stacks(self.tensors, self.spec, prefix, self._routed[prefix], device, dtype, self.copy, only)

    def others(self, dtype: torch.dtype, *, draft_heads: bool = True) -> dict[str, Tensor]:
        """Return all but the routed experts' matrices, dequantizing any quantized ones to `dtype`."""
        names = [name for name in self.other_names if draft_heads or not DRAFT_HEAD.search(name)]
        if self.scheme is None:
            refuse_scales([name for name in names if name.endswith(("weight_scale", "weight_scale_inv"))])
        modules: dict[str, dict[str, Tensor]] = {}
        for name in names:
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
                found[name] = tensor.clone() if self.copy else tensor
        return found

    def _dequantized(self, module: str, parts: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        assert self.scheme is not None
        bias = parts.pop(f"{module}.bias", None)  # the schemes allow none, as an expert has none
        reader = QuantizedReader(self.scheme, parts, None, dtype, False)
        weight = dequantized(reader.matrix(module, reader.shape(module, 2), False), dtype)
        if unread := sorted(parts.keys() - reader.used):
            raise ValueError(f"the config's quantization has no use for {unread[0]}")
        return {f"{module}.weight": weight} | ({} if bias is None else {f"{module}.bias": bias.clone()})
