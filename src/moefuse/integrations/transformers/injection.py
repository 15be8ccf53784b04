"""Let PEFT find packed experts, and merge into them. This module imports PEFT.

PEFT finds its targets among a model's parameters, and has no hook for others. So `extend_peft` wraps three of its
methods. A model that moefuse does not run goes through them unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from .dense import PackedMatrix, unpack_dense
from .experts import PREVIOUS
from .fusion import FusedBlock
from .lora import PACKED, is_wrapper
from .packing import unpack
from .stack import PackedStack, put_stack
from .wrapper import ParamWrapper, use_low_rank


def extend_peft() -> None:
    tuner: Any = BaseTuner
    tuner.inject_adapter = _finding_stacks(tuner.inject_adapter)
    tuner.merge_adapter = _merging(tuner.merge_adapter, for_good=False)
    tuner.merge_and_unload = _merging(tuner.merge_and_unload, for_good=True)


def _finding_stacks(inject: Callable[..., None]) -> Callable[..., None]:
    @wraps(inject)
    def inject_adapter(self: BaseTuner, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with _placeholders(model):
            inject(self, model, *args, **kwargs)
        for module in list(model.modules()):
            inside = module.get_base_layer() if is_wrapper(module) else module  # type: ignore[operator]
            if isinstance(module, FusedBlock) or PREVIOUS in vars(inside):
                use_low_rank(module)
            if isinstance(module, ModulesToSaveWrapper):
                _unpack_copies(module)

    return inject_adapter


def _unpack_copies(wrapper: Any) -> None:
    """Give the copies in `modules_to_save` parameters to train, where the original is packed."""
    for name, copy in wrapper.modules_to_save.items():
        if any(isinstance(module, PackedMatrix) for module in copy.modules()):
            unpack_dense(copy)
            copy.requires_grad_(name in wrapper.active_adapters)


def _merging(merge: Callable[..., Any], *, for_good: bool) -> Callable[..., Any]:
    @wraps(merge)
    def merging(self: BaseTuner, *args: Any, **kwargs: Any) -> Any:
        wrappers = {name: module for name, module in self.model.named_modules() if isinstance(module, ParamWrapper)}
        stacks = {name: vars(wrapper).get(PACKED, wrapper.get_param()) for name, wrapper in wrappers.items()}
        devices = {name: stack.device.type for name, stack in stacks.items() if isinstance(stack, PackedStack)}
        del wrappers, stacks  # Each packed stack is freed as soon as PEFT has unloaded its layer.
        if away := next((name for name, device in devices.items() if device == "meta"), None):
            raise ValueError(f"cannot merge into {away}: its packed experts are offloaded or on the meta device")
        layers = [module.get_base_layer() for module in self.model.modules() if isinstance(module, BaseTunerLayer)]
        if dense := any(isinstance(layer, PackedMatrix) for layer in layers):
            unpack_dense(self.model)
        result = merge(self, *args, **kwargs)
        if for_good and (devices or dense):
            unpack(self.model)  # With the stacks that had no adapter, the result is an ordinary model.
        return result

    return merging


class _Placeholder(nn.Parameter):
    """This has the shape of the parameter that a packed stack replaced, and takes no memory."""

    stack: PackedStack

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """Return the weights, since `modules_to_save` trains a copy."""
        return self.stack.unpacked()


@contextmanager
def _placeholders(model: nn.Module) -> Iterator[None]:
    for module in list(model.modules()):
        for name, stack in list(module.named_children()):
            if isinstance(stack, PackedStack):
                # An offloaded stack runs on its hook's device, and that is where its adapter belongs.
                device = getattr(getattr(stack, "_hf_hook", None), "execution_device", stack.device)
                zeros = torch.zeros((), dtype=stack.dtype, device=device).expand(stack.shape)
                placeholder = _Placeholder(zeros.mT if stack.transposed else zeros, stack.trainable)
                placeholder.stack = stack
                put_stack(module, name, placeholder)
    try:
        yield
    finally:
        for module in list(model.modules()):  # `layer_replication` may have made more of them.
            for name, parameter in list(module.named_parameters(recurse=False)):
                if isinstance(parameter, _Placeholder):
                    parameter.stack.trainable = parameter.requires_grad
                    put_stack(module, name, parameter.stack)
