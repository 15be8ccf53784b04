"""Subclass PEFT's wrapper of a parameter. This module imports PEFT, and pickled PEFT models name it."""

from typing import Any

from peft.tuners.lora import layer
from torch import Tensor, nn

from .experts import NAME, experts_arguments, if_usable, takes_implementation
from .guards import runs_class_forward
from .lora import PACKED, adapter_of
from .stack import PackedStack, put_stack


class ParamWrapper(layer.ParamWrapper):
    """This hands LoRA's factors to moefuse instead of adding their product to the stack. PEFT knows it by name."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "adapter_names" in kwargs:  # PEFT refuses mixed batches.
            return super().forward(x, *args, **kwargs)
        adapter = self._unsupported() or adapter_of(self)
        if not isinstance(adapter, str):
            return self.base_layer(x, *args, **kwargs, **adapter)
        if isinstance(self.get_param(), PackedStack) and not (self.merged or self.disable_adapters):
            expected = f"moefuse.disable(model) first, to run this adapter: {adapter}"
            raise ValueError(f"{self.parameter_name} is packed; expected {expected}")
        return super().forward(x, *args, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Merge into dequantized weights, since rounding the sum would lose most of an adapter."""
        stack = self.get_param()
        if not isinstance(stack, PackedStack):
            return super().merge(safe_merge, adapter_names)
        was_merged = self.merged
        self._put(stack.unpacked())
        try:
            super().merge(safe_merge, adapter_names)
        finally:
            if not self.merged:
                self._put(stack)
            elif not was_merged:
                vars(self)[PACKED] = stack

    def unmerge(self) -> None:
        """Put back the packed stack that `merge` replaced, or else subtract as PEFT does."""
        held = self.get_param()
        if PACKED in vars(self):
            self._put(vars(self).pop(PACKED).to(held.device, held.dtype))
            self.merged_adapters.clear()
            return
        if self.merged and isinstance(held, PackedStack):  # It was quantized with the adapter in it.
            self._put(held.unpacked())
        super().unmerge()

    def _put(self, stack: nn.Parameter | PackedStack) -> None:
        put_stack(self.get_base_layer(), self.parameter_name, stack)

    def _unsupported(self) -> str | None:
        """Say why the adapter's keywords would not reach `experts_forward`, or be of no use there."""
        experts: Any = self.get_base_layer()
        if not takes_implementation(experts):
            return "the experts take no experts_implementation"
        if (chosen := experts.config._experts_implementation) != NAME:
            return f"experts_implementation is {chosen!r}"
        # Accelerate's hook passes keywords on. It may offload the biases of packed experts, which PEFT cannot run.
        hooked = getattr(vars(experts).get("_old_forward"), "__func__", None) is type(experts).forward
        reached = runs_class_forward(experts) or (hooked and isinstance(self.get_param(), PackedStack))
        if not (hasattr(type(experts).forward, "__wrapped__") and reached):
            return "the experts are offloaded, or their forward is replaced"
        arguments = if_usable(experts_arguments(experts))
        return arguments if isinstance(arguments, str) else None


def use_low_rank(block: nn.Module) -> None:
    """Make the wrappers of a block's experts pass their factors on, for when the block is not fused whole."""
    for module in block.modules():
        if type(module) is layer.ParamWrapper and hasattr(module.get_base_layer(), "down_proj"):
            module.__class__ = ParamWrapper
