"""Check whether a module's weights may be used without calling it. Each guard returns the reason why not, or None.

These run on every call, since hooks, adapters and offloading come and go, and `torch.compile` traces them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from ...checks import FLOATS
from ...formats import QuantizedWeight
from ...torch_compat import DECORATOR_MODULE, FakeTensor

# The classes whose maths is known, each with its own forward, or None if that was patched when they were listed.
Forwards = dict[type, Callable[..., Any] | None]

_DENSE = (nn.Parameter, Tensor, FakeTensor)
_DECORATORS = (  # These modules' wrappers leave a function's maths alone.
    "kernels.",
    "transformers.integrations.moe",
    "transformers.modeling_layers",
    "transformers.utils.deprecation",
    DECORATOR_MODULE,
)


def own_forwards(classes: Iterable[type[nn.Module]]) -> Forwards:
    return {cls: cls.forward if defined_in(cls.forward, cls.__module__) else None for cls in classes}


def restored(cls: Any, known: Forwards) -> bool:
    """Tell whether a class that was patched when it was listed has its own forward back."""
    return cls in known and known[cls] is None and defined_in(cls.forward, cls.__module__)


@torch.compiler.assume_constant_result
def defined_in(function: Any, module: str) -> bool:
    return _defining_module(function) == module


def _defining_module(function: Any) -> str:
    """Name the module that defines a function. `functools.wraps` forges `__module__`, but not the globals."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    dispatches = module.startswith(_DECORATORS) and hasattr(function, "__wrapped__")
    return _defining_module(function.__wrapped__) if dispatches else module


def stock_method(module: nn.Module, name: str) -> str | None:
    """Return the qualified name of the module's method if that is Transformers' own, else None."""
    return None if name in module.__dict__ else _stock_name(getattr(type(module), name))


@torch.compiler.assume_constant_result
def _stock_name(function: Any) -> str | None:
    return function.__qualname__ if _defining_module(function).startswith("transformers.") else None


def tensor_of(module: nn.Module, name: str) -> Any:
    """Return `getattr(module, name, None)` for a class without properties, several times faster."""
    if name in module.__dict__:  # where FSDP's flat parameters put their views
        return module.__dict__[name]
    return module._parameters[name] if name in module._parameters else module._buffers.get(name)


def unsupported_module(module: nn.Module, known: Forwards, replayed_hooks: int = 0, deep: bool = True) -> str | None:
    """Say why the module or a submodule must be called. The caller runs `replayed_hooks` of its forward hooks."""
    cls = type(module)
    if known.get(cls) is not cls.forward and not restored(cls, known):
        return f"{cls.__name__} from {cls.__module__} is an adapter, a subclass or patched"
    if (reason := unsupported_call(module, replayed_hooks)) or not deep:
        return reason
    for child in module._modules.values():
        if (
            child is not None
            and not isinstance(child, QuantizedWeight)
            and (reason := unsupported_module(child, known))
        ):
            return reason
    return None


def unsupported_call(module: nn.Module, replayed_hooks: int = 0) -> str | None:
    """Say what a call of this module would run besides its class's forward."""
    hooked = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if hooked or len(module._forward_hooks) > replayed_hooks:
        return f"{type(module).__name__} has a hook"
    if "forward" in module.__dict__ and not runs_class_forward(module):
        offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
        return f"{type(module).__name__} is {'offloaded' if offloaded else 'sharded, or its forward is replaced'}"
    return None


def runs_class_forward(module: nn.Module) -> bool:
    """Tell whether a call reaches the class's forward, with at most a `device_map` hook that moves its inputs."""
    forward: Any = module.forward
    if getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks":
        hook: Any = module._hf_hook
        if type(hook).__name__ != "AlignDevicesHook" or hook.offload:
            return False
        forward = module._old_forward
    return getattr(forward, "__func__", None) is type(module).forward


def unsupported_hooks() -> str | None:
    m = torch_modules
    hooked = m._global_forward_hooks or m._global_forward_pre_hooks
    return "every module has a hook" if hooked or m._global_backward_hooks or m._global_backward_pre_hooks else None


def unsupported_weight(weight: Tensor, device: torch.device | None = None) -> str | None:
    if type(weight) not in _DENSE:
        quantized = isinstance(weight, QuantizedWeight)
        return None if quantized else f"a weight is a {type(weight).__name__}, not a dense tensor"
    if weight.dtype not in FLOATS:
        return f"a weight has dtype {weight.dtype}, not bfloat16, float16 or float32"
    if device is not None and weight.device != device:
        return f"a weight is on {weight.device} and the experts are on {device}"
    return None


def logit_recorders(router: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks behind `output_router_logits`, which stay installed once any output has been asked for."""
    return [hook for hook in router._forward_hooks.values() if _records_logits(hook)]


@torch.compiler.assume_constant_result
def _records_logits(hook: Any) -> bool:
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return "key" in cells and cells["key"].cell_contents == "router_logits"
