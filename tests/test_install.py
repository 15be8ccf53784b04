"""What a user gets from a wheel, an sdist or git, and what `import moefuse` brings with it."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import TINY_CONFIG

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip")


def output_of(*command, cwd=ROOT, **variables):
    """Without the variables by which the tests find the checkout and set up Triton."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources_in(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so"))
    return {path.relative_to(package).as_posix() for path in files}


def assert_complete(site):
    shipped = sources_in(site / "moefuse")
    assert shipped == sources_in(ROOT / "src/moefuse")
    assert {"py.typed", "backends/cuda/kernels/sm90/layer.cu", "backends/cuda/kernels/common/gemv.cuh"} <= shipped
    (distribution,) = metadata.distributions(name="moefuse", path=[str(site)])
    assert distribution.metadata["License-Expression"] == "Apache-2.0"
    assert distribution.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    assert {(point.group, point.name, point.value) for point in distribution.entry_points} == {
        ("console_scripts", "moefuse", "_moefuse_command:main"),
        ("vllm.general_plugins", "moefuse", "moefuse.integrations.vllm:register"),
    }


def build_wheel(folder, *options):
    output_of(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, *options, ROOT)
    return next(folder.glob("*.whl"))


def build_sdist(folder):
    build = "import sys; from scikit_build_core.build import build_sdist; build_sdist(sys.argv[1])"
    output_of(sys.executable, "-c", build, folder)
    return next(folder.glob("*.tar.gz"))


def commit_to_a_repository(folder):
    """The working tree as it is, uncommitted changes too."""
    output_of("git", "init", "--bare", folder)
    git = (
        "git",
        f"--git-dir={folder}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    )
    output_of(*git, "add", "--all")
    output_of(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    return f"git+{folder.as_uri()}"


def link_dependencies(distribution, site, extras=()):
    """Those that it declares and no others, from this environment: torch is too large to install again."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        needed = metadata.distribution(requirement.name)
        tops = {file.parts[0] for file in needed.files} - {"..", "__pycache__"}
        missing = [top for top in tops if not (site / top).is_symlink()]
        for top in missing:
            (site / top).symlink_to(needed.locate_file(top))
        if missing or requirement.extras:
            link_dependencies(needed, site, requirement.extras)


def test_a_wheel_holds_every_source_file_the_licence_and_the_entry_points(tmp_path):
    wheel = build_wheel(tmp_path, "--no-build-isolation", "--config-settings=wheel.cmake=false")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert_complete(tmp_path / "site")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "compiler"),
    [(build_wheel, True), (build_sdist, True), (commit_to_a_repository, False)],
    ids=["wheel", "sdist", "git-without-a-compiler"],
)
def test_an_install_into_a_clean_environment_runs_bench(tmp_path, build, compiler):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    site, moefuse = Path(sysconfig.get_path("platlib", "venv", {"platbase": home})), home / "bin/moefuse"
    install = (*PIP, "--python", home / "bin/python", "install", "--no-deps", build(tmp_path / "built"))
    output_of(*install, cwd=tmp_path, **{} if compiler else {"CXX": "false"})
    assert_complete(site)
    link_dependencies(next(metadata.distributions(name="moefuse", path=[str(site)])), site)

    assert ("C++ kernels for" if compiler else "in plain torch") in output_of(moefuse, "info", cwd=tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    bench = (moefuse, "bench", "config.json", "--device=cpu", "--tokens=1,16", "--json=-")
    report = json.loads(output_of(*bench, cwd=tmp_path, MOEFUSE_CACHE_DIR=str(tmp_path / "cache")))
    assert [(row["tokens"], row["backend"]) for row in report["cases"]] == [(1, "cpu"), (16, "cpu")]


def test_importing_loads_nothing_heavy_and_asks_nothing_of_a_gpu():
    """As vLLM imports it too, with the plug-in left off."""
    script = """if True:
        import sys, torch
        before = set(sys.modules)
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
        import moefuse.integrations.vllm
        moefuse.integrations.vllm.register()
        print(*set(sys.modules) - before)
    """
    added = output_of(sys.executable, "-c", script, PYTHONPATH=str(ROOT / "src"), VLLM_PLUGINS="").split()
    assert {name.partition(".")[0] for name in added} - sys.stdlib_module_names <= {"moefuse", "safetensors"}
    on_first_use = ("cli", "integrations.transformers", "backends.cuda", "backends.triton", "backends.cpu")
    assert not {f"moefuse.{name}" for name in on_first_use} & set(added)
