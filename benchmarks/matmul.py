"""gk's matrix product beside the vendor's: `python matmul.py [--sweep] [DEVICE]...`.

The peer is cuBLAS with TF32 off for a GPU, and NumPy for a CPU. Every result is checked before it
is timed. `--sweep` times other tiles than `LARGE` in stdlib/internal/matmul.py, on the first
job.
"""

from __future__ import annotations

import argparse
import math
from typing import Any

import gk
import numpy as np
from gk.stdlib.internal import matmul
from gk.stdlib.internal.matmul import Tile
from timing import Timed, cells, heading, medians

# The dtype, the shapes of `a` and `b`, and whether `a` is a transposed view.
Job = tuple[str, tuple[int, ...], tuple[int, ...], bool]
SWEEP = [
    Tile(128, 128, 16, 8, 8),
    Tile(128, 128, 8, 8, 8),
    Tile(128, 128, 16, 8, 16),
    Tile(128, 128, 16, 16, 8),
    Tile(128, 128, 8, 16, 8),
    Tile(128, 64, 16, 8, 8),
    Tile(256, 128, 8, 16, 8),
]


def jobs(n: int) -> list[Job]:
    square, half = (n, n), (n // 2, n // 2)
    return [
        ("float32", square, square, False),
        ("float32", square, square, True),
        ("float32", (n - 3, n + 1), (n + 1, n - 5), False),
        ("float32", (n // 4, n // 4), (n // 4, n // 4), False),
        ("float64", half, half, False),
        ("complex64", half, half, False),
        ("float32", (n // 16, 128, 128), (n // 16, 128, 128), False),
        ("float32", (n * 64, 4, 4), (n * 64, 4, 4), False),
        ("float32", (2 * n, 2 * n), (2 * n, 1), False),
        ("float32", (1, 2 * n), (2 * n, 2 * n), False),
        ("float32", (n * 64, 128), (128, 8), False),
        ("float32", (100, n * 64), (n * 64, 100), True),
    ]


def measure(job: Job, device: gk.Device) -> list[Any]:
    dtype, left, right, transposed = job
    peer: Any = np
    wait: Any = device.synchronize
    if device.is_gpu:
        import cupy as peer  # which leaves TF32 off unless CUPY_TF32 is set

        wait = peer.cuda.Device().synchronize
    shapes = (left[::-1] if transposed else left, right)
    x, y = (peer.random.random(shape).astype(dtype) for shape in shapes)
    a, b = (gk.asarray(z.get() if device.is_gpu else z, device=device) for z in (x, y))
    x, a = (x.T, a.T) if transposed else (x, a)
    got = peer.asarray(np.asarray(matmul.matmul(a, b)))
    assert peer.allclose(got, x @ y, rtol=1e-4, atol=0), f"{job} is wrong"
    ours, theirs = medians(
        Timed(lambda: matmul.matmul(a, b), device.synchronize),
        Timed(lambda: x @ y, wait),
        calls=5,
        rounds=3,
        rest=0 if device.is_gpu else 0.2,
    )
    operations = (8 if x.dtype.kind == "c" else 2) * math.prod(left) * right[-1]
    return [ours, theirs, operations / ours / 1e3, f"{theirs / ours:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=[None])
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    for device in map(gk.device, options.devices):
        heading(str(device), "gk, us", "peer, us", "gk, GFLOP/s", "share of the peer's speed")
        todo = jobs(4096 if device.is_gpu else 1024)
        if options.sweep:
            for tile in SWEEP:
                matmul.LARGE[4] = tile
                matmul._call.cache_clear()
                matmul._call_for_matrices.cache_clear()
                cells(tuple(tile), *measure(todo[0], device))
            continue
        for job in todo:
            cells(f"{job[0]} {job[1]}{'.T' * job[3]} @ {job[2]}", *measure(job, device))


if __name__ == "__main__":
    main()
