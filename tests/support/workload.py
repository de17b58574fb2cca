"""Runs every kernel of the library once or twice on small inputs, for tools that watch memory.

    oclgrind --data-races python tests/support/workload.py
    compute-sanitizer --tool racecheck python tests/support/workload.py

Arguments name the parts to run. `planted` and `stray` have deliberate faults, to show that the tool
does find faults. No size is a multiple of a tile, so the code for partial tiles runs too.
"""

import argparse
import itertools
from unittest import mock

import gk
import numpy as np
from gk import array_api as xp
from gk.stdlib import (
    compact,
    grid,
    histogram,
    lif,
    psf,
    random,
    reduce,
    scan,
    segments,
    sort,
    stats,
)
from gk.stdlib.lif import _delivery


def close(got, want):
    np.testing.assert_allclose(np.asarray(got), want, rtol=2e-4, atol=2e-4)


def numbers(device, *shape):
    x = np.random.default_rng(len(shape)).random(shape, np.float32)
    return x, gk.asarray(x, device=device)


def reductions(device):
    x, d = numbers(device, 37, 261)
    for axis in (None, 0, 1):
        close(reduce.sum(d, axis), x.sum(axis))
    close(reduce.argmax(d, 1), x.argmax(1))
    close(reduce.var(d[:, :33], 1), x[:, :33].var(1))
    close(stats.minmax(d)[1], x.max())
    close(stats.dot(d[0], d[1]), x[0] @ x[1])
    close(stats.norm(d[::2, 1:]), np.linalg.norm(x[::2, 1:]))
    ends = np.array([0, 3, 3, 200, 261])
    totals = segments.segmented_reduce("add", d[0], gk.asarray(ends, device=device))
    close(totals, [x[0, a:b].sum() for a, b in itertools.pairwise(ends)])


def scans(device):
    for shape, axis in [((8300,), 0), ((70, 19), 0), ((9, 21), 1)]:
        x, d = numbers(device, *shape)
        close(scan.scan("add", d, axis), x.cumsum(axis))
    close(scan.scan("max", d, 1, initial=0.5), np.maximum.accumulate(x.clip(0.5), 1))


def selections(device):
    x, d = numbers(device, 4500)
    keep, counts = gk.asarray(x < 0.3, device=device), np.histogram(x, 7, (0, 1))[0]
    close(compact.compact(d, keep), x[x < 0.3])
    close(compact.compact_into(d[:99], keep[:99], numbers(device, 9)[1]), sum(x[:99] < 0.3))
    close(compact.flatnonzero(keep[:99]), np.flatnonzero(x[:99] < 0.3))
    bins = histogram.histogram(d, 7, 0, 1)
    histogram.add_to_histogram(d, bins, 0, 1)
    close(bins, 2 * counts)


def sorts(device):
    x, d = numbers(device, 3, 45)
    close(sort.sort(d), np.sort(x))
    close(sort.argsort(d), np.argsort(x))
    x, d = numbers(device, 300)
    close(sort.sort(d), np.sort(x))
    keys = np.random.default_rng(0).integers(0, 256, 4500, np.uint8)
    pairs = (gk.asarray(a, device=device) for a in (keys, np.arange(len(keys), dtype=np.int32)))
    close(sort.sort_pairs(*pairs)[1], np.argsort(keys, kind="stable"))


def samples(device):
    for fill, dtype in [(random.bits, "u4"), (random.uniform, "f4"), (random.normal, "f4")]:
        assert len(np.unique(fill(gk.empty(131, dtype, device=device), 1, draw=3))) == 131
    for rank in (1, 2, 3):
        x, d = numbers(device, *[5] * rank)
        domain = gk.Domain([0] * rank, [1] * rank, x.shape)
        close(grid.sample(d, domain, domain.origin, domain.size, x.shape, "linear"), x)


