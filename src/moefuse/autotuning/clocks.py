"""Time one call with cold caches. A long read comes before each, as the rest of a model would, and is left out."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # runs once, and gives the seconds of one call

_LEAST_FILLER_BYTES = 2**27


class Filler:
    """Memory that is larger than a device's caches, so that reading it empties them."""

    def __init__(self, device: torch.device, least_bytes: int = 0) -> None:
        properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        size = max(2 * getattr(properties, "L2_cache_size", 0), least_bytes, _LEAST_FILLER_BYTES)
        self.data = torch.ones(size // 4, device=device, dtype=torch.float32)

    def read(self) -> torch.Tensor:
        return self.data.sum()

    def graph(
        self, calls: Sequence[Call], capturing: Callable[[torch.cuda.CUDAGraph], AbstractContextManager]
    ) -> torch.cuda.CUDAGraph:
        """Of the calls, with a read before each. It has been replayed once."""
        graph = torch.cuda.CUDAGraph()
        with capturing(graph):
            for call in calls:
                self.read()
                call()
        graph.replay()
        return graph


class HostClock:
    """For what cannot be captured in a graph."""

    noise = 0.05  # a smaller gain means nothing

    def __init__(self, device: torch.device) -> None:
        self._filler = Filler(device)

    def batches(self, tokens: int) -> int:
        """How many differently routed calls a stopwatch should be given."""
        return 1

    def stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        return lambda: sum(map(self._seconds, calls)) / len(calls)

    def _seconds(self, call: Call) -> float:
        self._filler.read().item()
        began = time.perf_counter()
        call()
        self._filler.data[0].item()  # waits for the device
        return time.perf_counter() - began


class GraphClock:
    """For the current GPU. Its graphs run one at a time, so they share their scratch."""

    noise = 0.02

    def __init__(self, device: torch.device) -> None:
        self._filler = Filler(device)
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._reads: dict[int, torch.cuda.CUDAGraph] = {}  # graphs of that many reads alone

    def batches(self, tokens: int) -> int:
        return 8 if tokens <= 32 else 4 if tokens <= 1024 else 2

    def stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        if len(calls) not in self._reads:
            self._reads[len(calls)] = self._filler.graph([lambda: None] * len(calls), self._capturing)
        reads, whole = self._reads[len(calls)], self._filler.graph(calls, self._capturing)

        def seconds() -> float:
            start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
            for _ in range(8):  # keeps the GPU busy while the host launches the rest
                self._filler.read()
            start.record()
            reads.replay()
            middle.record()
            whole.replay()
            end.record()
            end.synchronize()
            return max(middle.elapsed_time(end) - start.elapsed_time(middle), 1e-3) / 1000 / len(calls)

        return seconds

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capture:  # a capture that fails does not restore the stream itself
            yield
