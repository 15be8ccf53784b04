"""Enable and disable moefuse in a model, in place."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .blocks import UNFUSED, block_key
from .decoding import stop_using_graphs, use_graphs
from .dense import pack_dense
from .experts import DIFFERS, NAME, PREVIOUS, takes_implementation, unsupported_storage
from .fusion import FusedBlock, fuse, unfuse
from .gates import PROBED_GATE
from .lora import PACKED, WRAPPERS, is_wrapper
from .packing import StackRef, check_format, quantize_stack, stack_refs, unpack
from .planning import plan_layers, unplan_layers
from .probe import Match, is_new, match_block, match_experts
from .report import Report, inspect_layer
from .stack import PackedStack
from .stored import check_read_right

Found = tuple[str, nn.Module, nn.Module | None]


def enable(model: nn.Module, *, quantize: str | None = None, quantize_dense: str | None = None) -> Report:
    """Run a Transformers model's MoE layers through moefuse, in place, and report what each one uses and why.

    Parameters, module names and saved files stay as they are. Calling it again gives a fresh report.
    `quantize` names the routed experts' new format, for good. `save_pretrained` then writes a quantized checkpoint.
    `quantize_dense` does the same for the other projections, the embedding and the head, but not the routers.
    """
    check_model(model)
    layers = list(moe_layers(model))
    check_read_right(model, layers)
    for _, block, experts in layers:
        if experts is not None:
            match_experts(experts, is_new(getattr(block, "moefuse_stock", type(block))))
    refs = [] if quantize is None else _refs_to_quantize(layers, quantize)
    if quantize_dense is not None:
        check_format(quantize_dense)
        pack_dense(model, quantize_dense, [block for _, block, _ in layers])
    plan_layers(model)
    stacks: list[Any] = [experts for _, _, experts in layers if experts is not None]
    # A config's layers switch together, and other kinds of quantized experts look the name up in another registry.
    barred = {id(experts.config) for experts in stacks if unsupported_storage(experts)}
    stacks = [experts for experts in stacks if id(experts.config) not in barred]
    for experts in stacks:
        if experts.config._experts_implementation != NAME or not hasattr(experts, PREVIOUS):
            setattr(experts, PREVIOUS, experts.config._experts_implementation)
    for experts in stacks:
        _set_implementation(experts.config, NAME)
    unmatched = []
    for _, block, experts in layers:
        unmatched.append(_fuse_or_probe(block, experts))
        _use_low_rank(block)
    if layers:
        use_graphs(model)
    if quantize is not None:
        for ref in refs:
            if not isinstance(ref.held, PackedStack):
                ref.fill(quantize_stack(ref, ref.stack, quantize))
    return Report(tuple(inspect_layer(*layer, why) for layer, why in zip(layers, unmatched, strict=True)))


def disable(model: nn.Module) -> None:
    """Undo `enable`. A model that is not enabled stays as it is.

    Packed experts are dequantized to ordinary parameters in the model's dtype, which hold the rounded values.
    """
    check_model(model)
    unpack(model)
    unplan_layers(model)
    _use_stock_wrappers(model)
    stop_using_graphs(model)
    for module in model.modules():
        vars(module).pop(PROBED_GATE, None)
        vars(module).pop(DIFFERS, None)
        if isinstance(module, FusedBlock):
            unfuse(module)
        elif PREVIOUS in vars(module):
            previous, config = vars(module).pop(PREVIOUS), vars(module)["config"]
            if config._experts_implementation == NAME:
                _set_implementation(config, previous)


def _fuse_or_probe(block: nn.Module, experts: nn.Module | None) -> str:
    """Fuse a block, after a probe if its architecture is new. Return the reason why the probe failed, if it did."""
    if isinstance(block, FusedBlock) and block.moefuse_match is not None:
        unfuse(block)  # Its settings may have changed since.
    probed = experts is not None and experts is not block and not isinstance(block, FusedBlock) and is_new(type(block))
    found = match_block(block, experts) if probed else ""
    fuse(block, found if isinstance(found, Match) else None)
    return found if isinstance(found, str) else ""


def _refs_to_quantize(layers: list[Found], format: str) -> list[StackRef]:
    """Return every stack of routed experts, or raise before anything has changed."""
    refs = [ref for layer in layers for ref in stack_refs(*layer)]
    check_format(format, refs)
    if not refs:
        raise ValueError(f"quantize is {format!r}, and the model has no MoE layer; expected experts to quantize")
    if away := next((ref for ref in refs if ref.held.device.type == "meta"), None):
        raise ValueError(f"cannot quantize {away.path}: it is offloaded or on the meta device")
    for ref in refs:
        if isinstance(ref.held, Tensor) and not all(bound.isfinite() for bound in ref.held.detach().aminmax()):
            quantize_stack(ref, ref.stack, format)  # It raises, and names the expert.
    return refs


def _use_low_rank(block: nn.Module) -> None:
    if any(map(is_wrapper, block.modules())):
        from .wrapper import use_low_rank

        use_low_rank(block)


def _use_stock_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__module__ == WRAPPERS[1]:
            module.__class__ = type(module).__mro__[1]
            vars(module).pop(PACKED, None)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a Transformers model, or a module that holds one")


def _set_implementation(config: Any, name: str | None) -> None:
    config._experts_implementation = {"": name}  # as a dict, it leaves sub-configs alone


def moe_layers(module: nn.Module, name: str = "") -> Iterator[Found]:
    """Yield each MoE block with its module that takes an experts implementation, which adapters may have wrapped."""
    if takes_implementation(module):
        yield name, module, module
        return
    if block_key(type(module)) in UNFUSED and not hasattr(module, "experts") and not hasattr(module, "self_attn"):
        yield name, module, None
    for key, child in module.named_children():
        if key == "experts" or takes_implementation(child):
            yield name, module, next(filter(takes_implementation, child.modules()), None)
        else:
            yield from moe_layers(child, f"{name}.{key}" if name else key)
