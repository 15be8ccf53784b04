"""The README's examples and the manual's, as they are written, and the links between the pages."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from word_models import save_model

import moefuse
from moefuse.cli import main
from moefuse.cli.bench import layers, timing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_python(page, model):
    """Return the page's variables. Blocks that use `torch.distributed` need their ranks, and are only compiled."""
    variables = {}
    for block in blocks(page, "python"):
        code = compile(block.replace(GRANITE, model), page, "exec")
        if "distributed" not in block:
            exec(code, variables)
    return variables


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """With Granite's hidden size and dtype."""
    folder = tmp_path_factory.mktemp("granite")
    save_model(folder, "granitemoe", hidden_size=1024, intermediate_size=32, dtype="bfloat16")
    return str(folder)


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def model(request, tiny, monkeypatch):
    if request.param == "real":
        try:
            snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        except OSError as error:
            pytest.skip(f"cannot download {GRANITE}: {error}")
        return GRANITE
    monkeypatch.setitem(layers.NAMED, "granite-1b", layers.NAMED["granite-1b"] | {"hidden_size": 32})
    monkeypatch.setattr(timing.Timer, "rates", lambda self, dtype: timing.Rates(1e9, 1e9))
    monkeypatch.setattr(timing, "_rounds", lambda one_round, *most: [one_round(0)])
    return tiny


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path / "cache"))


def test_the_readmes_python(model, capsys):
    y = run_python("README.md", model)["y"]
    assert re.match(r"moefuse runs (\d+) of \1 MoE layers", capsys.readouterr().out)
    assert y.shape == (4, 1024) and y.isfinite().all() and y.any()


def test_the_readmes_commands(model):
    lines = "".join(blocks("README.md", "sh")).replace(GRANITE, shlex.quote(model)).splitlines()
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        if program == "make":
            assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        else:
            assert program == "moefuse" and main(arguments) == 0
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")
    assert moefuse.MoE.from_pretrained("granite-nvfp4", layer=0).down.format == "nvfp4"
    shutil.rmtree("granite-nvfp4")  # a gigabyte, which pytest would keep


def agrees_with_the_layer(y, moe, x):
    """To a few roundings to bfloat16."""
    with torch.no_grad():
        expected = moefuse.fused_experts(x, moe.gate_up, moe.down, *moefuse.route(x @ moe.router.T, moe.routing))
    return (y - expected).norm() < 0.01 * expected.norm()


OUTCOMES = {
    "checkpoints": lambda moe, model, **_: torch.equal(
        moe.down, model.model.layers[0].block_sparse_moe.experts.down_proj
    ),
    "formats": lambda y, moe, **_: y.shape == (4, 1024) and moe.gate_up.format == "fp8",
    "stages": lambda moe, x, h, plan, weights, **_: agrees_with_the_layer(
        moefuse.stages.gemm_finalize(h, moe.down, plan, weights), moe, x
    ),
    "transformers": lambda model, **_: moefuse.enable(model).layers[0].format == "int4",
    "tuning": lambda tuner, **_: tuner.tuned == 1,
}


@pytest.mark.parametrize("page", OUTCOMES)
def test_the_manuals_python(page, tiny):
    assert OUTCOMES[page](**run_python(f"docs/{page}.md", tiny))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_python_block_compiles(page):
    """A signature is not Python, so its block is marked as text."""
    for block in blocks(page, "python"):
        compile(block, page, "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], file
