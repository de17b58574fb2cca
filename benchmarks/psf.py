"""PSF rendering: `python psf.py cuda`, `python psf.py cpu` or `python psf.py stream`.

`cuda` times gk beside plain CUDA atomics, and `cpu` beside Numba. Both check each image first, and
end with a sweep that shows where the two methods cross. `stream` reports memory as events pass.
"""

from __future__ import annotations

import argparse
import contextlib
import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gk
import numpy as np
import workloads
from gk.stdlib import psf
from timing import Timed, cells, heading, medians, verdict
from workloads import HEIGHT, PHASES, RADIUS, WIDTH, Arrays

WEIGHTS = workloads.moffat_table()
TABLE = psf.Table(WEIGHTS)
WORKLOADS = {"psf_uniform": workloads.psf_uniform, "psf_clustered": workloads.psf_clustered}
TARGETS = {"psf_uniform": 1 / 4, "psf_clustered": 1 / 6}
COLUMNS = ("x", "y", "flux", "color", "radius")
FAILED: list[str] = []

ATOMICS = f"""
constexpr int W = {WIDTH}, H = {HEIGHT}, P = {PHASES}, R = {RADIUS}, D = 2 * R + 1;

extern "C" __global__ void atomics(
    const double* __restrict__ x, const double* __restrict__ y, const double* __restrict__ flux,
    const double* __restrict__ color, const double* __restrict__ radius,
    const float* __restrict__ table, double* image, int n) {{
    const int i = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (i >= n) return;
    const int bx = (int)floor(x[i]), by = (int)floor(y[i]);
    const double fx = x[i] - bx, fy = y[i] - by, limit = radius[i] * radius[i];
    const int px = min((int)(fx * P), P - 1), py = min((int)(fy * P), P - 1);
    const double tx = fx * P - px, ty = fy * P - py;
    const int s = min((int)ceil(radius[i]), R), side = 2 * s + 1;
    double gain[3];
    for (int c = 0; c < 3; c++) gain[c] = color[3 * i + c] * flux[i];
    for (int k = threadIdx.x % 32; k < side * side; k += 32) {{
        const int dx = k % side - s, dy = k / side - s, column = bx + dx, row = by + dy;
        const double u = dx + 0.5 - fx, v = dy + 0.5 - fy;
        if (column < 0 || column >= W || row < 0 || row >= H) continue;
        if (__dmul_rn(u, u) + __dmul_rn(v, v) > limit) continue;
        const float* t = table + ((py * (P + 1) + px) * D + dy + R) * D + dx + R;
        const double upper = (1 - tx) * t[0] + tx * t[D * D];
        const double lower = (1 - tx) * t[(P + 1) * D * D] + tx * t[(P + 2) * D * D];
        const double weight = (1 - ty) * upper + ty * lower;
        for (int c = 0; c < 3; c++) atomicAdd(image + (row * W + column) * 3 + c, gain[c] * weight);
    }}
}}
"""


