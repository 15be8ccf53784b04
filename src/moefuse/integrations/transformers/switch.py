"""Turn moefuse on and off in a model."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from .adapters import use_low_rank, use_stock_wrappers
from .experts import NAME, PREVIOUS, storage_obstacle, takes_implementation
from .fusion import FusedBlock, fuse, unfuse
from .packing import Slot, check_format, forbid_saving, packed, slots_of, unpack
from .report import Report, inspect_layer
from .stack import PackedStack

Found = tuple[str, nn.Module, nn.Module | None]


def enable(model: nn.Module, *, quantize: str | None = None) -> Report:
    """Run a Transformers model's MoE layers through moefuse, in place, and report what each one uses and why.

    Parameters, module names and saved files stay as they are. Calling it again gives a fresh report.
    `quantize` names a format to round the routed experts to, for good. `save_pretrained` then raises until `disable`.
    """
    _check_model(model)
    layers = list(moe_layers(model))
    slots = [] if quantize is None else _slots_to_quantise(layers, quantize)
    stacks: list[Any] = [experts for _, _, experts in layers if experts is not None]
    # A config's layers switch together, and other kinds of quantised experts look the name up in another registry.
    barred = {id(experts.config) for experts in stacks if storage_obstacle(experts)}
    stacks = [experts for experts in stacks if id(experts.config) not in barred]
    for experts in stacks:
        if experts.config._experts_implementation != NAME or not hasattr(experts, PREVIOUS):
            setattr(experts, PREVIOUS, experts.config._experts_implementation)
    for experts in stacks:
        _set_implementation(experts.config, NAME)
    for _, block, _ in layers:
        fuse(block)
        use_low_rank(block)
    if quantize is not None:
        forbid_saving(model)
        for slot in slots:
            if not isinstance(slot.held, PackedStack):
                slot.fill(packed(slot, slot.stack, quantize))
    return Report(tuple(inspect_layer(*layer) for layer in layers))


def disable(model: nn.Module) -> None:
    """Undo `enable`. Does nothing to a model that is not enabled.

    Packed experts become ordinary parameters in the model's dtype, which hold the rounded values.
    """
    _check_model(model)
    unpack(model)
    use_stock_wrappers(model)
    for module in model.modules():
        if isinstance(module, FusedBlock):
            unfuse(module)
        elif PREVIOUS in vars(module):
            previous, config = vars(module).pop(PREVIOUS), vars(module)["config"]
            if config._experts_implementation == NAME:
                _set_implementation(config, previous)


def _slots_to_quantise(layers: list[Found], format: str) -> list[Slot]:
    """All of them, or an error before anything has changed."""
    slots = [slot for layer in layers for slot in slots_of(*layer)]
    check_format(format, slots)
    if not slots:
        raise ValueError(f"quantize is {format!r}, and the model has no MoE layer; expected experts to quantise")
    if away := next((slot for slot in slots if slot.held.device.type == "meta"), None):
        raise ValueError(f"cannot quantise {away.path}: it is offloaded or on the meta device")
    return slots


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a Transformers model, or a module that holds one")


def _set_implementation(config: Any, name: str | None) -> None:
    config._experts_implementation = {"": name}  # as a dict, it leaves sub-configs alone


def moe_layers(module: nn.Module, name: str = "") -> Iterator[Found]:
    """Each MoE block, with its module that takes an experts implementation. Adapters may have wrapped that."""
    if takes_implementation(module):
        yield name, module, module
        return
    for key, child in module.named_children():
        if key == "experts" or takes_implementation(child):
            yield name, module, next(filter(takes_implementation, child.modules()), None)
        else:
            yield from moe_layers(child, f"{name}.{key}" if name else key)
