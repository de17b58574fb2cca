"""The inputs and peers of batch1.gk."""

from __future__ import annotations

import numpy as np
from cases import Array, Bench, Case, Suite, in_turn, kernels, plain

NAME = "batch1"
SUITE = Suite(NAME, mean=1.1, worst=2)
job = SUITE.job


@job()
def black_scholes(b: Bench) -> Case:
    n = b.size(2**26)
    options = b.uniform(n, 5, 30), b.uniform(n, 1, 100), b.uniform(n, 0.25, 10)
    args = *options, b.zeros(n), b.zeros(n), 0.02, 0.3
    peer = plain(NAME, "black_scholes", n, *args, n)
    return Case(kernels(NAME).black_scholes, args, (3, 4), peer)


@job()
def sobel(b: Bench) -> Case:
    shape = b.size(12000, 2), b.size(16000, 2)
    args = b.integers(shape, 0, 256, "u1"), b.zeros(shape, "u1")
    return Case(kernels(NAME).sobel, args, (1,), plain(NAME, "sobel", shape, *args, *shape))


@job()
def pagerank(b: Bench) -> Case:
    n = b.size(2**22)
    source, new = b.xp.arange(16 * n, dtype=np.int32) // 16, b.zeros(n)
    degree = b.zeros(n, "i4") + 16
    args = source, b.integers(16 * n, 0, n), degree, b.uniform(n, 0, 2 / n), new
    peer = in_turn(lambda: new.fill(0.15 / n), plain(NAME, "pagerank", 16 * n, *args, 16 * n))
    return Case(kernels(NAME).pagerank, args, (4,), peer)


@job()
def lennard_jones(b: Bench) -> Case:
    """A shaken cubic lattice, with the 80 nearest sites as neighbours."""
    side, spacing = b.size(100, 3), 1.1
    n = side**3
    at = b.xp.arange(n, dtype=np.int32)
    site = b.xp.stack([at // side**2, at // side % side, at % side], axis=1)
    steps = np.indices((5, 5, 5), np.int32).reshape(3, -1).T - 2
    steps = b.xp.asarray(steps[np.isin((steps**2).sum(axis=1), range(1, 7))])
    i, j, k = ((site[:, None, axis] + steps[:, axis]) % side for axis in range(3))
    neighbours = b.xp.ascontiguousarray((i * side + j) * side + k)
    x = (site.astype(np.float32) + b.uniform((n, 3), -0.05, 0.05)) * spacing
    args = x, neighbours, b.zeros((n, 3)), side * spacing, 2.5
    peer = plain(NAME, "lennard_jones", n, *args, n, len(steps))
    return Case(kernels(NAME).lennard_jones, args, (2,), peer, tolerance=1e-3, outliers=1e-4)


@job()
def pathfinder(b: Bench) -> Case:
    rows, n = 64, b.size(2**21)
    wall = b.integers((rows, n), 0, 10)
    costs = [wall[0], *[b.zeros(n, "i4"), b.zeros(n, "i4")] * rows]
    descend = in_turn(
        *(plain(NAME, "pathfinder", n, wall[t], costs[t - 1], costs[t], n) for t in range(1, rows))
    )

    def peer() -> Array:
        descend()
        return costs[rows - 1]

    return Case(kernels(NAME).pathfinder, (wall,), (), peer)


@job("plain CUDA and CuPy's sum")
def asian_option(b: Bench) -> Case:
    n = b.size(2**22)
    args, payoff = (b.integers(n, 1, 2**31 - 1, "u4"), 64, 1.0, 4e-4, 0.025), b.zeros(n)
    simulate = plain(NAME, "asian_option", n, *args, payoff, n)

    def peer() -> Array:
        simulate()
        return payoff.sum() / n

    return Case(kernels(NAME).asian_option, args, (), peer)


@job()
def max_pool(b: Bench) -> Case:
    n, c, h, p = b.size(256), 64, 113, 56
    args = b.uniform((n, c, h, h)), b.zeros((n, c, p, p)), 3, 2
    peer = plain(NAME, "max_pool", (n * c, p, p), *args, h, h, p, p)
    return Case(kernels(NAME).max_pool, args, (1,), peer, tolerance=0)


@job("cuBLAS")
def atax(b: Bench) -> Case:
    n, m = b.size(14000, 2), b.size(16000, 2)
    a, x = b.uniform((n, m), -1, 1), b.uniform(m, -1, 1)
    return Case(kernels(NAME).atax, (a, x), (), lambda: a.T @ (a @ x))


@job()
def smith_waterman(b: Bench) -> Case:
    n, read, gene = b.size(2**18), 36, 100
    args = b.integers((n, read), 0, 4, "u1"), b.integers((n, gene), 0, 4, "u1"), b.zeros(n, "i4")
    peer = plain(NAME, "smith_waterman", n, *args, n, read, gene)
    return Case(kernels(NAME).smith_waterman, args, (2,), peer)


@job()
def fir(b: Bench) -> Case:
    m, taps, step = b.size(2**23), 63, 4
    x = b.uniform(2 * (m * step + taps), -1, 1).view(np.complex64)
    args = x, b.uniform(taps), b.zeros(m, "c8"), step
    return Case(kernels(NAME).fir, args, (2,), plain(NAME, "fir", m, *args, taps, m))
