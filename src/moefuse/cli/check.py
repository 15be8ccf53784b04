"""`moefuse check` tests the kernels' accuracy and determinism on this machine."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..autotuning import Layer
from ..autotuning.accuracy import check_close, checker, tolerance_of
from ..autotuning.trials import compile_one, described
from ..backends.streams import backend_context, capturing
from ..formats import quantize
from ..functional import layer_problem
from ..ops import run_layer
from ..problem import LoRA, Problem
from ..routing import Routing
from ..settings import options
from .common import BackendOption, DeviceOption, use_device
from .info import details, versions

HIDDEN, WIDTH, EXPERTS, RANK = 512, 384, 8, 16
TOKENS = (1, 13, 300)  # Each takes other kernels.
REPEATS = 4
_ROW = "{:<24} {:<10} {}"


def _accuracy(calls: list[Layer]) -> str:
    errors = []
    for call in calls:
        try:
            errors.append(checker(call)(_repeatable_result(call)))
        except ValueError as error:
            raise ValueError(f"in a batch of {call.tokens}, {error}") from error
    return f"error {max(errors):.1e}, of {tolerance_of(calls[0]):.1e} allowed"


def _invariance(calls: list[Layer]) -> str:
    whole = _repeatable_result(longest := calls[-1])
    for call in calls[:-1]:
        part = Layer(call.backend, longest.problem.for_tokens(slice(call.tokens)))
        if not torch.equal(_repeatable_result(part), whole[: call.tokens]):
            raise ValueError(f"a token has other bits in a batch of {call.tokens} than in one of {longest.tokens}")
    return "the same bits"


def _gradients(calls: list[Layer]) -> str:
    call, errors = calls[-1], []
    tolerance = 2 * tolerance_of(call)  # A backward pass has twice the roundings.
    actual, again, expected = (_gradients_on(name, call.problem) for name in (call.backend, call.backend, "reference"))
    for name, grad in actual.items():
        errors.append(check_close(grad, expected[name], tolerance, f"the reference's gradient of {name}"))
        if not torch.equal(grad, again[name]):
            raise ValueError(f"the same call gave the gradient of {name} other bits")
    return f"error {max(errors):.1e}, of {tolerance:.1e} allowed"


class Case(NamedTuple):
    """Describes a row of the report. Its `test` takes a call for each of `TOKENS`, and raises if it fails."""

    test: Callable[[list[Layer]], str] = _accuracy
    format: str | None = None
    precision: str = "a16"
    dtype: torch.dtype = torch.bfloat16
    shared: bool = False  # It also has grouped routing, biases and interleaved rows.
    adapted: bool = False


CASES = {
    "bfloat16": Case(),
    "float16, shared expert": Case(dtype=torch.float16, shared=True),
    **{format: Case(format=format) for format in ("fp8", "int8", "int4", "nvfp4", "mxfp4")},
    **{f"{format}, a8": Case(format=format, precision="a8") for format in ("fp8", "nvfp4")},
    **{f"{format}, a4": Case(format=format, precision="a4") for format in ("nvfp4", "mxfp4")},
    "adapters": Case(adapted=True),
    "batch invariance": Case(_invariance),
    "gradients": Case(_gradients),
}


def check(device: DeviceOption = "auto", backend: BackendOption = "auto") -> int:
    """Check the kernels' accuracy and determinism on this machine, and print a report."""
    place = use_device(device)
    with options(backend=backend):
        backends.dispatch(backend, place)
        problems = {name: _problem(case, place) for name, case in CASES.items()}
    print(f"{versions()}\n{place}: {details(place)}\n", flush=True)
    calls, declined, failures = dict[str, list[Layer]](), dict[str, str](), 0
    for name, problem in problems.items():
        try:
            calls[name] = list(_calls(problem))
        except ValueError as error:
            declined[name] = str(error).partition(f"{backend}: ")[2]
    if place.type == "cuda":
        _compile([call for own in calls.values() for call in own])
    for name, case in CASES.items():
        if name in declined:
            print(_ROW.format(name, backend, f"declined: {declined[name]}"), flush=True)
            continue
        try:
            with backend_context(place):
                outcome = f"ok: {case.test(calls[name])}"
        except Exception as error:
            outcome, failures = f"FAILED: {described(error).removeprefix('ValueError: ')}", failures + 1
        print(_ROW.format(name, "+".join(dict.fromkeys(call.backend for call in calls[name])), outcome), flush=True)
    print(f"\n{len(calls) - failures} of {len(calls)} checks passed.")
    return int(failures > 0)


