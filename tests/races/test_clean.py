"""gk's own sanitizer finds nothing in the library or the examples."""

import os
import subprocess
import sys

import gk
import harness
import numpy as np
import pytest
import workload

pytestmark = pytest.mark.skipif(not harness.selected(["reference"]), reason="it is not selected")

EXAMPLES = {
    "balanced": "--neurons=200 --steps=20",
    "cavity": "--size=4",
    "heat": "--size=32 --steps=5",
    "nbody": "--particles=70 --steps=1",
    "poisson": "--size=16",
}


def sanitized(*args):
    environment = {**os.environ, "GK_SANITIZE": "1", "GK_DEVICE": "reference"}
    command = [sys.executable, "-W", "error::RuntimeWarning", *args]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "parts"), [("gpu", []), ("cpu", ["images"])])
def test_the_library_is_clean(schedule, parts):
    """The schedule decides which of its kernels the library calls."""
    done = sanitized(workload.__file__, f"--schedule={schedule}", *parts)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" ran on reference") == len(parts or workload.PARTS)


def test_a_planted_race_is_found():
    assert (
        "SanitizerError: planted.gk:6: race on tile["
        in sanitized(workload.__file__, "planted").stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_clean(name, tmp_path):
    pytest.importorskip("PIL")
    script = harness.ROOT / "examples" / f"{name}.py"
    done = sanitized(script, *EXAMPLES[name].split(), f"--out={tmp_path / 'picture.png'}")
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("error")
def test_the_kernels_of_the_examples_for_dask_and_pytorch_are_clean():
    dask, torch = (
        gk.load(harness.ROOT / "examples" / f"{name}.gk", sanitize=True)
        for name in ("dask_cluster", "torch_op")
    )
    x = np.random.default_rng(0).random((9, 40), np.float32)
    assert dask.histogram(dask.diffuse(x, dask.Params(1.0, 0.2, 1.0), 3), 10).sum() == x.size
    y, pull = gk.vjp(torch.rms_norm, x, x[0] + 1, wrt=("x", "weight"))
    dx, change = pull(y)
    assert dx.all() and change.all()
