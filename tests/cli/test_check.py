import re
from importlib import import_module

import pytest
import torch

from moefuse import backends
from moefuse.cli import main

check = import_module("moefuse.cli.check")  # The package has the command under that name.


@pytest.fixture
def quick(monkeypatch):
    for name, value in {"HIDDEN": 64, "WIDTH": 32, "TOKENS": (1, 5, 20)}.items():
        monkeypatch.setattr(check, name, value)


def report(capsys, code, *arguments):
    assert main(["check", *arguments]) == code
    lines = capsys.readouterr().out.splitlines()
    assert "torch" in lines[0] and "Python" in lines[0]
    return {line[:24].strip(): line[25:].split(maxsplit=1) for line in lines[3:-2]}, lines[-1]


def spoil(monkeypatch, change):
    """Have `change(problem, out)` follow each forward pass of the CPU's backend."""
    prepare = backends.load("cpu").prepare

    def spoilt(problem, schedule=None):
        forward = prepare(problem, schedule)
        return lambda p, out, *rest: (forward(p, out, *rest), change(p, out))

    monkeypatch.setattr(backends.load("cpu"), "prepare", spoilt)


def test_every_check_passes_on_the_cpu(quick, capsys):
    rows, total = report(capsys, 0, "--device", "cpu")
    assert list(rows) == list(check.CASES) and all(outcome.startswith("ok: ") for _, outcome in rows.values())
    assert rows["bfloat16"][0] == "cpu" and total == "14 of 14 checks passed."


@pytest.mark.gpu
@pytest.mark.slow
def test_every_check_passes_on_a_gpu(capsys):
    rows, total = report(capsys, 0)
    assert total == "14 of 14 checks passed." and "reference" not in [backend for backend, _ in rows.values()]


def test_a_wrong_format_fails_its_row_alone(quick, capsys, monkeypatch):
    spoil(monkeypatch, lambda p, out: len(out) == 5 and getattr(p.down, "format", "") == "int4" and out[3].neg_())
    rows, total = report(capsys, 1, "--device", "cpu")
    assert re.match(r"FAILED: in a batch of 5, a token is \S+ away from the reference", rows["int4"][1])
    assert total == "13 of 14 checks passed."


def test_a_last_bit_that_changes_is_found(quick, capsys, monkeypatch):
    flips = iter(range(10**6))
    spoil(monkeypatch, lambda p, out: out.view(torch.int16)[0, 0].bitwise_xor_(next(flips) % 2))
    rows, _ = report(capsys, 1, "--device", "cpu")
    assert rows["bfloat16"][1] == "FAILED: in a batch of 1, the same call gave other bits"


def test_a_forced_backend_says_what_it_declines(quick, capsys, monkeypatch):
    cpu = backends.load("cpu")
    monkeypatch.setattr(cpu, "capabilities", cpu.capabilities._replace(formats=()))
    rows, _ = report(capsys, 0, "--device", "cpu", "--backend", "cpu")
    assert rows["int4"] == ["cpu", "declined: it does not implement the format int4"]


@pytest.mark.parametrize(("backend", "message"), [("hopper", "cannot run"), ("other", "expected one of auto")])
def test_a_backend_that_is_not_there_is_an_error(backend, message, capsys):
    assert main(["check", "--device", "cpu", "--backend", backend]) == 1
    assert message in capsys.readouterr().err
