"""Which options a call runs under: in threads, tasks, compiled functions, backward passes and recomputations."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import CPU, layer_case, module_of, run
from torch.utils.checkpoint import checkpoint

from moefuse import backends, options, set_options
from moefuse.backends.cpu import extension
from moefuse.settings import Options, current_options

either_checkpoint = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    yield
    set_options(**Options()._asdict())


@pytest.fixture
def ran(monkeypatch):
    """The backend of each forward pass so far."""
    names = []

    def preparing(name, prepare, *arguments):
        return partial(noted, names, name, prepare(*arguments))

    wrap_backends("prepare", preparing, monkeypatch)
    return names


def noted(names, name, function, *arguments):
    names.append(name)
    return function(*arguments)


def wrap_backends(method, wrapper, monkeypatch):
    for name in ("cpu", "reference"):
        backend = backends.load(name)
        monkeypatch.setattr(backend, method, partial(wrapper, name, getattr(backend, method)))


@pytest.fixture
def layer():
    return module_of(layer_case(CPU))


@pytest.fixture
def x():
    return layer_case(CPU)["x"].requires_grad_()


def compiled(function, fullgraph=True):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def test_a_block_changes_only_what_it_names():
    with options(backend="reference"):
        with options(batch_invariant=True):
            set_options(backend="cpu", precision="a16")
            assert current_options() == Options("reference", "a16", True)
        assert current_options() == Options("reference", "a16", False)
    assert current_options() == Options("cpu", "a16", False)


def test_an_exception_closes_the_block():
    with pytest.raises(KeyError), options(backend="reference"):
        raise KeyError
    assert current_options() == Options()


def test_a_forced_backend_that_cannot_run_raises():
    with (
        options(backend="hopper"),
        pytest.raises(ValueError, match=r"backend='hopper' cannot run this call\. hopper: "),
    ):
        run(layer_case(CPU))


@pytest.mark.parametrize("changes", [{"precision": "a8"}, {"precision": "a4"}], ids=str)
def test_an_option_is_honoured_or_refused(changes):
    with options(**changes), pytest.raises(ValueError, match=next(iter(changes))):
        run(layer_case(CPU))


def test_dispatch_says_what_runs_and_why(layer, x, ran):
    layer(x)
    assert [layer.explain().backend] == ran == ["cpu"]
    assert list(layer.explain().declined) == ["hopper", "mma"]


@pytest.mark.parametrize("wrap", [lambda layer: layer, compiled], ids=["eager", "compiled"])
class TestEachCallHasItsOwnOptions:
    def test_in_turn(self, wrap, layer, x, ran):
        call = wrap(layer)
        call(x)
        with options(backend="reference"):
            call(x)
        call(x)
        set_options(backend="reference")
        call(x)
        assert ran == ["cpu", "reference", "cpu", "reference"]

    def test_in_threads(self, wrap, layer, x, ran):
        call = wrap(layer)
        with options(backend="reference"), ThreadPoolExecutor(1) as pool:
            call(x)
            pool.submit(call, x).result()
            set_options(backend="reference")
            pool.submit(call, x).result()
        assert ran == ["reference", "cpu", "reference"]

    def test_in_tasks(self, wrap, layer, x, ran):
        call = wrap(layer)

        async def task(backend):
            with options(backend=backend):
                for _ in range(2):
                    await asyncio.sleep(0)
                    call(x)

        async def main():
            await asyncio.gather(task("reference"), task("cpu"))
            with options(backend="reference"):
                inheriting = asyncio.create_task(asyncio.to_thread(call, x))
            await inheriting

        asyncio.run(main())
        assert ran == ["reference", "cpu", "reference", "cpu", "reference"]

    def test_in_backward(self, wrap, layer, x, monkeypatch):
        multiplied = []
        wrap_backends("backward", partial(noted, multiplied), monkeypatch)
        with options(backend="reference"):
            y = wrap(layer)(x)
        with options(backend="cpu"):
            y.sum().backward()
        assert set(multiplied) == {"reference"}

    @either_checkpoint
    def test_in_recomputation(self, wrap, layer, x, ran, reentrant):
        call = partial(checkpoint, wrap(layer), use_reentrant=reentrant)
        with options(backend="reference"):
            y = call(x)
        call(y).sum().backward()
        assert ran == ["reference", "cpu", "cpu", "reference"]


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("graph_break", [False, True])
def test_a_block_inside_a_compiled_function(layer, x, ran, graph_break):
    def function(x):
        with options(backend="reference"):
            if graph_break:
                torch._dynamo.graph_break()
            with options(precision="a16"):
                x = layer(x)
        return layer(x)

    call = compiled(function, fullgraph=not graph_break)
    call(x)
    call(x)
    assert ran == ["reference", "cpu"] * 2
    ran.clear()
    with options(batch_invariant=True):  # in torch, one call per token
        call(x)
    assert ran == ["reference"] * 4 + ["cpu"] * (4 if extension.missing() else 1)


@either_checkpoint
def test_a_checkpoint_inside_a_compiled_function(layer, x, ran, reentrant):
    with options(backend="reference"):
        y = compiled(lambda x: checkpoint(layer, x, use_reentrant=reentrant))(x)
    y.sum().backward()
    assert set(ran) == {"reference"}


@either_checkpoint
def test_recomputation_ignores_later_options(layer, x, ran, reentrant):
    y = checkpoint(layer, x, use_reentrant=reentrant)
    set_options(batch_invariant=True)
    with options(backend="reference"):
        y.sum().backward()
        assert current_options() == Options("reference", batch_invariant=True)
    assert ran == ["cpu", "cpu"]


@either_checkpoint
@pytest.mark.parametrize("block_first", [False, True])
def test_a_block_inside_a_checkpoint(layer, x, ran, reentrant, block_first):
    inside = options(backend="cpu")(layer)
    first, second = (inside, layer) if block_first else (layer, inside)
    with options(backend="reference"):
        y = checkpoint(lambda x: second(first(x)).sin(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert ran == (["cpu", "reference"] if block_first else ["reference", "cpu"]) * 2


@either_checkpoint
@pytest.mark.parametrize("inner_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_checkpoints(layer, x, ran, reentrant, inner_reentrant):
    def outer(x):
        return checkpoint(layer, x.sin(), use_reentrant=inner_reentrant).sin()

    with options(backend="reference"):
        y = checkpoint(outer, x, use_reentrant=reentrant)
    y.sum().backward()
    assert ran == ["reference"] * 3


@either_checkpoint
def test_recomputation_on_another_thread(layer, x, ran, reentrant):
    """As on a GPU, where autograd has a thread of its own. Each new thread numbers its graph's nodes from zero."""
    outputs = []

    def forward(backend):
        with options(backend=backend):
            outputs.append(checkpoint(layer, x, use_reentrant=reentrant))

    for backend in ("reference", "cpu"):
        thread = threading.Thread(target=forward, args=(backend,))
        thread.start()
        thread.join()
    for y in outputs:
        y.sum().backward()
    assert ran == ["reference", "cpu"] * 2
