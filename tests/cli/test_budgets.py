"""The commands choose a budget from a model's size, and use a static cache where it can be replayed."""

from unittest import mock

import pytest
import torch
from word_models import WORDS, save_model

import moefuse
from moefuse.cli import main, models
from moefuse.cli.common import Dtype, Format
from moefuse.integrations.transformers import decoding

WIDE = {"intermediate_size": 128, "hidden_size": 64, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return str(folder), save_model(folder, "mixtral", **WIDE)


def source(folder, dtype=None, quantize=None, budget=None):
    return models.Source(str(folder), None, torch.device("cpu"), dtype, quantize, None, budget)


def loaded_sizes(model):
    tensors = {name: t for name, t in model.state_dict().items() if isinstance(t, torch.Tensor)}
    return tuple(sum(t.nbytes for name, t in tensors.items() if (".experts." in name) == e) for e in (True, False))


@pytest.mark.parametrize(("dtype", "format"), [(None, None), (Dtype.bfloat16, None), (None, Format.int4)])
def test_sizes_are_the_loaded_models(saved, dtype, format):
    chosen = source(saved[0], dtype, format)
    assert chosen.sizes() == loaded_sizes(chosen.load(None))


def test_a_quantized_checkpoints_experts_are_not_underestimated(saved, tmp_path):
    assert main(["quantize", saved[0], str(tmp_path), "--format", "int4", "--device", "cpu"]) == 0
    (experts, others), actual = source(tmp_path).sizes(), loaded_sizes(moefuse.load(tmp_path))
    assert actual[0] <= experts < loaded_sizes(saved[1])[0] / 3 and others == actual[1]


def test_a_budget_is_chosen_only_when_the_model_does_not_fit(saved, monkeypatch):
    experts, others = loaded_sizes(saved[1])

    def chosen_with(room, budget=None):
        monkeypatch.setattr(models, "free_bytes", lambda device: (models.GIB + room) / 0.9 + 0.5)
        return source(saved[0], budget=budget).chosen_budget()

    assert chosen_with(others + experts) is None
    assert chosen_with(others + experts // 2) == experts // 2
    assert chosen_with(0, "6GiB") == "6GiB"
    with pytest.raises(ValueError, match="leaves no room"):
        chosen_with(others)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_with_a_budget_gives_the_stock_answer(saved, capsys, device):
    folder, model = saved
    arguments = ["generate", folder, "w3 w4", "-n", "6", "--raw", "--dtype", "float32", "--device", device, "--budget"]
    assert main([*arguments, str(loaded_sizes(model)[0] * 3 // 4)]) == 0
    expected = model.generate(torch.tensor([[3, 4]]), max_new_tokens=6)[0, 2:]
    assert capsys.readouterr().out.split() == [WORDS[token] for token in expected]
    for flags, complaint in ((["much"], "much"), (["1"], "budget"), (["1GiB", "--compare"], "--compare")):
        assert main([*arguments, *flags]) == 1
        assert complaint in capsys.readouterr().err.splitlines()[-1]


def test_generate_asks_for_a_static_cache_where_graphs_exist(saved, monkeypatch):
    monkeypatch.setitem(decoding.GRAPHS, "cpu", None)
    cls = type(saved[1])
    with mock.patch.object(cls, "generate", autospec=True, side_effect=cls.generate) as spy:
        assert main(["generate", saved[0], "w3", "-n", "3", "--compare", "--device", "cpu"]) == 0
    assert [call.kwargs.get("cache_implementation") for call in spy.call_args_list] == ["static"] * 3 + [None] * 2


def test_a_model_that_breaks_the_static_cache_goes_without(saved, monkeypatch, capsys):
    model = saved[1]
    assert models.static_cache_bytes(model) is None
    monkeypatch.setitem(decoding.GRAPHS, "cpu", None)
    assert models.static_cache_bytes(model) == 2 * 2 * 64 * 4  # layers, K and V, width, float32
    with mock.patch.object(model, "generate", side_effect=KeyError("layer type")):
        assert models.static_cache_bytes(model) is None
    assert "decoding eagerly" in capsys.readouterr().err
