"""gk's Fourier transforms beside a library's: `python fft.py [DEVICE]...`.

The peer is cuFFT for a GPU, and SciPy on all cores for a CPU. Every result is checked before it is
timed.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import gk
import gk.array_api as xp
import numpy as np
import scipy.fft
from timing import Timed, cells, heading, medians

# The function, the dtype, the shape and the axis.
Job = tuple[str, str, tuple[int, ...], int]


def jobs(points: int) -> list[Job]:
    return [
        *(("fft", "complex64", (points // n, n), 1) for n in (64, 1000, 1024, 4096, 4099)),
        ("fft", "complex64", (1024, points // 1024), 0),
        ("fft", "complex64", (points,), 0),
        ("fft", "complex128", (points // 1024, 1024), 1),
        ("rfft", "float32", (points // 1024, 1024), 1),
        ("rfft", "float32", (points,), 0),
    ]


def measure(job: Job, device: gk.Device) -> list[Any]:
    name, dtype, shape, axis = job
    host: Any = np.random.default_rng(0).random(shape, np.float32).astype(dtype) - 0.5
    ours = partial(getattr(xp.fft, name), xp.asarray(host, device=device), axis=axis)
    theirs = Timed(partial(getattr(scipy.fft, name), host, axis=axis, workers=-1))
    if device.is_gpu:
        import cupy

        work = partial(getattr(cupy.fft, name), cupy.asarray(host), axis=axis)
        theirs = Timed(work, cupy.cuda.Device().synchronize)
    want: Any = theirs.work()
    want = want.get() if device.is_gpu else want
    assert abs(np.asarray(ours()) - want).max() < 1e-5 * abs(want).max(), f"{job} is wrong"
    times = medians(Timed(ours, device.synchronize), theirs, calls=5, rounds=3)
    return [*times, f"{times[1] / times[0]:.2f}"]


def main() -> None:
    for device in map(gk.device, sys.argv[1:] or [None]):
        heading(str(device), "gk, us", "peer, us", "share of the peer's speed")
        for job in jobs(2**24 if device.is_gpu else 2**20):
            cells("{} of {} {}, axis {}".format(*job), *measure(job, device))


if __name__ == "__main__":
    main()
