"""gk beside Numba and NumPy on each CPU OpenCL driver: `python cpu.py [JOB]...`.

Every result is checked before it is timed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gk
import numba
import numpy as np
import pyopencl as cl
from timing import Timed, cells, heading, medians, verdict

N = 2**24
KERNELS = gk.load(Path(__file__).with_name("kernels.gk"))
PARAMS = KERNELS.Params(alpha=1.0, dt=0.2, dx=1.0)
C = np.float32(0.2)

BY_HAND = """
__kernel void axpy(float a, __global const float* x, __global float* y, int n) {
    for (int i = 0; i < n; i++) y[i] += a * x[i];
}
"""

# Numba's TBB layer and Intel's OpenCL runtime hang if they share a process.
numba.config.THREADING_LAYER = "omp"
# Only the freedom to reorder a reduction, without which Numba does not vectorise it.
parallel = numba.njit(parallel=True, fastmath={"reassoc", "nsz", "nnan"})


@parallel
def numba_axpy(a, x, y):
    for i in numba.prange(x.size):
        y[i] += a * x[i]


@parallel
def numba_sum(x):
    total = np.float32(0)
    for i in numba.prange(x.size):
        total += x[i]
    return total


@parallel
def numba_heat(u, v, c):
    n, m = u.shape
    changes = np.zeros(n, np.int32)
    for i in numba.prange(1, n - 1):
        up, row, down, out = u[i - 1], u[i], u[i + 1], v[i]
        # The bits of floats that are not negative are ordered as the floats are, and vectorise.
        change = np.int32(0)
        for j in range(m - 2):
            d = c * (up[j + 1] + down[j + 1] + row[j] + row[j + 2] - np.float32(4) * row[j + 1])
            out[j + 1] = row[j + 1] + d
            change = max(change, np.float32(abs(d)).view(np.int32))
        changes[i] = change
    return changes.view(np.float32).max()


@parallel
def numba_histogram(x, bins):
    parts, k = 16, bins.size
    copies = np.zeros((parts, k), np.int32)
    for part in numba.prange(parts):
        own = copies[part]
        for value in x[part * x.size // parts : (part + 1) * x.size // parts]:
            own[min(max(int(value * np.float32(k)), 0), k - 1)] += 1
    bins += copies.sum(axis=0).astype(np.int32)


def numpy_heat(u: Any, v: Any) -> Any:
    d = C * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    v[1:-1, 1:-1] = u[1:-1, 1:-1] + d
    return np.abs(d).max()


def throughput(device: gk.Device, wanted: list[str]) -> None:
    rng = np.random.default_rng(0)
    x, y = rng.random(N, np.float32), rng.random(N, np.float32)
    u, v, bins = x.reshape(4096, 4096), np.zeros((4096, 4096), np.float32), np.zeros(256, np.int32)
    dx, dy, du, dv, dbins = (gk.asarray(a, device=device) for a in (x, y, u, v, bins))
    k, a = KERNELS, np.float32(0.3)

    def row(name: str, mine: Callable[[], Any], peer: str, theirs: Callable[[], Any]) -> None:
        if not wanted or name in wanted:
            calls = 20 if peer == "Numba" else 2
            times = medians(Timed(mine, device.synchronize), Timed(theirs), calls=calls, rest=0.05)
            target = 1.15 if peer == "Numba" else 1 / 3
            cells(name, peer, times[1], times[0], verdict(times[0] / times[1], target))

    def chain() -> Any:
        return np.sqrt(x * x + y * y) * 0.5 + np.tanh(x)

    assert np.allclose(np.asarray(k.chain(dx, dy)), chain(), rtol=2e-6)
    assert np.isclose(float(k.distance(dx, dy)), ((x - y) ** 2).sum(dtype=np.float64), rtol=1e-6)
    assert np.isclose(float(k.total(dx)), x.sum(dtype=np.float64), rtol=1e-6)
    assert float(k.heat(du, dv, PARAMS)) == numpy_heat(u, v) and (np.asarray(dv) == v).all()
    k.histogram(dx, dbins)
    assert (np.asarray(dbins) == np.bincount((x * 256).astype(int))).all()
    k.axpy(a, dx, dy)
    assert (np.asarray(dy) == y + a * x).all()

    row("axpy", lambda: k.axpy(a, dx, dy), "Numba", lambda: numba_axpy(a, x, y))
    row("sum", lambda: k.total(dx), "Numba", lambda: numba_sum(x))
    row("heat", lambda: k.heat(du, dv, PARAMS), "Numba", lambda: numba_heat(u, v, C))
    row("histogram", lambda: k.histogram(dx, dbins), "Numba", lambda: numba_histogram(x, bins))
    row("heat", lambda: k.heat(du, dv, PARAMS), "NumPy", lambda: numpy_heat(u, v))
    row("chain", lambda: k.chain(dx, dy), "NumPy", chain)
    row("distance", lambda: k.distance(dx, dy), "NumPy", lambda: ((x - y) ** 2).sum())


def launch(device: gk.Device) -> None:
    x, y = (gk.full(64, 1, np.float32, device=device) for _ in range(2))
    same = [d for p in cl.get_platforms() for d in p.get_devices() if d.name.strip() == device.name]
    queue = cl.CommandQueue(context := cl.Context(same[:1]))
    bare = cl.Program(context, BY_HAND).build().axpy
    bare.set_scalar_arg_dtypes([np.float32, None, None, np.int32])
    ones, flags = np.ones(64, np.float32), cl.mem_flags.COPY_HOST_PTR
    bx, by = (cl.Buffer(context, flags, hostbuf=ones) for _ in range(2))
    axpy = KERNELS.axpy
    mine, peer = medians(
        Timed(lambda: axpy(1.0, x, y), device.synchronize),
        Timed(lambda: bare(queue, (1,), (1,), 1.0, bx, by, 64), queue.finish),
        calls=2000,
    )
    cl.enqueue_copy(queue, ones, by)
    assert (np.asarray(y) == ones).all()
    cells("launch", "PyOpenCL", peer, mine, verdict(mine / peer, 2))


def main(wanted: list[str]) -> None:
    for device in gk.devices():
        if device.backend == "opencl" and not device.is_gpu:
            print(f"\n{device.name}; microseconds per call\n")
            heading("Job", "Peer", "Peer's time", "gk", "gk / peer")
            throughput(device, wanted)
            if not wanted or "launch" in wanted:
                launch(device)


if __name__ == "__main__":
    main(sys.argv[1:])
