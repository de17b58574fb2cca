"""Expressions written in Python beside their peers: `python array_api.py gpu|cpu [JOB]...`.

Every result is checked before it is timed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gk
import gk.array_api as gp
import numpy as np
from timing import Timed, cells, heading, medians, verdict

KERNELS = gk.load(Path(__file__).with_name("kernels.gk"))
PARAMS = KERNELS.Params(alpha=1.0, dt=0.2, dx=1.0)


def chain(xp: Any, a: Any, b: Any) -> Any:
    return xp.sqrt(a * a + b * b) * 0.5 + xp.tanh(a)


def distance(xp: Any, a: Any, b: Any) -> Any:
    return xp.sum((a - b) ** 2)


def heat(xp: Any, u: Any, v: Any) -> Any:
    d = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    v[1:-1, 1:-1] = u[1:-1, 1:-1] + d
    return xp.max(xp.abs(d))


def ten(xp: Any, a: Any, b: Any) -> Any:
    return xp.sqrt(a * a + b * b) * 0.5 + xp.tanh(a) - b * 2.0 + 1.0


Job = Callable[[Any, Any, Any], Any]
IN_GK = {
    chain: KERNELS.chain,
    distance: KERNELS.distance,
    heat: lambda u, v: KERNELS.heat_arrays(u, v, PARAMS),
}


def shaped(job: Job, arrays: list[Any]) -> list[Any]:
    side = int(arrays[0].shape[0] ** 0.5)
    return [x.reshape(side, side) for x in arrays] if job is heat else arrays


def lazily(job: Job, arrays: list[gk.Array]) -> Timed:
    return Timed(lambda: gk.eval(job(gp, *arrays)), arrays[0].device.synchronize)


def as_kernel(job: Job, arrays: list[gk.Array]) -> Timed:
    return Timed(lambda: IN_GK[job](*arrays), arrays[0].device.synchronize)


def check(job: Job, xp: Any, theirs: list[Any], mine: list[gk.Array]) -> None:
    got, want = job(gp, *mine), job(xp, *theirs)
    for a, b in ((got, want), (mine[1], theirs[1])):
        assert xp.allclose(xp.asarray(np.asarray(a)), b, rtol=1e-5, atol=0), job.__name__


def on_gpu(jobs: list[Job]) -> None:
    import cupy
    import torch

    device, wait = gk.device("cuda"), torch.cuda.synchronize
    random = cupy.random.default_rng(0)
    pair = [random.random(2**28, np.float32) for _ in range(2)]
    print(f"{device.name}; microseconds per call\n")
    heading("Job", "CuPy", "Peer", "Peer's time", "gk kernel", "gk.array_api", "array_api / peer")
    for job in jobs:
        theirs = [x[:1000] for x in pair] if job is ten else shaped(job, pair)
        mine = [gk.asarray(x, copy=True) for x in theirs]
        check(job, cupy, theirs, mine)
        eager = Timed(lambda job=job, theirs=theirs: job(cupy, *theirs), wait)
        if job is ten:
            plain, lazy = medians(eager, lazily(job, mine), calls=1000)
            cells(job.__name__, plain, "CuPy", plain, "", lazy, verdict(lazy / plain, 1.0))
            continue
        a, b = map(torch.from_dlpack, theirs)
        if job is heat:
            name, target, peer = "copy", 1.15, Timed(lambda a=a, b=b: b.copy_(a), wait)
        else:
            fused = torch.compile(job)
            name, target = "torch.compile", 1.05
            peer = Timed(lambda a=a, b=b, fused=fused: fused(torch, a, b), wait)
        (plain,) = medians(eager, calls=3, rounds=3)
        best, kernel, lazy = medians(peer, as_kernel(job, mine), lazily(job, mine))
        cells(job.__name__, plain, name, best, kernel, lazy, verdict(lazy / best, target))


def on_cpu(jobs: list[Job]) -> None:
    pair = list(np.random.default_rng(0).random((2, 2**24), np.float32))
    print("Microseconds per call\n")
    heading("Job", "Device", "NumPy", "gk kernel", "gk.array_api", "array_api / NumPy")
    for device in (d for d in gk.devices() if d.backend == "opencl" and not d.is_gpu):
        for job in (job for job in jobs if job is not ten):
            theirs = shaped(job, pair)
            mine = [gk.asarray(x, device=device) for x in theirs]
            check(job, np, theirs, mine)
            eager = Timed(lambda job=job, theirs=theirs: job(np, *theirs))
            contenders = eager, as_kernel(job, mine), lazily(job, mine)
            plain, kernel, lazy = medians(*contenders, calls=3, rounds=5)
            cells(job.__name__, device.name, plain, kernel, lazy, verdict(lazy / plain, 1 / 3))


if __name__ == "__main__":
    where, *names = sys.argv[1:] or ["gpu"]
    every: list[Job] = [chain, distance, heat, ten]
    {"gpu": on_gpu, "cpu": on_cpu}[where]([j for j in every if not names or j.__name__ in names])
