"""Holds every private name of torch that moefuse uses.

A name that a release lacks gets a fallback that is slower, and gives the same results. `MISSING` lists those.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

MISSING: list[str] = []
DECORATOR_MODULE = "torch.utils._contextlib"  # It defines the wrapper that `@torch.no_grad()` makes.
_CHECKPOINT_MODULE, _CHECKPOINT_RECORD = "torch.utils.checkpoint", "_CheckpointFrame"


def _private(path: str, fallback: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(path)
        return fallback


@contextmanager
def _without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


disable_autocast = _private("_C._DisableAutocast", _without_autocast)
any_autocast_enabled = _private("_C._is_any_autocast_enabled", lambda: True)
in_dispatch_mode = _private("utils._python_dispatch.is_in_torch_dispatch_mode", lambda: True)
in_functorch = _private("_C._are_functorch_transforms_active", lambda: True)
has_storage = _private("_C._has_storage", lambda tensor: False)
has_avx512_bf16 = _private("cpu._is_avx512_bf16_supported", lambda: False)
raw_stream = _private("_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)
FakeTensor = _private("_subclasses.FakeTensor", ())
pytree = torch.utils._pytree  # It has no fallback, since Transformers and DTensor, which need it here, import it too.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass  # Nor has this, which torch documents for subclasses.
_graph_task = _private("_C._current_graph_task_id", lambda: 0)
_forward_grad_enabled = _private("_C._is_fwd_grad_enabled", lambda: False)
_saved_tensors_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: ())
_dispatch_modes = _private("utils._python_dispatch._get_current_dispatch_mode_stack", list)


def flop_counters() -> list[Any]:
    """Return each `FlopCounterMode` that is in progress."""
    return [mode.counter for mode in _dispatch_modes() if hasattr(getattr(mode, "counter", None), "flop_registry")]


def in_forward_ad() -> bool:
    """Return whether a tensor may have a forward-mode tangent."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a function out of `torch.compile`, without the seconds that `torch.compiler.disable` takes to import."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        MISSING.append("_C._dynamo.eval_frame.set_code_exec_strategy")
        return torch.compiler.disable(function)
    return function


def new_dtensor(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    """Wrap a shard as it is. `DTensor.from_local` would make a view of it, and insist on torch's own shard sizes."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def dtensor_like(tensor: Any, local: torch.Tensor) -> Any:
    from torch.distributed.tensor import DTensor

    meta = tensor._spec.tensor_meta._replace(dtype=local.dtype)
    return DTensor(local, tensor._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def allow_in_foreach(tensor_type: type) -> None:
    """Let optimizers and clipping keep their batched kernels, which they do only for the types that they know."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        getattr(sys.modules.get(module), "_foreach_supported_types", []).append(tensor_type)


def checkpoints_in_progress() -> tuple[list[Any], Any, bool]:
    """Find the activation checkpoints around this call, since torch has no hook to carry state to a recomputation.

    Returns those whose forward pass is running, the one being recomputed or None, and whether torch's own
    `checkpoint` may be recomputing. Each takes attributes and lives as long as its graph. Any autograd function counts
    as one, since DeepSpeed and Megatron write their own. They are known by their types, never by variables' names.
    """
    in_backward, hooks = _graph_task() != -1, _saved_tensors_hooks(True)
    in_function = not (_forward_grad_enabled() or torch.is_inference_mode_enabled())
    if not (in_backward or in_function) and hooks is None:
        return [], None, False
    record_type = getattr(sys.modules.get(_CHECKPOINT_MODULE), _CHECKPOINT_RECORD, ())

    def records(values: Iterable[Any]) -> list[Any]:
        return [value for value in values if isinstance(value, record_type)]

    # The composable `checkpoint` is not on the stack, so only its hooks show it.
    running = records(cell.cell_contents for hook in hooks or () for cell in _cells(hook))
    frame: FrameType | None = sys._getframe(1)
    in_checkpoint = False
    while frame is not None:
        code, in_torch = frame.f_code, frame.f_globals.get("__name__") == _CHECKPOINT_MODULE
        in_checkpoint |= in_torch
        if code.co_name in ("forward", "backward") and code.co_argcount and code.co_varnames[0] != "self":
            if isinstance(context := frame.f_locals.get(code.co_varnames[0]), BackwardCFunction):
                if code.co_name == "backward":
                    return running, context, in_checkpoint and (in_torch or not running)
                running.append(context)
        elif in_torch:
            if recomputing := records(values := list(frame.f_locals.values())):
                return running, recomputing[0], True
            for value in values:
                if isinstance(value, GeneratorType) and value.gi_frame is not None:
                    running += records(value.gi_frame.f_locals.values())
        frame = frame.f_back
    return running, None, in_backward and in_checkpoint and not running


def _cells(hook: Any) -> tuple[Any, ...]:
    return (hook.__closure__ or ()) if getattr(hook, "__module__", None) == _CHECKPOINT_MODULE else ()
