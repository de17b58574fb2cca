"""The inputs and peers of batch3.gk."""

from __future__ import annotations

import numpy as np
from cases import Array, Bench, Case, Suite, in_turn, kernels, plain

NAME = "batch3"
SUITE = Suite(NAME, mean=1.1, worst=2)
job = SUITE.job


@job()
def rotate(b: Bench) -> Case:
    shape = b.size(6000, 2), b.size(8000, 2), 3
    args = b.uniform(shape), b.zeros(shape), 0.3
    peer = plain(NAME, "rotate", shape[:2], *args, *shape)
    # A coordinate in the thousands is good to a thousandth of a pixel.
    return Case(kernels(NAME).rotate, args, (1,), peer, tolerance=5e-3, outliers=1e-5)


@job()
def count_triangles(b: Bench) -> Case:
    """Each node is joined to about a fifth of the 64 that follow it."""
    n = b.size(2**21)
    later = b.xp.arange(n, dtype=np.int32)[:, None] + b.xp.arange(1, 65, dtype=np.int32)
    joined = (b.uniform((n, 64)) < 0.2) & (later < n)
    args = b.starts(joined.sum(axis=1)), later[joined], b.zeros(n, "i4")
    peer = plain(NAME, "count_triangles", n, *args, n)
    return Case(kernels(NAME).count_triangles, args, (2,), peer)


@job()
def bond_yield(b: Bench) -> Case:
    n = b.size(2**21)
    bonds = b.uniform(n, 0.85, 1.1, "f8"), b.uniform(n, 0.01, 0.04, "f8"), b.integers(n, 4, 61)
    args = *bonds, b.zeros(n, "f8")
    peer = plain(NAME, "bond_yield", n, *args, n)
    return Case(kernels(NAME).bond_yield, args, (3,), peer, tolerance=1e-9)


@job()
def ising(b: Bench) -> Case:
    n = 2 * b.size(6000, 2)
    args = (2 * b.integers((n, n), 0, 2) - 1).astype(np.int8), b.uniform((n, n)), 0.44
    peer = in_turn(*(plain(NAME, "ising", (n, n // 2), *args, colour, n) for colour in (0, 1)))
    return Case(kernels(NAME).ising, args, (0,), peer, outliers=1e-5)


@job()
def pair_distances(b: Bench) -> Case:
    n, bins = b.size(20000, 2), 500
    counts = b.zeros(bins, "i4")
    args = b.uniform((n, 3)), counts, 0.25
    peer = in_turn(lambda: counts.fill(0), plain(NAME, "pair_distances", (n, n), *args, n, bins))

    def reference() -> Array:
        """As floats, since a rounding can move a pair into the next bin."""
        peer()
        return counts.astype(np.float32)

    return Case(kernels(NAME).pair_distances, args, (1,), peer, reference, 1e-3, outliers=0.01)


@job("plain CUDA and CuPy's max")
def viterbi(b: Bench) -> Case:
    n, length, states, symbols = b.size(2**15), 50, 32, 20
    model = b.uniform((states, states), -5, 0), b.uniform((states, symbols), -5, 0)
    args = b.integers((n, length), 0, symbols, "u1"), *model
    scores = [b.zeros((n, states)), *[b.zeros((n, states)), b.zeros((n, states))] * length]
    sizes = n, length, states, symbols
    forward = in_turn(
        *(
            plain(NAME, "viterbi", (n, states), *args, scores[t], scores[t + 1], t, *sizes)
            for t in range(length)
        )
    )

    def peer() -> Array:
        forward()
        return scores[length].max(axis=1)

    return Case(kernels(NAME).viterbi, args, (), peer)


@job()
def conv_layer(b: Bench) -> Case:
    n, c, f, side = 16, 32, 64, b.size(64, 2)
    layer = b.uniform((f, c, 3, 3), -1, 1), b.uniform(f, -1, 1)
    args = b.uniform((n, c, side, side)), *layer, b.zeros((n, f, side, side))
    peer = plain(NAME, "conv_layer", (n * f, side, side), *args, c, f, side, side, 3)
    return Case(kernels(NAME).conv_layer, args, (3,), peer)


@job("CuPy and cuBLAS")
def correlation(b: Bench) -> Case:
    n, m = b.size(20000, 3), b.size(1200, 3)
    x = b.uniform((n, m))

    def peer() -> Array:
        z = (x - x.mean(axis=0)) / x.std(axis=0)
        return z.T @ z / n

    return Case(kernels(NAME).correlation, (x,), (), peer, tolerance=1e-3)


@job()
def beamform(b: Bench) -> Case:
    sensors, samples, h, w = 128, 4096, b.size(2048, 2), b.size(2048, 2)
    position = b.xp.asarray(np.linspace(0, 1500, sensors, dtype=np.float32))
    args = b.uniform((sensors, samples), -1, 1), position, b.zeros((h, w)), 1500 / w
    peer = plain(NAME, "beamform", (h, w), *args, sensors, samples, h, w)
    return Case(kernels(NAME).beamform, args, (2,), peer, tolerance=5e-3)


@job()
def maxwell(b: Bench) -> Case:
    shape, steps = (b.size(4000, 2), b.size(5000, 2)), 10
    fields = [b.uniform(shape, -1, 1) for _ in range(3)]
    step = [plain(NAME, name, shape, *fields, *shape) for name in ("electric", "magnetic")]
    return Case(kernels(NAME).maxwell, (*fields, steps), (0, 1, 2), in_turn(*step * steps))
