"""The benchmarks stay valid as the language and the runtime change."""

import json
import subprocess
import sys
from pathlib import Path

import gk
import pytest
from harness import ROOT

SOURCES = sorted((ROOT / "benchmarks" / "everyday").glob("*.gk"))


def test_there_are_everyday_kernels() -> None:
    assert SOURCES


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_everyday_kernels_compile(path: Path) -> None:
    gk.load(path)


@pytest.mark.slow
def test_the_npbench_script_checks_and_times_a_checkout(tmp_path: Path) -> None:
    programs = {"right": "np.sum(x)", "wrong": "np.sum(x) + ('gk' in np.__name__)"}
    (tmp_path / "bench_info").mkdir()
    folder = tmp_path / "npbench" / "benchmarks"
    folder.mkdir(parents=True)
    for name, result in programs.items():
        info = {"relative_path": ".", "module_name": name, "func_name": "f", "input_args": ["x"]}
        info |= {"parameters": {"S": {"n": 4}}, "array_args": ["x"]}
        info["init"] = {"func_name": "make", "input_args": ["n"], "output_args": ["x"]}
        (tmp_path / "bench_info" / f"{name}.json").write_text(json.dumps({"benchmark": info}))
        (folder / f"{name}.py").write_text("from numpy import ones as make")
        (folder / f"{name}_numpy.py").write_text(f"import numpy as np\nf = lambda x: {result}")
    command = [sys.executable, ROOT / "benchmarks" / "npbench.py", tmp_path, "--seconds", "0"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    for line in ("| right | agrees |", "result 0 differs", "1 of 2 agree", "Geometric mean of 2"):
        assert line in done.stdout
