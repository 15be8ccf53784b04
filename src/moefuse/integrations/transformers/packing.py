"""Put quantized stacks in the place of a model's routed experts, and take them out again."""

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ...backends.cpu.quantization import quantize
from ...formats import QuantizedWeight, Weight
from .blocks import block_kind
from .dense import unpack_dense
from .experts import experts_arguments, if_usable, unsupported_storage
from .fusion import FusedBlock
from .guards import runs_class_forward
from .lora import unwrapped
from .stack import PackedStack, put_stack


class StackRef(NamedTuple):
    """This names the attribute in which a module keeps one stack of expert weights."""

    path: str  # in the model
    module: nn.Module
    name: str
    transposed: bool

    @property
    def held(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def stack(self) -> Any:
        """Return the stack as `[E, out, in]`."""
        return self.held.mT if self.transposed else self.held

    def fill(self, weight: Weight) -> None:
        held = self.held
        delattr(self.module, self.name)
        if isinstance(weight, QuantizedWeight):
            self.module.add_module(self.name, PackedStack(weight, held, self.transposed))
        else:
            weight = weight.mT if self.transposed else weight
            self.module.register_parameter(self.name, nn.Parameter(weight.contiguous(), held.requires_grad))


def stack_refs(name: str, block: nn.Module, experts: Any) -> tuple[StackRef, StackRef]:
    """Locate a layer's `gate_up` and `down`. Raise unless moefuse can run them, as nothing else will once packed."""
    kind = block.moefuse_block if isinstance(block, FusedBlock) else block_kind(type(block))
    if isinstance(experts, FP8Experts):
        raise ValueError(f"cannot quantize the experts of {name}: Transformers has already quantized them")
    if experts is not None:
        arguments = unsupported_storage(experts) or if_usable(experts_arguments(experts))
        first, transposed = "gate_up_proj" if experts.has_gate else "up_proj", experts.is_transposed
    elif kind is not None and kind.dense_scores and hasattr(block.experts, "gate_up_proj"):
        experts, first, transposed = block.experts, "gate_up_proj", True
        arguments = if_usable(kind.experts(experts))
    else:
        raise ValueError(f"cannot quantize the experts of {name}: they take no experts_implementation")
    inside = [found[0] for found in map(unwrapped, block.children()) if not isinstance(found, str)]
    if experts is not block and experts not in inside:
        arguments = "an adapter that moefuse cannot run wraps them"
    elif not runs_class_forward(experts):
        arguments = "they are offloaded or sharded, or their forward is replaced"
    elif not {first, "down_proj"} <= {*experts._parameters, *experts._modules}:
        arguments = "their weights are computed, not stored"
    if isinstance(arguments, str):
        raise ValueError(f"cannot quantize the experts of {name}: {arguments}")
    path = next(inner for inner, module in block.named_modules(prefix=name) if module is experts)
    gate_up, down = (StackRef(f"{path}.{key}", experts, key, transposed) for key in (first, "down_proj"))
    return gate_up, down


def check_format(format: str, refs: Iterable[StackRef] = ()) -> None:
    """Raise unless the format exists and fits those stacks. No weight is read."""
    quantize(torch.empty(1, 32, device="meta"), format)
    for ref in refs:
        quantize_stack(ref, ref.held if isinstance(ref.held, PackedStack) else ref.stack[0].to("meta"), format)


def quantize_stack(ref: StackRef, weight: Weight, format: str) -> QuantizedWeight:
    """Quantize a stack, unless it is already in that format. One in another format is refused."""
    if isinstance(weight, QuantizedWeight):
        if weight.format != format:
            raise ValueError(f"{ref.path} is already {weight.format}; expected unquantized weights to make {format}")
        return weight
    try:
        return quantize(weight, format)
    except ValueError as error:
        raise ValueError(f"cannot quantize {ref.path}: {error}") from error


def unpack(model: nn.Module) -> None:
    unpack_dense(model)
    for module in list(model.modules()):
        for name in [name for name, child in module._modules.items() if isinstance(child, PackedStack)]:
            put_stack(module, name, getattr(module, name).unpacked())
    for module in model.modules():
        if vars(module).get("save_pretrained") is _refuse_to_save:
            del module.save_pretrained


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand for `save_pretrained` in a packed model that version 0.1.0 pickled."""
    raise ValueError("this model was pickled with saving switched off; run `del model.save_pretrained` first")
