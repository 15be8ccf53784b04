"""Finds the activation checkpoints in progress, so that a recomputation can be given its forward's options.

Torch carries only its own state (autocast, random numbers) from one to the other, and has no hook for more.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


def checkpoints_in_progress() -> tuple[list[Any], Any]:
    """The checkpoints whose forward pass is running, and the one being recomputed around them, or None.

    Each is an object that takes attributes and lives as long as its graph. Any autograd function counts as one, since
    DeepSpeed and Megatron write their own.
    """
    in_backward = torch._C._current_graph_task_id() != -1
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if not (in_backward or in_function) and torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return [], None
    running: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name in ("forward", "backward") and frame.f_code.co_varnames[:1] == ("ctx",):
            if isinstance(context := frame.f_locals.get("ctx"), BackwardCFunction):
                if name == "backward":
                    return running, context
                running.append(context)
        elif name in ("checkpoint", "unpack_hook") and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            if "frame" in frame.f_locals:
                return running, frame.f_locals["frame"]
            if "gen" in frame.f_locals and (record := frame.f_locals["gen"].gi_frame.f_locals.get("new_frame")):
                running.append(record)
        frame = frame.f_back
    return running, None
