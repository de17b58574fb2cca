"""The kernels that the runtime's tests call, and a way to run code in a new Python."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gk
import numpy as np

KERNELS = Path(__file__).with_name("kernels.gk")


@functools.cache
def kernels(device=None):
    return gk.load(KERNELS, device=device)


def floats(n):
    return np.arange(n, dtype=np.float32)


def slow(device):
    """A count of rounds that keeps the kernel `churn` busy while Python makes many more calls."""
    return 2 if device.backend == "reference" else 2_000_000


def start(code, device=None, **env):
    """Starts a new Python on `code`, which can use `gk`, `np`, and `m` for `kernels.gk`.

    Keywords set environment variables, and None removes one.
    """
    prelude = f"import gk, numpy as np\nm = gk.load({str(KERNELS)!r})\n"
    env = {**os.environ, **({"GK_DEVICE": str(device)} if device else {}), **env}
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env={name: str(value) for name, value in env.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Waits for the process, asserts that it succeeded, and returns its stdout and stderr."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip(), err


def python(code, device=None, **env):
    return finish(start(code, device, **env))
