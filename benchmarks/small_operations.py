"""What one operation on small arrays costs the host, beside CuPy: `python small_operations.py`.

Each operation is started by itself, so nothing is fused. Every result is checked first.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import gk
import gk.array_api as gp
import numpy as np
from timing import Timed, cells, heading, medians, verdict

SIDE, TARGET = 64, 1.25
Job = Callable[[], Any]


def jobs(xp: Any, a: Any, b: Any, long: Any) -> dict[str, Job]:
    """Each job returns the array that it made or wrote."""
    lengths = itertools.cycle(range(100, long.shape[0]))

    def assign() -> Any:
        a[::2, 1:-1] = b[1::2, 2:]
        return a

    def element() -> Any:
        a[3, 4] = b[5, 6]
        return a

    def masked() -> Any:
        a[b > 0.5] = 2.0
        return a

    def changing() -> Any:
        n = next(lengths)
        return long[:n] * 2.0

    return {
        "`a + b`": lambda: a + b,
        "`a[::2, 1:-1] = b[1::2, 2:]`": assign,
        "`sum(a)`": lambda: xp.sum(a),
        "`a @ b`": lambda: a @ b,
        "`a[3, 4] = b[5, 6]`": element,
        "`a[b > 0.5] = 2.0`": masked,
        "`a[b > 0.5]`": lambda: a[b > 0.5],
        "`x[:n] * 2.0`, with a new `n` each time": changing,
    }


def main() -> None:
    import cupy

    device, random = gk.device("cuda"), np.random.default_rng(0)
    data = [*random.random((2, SIDE, SIDE), np.float32), random.random(20_000, np.float32)]
    theirs = jobs(cupy, *map(cupy.asarray, data))
    mine = jobs(gp, *(gk.asarray(x, device=device) for x in data))
    print(f"{device.name}; microseconds per call\n")
    heading("Job", "CuPy", "gk", "gk / CuPy")
    for name, job in mine.items():
        assert np.allclose(np.asarray(job()), theirs[name]().get(), rtol=1e-5), name
        eager = Timed(lambda job=theirs[name]: job(), cupy.cuda.runtime.deviceSynchronize)
        started = Timed(lambda job=job: gk.eval(job()), device.synchronize)
        peer, own = medians(eager, started, calls=1000)
        cells(name, peer, own, verdict(own / peer, TARGET))


if __name__ == "__main__":
    main()
