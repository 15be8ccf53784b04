import os
import subprocess
import sys
from pathlib import Path

import torch

import moefuse
from moefuse import backends
from moefuse.backends.cpu import extension
from moefuse.cli import main
from moefuse.settings import BACKENDS


def test_every_backend_is_listed_with_its_reason(capsys):
    assert main(["info"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for name in BACKENDS:
        reason = backends.load(name).unavailable(torch.device("cpu"))
        assert (f"{name} unavailable: {reason}" if reason else f"{name} available") in text


def test_it_says_when_the_extension_is_not_built(capsys, monkeypatch):
    monkeypatch.delenv(extension.VARIABLE, raising=False)
    monkeypatch.setitem(sys.modules, "moefuse.backends.cpu._kernels", None)
    monkeypatch.setattr(extension, "module", extension.module.__wrapped__)
    assert main(["info"]) == 0
    assert "in plain torch, since the C++ extension is not built" in " ".join(capsys.readouterr().out.split())


def test_no_arguments_shows_the_commands(capsys):
    assert main([]) == 0
    assert {"bench", "generate", "info"} <= set(capsys.readouterr().out.split())


def test_as_a_module_it_exits_with_the_code():
    environment = os.environ | {"PYTHONPATH": str(Path(moefuse.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-m", "moefuse", "bench", "x"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith("moefuse: there is no layer 'x'")
