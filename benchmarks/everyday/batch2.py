"""The inputs and peers of batch2.gk."""

from __future__ import annotations

import math
from typing import Any

from cases import Array, Bench, Case, Suite, in_turn, kernels, on_torch, plain

NAME = "batch2"
SUITE = Suite(NAME, mean=1.1, worst=2)
job = SUITE.job


@job()
def bilateral(b: Bench) -> Case:
    shape = b.size(4000, 2), b.size(6000, 2)
    args = b.uniform(shape), b.zeros(shape), 3, 0.125, 12.0
    peer = plain(NAME, "bilateral", shape, *args, *shape)
    return Case(kernels(NAME).bilateral, args, (1,), peer)


@job()
def bellman_ford(b: Bench) -> Case:
    n = b.size(2**22)
    start, changed = b.starts(b.integers(n, 2, 24)), b.zeros(1, "i4")
    edges = int(start[n])
    args = start, b.integers(edges, 0, n), b.uniform(edges, 0, 4), b.uniform(n), b.zeros(n)
    peer = in_turn(lambda: changed.fill(0), plain(NAME, "bellman_ford", n, *args, changed, n))
    return Case(kernels(NAME).bellman_ford, args, (4,), peer, tolerance=0)


@job()
def binomial_tree(b: Bench) -> Case:
    n, steps = b.size(2**18), 100
    up, growth = math.exp(0.3 / math.sqrt(steps)), math.exp(0.03 / steps)
    tree = steps, up, (growth - 1 / up) / (up - 1 / up), 1 / growth
    args = b.uniform(n, 80, 120), b.uniform(n, 80, 120), b.zeros(n), *tree
    peer = plain(NAME, "binomial_tree", n, *args, n)
    return Case(kernels(NAME).binomial_tree, args, (2,), peer, tolerance=1e-3)


@job()
def coulomb(b: Bench) -> Case:
    side, m, module = b.size(128, 3), 1000, kernels(NAME)
    args = b.uniform((m, 4)), b.zeros((side,) * 3), 1 / side
    peer = plain(NAME, "coulomb", (side,) * 3, *args, m, side, side)
    return Case(module.coulomb, args, (1,), peer, tolerance=1e-3, structs={0: module.Atom.dtype})


@job()
def floyd_warshall(b: Bench) -> Case:
    n = b.size(1000, 3)
    d = b.integers((n, n), 1, 10000)
    peer = in_turn(*(plain(NAME, "floyd_warshall", (n, n), d, k, n) for k in range(n)))
    return Case(kernels(NAME).floyd_warshall, (d,), (0,), peer)


@job("PyTorch", slow_to_build=True)
def cross_entropy(b: Bench) -> Case:
    n, classes = b.size(8192), 32000
    logits, label = b.uniform((n, classes), -5, 5), b.integers(n, 0, classes, "i8")

    def eager(torch: Any, logits: Any, label: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits, label, reduction="none")

    def reference() -> Array:
        return b.xp.log(b.xp.exp(logits).sum(axis=1)) - logits[b.xp.arange(n), label]

    args, peer = (logits, label, b.zeros(n)), on_torch(eager, logits, label)
    return Case(kernels(NAME).cross_entropy, args, (2,), peer, reference)


@job()
def tridiagonal(b: Bench) -> Case:
    shape = 128, b.size(2**18)
    bands = (b.uniform(shape, low, low + 1, "f8") for low in (-1, 3, -1, 0))
    args = *bands, b.zeros(shape, "f8")
    peer = plain(NAME, "tridiagonal", shape[1], *args, *shape)
    return Case(kernels(NAME).tridiagonal, args, (4,), peer, tolerance=1e-12)


@job()
def ray_triangles(b: Bench) -> Case:
    n, m = b.size(2**20), 500
    corners = b.uniform((m, 1, 3)) + b.uniform((m, 3, 3), -0.1, 0.1)
    args = b.uniform((n, 3)), b.uniform((n, 3), -1, 1), corners, b.zeros(n, "i4")
    peer = plain(NAME, "ray_triangles", n, *args, n, m)
    return Case(kernels(NAME).ray_triangles, args, (3,), peer, outliers=1e-3)


@job()
def count_kmers(b: Bench) -> Case:
    n, k = b.size(2**26), 11
    counts = b.zeros(4**k, "i4")
    args = b.integers(n, 0, 4, "u1"), counts, k
    peer = in_turn(lambda: counts.fill(0), plain(NAME, "count_kmers", n, *args, n))
    return Case(kernels(NAME).count_kmers, args, (1,), peer)


@job()
def shallow_water(b: Bench) -> Case:
    n = b.size(8000, 2)
    args = b.uniform((3, n, n), 1, 2), b.zeros((3, n, n)), 0.02
    peer = plain(NAME, "shallow_water", (n, n), *args, n, n)
    return Case(kernels(NAME).shallow_water, args, (1,), peer)
