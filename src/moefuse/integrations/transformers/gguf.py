"""Open a GGUF file as a Transformers model and tokenizer, with every quantized matrix packed and mapped."""

import dataclasses
import warnings
from typing import Any

import torch
import transformers
from torch import nn

from ...checkpoints.gguf import GgufFile, Matrix, Tensors, config_of
from ...checkpoints.gguf.tokenizer import end_ids, tokenizer_of
from ...checkpoints.limits import check_limits
from ...formats import QuantizedWeight
from ...formats.module import HeldWeight
from ...formats.slicing import kind_of
from .dense import PackedMatrix, can_pack, pack, untie
from .packing import StackRef, check_format, quantize_stack, stack_refs
from .patching import moe_layers
from .pretrained import failing_to
from .stack import PackedPair, put_stack

_UNDECLARED = ("head_dim", "per_layer_config", "indexer_types")  # Models read these, though a config has no such field.
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}


def gguf_skeleton(file: GgufFile, dtype: torch.dtype | None = None, **keywords: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model on the meta device, and what the file says of it. Keywords override the config's values."""
    check_limits(described := config_of(file))
    cls = transformers.CONFIG_MAPPING[described["model_type"]]
    fields = {field.name for field in dataclasses.fields(cls)}
    building = {key: keywords.pop(key) for key in list(keywords) if key.endswith("_implementation")}
    if unknown := keywords.keys() - fields:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r} for a GGUF file")
    stated = {key: described[key] for key in fields & described.keys()}
    stated |= {key: described[key] for key in _UNDECLARED if described.get(key) and key not in cls.attribute_map}
    with failing_to(f"build the model that {file.name} describes"), torch.device("meta"):
        config = cls(**stated | keywords)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or torch.float32, **building)
    return model, described


def gguf_model(file: GgufFile, format: str | None, dtype: torch.dtype, **keywords: Any) -> Any:
    """Return the model on the CPU, before `enable`."""
    generation = keywords.pop("generation_config", None)
    model, described = gguf_skeleton(file, dtype, **keywords)
    tensors = Tensors(file, described)
    refs = [ref for layer in moe_layers(model) for ref in stack_refs(*layer)]
    if format is not None:
        check_format(format, refs)
    for ref in refs:
        _fill_stack(ref, tensors.matrix(ref.path, ref.stack.shape), dtype, format)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    for name, module in list(model.named_modules()):
        if module is head and tied:
            _tie(head, embedding)
        _fill_module(model, name, module, tensors)
    tensors.finish()
    untie(model)
    model.name_or_path = model.config.name_or_path = file.name
    model.generation_config = generation or _generation_config(file, model.config)
    return model.eval()


def gguf_tokenizer(file: GgufFile, **keywords: Any) -> Any:
    with failing_to(f"read the tokenizer of {file.name}"):
        tokenizer, own = tokenizer_of(file)
        names = ["input_ids", "attention_mask"]
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, model_input_names=names, **own | keywords
        )


def default_dtype(file: GgufFile, device: Any) -> torch.dtype:
    """Return an unquantized file's own dtype. Beside packed weights, a CPU is fastest in float32."""
    types = {entry.type.name for entry in file.entries.values()} - {"F32"}
    if types <= {"F16", "BF16"}:
        return torch.bfloat16 if "BF16" in types else torch.float16 if types else torch.float32
    return torch.float32 if getattr(device, "type", None) == "cpu" or not torch.cuda.is_available() else torch.bfloat16


def _fill_stack(ref: StackRef, matrix: Matrix, dtype: torch.dtype, format: str | None) -> None:
    first, kinds = matrix.parts[0], dict.fromkeys(map(kind_of, matrix.parts))
    if not matrix.is_packed or len(kinds) > 1:
        if matrix.is_packed:
            reason = f"its gate and up halves are {' and '.join(kinds)}, and the kernels take one format for both"
            warnings.warn(f"moefuse dequantized {ref.path}: {reason}", stacklevel=2)
        stack = matrix.dense(dtype, axis=1)
        return ref.fill(stack if format is None else quantize_stack(ref, stack, format))
    first = first if format is None else quantize_stack(ref, first, format)
    if len(matrix.parts) == 1:
        return ref.fill(first)
    gate, up = (part for part in matrix.parts if isinstance(part, QuantizedWeight))
    put_stack(ref.module, ref.name, PackedPair(gate, up, ref.held, ref.transposed, interleaved=matrix.rows is not None))


def _tie(head: Any, embedding: Any) -> None:
    if isinstance(embedding, PackedMatrix):
        pack(head, Matrix(tuple(embedding.parts)))
    else:
        head.weight = embedding.weight


def _fill_module(model: Any, prefix: str, module: Any, tensors: Tensors) -> None:
    """Read a module's own tensors that are still on the meta device, and compute those that no checkpoint holds."""
    if isinstance(module, HeldWeight):
        return
    computed = [module._buffers[key] for key in module._non_persistent_buffers_set]
    if any(buffer is not None and buffer.is_meta for buffer in computed):
        for key in module._non_persistent_buffers_set:
            module._buffers[key] = torch.empty_like(module._buffers[key], device="cpu")
        model._init_weights(module)
    for key, blank in [*module._parameters.items(), *module._buffers.items()]:
        if blank is None or not blank.is_meta:
            continue
        name = f"{prefix}.{key}"
        matrix = tensors.matrix(name, blank.shape)
        if key == "weight" and can_pack(module) and all(isinstance(part, QuantizedWeight) for part in matrix.parts):
            pack(module, matrix)
            continue
        if key == "gate_up_proj_bias" and isinstance(module.gate_up_proj, PackedPair):
            matrix = matrix._replace(rows=None)
        precise = any(part in name for part in model._keep_in_fp32_modules_strict or ())
        tensor = matrix.dense(torch.float32 if precise else blank.dtype, axis=int(key.endswith("proj_bias")))
        setattr(module, key, nn.Parameter(tensor, blank.requires_grad) if key in module._parameters else tensor)


def _generation_config(file: GgufFile, config: Any) -> Any:
    """Return the tokens that end a text, and the sampling that the file recommends, if it does."""
    sampling = {
        name: value for name, key in _SAMPLING.items() if (value := file.metadata.get(f"general.sampling.{key}"))
    }
    return transformers.GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=end_ids(file) or None,
        pad_token_id=config.pad_token_id,
        **sampling | ({"do_sample": True} if sampling else {}),
    )
