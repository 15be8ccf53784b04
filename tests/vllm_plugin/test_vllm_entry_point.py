"""Turning the plug-in on, through vLLM's own loader and the entry point that pyproject.toml declares."""

import logging
import tomllib
from pathlib import Path

import pytest
import vllm_layers  # noqa: F401 (makes vLLM importable, or skips)

# isort: split
import vllm
from vllm import plugins

from moefuse.integrations.vllm import selection

pytestmark = pytest.mark.slow


@pytest.fixture
def turns_on(tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["vllm.general_plugins"]["moefuse"]
    (installed := tmp_path / "moefuse-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: moefuse\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[vllm.general_plugins]\nmoefuse = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)

    def load(allowed, version=vllm.__version__):
        calls = []
        monkeypatch.setattr(selection, "wrap_selectors", lambda: calls.append(None))
        monkeypatch.setattr(vllm, "__version__", version)
        if allowed is not None:
            monkeypatch.setenv("VLLM_PLUGINS", allowed)
        plugins.load_general_plugins()
        return bool(calls)

    return load


@pytest.mark.parametrize(
    ("allowed", "on"), [(None, False), ("other", False), ("moefuse", True), ("other,moefuse", True)]
)
def test_it_is_off_unless_named(turns_on, allowed, on):
    assert turns_on(allowed) is on


@pytest.mark.parametrize("version", ["0.33.2", "0.33.0+cu129", "0.33.0.post1"])
def test_any_release_of_0_33_is_taken(turns_on, version):
    assert turns_on("moefuse", version)


@pytest.mark.parametrize("version", ["0.32.1", "0.34.0", "0.330.0", "0.33.1rc1.dev7+gabc", "dev"])
def test_other_versions_are_left_alone_with_a_reason(turns_on, caplog, version):
    assert not turns_on("moefuse", version)
    assert (
        f"moefuse leaves all experts to vLLM: its version is {version}; expected a release of 0.33" in caplog.messages
    )
