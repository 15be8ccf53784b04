"""Time one call with cold caches. A long read comes before each, as the rest of a model would, and is left out."""

import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # runs once, and gives the seconds of one call

_LEAST_FILLER_BYTES = 2**27


class HostClock:
    """For what cannot be captured in a graph."""

    noise = 0.05  # a smaller gain means nothing

    def __init__(self, device: torch.device) -> None:
        self._filler = torch.ones(_LEAST_FILLER_BYTES // 4, device=device, dtype=torch.float32)

    def batches(self, tokens: int) -> int:
        """How many differently routed calls a stopwatch should be given."""
        return 1

    def stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        return lambda: sum(map(self._seconds, calls)) / len(calls)

    def _seconds(self, call: Call) -> float:
        self._filler.sum().item()
        began = time.perf_counter()
        call()
        self._filler[0].item()  # waits for the device
        return time.perf_counter() - began


class GraphClock:
    """For the current GPU. Its graphs run one at a time, so they share their scratch."""

    noise = 0.02

    def __init__(self, device: torch.device) -> None:
        size = max(2 * getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0), _LEAST_FILLER_BYTES)
        self._filler = torch.ones(size // 4, device=device, dtype=torch.float32)
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._reads: dict[int, torch.cuda.CUDAGraph] = {}  # graphs of that many reads alone

    def batches(self, tokens: int) -> int:
        return 8 if tokens <= 32 else 4 if tokens <= 1024 else 2

    def stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        if len(calls) not in self._reads:
            self._reads[len(calls)] = self._graph([lambda: None] * len(calls))
        reads, whole = self._reads[len(calls)], self._graph(calls)

        def seconds() -> float:
            start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
            for _ in range(8):  # keeps the GPU busy while the host launches the rest
                self._filler.sum()
            start.record()
            reads.replay()
            middle.record()
            whole.replay()
            end.record()
            end.synchronize()
            return max(middle.elapsed_time(end) - start.elapsed_time(middle), 1e-3) / 1000 / len(calls)

        return seconds

    def _graph(self, calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capture:  # a capture that fails does not restore the stream itself
            for call in calls:
                self._filler.sum()
                call()
        graph.replay()
        return graph
