"""Signals, closed pipes, full disks and errors that nobody foresaw."""

import os
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from word_models import save_model

import moefuse
from moefuse.cli import main
from moefuse.cli.bench import timing
from moefuse.cli.errors import exit_code_of

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
COMMANDS = {
    "quantize": ["out", "--format=int8"],
    "bench": ["-t1", "--json=out.json", "--plot=out.png"],
    "tune": ["--max-tokens=1"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), "mixtral")
    return folder


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing.Timer, "rates", lambda self, dtype: timing.Rates(1e9, 1e9))
    monkeypatch.setattr(timing, "_rounds", lambda one_round, *most: [one_round(0)])
    return lambda command: main([command, str(model), *COMMANDS[command], "--device=cpu"])


@pytest.fixture(autouse=True)
def guarded():
    """A signal that a command does not take fails the test, and leaves the process alive."""

    def guard(number, frame):
        pytest.fail(f"signal {number} was not handled")

    before = {number: signal.signal(number, guard) for number in STOPS}
    yield guard
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", STOPS)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_signal_while_writing_leaves_no_file(run, command, number, guarded, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(number))
    assert run(command) == 128 + number
    assert capsys.readouterr().err == "moefuse: interrupted\n"
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == []
    assert signal.getsignal(number) is guarded


def test_a_second_ctrl_c_lets_the_cleaning_up_finish():
    cleaned = []

    def command():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned.append(True)

    assert exit_code_of(command) == 130 and cleaned


def test_a_signal_that_a_library_disguises(capsys):
    def command():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    assert (exit_code_of(command), capsys.readouterr().err) == (143, "moefuse: interrupted\n")


def test_nohup_is_honoured():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert exit_code_of(lambda: signal.raise_signal(signal.SIGHUP)) == 0


def test_a_warning_and_an_unforeseen_error_take_a_line_each(capsys, monkeypatch):
    def command():
        warnings.warn("look\nout", stacklevel=1)
        raise RuntimeError("two\nlines")

    assert exit_code_of(command) == 1
    assert capsys.readouterr().err.splitlines() == [
        "moefuse: warning: look out",
        "moefuse: RuntimeError: two lines (MOEFUSE_TRACEBACK=1 shows where)",
    ]
    monkeypatch.setenv("MOEFUSE_TRACEBACK", "1")
    with pytest.raises(RuntimeError, match="two"):
        exit_code_of(command)


def child(*arguments, **options):
    """Its standard output is buffered, as a user's is."""
    environment = os.environ | {"PYTHONPATH": str(Path(moefuse.__file__).parents[1]), "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-B", "-m", "moefuse", *arguments]
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, **options)
    return done.returncode, done.stderr


@pytest.mark.parametrize("through_rich", [True, False])
def test_a_closed_pipe(model, tmp_path, through_rich):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["info"] if through_rich else ["quantize", model, *COMMANDS["quantize"], "--device=cpu"]
    with open(writer, "w") as pipe:
        assert child(*arguments, stdout=pipe, cwd=tmp_path) == (1, "moefuse: the output's pipe was closed\n")


def test_a_shard_that_does_not_fit_on_the_disk(model, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    code, err = child("quantize", model, *COMMANDS["quantize"], "--device=cpu", cwd=tmp_path, preexec_fn=small_disk)
    (line,) = err.splitlines()
    assert code == 1 and line.startswith("moefuse: cannot write model-00001") and not any(tmp_path.iterdir())


def test_outputs_that_cannot_be_replaced_are_refused_before_the_work(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "out.json").write_text("old")
    (tmp_path / "out").mkdir()
    # Modes would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: (Path(path).name, mode) != ("out.json", os.W_OK))
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "out")
    for command, reason in (("bench", "out.json: it is read-only"), ("quantize", "out: a mount point")):
        assert run(command) == 1
        out, err = capsys.readouterr()
        assert out == "" and err.startswith(f"moefuse: cannot write {reason}")


def test_shards_are_as_readable_as_the_config(run, tmp_path):
    assert run("quantize") == 0
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


@pytest.mark.parametrize("number", STOPS[:2])
def test_a_signal_while_torch_is_imported(tmp_path, number):
    (tmp_path / "torch.py").write_text(f"import signal; signal.raise_signal({int(number)})")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(moefuse.__file__).parents[1])])}
    command = [sys.executable, "-c", "from _moefuse_command import main; main()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + number, "moefuse: interrupted\n")
