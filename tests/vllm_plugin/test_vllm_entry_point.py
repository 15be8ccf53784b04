"""Turning the plug-in on, through vLLM's own loader and the entry point that pyproject.toml declares."""

import tomllib
from pathlib import Path

import pytest
import vllm_worker  # noqa: F401 (makes vLLM importable, or skips)

# isort: split
import vllm
from vllm import envs, plugins
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

from moefuse.integrations.vllm import layers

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
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)

    def load(allowed="moefuse", version=vllm.__version__):
        calls = []
        monkeypatch.setattr(layers, "register_layers", lambda: calls.append(None))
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


@pytest.mark.parametrize("version", ["0.33.0+cu129", "0.33.0.post1", "0.34.2", "0.36.0"])
def test_tested_releases_are_taken_without_a_word(turns_on, log, version):
    assert turns_on(version=version) and not log()


@pytest.mark.parametrize("version", ["0.37.0", "1.0.0", "0.36.1rc1.dev7+gabc", "dev"])
def test_other_versions_are_taken_if_their_interfaces_are_the_same(turns_on, log, version):
    assert turns_on(version=version)
    assert log() == [f"moefuse is not tested with vLLM {version}, but finds the interfaces that it uses"]


def test_older_releases_are_left_alone(turns_on, log):
    assert not turns_on(version="0.32.1")
    assert log() == ["moefuse leaves all layers to vLLM 0.32.1: it is older than 0.33"]


def with_a_scale(self, hidden_states, router_logits, shared_experts_input, input_ids=None, scale=None):
    pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setattr(MoERunner, "_forward_impl", with_a_scale), "_forward_impl takes (hidden_states,"),
        (lambda patch: patch.setattr(SharedExperts, "wait", lambda self, stream: None), "wait takes (stream)"),
        (lambda patch: patch.delattr(all2all_utils, "maybe_make_prepare_finalize"), "maybe_make_prepare_finalize"),
        (lambda patch: patch.delattr(SharedExperts, "output"), "SharedExperts has no output"),
        (lambda patch: patch.setitem(op_registry_oot, "MoERunner", MoERunner), "another plug-in has replaced"),
    ],
)
def test_it_steps_aside_where_an_interface_differs(turns_on, log, monkeypatch, change, reason):
    change(monkeypatch)
    assert not turns_on(version="0.99.0")
    (line,) = log()
    assert line.startswith("moefuse leaves all layers to vLLM 0.99.0: ") and reason in line


def test_graphs_that_vllm_has_compiled_are_kept_apart_by_the_plug_ins_settings(turns_on, monkeypatch):
    turns_on()
    monkeypatch.setenv("MOEFUSE_VLLM", "experts")
    assert envs.compile_factors()["MOEFUSE_VLLM"] == "experts" and "moefuse" in envs.compile_factors()["VLLM_PLUGINS"]


def test_a_misspelled_mode_is_an_error(turns_on, monkeypatch):
    monkeypatch.setenv("MOEFUSE_VLLM", "1")
    with pytest.raises(ValueError, match="MOEFUSE_VLLM is '1'; expected one of auto, experts, always"):
        turns_on()
