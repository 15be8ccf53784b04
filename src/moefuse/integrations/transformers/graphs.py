"""Try a function out on a GPU, capture it in a CUDA graph, and replay it."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from ...backends.streams import capturing

_ONE_AT_A_TIME = threading.Lock()  # Threads share the stream, the warning filters and torch's reports of waits.


class CudaGraph:
    """This holds one captured call, and the memory of its intermediate tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.graph = device, torch.cuda.CUDAGraph()

    def warm_up(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        """Run the call where it will be captured, and return its result and whether it waited for the device."""
        with self._on_side_stream(), _recorded_waits() as waits:
            return call(), bool(waits)

    def capture(self, call: Callable[[], Any]) -> Any:
        """Record the call without running it, and return the tensors that each replay fills."""
        with self._on_side_stream() as stream:
            try:
                with capturing(self.graph, stream):
                    return call()
            except RuntimeError:
                # After a broken capture, torch's generator refuses to sample until another capture has ended.
                with capturing(torch.cuda.CUDAGraph(), stream):
                    torch.zeros(1, device=self.device)
                raise

    def replay(self) -> None:
        self.graph.replay()

    @contextmanager
    def _on_side_stream(self) -> Iterator[torch.cuda.Stream]:
        with _ONE_AT_A_TIME, torch.cuda.device(self.device):
            current, side = torch.cuda.current_stream(), _side_stream(self.device)
            side.wait_stream(current)
            try:
                with torch.cuda.stream(side):
                    yield side
            finally:
                current.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one stream for captures, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


@contextmanager
def _recorded_waits() -> Iterator[list[Warning]]:
    """List this thread's waits for a GPU. The setting is the whole process's, so it must not raise."""
    waits, thread, mode = list[Warning](), threading.get_ident(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def record(message: Any, *details: Any) -> None:
            if "synchronizing CUDA operation" not in str(message):
                show(message, *details)
            elif threading.get_ident() == thread:
                waits.append(message)

        warnings.showwarning = record  # type: ignore[assignment]
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