def _problem(case: Case, device: torch.device) -> Problem:
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) * shape[-1] ** -0.5).to(device, case.dtype)

    layer: dict[str, Any] = {"gate_up": drawn(EXPERTS, 2 * WIDTH, HIDDEN), "down": drawn(EXPERTS, HIDDEN, WIDTH)}
    if case.format is not None:
        layer = {name: quantize(weight, case.format) for name, weight in layer.items()}
    layer |= {"router": drawn(EXPERTS, HIDDEN), "routing": Routing(2, renormalize=True)}
    if case.shared:
        layer |= {"shared_gate_up": drawn(2 * WIDTH, HIDDEN), "shared_down": drawn(HIDDEN, WIDTH)}
        layer |= {"gate_up_bias": drawn(EXPERTS, 2 * WIDTH), "down_bias": drawn(EXPERTS, HIDDEN), "interleaved": True}
        layer |= {"shared_gate": drawn(HIDDEN), "routing": Routing(3, scoring="sigmoid", groups=4, top_groups=2)}
    if case.adapted:
        layer["gate_up_lora"] = LoRA(drawn(EXPERTS, RANK, HIDDEN), drawn(EXPERTS, 2 * WIDTH, RANK), 0.5)
        layer["down_lora"] = LoRA(drawn(EXPERTS, RANK, WIDTH), drawn(EXPERTS, HIDDEN, RANK), 0.5)
    with options(precision=case.precision, batch_invariant=case.test is _invariance):
        return layer_problem(drawn(max(TOKENS), HIDDEN), **layer)


def _calls(problem: Problem) -> Iterator[Layer]:
    """Yield a call for each of `TOKENS`, on the backend that would take it."""
    for tokens in TOKENS:
        own = Layer("reference", problem.replace(options=problem.options._replace(batch_invariant=False)))
        p = own.with_own_inputs(tokens).problem.replace(options=problem.options)
        yield Layer(backends.dispatch(p.options.backend, p.x.device, p).backend, p)


def _compile(calls: list[Layer]) -> None:
    """Compile in threads, since that takes most of the time. Any error comes again in its row."""
    torch.cuda.synchronize()  # Each thread has a stream of its own.
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        list(pool.map(lambda call: compile_one(call, None), calls))
    finally:
        pool.shutdown(cancel_futures=True)


def _repeatable_result(call: Layer) -> Tensor:
    """Run a call several times, on a GPU also from a graph, and raise unless all give the same bits."""
    step = backends.load(call.backend).tokens_per_call(call.problem)
    if step < call.tokens:
        chunks = (call.problem.for_tokens(slice(start, start + step)) for start in range(0, call.tokens, step))
        return torch.cat([_repeatable_result(Layer(call.backend, chunk)) for chunk in chunks])
    run, copies = call.prepare(None), [call.with_new_outputs() for _ in range(REPEATS)]
    for copy in copies:
        run(copy)
    if call.device.type == "cuda" and call.backend != "reference":
        copies.append(call.with_new_outputs())
        with capturing(graph := torch.cuda.CUDAGraph()):
            run(copies[-1])
        graph.replay()
    first, *others = (copy.result().view(torch.int16) for copy in copies)
    if not all(torch.equal(first, other) for other in others):
        raise ValueError("the same call gave other bits")
    return copies[0].result()


def _gradients_on(backend: str, p: Problem) -> dict[str, Tensor]:
    """Return each gradient as a matrix."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in p.trainable.items()}
    with torch.enable_grad():
        y, _ = run_layer(p.replace(**leaves, options=p.options._replace(backend=backend)), False)
    grads = torch.autograd.grad(y, list(leaves.values()), p.x.flip(0))
    return {name: grad.flatten(0, -2) for name, grad in zip(leaves, grads, strict=True)}