def products(device):
    for n, k, m in [(5, 7, 9), (3, 70, 1), (63, 35, 61), (18, 530, 17)]:
        (a, left), (b, right) = numbers(device, n, k), numbers(device, k, m)
        close(left @ right, a @ b)


def transforms(device):
    for shape in [(3, 60), (2, 67)]:
        x, d = numbers(device, *shape)
        close(xp.fft.rfft(d), np.fft.rfft(x))


def numpy_extras(device):
    x, d = numbers(device, 261)
    for mode in ("full", "same"):
        close(gk.np.convolve(d, d[:7], mode), np.convolve(x, x[:7], mode))
    bins = gk.np.astype(d * 9, int)
    close(gk.np.bincount(bins), np.bincount((x * 9).astype(int)))
    rng = gk.np.random.default_rng(0)
    for drawn in (rng.integers(bins + 1), rng.poisson(bins * 3), rng.binomial(bins * 9, 0.4)):
        assert drawn.device == device and drawn.min() >= 0
    assert rng.gamma(bins + 0.5).min() > 0


def networks(device):
    def spikes(method, neurons):
        rng, net = np.random.default_rng(0), lif.Network(device=device)
        stimulus, cells = net.add_input(5), net.add_population(neurons, threshold=40)
        net.connect(stimulus, cells, weight=rng.integers(0, 30, (5, neurons)))
        pre, post = rng.integers(0, neurons, (2, 400))
        net.connect(cells, cells, pre=pre, post=post, weight=7, delay=2)
        with mock.patch.object(_delivery, "choose", lambda *args: method):
            return np.asarray(net.run(4, {stimulus: rng.poisson(0.6, (4, 5))}).counts[cells])

    first, *others = (spikes(method, 70) for method in _delivery.METHODS)
    assert first.any()
    # "trial" has two kernels, and the interpreter and devices pick different ones.
    with mock.patch.object(_delivery, "_is_held", lambda wiring: device.backend == "reference"):
        others.append(spikes("trial", 70))
    for counts in others:
        close(counts, first)


def images(device):
    table, images = psf.moffat(fwhm=2.0, beta=3.0, radius=3, phases=2), []
    x, y, flux = (gk.asarray(v, device=device) for v in numbers(device, 3, 40)[0] * 40)
    for method in ("atomic", "tiled"):
        renderer = psf.Renderer(37, 35, table, method=method, precision="single", device=device)
        renderer.add(x, y, flux)
        images.append(np.asarray(renderer.image()))
    assert images[0].any()
    close(*images)


def planted(device):
    """Races in a group's shared memory and then in an argument, which the checker cannot see."""
    source = """
kernel racy(x: mut f32[n, 256], shift: int):
    for r in parallel(n, threads=256):
        tile = zeros(256, f32)
        for j in parallel(256):
            tile[(j + shift) % 256] = x[r, j] + tile[j]
        for j in parallel(256):
            x[int(isnan(tile[0])), j] = tile[255 - j] + r
"""
    gk.compile(source, name="planted.gk").racy(numbers(device, 4, 256)[1], 101)
    device.synchronize()


def stray(device):
    """Reads far past the end of an array."""
    source = "kernel stray(x: f32[n], k: int) -> f32:\n    return x[k]"
    gk.compile(source, name="stray.gk", checks=False).stray(numbers(device, 4)[1], 1 << 20)
    device.synchronize()


PARTS = [reductions, scans, selections, sorts, samples, products, transforms, networks, images]
PARTS += [numpy_extras]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[part.__name__ for part in PARTS])
    parser.add_argument("--plain", action="store_true", help="not the variants for large inputs")
    parser.add_argument("--schedule", choices=["gpu", "cpu"], default="gpu")
    options = parser.parse_args()
    device = gk.device()._with_target(schedule=options.schedule, tuned_from=2**40 * options.plain)
    for name in options.parts:
        globals()[name](device)
        print(f"{name} ran on {device.name}", flush=True)
