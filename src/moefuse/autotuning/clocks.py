"""Times one call with cold caches. An L2 flush comes before each, as the rest of a model would, and is left out."""

import time
from collections.abc import Callable, Sequence

import torch

from ..backends.streams import capturing

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # runs once, and gives the seconds of one call

_LEAST_FLUSH_BYTES = 2**27


class L2Flush:
    """Holds memory that is larger than a device's caches, so that reading it flushes them."""

    def __init__(self, device: torch.device, least_bytes: int = 0) -> None:
        properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        size = max(2 * getattr(properties, "L2_cache_size", 0), least_bytes, _LEAST_FLUSH_BYTES)
        self.data = torch.ones(size // 4, device=device, dtype=torch.float32)

    def read(self) -> torch.Tensor:
        return self.data.sum()


class HostClock:
    """Times what cannot be captured in a CUDA graph."""

    noise = 0.05  # a smaller gain means nothing

    def __init__(self, device: torch.device) -> None:
        self._flush = L2Flush(device)

    def stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        return lambda: sum(map(self._seconds, calls)) / len(calls)

    def _seconds(self, call: Call) -> float:
        self._flush.read().item()
        began = time.perf_counter()
        call()
        self._flush.data[0].item()  # waits for the device
        return time.perf_counter() - began


class GraphClock:
    """Times graph replays on the current GPU. Its graphs run one at a time, so they share their scratch."""

    noise = 0.02

    def __init__(self, device: torch.device) -> None:
        self._flush = L2Flush(device)
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._reads: dict[int, torch.cuda.CUDAGraph] = {}  # graphs of that many reads alone

    def stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        if len(calls) not in self._reads:
            self._reads[len(calls)] = self._graph([lambda: None] * len(calls))
        reads, whole = self._reads[len(calls)], self._graph(calls)

        def seconds() -> float:
            start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
            for _ in range(8):  # keeps the GPU busy while the host launches the rest
                self._flush.read()
            start.record()
            reads.replay()
            middle.record()
            whole.replay()
            end.record()
            end.synchronize()
            return max(middle.elapsed_time(end) - start.elapsed_time(middle), 1e-3) / 1000 / len(calls)

        return seconds

    def _graph(self, calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
        """Capture the calls with a flush before each, and replay them once."""
        graph = torch.cuda.CUDAGraph()
        capture = capturing(graph, self._stream, self._pool)
        with torch.cuda.stream(self._stream), capture:  # A capture that fails does not restore the stream itself.
            for call in calls:
                self._flush.read()
                call()
        graph.replay()
        return graph
