"""Runs a test that takes `target` on every backend, and one that takes `gpu_target` on those for a GPU."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
pytest.register_assert_rewrite("support")

from support import Target  # noqa: E402

import moefuse  # noqa: E402
from moefuse import backends  # noqa: E402
from moefuse.ops import backward, prepared  # noqa: E402

ON_CPU = [pytest.param(Target(name, "cpu"), id=name) for name in ("reference", "cpu")]
INTERPRETED = [] if torch.cuda.is_available() else [pytest.param(Target("triton", "cpu"), id="interpreted")]
ON_GPU = [pytest.param(Target(name, "cuda"), id=name, marks=pytest.mark.gpu) for name in ("triton", "hopper", "mma")]


def pytest_configure(config):
    config.addinivalue_line("markers", "declines(*reasons): parts of the messages with which a backend may decline")
    config.addinivalue_line("markers", "xdist_group(name): one worker runs the group, under `--dist loadgroup`")
    config.addinivalue_line("markers", "sample(*id_parts): not `slow` under Triton's interpreter, as other cases are")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        if isinstance(target, Target) and target.interpreted:
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"))  # numpy's, on NaN and inf
            item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:triton"))
            sample = item.get_closest_marker("sample")
            if sample is None or not any(part in item.callspec.id for part in sample.args or ("",)):
                item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skip a case that a backend declines for a reason that its test expects. Any other decline fails."""
    try:
        return (yield)
    except ValueError as error:
        expected = [reason for marker in item.iter_markers("declines") for reason in marker.args]
        if "cannot run this call" in str(error) and any(reason in str(error) for reason in expected):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def prepare_calls_anew():
    """A prepared call holds its backend's methods, which tests replace."""
    prepared._prepared.clear()
    backward._steps.clear()


def _forced(target):
    if reason := backends.load(target.backend).unavailable(torch.empty(0, device=target.device).device):
        pytest.skip(f"{target.backend}: {reason}")
    with moefuse.options(backend=target.backend):
        yield target


@pytest.fixture(params=ON_CPU + INTERPRETED + ON_GPU)
def target(request):
    yield from _forced(request.param)


@pytest.fixture(params=ON_GPU)
def gpu_target(request):
    yield from _forced(request.param)
