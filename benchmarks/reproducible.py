"""What `math="reproducible"` costs beside the default mode: `python reproducible.py [DEVICE]...`.

Arrays hold 2^28 elements on a GPU and 2^22 on a CPU. Every result is checked before it is timed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import gk
import numpy as np
from timing import Timed, cells, heading, medians, verdict

SOURCE = """
from std.random import bits, uniform

kernel fill[T](x: mut T[n], keys: mut i32[n], bins: u32, crowded: bool, seed: u64):
    for i in parallel(n):
        x[i] = 4 * uniform(seed, 0, u64(i), T) - 1
        keys[i] = 0 if crowded and i % 16 == 0 else i32(bits(seed, 1, u64(i)) % bins)

kernel chain(a: f32[n], b: f32[n]) -> f32[n]:
    return sqrt(a * a + b * b) * 0.5 + tanh(a)

kernel scatter[T](x: T[n], keys: i32[n], bins: int) -> T[k]:
    out = zeros(bins, T)
    for i in parallel(n):
        out[keys[i]] += x[i]
    return out
"""
MODES = [gk.compile(SOURCE, math=math) for math in ("ieee", "reproducible")]
SAMPLE = 2**20  # elements that are checked


def compare(job: str, device: Any, run: Callable[[Any], object], target: float = 0) -> None:
    timed = (Timed(lambda m=m: run(m), device.synchronize) for m in MODES)
    usual, strict = medians(*timed, calls=20 if target else 2, rounds=5 if target else 3)
    ratio = verdict(strict / usual, target) if target and device.is_gpu else f"{strict / usual:.2f}"
    cells(job, usual, strict, ratio)


def data(device: Any, n: int, dtype: Any, bins: int = 1, crowded: bool = False, seed: int = 0):
    x, keys = gk.empty(n, dtype, device=device), gk.empty(n, np.int32, device=device)
    MODES[0].fill(x, keys, bins, crowded, seed)
    return x, keys


def chain(device: Any, n: int) -> None:
    a, b = (data(device, n, np.float32, seed=seed)[0] for seed in (0, 1))
    x, y = (np.asarray(array[:SAMPLE]).astype(np.float64) for array in (a, b))
    for module in MODES:
        found = np.asarray(module.chain(a, b)[:SAMPLE])
        np.testing.assert_allclose(found, np.hypot(x, y) * 0.5 + np.tanh(x), atol=1e-6)
    compare("`sqrt(a*a + b*b) * 0.5 + tanh(a)`", device, lambda m: m.chain(a, b), 1.15)


def scatter(device: Any, n: int, dtype: Any, bins: int, crowded: bool) -> None:
    x, keys = data(device, n, dtype, bins, crowded)
    some = x[:SAMPLE], keys[:SAMPLE]
    expected = np.bincount(np.asarray(some[1]), np.asarray(some[0]), bins)
    for module in MODES:
        found = np.asarray(module.scatter(*some, bins))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    job = f"{np.dtype(dtype)} into {bins:,}{', 1 in 16 into the first' * crowded}"
    compare(job, device, lambda m: m.scatter(x, keys, bins))


def main() -> None:
    for device in [gk.device(spec) for spec in sys.argv[1:]] or [gk.device()]:
        n = 2**28 if device.is_gpu else 2**22
        print(f"\n{device.backend}: {device.name}, microseconds\n")
        heading("Job", "Default", "Reproducible", "Ratio")
        chain(device, n)
        for dtype in (np.float32, np.float64):
            for bins, crowded in ((4, False), (256, False), (n // 16, False), (n // 16, True)):
                scatter(device, n, dtype, bins, crowded)


if __name__ == "__main__":
    main()
