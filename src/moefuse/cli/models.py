"""Load a model as `generate`, `chat` and `serve` do: within the GPU's memory, and ready to decode from a graph."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import torch
import typer

from ..checkpoints import is_quantized
from ..checkpoints.files import Files
from ..checkpoints.gguf import GgufFile, is_gguf
from ..checkpoints.shards import StoredTensors
from ..formats import quantize
from ..text import printable
from .common import Dtype, Format, device_name, free_bytes

ModelArgument = Annotated[str, typer.Argument(help="A folder, a GGUF file or a Hugging Face Hub id.")]
BudgetOption = Annotated[
    str | None, typer.Option(help="The GPU memory for experts, such as 6GiB. By default all, if they fit.")
]
QuantizeOption = Annotated[Format | None, typer.Option(help="Quantize the routed experts to this format.")]
QuantizeDenseOption = Annotated[Format | None, typer.Option(help="Quantize the other matrices to this format.")]
GgufFileOption = Annotated[str | None, typer.Option(help="The GGUF file to take from the folder or the Hub.")]
DtypeOption = Annotated[Dtype | None, typer.Option(help="By default the checkpoint's.")]

GIB = 1 << 30
_WORKING_BYTES, _WORKING_SHARE = GIB, 0.1  # Both stay free for the KV cache and the activations.


@dataclass
class Source:
    """This names a model, and says how to load it. It can be pickled for a server's own process."""

    name: str
    gguf_file: str | None
    device: torch.device
    dtype: Dtype | None
    quantize: Format | None
    quantize_dense: Format | None
    budget: str | None

    @cached_property
    def tokenizer(self) -> Any:
        """Return the tokenizer, refusing all that can be refused without the weights."""
        from ..integrations.transformers import load_tokenizer
        from ..integrations.transformers.patching import moe_layers

        if not any(moe_layers(self.skeleton())):
            raise ValueError(f"{self.name} has no layer that moefuse can run; expected a model with experts")
        return load_tokenizer(self.name, gguf_file=self.gguf_file, clean_up_tokenization_spaces=False)

    def skeleton(self) -> Any:
        """Return the model on the meta device."""
        from ..integrations.transformers.gguf import gguf_skeleton
        from ..integrations.transformers.pretrained import meta_model, model_config

        if self._is_gguf:
            return gguf_skeleton(GgufFile(self.name, self.gguf_file))[0]
        return meta_model(files := Files(self.name), model_config(files))

    def chosen_budget(self) -> int | str | None:
        """Return the budget that was given, or else what the GPU has left for the experts if they do not all fit."""
        if self.budget is not None:
            return self.budget
        if (free := free_bytes(self.device)) is None:
            return None
        experts, others = self.sizes()
        left = int(free * (1 - _WORKING_SHARE)) - _WORKING_BYTES - others
        if left >= experts:
            return None
        if left <= 0:
            raise ValueError(
                f"{self.name} takes {others / GIB:.1f} GiB without its experts, and {self.device} has {free / GIB:.1f}"
                " free, which leaves no room to work; try --quantize-dense, --device cpu, or a --budget of your own"
            )
        note(f"the experts take {experts / GIB:.1f} GiB, so {self.device} caches {left / GIB:.1f} GiB of them")
        return left

    def sizes(self) -> tuple[int, int]:
        """Estimate the bytes of the routed experts and of the rest, once loaded."""
        from ..integrations.transformers.gguf import default_dtype
        from ..integrations.transformers.patching import moe_layers
        from ..integrations.transformers.pretrained import model_config

        skeleton = self.skeleton()
        holders: list[Any] = [own or block.experts for _, block, own in moe_layers(skeleton)]
        experts = sum(stack.numel() for holder in holders for stack in holder.parameters())
        weights = skeleton.num_parameters()
        if self._is_gguf:
            file = GgufFile(self.name, self.gguf_file)
            stored, dtype = _gguf_sizes(file), default_dtype(file, self.device)
        else:
            stored, dtype = (None, None), model_config(files := Files(self.name)).dtype
            if is_quantized(files):  # Nothing is stored in fewer bits than the experts, so this errs on the safe side.
                stored = (sum(tensor.nbytes for tensor in StoredTensors(files).values()) * experts // weights, None)
        dtype = self.dtype.in_torch if self.dtype else dtype or torch.bfloat16
        return (
            stored[0] or _bytes(experts, self.quantize, dtype),
            stored[1] or _bytes(weights - experts, self.quantize_dense, dtype),
        )

    def load(self, budget: int | str | None) -> Any:
        """Load the model, and report what runs it."""
        from transformers import logging

        from ..integrations.transformers import enable, load

        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        model = load(
            self.name,
            gguf_file=self.gguf_file,
            device=self.device,
            dtype=self.dtype and self.dtype.in_torch,
            quantize=self.quantize and self.quantize.value,
            quantize_dense=self.quantize_dense and self.quantize_dense.value,
            budget=budget,
        )
        report = enable(model)
        if not any(layer.fused for layer in report.layers):
            raise ValueError(f"{self.name} has no layer that moefuse can run: {report}")
        where = f"on {device_name(self.device)}, in {str(model.dtype).removeprefix('torch.')}"
        if budget is not None:
            cache = model.moefuse_cache
            where += f", caching {min(cache.slots)} of each layer's experts in {cache.nbytes / GIB:.1f} GiB"
        note(f"{report}\n{where}\n")
        return model

    @property
    def _is_gguf(self) -> bool:
        return self.gguf_file is not None or is_gguf(self.name)


def _bytes(weights: int, format: Format | None, dtype: torch.dtype) -> int:
    sample = torch.empty(1024, 1024, dtype=dtype, device="meta")
    return weights * (sample if format is None else quantize(sample, format.value)).nbytes // sample.numel()


def _gguf_sizes(file: GgufFile) -> tuple[int | None, int | None]:
    """Return the bytes of the experts and of the rest. A part that is not packed has None: its dtype decides."""
    parts = [
        [entry for name, entry in file.entries.items() if ("_exps." in name) == routed] for routed in (True, False)
    ]
    experts, others = (
        sum(entry.nbytes for entry in part) if {entry.type.name for entry in part} - {"F32", "F16", "BF16"} else None
        for part in parts
    )
    return experts, others


def static_cache_bytes(model: Any) -> int | None:
    """Return how many bytes a position of the static cache takes, or None if decoding should not use one."""
    from ..integrations.transformers.decoding import GRAPHS

    if model.device.type not in GRAPHS:
        return None
    prompt = torch.zeros((1, 2), dtype=torch.long, device=model.device)
    trial = {"max_new_tokens": 2, "num_beams": 1, "cache_implementation": "static", "return_dict_in_generate": True}
    try:
        cache = model.generate(prompt, attention_mask=torch.ones_like(prompt), **trial).past_key_values
        held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    except Exception as error:  # An error that is not the cache's comes again without it.
        note(f"decoding eagerly, since Transformers' static cache fails on this model: {error!r}")
        return None
    return sum(tensor.nbytes // tensor.shape[2] for tensor in held if tensor is not None)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)  # Standard output carries the answer alone.
