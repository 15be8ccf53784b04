"""Turn moefuse on and off in a model."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from .experts import NAME, PREVIOUS, storage_obstacle, takes_implementation
from .fusion import FusedBlock, fuse, unfuse
from .report import Report, inspect_layer


def enable(model: nn.Module) -> Report:
    """Run a Transformers model's MoE layers through moefuse, in place, and report what each one uses and why.

    Parameters, module names and saved files stay as they are. Calling it again gives a fresh report.
    """
    _check_model(model)
    layers = list(_layers(model))
    stacks: list[Any] = [experts for _, _, experts in layers if experts is not None]
    # A config's layers switch together, and quantised experts look the name up in another registry.
    barred = {id(experts.config) for experts in stacks if storage_obstacle(experts)}
    stacks = [experts for experts in stacks if id(experts.config) not in barred]
    for experts in stacks:
        if experts.config._experts_implementation != NAME or not hasattr(experts, PREVIOUS):
            setattr(experts, PREVIOUS, experts.config._experts_implementation)
    for experts in stacks:
        _set_implementation(experts.config, NAME)
    for _, block, _ in layers:
        fuse(block)
    return Report(tuple(inspect_layer(*layer) for layer in layers))


def disable(model: nn.Module) -> None:
    """Undo `enable`. Does nothing to a model that is not enabled."""
    _check_model(model)
    for module in model.modules():
        if isinstance(module, FusedBlock):
            unfuse(module)
        elif PREVIOUS in vars(module):
            previous, config = vars(module).pop(PREVIOUS), vars(module)["config"]
            if config._experts_implementation == NAME:
                _set_implementation(config, previous)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a Transformers model, or a module that holds one")


def _set_implementation(config: Any, name: str | None) -> None:
    config._experts_implementation = {"": name}  # as a dict, it leaves sub-configs alone


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """Each MoE block, with its module that takes an experts implementation. Adapters may have wrapped that."""
    if takes_implementation(module):
        yield name, module, module
        return
    for key, child in module.named_children():
        if key == "experts" or takes_implementation(child):
            yield name, module, next(filter(takes_implementation, child.modules()), None)
        else:
            yield from _layers(child, f"{name}.{key}" if name else key)
