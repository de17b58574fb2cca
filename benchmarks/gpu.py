"""gk beside its peers on one NVIDIA GPU, through CUDA and OpenCL: `python gpu.py [JOB]...`.

Every result is checked before it is timed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cupy
import gk
import numpy as np
import torch
from timing import Timed, cells, heading, medians, verdict

N = 2**28
SQUARE = (16384, 16384)
KERNELS = gk.load(Path(__file__).with_name("kernels.gk"))
PARAMS = KERNELS.Params(alpha=1.0, dt=0.2, dx=1.0)


@dataclass
class Job:
    """`run(*arrays)` gives what `expected` should equal. The best of `peers` sets the pace."""

    name: str
    inputs: list[torch.Tensor]
    run: Callable[..., Any]
    expected: Callable[[], torch.Tensor]
    peers: dict[str, Callable[[], object]]
    target: float
    tolerance: dict[str, float] = field(default_factory=lambda: {"rtol": 0, "atol": 0})


def giving(position: int, kernel: Callable[..., Any], *rest: Any) -> Callable[..., Any]:
    """Calls a kernel, and gives the argument that it writes."""

    def run(*arrays: Any) -> Any:
        kernel(*arrays, *rest)
        return arrays[position]

    return run


def heat(u: torch.Tensor) -> torch.Tensor:
    v, inner = u.clone(), u[1:-1, 1:-1]
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    v[1:-1, 1:-1] = inner + 0.2 * (around - 4 * inner)
    return v


def stencil7(u: torch.Tensor) -> torch.Tensor:
    v, mid = u.clone(), slice(1, -1)
    inner = u[mid, mid, mid]
    around = u[:-2, mid, mid] + u[2:, mid, mid] + u[mid, :-2, mid] + u[mid, 2:, mid]
    v[mid, mid, mid] = inner + 0.1 * (around + u[mid, mid, :-2] + u[mid, mid, 2:] - 6 * inner)
    return v


def jobs() -> Iterator[Job]:
    torch.manual_seed(0)
    x, y = torch.rand(N, device="cuda"), torch.rand(N, device="cuda")
    out = torch.empty_like(x)
    grid, box, rows = x.view(SQUARE), x.view(1024, 512, 512), x.view(65536, 4096)
    on_cupy = cupy.from_dlpack(x)
    copy = {"copy": lambda: out.copy_(x)}
    cub = {"CUB sum": on_cupy.sum}
    close = {"rtol": 2e-6, "atol": 0.0}

    def compiled(function: Callable[..., Any], *args: Any) -> dict[str, Callable[[], object]]:
        fused = torch.compile(function)
        return {"torch.compile": lambda: fused(*args)}

    def chain(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.sqrt(a * a + b * b) * 0.5 + torch.tanh(a)

    def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return ((a - b) ** 2).sum()

    k = KERNELS
    axpy = giving(1, lambda a, b: k.axpy(0.3, a, b))
    add = {"PyTorch add_": lambda: out.add_(x, alpha=0.3)}
    yield Job("axpy", [x, y], axpy, lambda: y + 0.3 * x, add, 1.05)
    yield Job("sum", [x], k.total, lambda: x.double().sum(), cub, 1.03, {"rtol": 1e-6, "atol": 0})
    for name, kernel in (("heat", k.heat), ("heat_arrays", k.heat_arrays)):
        yield Job(name, [grid, grid], giving(1, kernel, PARAMS), lambda: heat(grid), copy, 1.15)
    yield Job("stencil7", [box, box], giving(1, k.stencil7, 0.1), lambda: stencil7(box), copy, 1.4)
    peer = compiled(lambda t: torch.softmax(t, 1), rows)
    yield Job(
        "softmax", [rows, rows], giving(1, k.softmax), lambda: rows.softmax(1), peer, 1.05, close
    )
    peer = compiled(lambda t: t.T.contiguous(), grid)
    yield Job("transpose", [grid, grid], giving(1, k.transpose), lambda: grid.T, peer, 1.1)
    bins = torch.zeros(256, dtype=torch.int32, device="cuda")
    counts = lambda: torch.bincount((x * 256).long(), minlength=256)  # noqa: E731
    yield Job("histogram", [x, bins], giving(1, k.histogram), counts, cub, 1.3)
    yield Job("chain", [x, y], k.chain, lambda: chain(x, y), compiled(chain, x, y), 1.05, close)
    peer = compiled(distance, x, y)
    yield Job("distance", [x, y], k.distance, lambda: distance(x.double(), y), peer, 1.05, close)
    yield Job("argmax", [x], k.largest_at, x.argmax, {"CuPy": on_cupy.argmax}, 1.1)
    for axis, kernel in enumerate((k.column_sums, k.row_sums)):
        peers: dict[str, Callable[[], object]] = {
            "PyTorch": lambda axis=axis: grid.sum(axis),
            "CuPy": lambda axis=axis: on_cupy.reshape(SQUARE).sum(axis),
        }
        exact = lambda axis=axis: grid.double().sum(axis)  # noqa: E731
        yield Job(f"sum_axis{axis}", [grid], kernel, exact, peers, 1.1, close)
    peers = {"PyTorch": lambda: x.cumsum(0)}
    yield Job("cumsum", [x], k.running_sum, lambda: x.double().cumsum(0), peers, 1.0, close)
    keys = x[: 2**26]
    peers = {"CuPy": lambda: cupy.sort(on_cupy[: 2**26])}
    yield Job("sort", [keys], gk.stdlib.sort.sort, lambda: keys.sort().values, peers, 1.25)


def prepared(job: Job, device: gk.Device) -> Timed:
    """Checks the job's result on a device."""
    if device.backend == "cuda":
        arrays = [gk.from_dlpack(tensor.clone()) for tensor in job.inputs]
        torch.cuda.synchronize()
        arrays = [gk.asarray(array, copy=True) for array in arrays]
        got = torch.from_dlpack(job.run(*arrays))
    else:
        arrays = [gk.asarray(tensor.cpu().numpy(), device=device) for tensor in job.inputs]
        got = torch.from_numpy(np.asarray(job.run(*arrays))).cuda()
    expected = job.expected()
    assert got.shape == expected.shape, f"{job.name} has the wrong shape on {device}"
    assert torch.allclose(got.to(expected.dtype), expected, **job.tolerance), (
        f"{job.name} is wrong on {device}"
    )
    return Timed(lambda: job.run(*arrays), device.synchronize)


def main(wanted: list[str]) -> None:
    devices = [gk.device("cuda"), gk.device("opencl:gpu")]
    print(f"{devices[0].name}; microseconds per call\n")
    heading("Job", "Peer", "Peer's time", "gk, CUDA", "CUDA / peer", "gk, OpenCL", "OpenCL / CUDA")
    for job in jobs():
        if wanted and job.name not in wanted:
            continue
        peers = [Timed(work, torch.cuda.synchronize) for work in job.peers.values()]
        cuda, opencl, *others = medians(*(prepared(job, device) for device in devices), *peers)
        best, peer = min(zip(others, job.peers, strict=True))
        ratios = verdict(cuda / best, job.target), verdict(opencl / cuda, 1.15)
        cells(job.name, peer, best, cuda, ratios[0], opencl, ratios[1])


if __name__ == "__main__":
    main(sys.argv[1:])
