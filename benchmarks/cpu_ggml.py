"""Times the CPU kernels against llama.cpp's, on Granite 3.1 1B's experts and head, with the same bytes as weights.

python benchmarks/cpu_ggml.py path/to/libggml-cpu.so    # of a llama.cpp that was built with -DGGML_NATIVE=ON
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from functools import partial

import gguf
import torch
from cpu_layer import CYCLED_BYTES, cycling, in_turns
from torch import Tensor

import moefuse
from moefuse import QuantizedWeight, quantize
from moefuse.backends.cpu import extension
from moefuse.backends.cpu.linear import Linear

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCABULARY = 1024, 512, 32, 8, 49155
TYPES = {torch.float32: gguf.GGMLQuantizationType.F32, torch.int32: gguf.GGMLQuantizationType.I32}


class Parameters(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """Calls ggml's functions, whose arguments and results here are all pointers or integers."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, torch.get_num_threads())
        self.device = self.backend_get_device(self.backend)
        extras = self.backend_reg_get_proc_address(self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(extras)(self.device)
        self.buffer_types = []
        while listed[len(self.buffer_types)]:
            self.buffer_types.append(listed[len(self.buffer_types)])
        self.buffer_types.append(self.backend_cpu_buffer_type())

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c_bool if "supports" in name else c_void_p
        return lambda *given: function(*(c_int64(value) if isinstance(value, int) else value for value in given))

    def context(self) -> int:
        return self.init(Parameters(2**20, None, True))

    def tensor(self, context: int, like: Tensor | QuantizedWeight) -> int:
        type = TYPES[like.dtype] if isinstance(like, Tensor) else gguf.GGMLQuantizationType[like.format.upper()]
        return self.new_tensor_3d(context, int(type), *(*reversed(like.shape), 1, 1)[:3])

    def prepare(self, build: Callable[..., int], weights: list[QuantizedWeight], inputs: list[Tensor], y: Tensor):
        """Return a call that fills y. As in llama.cpp, weights go to the first buffer type that can multiply them."""
        for buffer_type in self.buffer_types:
            own, rest = self.context(), self.context()
            matrices, given = [self.tensor(own, w) for w in weights], [self.tensor(rest, t) for t in inputs]
            self.backend_alloc_ctx_tensors_from_buft(own, buffer_type)
            result, graph = build(rest, *matrices, *given), self.new_graph(rest)
            self.build_forward_expand(graph, result)
            nodes = [self.graph_node(graph, at) for at in range(self.graph_n_nodes(graph))]
            if all(self.backend_dev_supports_op(self.device, node) for node in nodes):
                break
        self.backend_alloc_ctx_tensors(rest, self.backend)
        for tensor, data in zip((*matrices, *given), (*(w.data for w in weights), *inputs), strict=True):
            self.backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)
        self.backend_graph_compute(self.backend, graph)
        self.backend_tensor_get(result, y.data_ptr(), 0, y.nbytes)
        return lambda _: self.backend_graph_compute(self.backend, graph)

    def experts(self, context: int, gate: int, up: int, down: int, x: int, ids: int) -> int:
        h = self.swiglu_split(context, *(self.mul_mat_id(context, half, x, ids) for half in (gate, up)))
        return self.mul_mat_id(context, down, h, ids)


def stack(format: str, *shape: int) -> QuantizedWeight:
    """Repeat 512 quantized rows, since quantizing takes longer than the timing."""
    rows = quantize(torch.randn(512, shape[-1]) * shape[-1] ** -0.5, format).data
    return QuantizedWeight(format, rows[torch.arange(torch.Size(shape[:-1]).numel()) % 512].view(*shape[:-1], -1))


def compare(label: str, theirs: list, ours: Callable[[str], list], x: Tensor, expected: Tensor, rounds: int) -> None:
    calls = {"ggml": theirs, "a8": ours("a8"), "a16": ours("a16")}
    for precision in ("a8", "a16"):
        if not (calls[precision][0](x) - expected).norm() < 0.04 * expected.norm():
            raise AssertionError(f"{label}: ggml and {precision} disagree")
    times = in_turns({name: cycling(own, x[None]) for name, own in calls.items()}, rounds)
    cells = (f"{name} {1e3 * best:7.2f} ms {times['ggml'][0] / best:.2f}x" for name, (best, _) in times.items())
    print(f"{label:26}", *cells, sep=" | ", flush=True)


def experts(ggml: Ggml, format: str, tokens: int) -> None:
    """ggml's side leaves out the weighted sum, and moefuse's has its Python."""
    shapes = (EXPERTS, WIDTH, HIDDEN), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    weights, x = [stack(format, *shape) for shape in shapes], torch.randn(tokens, HIDDEN).bfloat16()
    ids, y = torch.randn(tokens, EXPERTS).topk(TOP_K).indices.int(), torch.empty(tokens, TOP_K, HIDDEN)
    count, ones = 8 if tokens == 1 else 2, torch.ones(tokens, TOP_K)  # The three sides' copies overflow the caches.

    def call(precision: str, gate: QuantizedWeight, up: QuantizedWeight, down: QuantizedWeight, x: Tensor) -> Tensor:
        with moefuse.options(precision=precision):
            return moefuse.fused_experts(x, (gate, up), down, ones, ids)

    def ours(precision: str) -> list:
        return [
            partial(call, precision, *(QuantizedWeight(format, w.data.clone()) for w in weights)) for _ in range(count)
        ]

    theirs = [ggml.prepare(ggml.experts, weights, [x.float()[:, None], ids], y) for _ in range(count)]
    compare(f"{format} experts, {tokens} tokens", theirs, ours, x, y.sum(1), 200 if tokens == 1 else 10)


def dense(ggml: Ggml, format: str, name: str, rows: int, tokens: int) -> None:
    weight, x, y = stack(format, rows, HIDDEN), torch.randn(tokens, HIDDEN).bfloat16(), torch.empty(tokens, rows)
    count = min(8, CYCLED_BYTES // 3 // weight.nbytes)

    def ours(precision: str) -> list:
        return [Linear([QuantizedWeight(format, weight.data.clone())], precision=precision) for _ in range(count)]

    theirs = [ggml.prepare(ggml.mul_mat, [weight], [x.float()], y) for _ in range(count)]
    compare(f"{format} {name}, {tokens} tokens", theirs, ours, x, y, 30)


if __name__ == "__main__":
    torch.manual_seed(0)
    library = Ggml(sys.argv[1])
    print(
        f"{extension.instruction_set()} kernels, {torch.get_num_threads()} threads: best decile, and speed over ggml's"
    )
    for format in ("q4_0", "q4_k", "q6_k"):
        experts(library, format, 1)
        dense(library, format, "head", VOCABULARY, 1)
        experts(library, format, 256)
        dense(library, format, "qkv", 2048, 256)