class Atomics:
    """The CUDA baseline: 32 lanes for each event, adding three `f64` to each pixel."""

    def __init__(self) -> None:
        import cupy

        self.upload, self.wait = cupy.asarray, cupy.cuda.runtime.deviceSynchronize
        self.kernel = cupy.RawKernel(ATOMICS, "atomics")
        self.table, self.image = cupy.asarray(WEIGHTS), cupy.zeros((HEIGHT, WIDTH, 3))

    def add(self, events: dict[str, Any]) -> None:
        columns, n = [self.upload(events[name]) for name in COLUMNS], len(events["x"])
        self.kernel((-(-n // 8),), (256,), (*columns, self.table, self.image, np.int32(n)))

    def render(self, events: Arrays) -> np.ndarray:
        self.image.fill(0)
        self.add(events)
        return self.image.get()


def numba_renderer() -> Callable[[Arrays, np.ndarray], None]:
    """The CPU baseline: a thread takes a band of rows, which stays in its cache."""
    import numba

    # Numba's TBB layer and Intel's OpenCL runtime hang if they share a process.
    numba.config.THREADING_LAYER = "omp"
    band = 24

    @numba.njit(parallel=True)
    def bands(x, y, flux, color, radius, table, image):
        for number in numba.prange(-(-HEIGHT // band)):
            top, bottom = number * band, min(number * band + band, HEIGHT)
            for i in range(x.size):
                if not top - RADIUS <= y[i] < bottom + RADIUS:
                    continue
                bx, by = int(np.floor(x[i])), int(np.floor(y[i]))
                fx, fy, limit = x[i] - bx, y[i] - by, radius[i] ** 2
                px, py = min(int(fx * PHASES), PHASES - 1), min(int(fy * PHASES), PHASES - 1)
                tx, ty = fx * PHASES - px, fy * PHASES - py
                s = min(int(np.ceil(radius[i])), RADIUS)
                r, g, b = color[i, 0] * flux[i], color[i, 1] * flux[i], color[i, 2] * flux[i]
                for row in range(max(by - s, top), min(by + s + 1, bottom)):
                    v, j = (row - by + 0.5 - fy) ** 2, np.uint64(row - by + RADIUS)
                    t0, t1 = table[py, px, j], table[py, px + 1, j]
                    t2, t3 = table[py + 1, px, j], table[py + 1, px + 1, j]
                    line = image[row]
                    for column in range(max(bx - s, 0), min(bx + s + 1, WIDTH)):
                        if (column - bx + 0.5 - fx) ** 2 + v <= limit:
                            # Unsigned subscripts spare Numba's test for negative ones.
                            k, at = np.uint64(column - bx + RADIUS), np.uint64(column)
                            upper = (1 - tx) * t0[k] + tx * t1[k]
                            lower = (1 - tx) * t2[k] + tx * t3[k]
                            weight = (1 - ty) * upper + ty * lower
                            line[at, 0] += r * weight
                            line[at, 1] += g * weight
                            line[at, 2] += b * weight

    return lambda events, image: bands(*(events[name] for name in COLUMNS), WEIGHTS, image)


@contextlib.contextmanager
def attempt(what: str) -> Iterator[None]:
    """Reports a failure, and lets the other rows go on."""
    try:
        yield
    except Exception:
        FAILED.append(what)
        print(f"FAILED: {what}\n{traceback.format_exc(limit=-3)}", flush=True)


def on(device: gk.Device, events: Arrays) -> dict[str, gk.Array]:
    return {name: gk.asarray(column, device=device) for name, column in events.items()}


def adding(
    device: gk.Device, events: dict[str, Any], expected: np.ndarray | None, method: str = "auto"
) -> Timed:
    """Adds the events to a new renderer, checks its image, and gives the work of adding again."""
    renderer = psf.Renderer(WIDTH, HEIGHT, TABLE, method=method, device=device)
    renderer.add(**events)
    if expected is not None:
        error = np.asarray(renderer.image())
        error -= expected
        error /= 1e-10
        assert (np.abs(error, out=error) <= expected).all(), f"the image is wrong on {device}"
    return Timed(lambda: renderer.add(**events), device.synchronize)


def profile(title: str, timed: Timed) -> None:
    with gk.profile() as kernels:
        timed.work()
    print(f"\n{title}\n{kernels}", flush=True)


def sweep(device: gk.Device, counts: list[int]) -> None:
    print(f"\nBoth methods on {device}, with events on the device\n")
    heading("Workload", "Events", "Atomic", "Tiled")
    for name, make in WORKLOADS.items():
        with attempt(f"the sweep of {name}"):
            atomic, tiled = (
                psf.Renderer(WIDTH, HEIGHT, TABLE, method=method, device=device)
                for method in ("atomic", "tiled")
            )
            for count in counts:
                events = on(device, make(count))
                both = (
                    Timed(partial(r.add, **events), device.synchronize) for r in (atomic, tiled)
                )
                cells(name, count, *medians(*both, calls=1, rounds=5))


def gpu(count: int, cuda: gk.Device, opencl: str, baseline: Atomics) -> None:
    print(f"{cuda.name}; {count:,} events; microseconds per call\n")
    heading("Job", "Device", "Atomics", "gk", "gk / atomics", "OpenCL / CUDA")
    profiles = {}
    for name, make in WORKLOADS.items():
        events = make(count)
        with attempt(f"the baseline of {name}"):
            expected = baseline.render(events)
            for source, target in (("on the device", TARGETS[name]), ("from NumPy", 1 / 1.5)):
                job, resident = f"{name}, {source}", source == "on the device"
                theirs = {k: baseline.upload(v) if resident else v for k, v in events.items()}
                peer = Timed(partial(baseline.add, theirs), baseline.wait)
                with attempt(job):
                    devices = cuda, gk.device(opencl)
                    ours = [
                        adding(d, on(d, events) if resident else events, expected) for d in devices
                    ]
                    atomics, *times = medians(peer, *ours, calls=1, rounds=9)
                    gaps = "", verdict(times[1] / times[0], 1.15)
                    for device, timed, taken, gap in zip(devices, ours, times, gaps, strict=True):
                        cells(job, device, atomics, taken, verdict(taken / atomics, target), gap)
                        if resident:
                            profiles[f"{name} on {device}"] = timed
    for title, timed in profiles.items():
        with attempt(f"the profile of {title}"):
            profile(title, timed)
    sweep(cuda, [n for n in (2**k for k in (8, 12, 13, 14, 15, 16, 18)) if n <= count])


def cpu(count: int, devices: list[gk.Device]) -> None:
    by_numba = numba_renderer()
    print(f"{count:,} events from NumPy; microseconds per call\n")
    heading("Job", "Device", "Numba", "gk", "gk / Numba")
    for name, make in WORKLOADS.items():
        events, image = make(count), np.zeros((HEIGHT, WIDTH, 3))
        by_numba(events, image)
        peer = Timed(partial(by_numba, events, image.copy()))
        for device in devices:
            with attempt(f"{name}, {device}"):
                theirs, ours = medians(peer, adding(device, events, image), calls=1)
                cells(name, f"{device} ({device.name})", theirs, ours, verdict(ours / theirs, 1.15))
    sweep(devices[0], [16, 64, 256, 1024])


def stream(count: int, device: gk.Device) -> None:
    """Each chunk is passed again and again with new positions, so the figures are gk's own."""
    print(f"{device.name}; memory in MiB\n")
    heading("Job", "Events so far", "Seconds in add", "Host, peak", "Device, used and pooled")
    for job, total in (("uniform", count), ("one pixel", count // 10)):
        with attempt(job):
            rng, chunk = np.random.default_rng(1), total // 25
            events = workloads.psf_uniform(chunk)
            renderer = psf.Renderer(WIDTH, HEIGHT, TABLE, method="tiled", device=device)
            seconds = 0.0
            for number in range(1, 26):
                for name, length in (("x", WIDTH), ("y", HEIGHT)):
                    place = rng.random(out=events[name])
                    place[...] = place * length if job == "uniform" else place + length // 2
                start = time.perf_counter()
                renderer.add(**events)
                device.synchronize()
                seconds += time.perf_counter() - start
                if number in (1, 5, 10, 15, 20, 25):
                    held, host = (
                        device.memory_info(),
                        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
                    )
                    host *= 1 if sys.platform == "darwin" else 1024
                    done = f"{renderer.stats.events:,}"
                    cells(job, done, f"{seconds:.2f}", host >> 20, held.used + held.pooled >> 20)
            # The weights sum to nearly 1, and the edges and radii cut off less than a hundredth.
            sent = 25 * events["flux"] @ events["color"]
            kept = np.asarray(renderer.image()).sum(axis=(0, 1)) / sent
            assert (abs(kept - 1) < 0.01).all(), f"the image holds {kept} of the flux"
            print(renderer.stats, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["cuda", "cpu", "stream"])
    parser.add_argument("--events", type=int, help="2**22, 2**16 and 10**8 by default")
    parser.add_argument("--device", help="for cpu and stream")
    args = parser.parse_args()
    if args.mode == "cuda":
        gpu(args.events or 2**22, gk.device("cuda"), "opencl:gpu", Atomics())
    elif args.mode == "stream":
        stream(args.events or 10**8, gk.device(args.device))
    elif args.device:
        cpu(args.events or 2**16, [gk.device(args.device)])
    else:
        drivers = [d for d in gk.devices() if d.backend == "opencl" and not d.is_gpu]
        cpu(args.events or 2**16, drivers)
    if FAILED:
        sys.exit(f"Failed: {'; '.join(FAILED)}")


if __name__ == "__main__":
    main()
