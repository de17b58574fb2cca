"""What a launch, a replayed launch and a new kernel cost on an NVIDIA GPU, in CUDA and OpenCL."""

from __future__ import annotations

import importlib.util
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import gk
import numpy as np
import torch
from timing import Timed, cells, heading, medians, verdict

N = 1024

BY_HAND = """
extern "C" __global__ void axpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
IN_GK = """
kernel axpy(a: f32, x: f32[n], y: mut f32[n]):
    for i in parallel(n):
        y[i] += a * x[i] + {salt}
"""
IN_TRITON = """
import triton
import triton.language as tl

@triton.jit
def axpy(a, x, y, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(y + i, i < n) + (a * tl.load(x + i, i < n) + {salt})
    tl.store(y + i, value, i < n)
"""


def row(job: str, peer: str, theirs: float, cuda: float, opencl: float, target: float) -> None:
    cells(job, peer, theirs, cuda, verdict(cuda / theirs, target), opencl, f"{opencl / cuda:.2f}")


def launches(devices: Sequence[gk.Device]) -> None:
    axpy = gk.load(Path(__file__).with_name("kernels.gk")).axpy
    raw = cupy.RawKernel(BY_HAND, "axpy")
    args = np.float32(1), cupy.ones(N, np.float32), cupy.ones(N, np.float32), np.int32(N)
    calls, recorded = 2000, 1000
    sums, called, replayed = [], [], []
    for device in devices:
        x, y = (gk.full(N, 1, np.float32, device=device) for _ in range(2))
        with gk.record(device) as graph:
            for _ in range(recorded):
                axpy(1.0, x, y)
        sums.append(y)
        called.append(Timed(lambda x=x, y=y: axpy(1.0, x, y), device.synchronize))
        replayed.append(Timed(graph.replay, device.synchronize))
    by_hand = Timed(lambda: raw((N // 256,), (256,), args), cupy.cuda.Device().synchronize)

    peer, cuda, opencl = medians(by_hand, *called, calls=calls)
    assert all(np.array_equal(np.asarray(y), args[2].get()) for y in sums)
    row("one checked launch", "RawKernel", peer, cuda, opencl, 1.15)
    cuda, opencl = medians(*replayed, calls=calls // recorded)
    assert all(np.array_equal(np.asarray(y), 2 * args[2].get() - 1) for y in sums)
    row("one replayed launch", "RawKernel", peer, cuda / recorded, opencl / recorded, 0.25)


def triton_file(path: Path, salt: int) -> Callable[[], Any]:
    """Writes Triton's kernel, which must be in a file. Gives a function that imports the kernel."""
    path.write_text(IN_TRITON.format(salt=salt))
    spec = importlib.util.spec_from_file_location(path.stem, path)

    def load() -> Any:
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.axpy

    return load


def foreign_launches(folder: Path) -> None:
    """On other libraries' arrays, which only CUDA can share."""
    axpy = gk.load(Path(__file__).with_name("kernels.gk")).axpy
    raw = cupy.RawKernel(BY_HAND, "axpy")
    triton = triton_file(folder / "launched.py", 0)()
    args = np.float32(1), cupy.ones(N, np.float32), cupy.ones(N, np.float32), np.int32(N)
    cupy_x, cupy_y = (cupy.ones(N, np.float32) for _ in range(2))
    x, y, triton_y, wrapped = (torch.ones(N, device="cuda") for _ in range(4))
    wrapped_x, wrapped_y = gk.asarray(x), gk.asarray(wrapped)
    contenders = [
        lambda: raw((N // 256,), (256,), args),
        lambda: triton[(1,)](1.0, x, triton_y, N),
        lambda: axpy(1.0, x, y),
        lambda: axpy(1.0, cupy_x, cupy_y),
        lambda: axpy(1.0, wrapped_x, wrapped_y),
    ]
    times = medians(*(Timed(work, torch.cuda.synchronize) for work in contenders), calls=2000)
    assert all(each.tolist() == args[2].tolist() for each in (triton_y, y, cupy_y, wrapped))
    by_hand, in_triton, on_tensors, on_cupy, on_wrapped = times
    for job, peer, theirs, ours, target in [
        ("on PyTorch tensors", "Triton", in_triton, on_tensors, 1.0),
        ("on CuPy arrays", "RawKernel", by_hand, on_cupy, 2.5),
        ("on tensors wrapped once", "RawKernel", by_hand, on_wrapped, 1.5),
    ]:
        cells(f"one launch {job}", peer, theirs, ours, verdict(ours / theirs, target), "", "")


def first_calls(devices: Sequence[gk.Device], folder: Path, *, cold: bool) -> None:
    """Each kernel has a new constant in it, so that no cache has seen it.

    Unless its cache is `cold`, Triton reuses the launcher that it built for the same signature.
    """
    size = 2**20
    tensor = torch.ones(size, device="cuda")

    def in_gk(device: gk.Device, salt: int) -> float:
        x, y = (gk.full(size, value, np.float32, device=device) for value in (1, 0))
        device.synchronize()
        start = time.perf_counter()
        gk.compile(IN_GK.format(salt=salt)).axpy(2.0, x, y)
        device.synchronize()
        taken = time.perf_counter() - start
        assert (np.asarray(y) == salt + 2).all()
        return taken

    def in_triton(salt: int) -> float:
        if cold:
            os.environ["TRITON_CACHE_DIR"] = str(folder / str(salt))
        y = torch.zeros(size, device="cuda")
        load = triton_file(folder / f"kernel{salt}.py", salt)
        start = time.perf_counter()
        load()[(size // 1024,)](2.0, tensor, y, size)
        torch.cuda.synchronize()
        taken = time.perf_counter() - start
        assert (y == salt + 2).all()
        return taken

    # They take turns, so that all meet the same conditions.
    contenders = [in_triton, *(partial(in_gk, device) for device in devices)]
    rounds = [[call(salt) for call in contenders] for salt in random.sample(range(2**23), 16)]
    peer, cuda, opencl = (statistics.median(taken[1:]) * 1e6 for taken in zip(*rounds, strict=True))
    job = f"first call of {'a new' if cold else 'an edited'} kernel"
    row(job, "Triton", peer, cuda, opencl, 0.75)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        devices = gk.device("cuda"), gk.device("opencl:gpu")
        print(f"{devices[0].name}; microseconds\n")
        heading("Job", "Peer", "Its time", "gk, CUDA", "Ratio", "gk, OpenCL", "OpenCL / CUDA")
        launches(devices)
        foreign_launches(Path(folder))
        for cold in (True, False):
            first_calls(devices, Path(folder), cold=cold)


if __name__ == "__main__":
    main()
