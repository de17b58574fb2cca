"""gk as a user installs it: from a wheel or a git URL, and used outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from harness import ROOT

NOT_SHIPPED = {
    "benchmarks",
    "docs",
    "editors",
    "examples",
    "tests",
    "tools",
    "build",
    "dist",
    "out",
}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

USE = """
import sys
import gk
import numpy as np

assert gk.__file__.startswith(sys.argv[1]), gk.__file__
heat = gk.load("heat.gk")
for step in (heat.step, heat.step_arrays):
    u, v = np.zeros((2, 5, 8), np.float32)
    u[2, 3] = 1
    print(step(u, v, heat.Params(1, 0.125, 1)), v[2, 3], v[2, 4])
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def product_files():
    """Every file in the package's folders, relative to the root."""
    folders = [p for p in ROOT.iterdir() if p.is_dir() and p.name.isidentifier()]
    files = [f for p in folders if p.name not in NOT_SHIPPED for f in p.rglob("*") if f.is_file()]
    files += [*ROOT.glob("*.py"), ROOT / "py.typed"]
    return {f.relative_to(ROOT) for f in files if "__pycache__" not in f.parts}


def test_the_package_list_is_whole():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {".".join(["gk", *f.parent.parts]) for f in product_files()}
    assert settings["tool"]["setuptools"]["packages"] == sorted(packages)


@pytest.fixture
def tree(tmp_path):
    """A copy of the checkout, since building leaves files behind."""
    pytest.importorskip("setuptools", minversion="77")
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "out")
    return shutil.copytree(ROOT, tmp_path / "some-folder", ignore=junk)


def install_and_use(source, folder):
    site, work = folder / "site", folder / "work"
    run(*PIP, "install", *OFFLINE, "--target", site, source)
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"bin", "gk"}
    assert [p.stem for p in (site / "bin").iterdir()] == ["gk"]

    work.mkdir()
    shutil.copy(ROOT / "examples" / "heat.gk", work)
    outside = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", USE, site, **outside) == "0.5 0.5 0.125\n" * 2
    assert "__global__" in run(site / "bin" / "gk", "dump", "heat.gk", "--target=cuda", **outside)
    assert "Token.Keyword\t'kernel'" in run(
        sys.executable, "-m", "pygments", "-f", "raw", "heat.gk", **outside
    )


@pytest.mark.slow
def test_from_a_wheel(tree, tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, tree)
    (wheel,) = tmp_path.glob("gk-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {f"gk/{f.as_posix()}" for f in product_files()}
    install_and_use(wheel, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(tree, tmp_path):
    shutil.copy(ROOT / ".gitignore", tree)
    git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "-c", "commit.gpgsign=false", "commit", "-m", "Snapshot")
    install_and_use(f"git+{tree.as_uri()}", tmp_path)
