"""Subclass PEFT's wrapper of a parameter. This module imports PEFT, and pickled PEFT models name it."""

from typing import Any

from peft.tuners.lora import layer
from torch import Tensor

from .experts import NAME, experts_arguments, if_usable
from .guards import runs_class_forward
from .lora import adapter_of
from .stack import PackedStack


class ParamWrapper(layer.ParamWrapper):
    """This hands LoRA's factors to moefuse instead of adding their product to the stack. PEFT knows it by name."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapter = "PEFT refuses mixed batches" if "adapter_names" in kwargs else self._unsupported() or adapter_of(self)
        if isinstance(adapter, str):
            self._refuse_if_packed(f"run this adapter: {adapter}")
            return super().forward(x, *args, **kwargs)
        return self.base_layer(x, *args, **kwargs, **adapter)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_packed("merge an adapter")
        super().merge(*args, **kwargs)

    def _unsupported(self) -> str | None:
        """Say why the adapter's keywords would not reach `experts_forward`, or be of no use there."""
        experts: Any = self.get_base_layer()
        if (chosen := experts.config._experts_implementation) != NAME:
            return f"experts_implementation is {chosen!r}"
        if not (hasattr(type(experts).forward, "__wrapped__") and runs_class_forward(experts)):
            return "the experts are offloaded, or their forward is replaced"
        arguments = if_usable(experts_arguments(experts))
        return arguments if isinstance(arguments, str) else None

    def _refuse_if_packed(self, action: str) -> None:
        if isinstance(self.get_param(), PackedStack):
            raise ValueError(f"{self.parameter_name} is packed; expected moefuse.disable(model) first, to {action}")
