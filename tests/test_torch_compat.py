"""Canaries for torch's private names: each is there and means what we take it to, and none is needed to be right."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import CPU, layer_case, module_of
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moefuse
from moefuse import torch_compat
from moefuse.settings import current_options


def test_this_torch_has_every_private_name():
    assert set(torch_compat.MISSING) <= (set() if torch.version.cuda else {"_C._cuda_getCurrentRawStream"})


@pytest.mark.parametrize(
    ("probe", "block"),
    [
        (torch_compat.any_autocast_enabled, lambda: torch.autocast("cpu")),
        (torch_compat.in_dispatch_mode, lambda: FlopCounterMode(display=False)),
        (torch_compat.in_forward_ad, torch.autograd.forward_ad.dual_level),
    ],
)
def test_a_probe_sees_its_block(probe, block):
    assert not probe()
    with block():
        assert probe()


def test_transforms_are_seen():
    seen = []
    torch.vmap(lambda x: seen.extend([torch_compat.in_functorch(), torch_compat.has_storage(x)]) or x)(torch.ones(2))
    assert seen == [True, False]
    assert not torch_compat.in_functorch() and torch_compat.has_storage(torch.ones(2))


def test_autocast_can_be_disabled():
    with torch.autocast("cpu"), torch_compat.disable_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_no_other_module_has_a_private_name():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|forward_ad\._")
    files = Path(moefuse.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["torch_compat.py"]


def test_the_composable_checkpoint_keeps_the_options():
    seen = []

    class Noting(torch.nn.Module):
        def forward(self, x):
            seen.append(current_options().backend)
            return x.sin()

    with moefuse.options(backend="reference"):
        y = composable_checkpoint(Noting())(torch.ones(2, requires_grad=True))
    y.sum().backward()
    assert seen == ["reference"] * 2


def test_a_checkpoint_that_cannot_be_recognised_is_an_error(monkeypatch):
    case = layer_case(CPU)
    monkeypatch.setattr(torch_compat, "_CHECKPOINT_RECORD", "Renamed")
    with moefuse.options(backend="reference"):
        y = checkpoint(module_of(case), case["x"], use_reentrant=False)
    with pytest.raises(RuntimeError, match="cannot find the options of the forward pass"):
        y.sum().backward()


WITHOUT_PRIVATE_NAMES = """
import operator, torch, torch._dynamo
from unittest import mock

def missing(*paths, real=operator.attrgetter):
    return real(*("renamed" if "._" in "." + path else path for path in paths))

with mock.patch("operator.attrgetter", missing), mock.patch("torch._C._dynamo.eval_frame._FrameAction", None):
    import moefuse
from support import CPU, assert_right, assert_right_gradients, layer_case

assert len(moefuse.torch_compat.MISSING) > 10
with moefuse.options(batch_invariant=True):
    assert_right(CPU, layer_case(CPU))
    assert_right_gradients(CPU, layer_case(CPU))
"""


def test_results_are_right_without_any_of_them():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
