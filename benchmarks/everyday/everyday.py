"""The kernels of jobs.gk, four whole programs and the library's sort, each with its target."""

from __future__ import annotations

import functools
from typing import Any

import gk
import numpy as np
from cases import Array, Bench, Case, Suite, graph, in_turn, kernels, on_torch, plain

SUITE = Suite("everyday")
job = SUITE.job


@job(target=1.2)
def nbody(b: Bench) -> Case:
    n = b.size(2**17, 2)
    p, a = b.uniform((n, 4)), b.zeros((n, 3))
    peer = plain("plain", "nbody", n, p, a, n)
    return Case(kernels("jobs").nbody, (p, a), (1,), peer, tolerance=1e-3)


def banded(b: Bench) -> tuple[Array, Array]:
    """Rows of 27, with columns within 2,000 of the row."""
    n = b.size(2**22)
    rows = b.xp.arange(n + 1, dtype=np.int32)
    columns = (rows[:n, None] + b.integers((n, 27), -2000, 2001)).clip(0, n - 1)
    return rows * 27, columns.ravel()


def skewed(b: Bench) -> tuple[Array, Array]:
    """Rows of 4 / u**0.7, with any columns."""
    n = b.size(2**22)
    # The longest row sets the pace, so the lengths come from one generator on every machine.
    lengths = np.minimum(4 / (1 - np.random.default_rng(0).random(n)) ** 0.7, n).astype(np.int32)
    return b.starts(b.xp.asarray(lengths)), b.integers(int(lengths.sum()), 0, n)


def sparse_product(b: Bench, kernel: Any, starts: Array, columns: Array) -> Case:
    n = len(starts) - 1
    values, x = b.uniform(len(columns)), b.uniform(n)
    matrix = b.csr(starts, columns, values)
    args = starts, columns, values, x, b.zeros(n)
    return Case(kernel, args, (4,), lambda: matrix @ x, tolerance=1e-3)


@job("cuSPARSE", 1.4)
def spmv(b: Bench) -> Case:
    return sparse_product(b, kernels("jobs").spmv, *banded(b))


@job("cuSPARSE", 3)
def spmv_skewed(b: Bench) -> Case:
    return sparse_product(b, kernels("jobs").spmv, *skewed(b))


@job("cuSPARSE", 1.5)
def spmv_nested(b: Bench) -> Case:
    return sparse_product(b, kernels("jobs").spmv_nested, *banded(b))


@job("cuSPARSE", 3)
def spmv_nested_skewed(b: Bench) -> Case:
    return sparse_product(b, kernels("jobs").spmv_nested, *skewed(b))


def matrices(b: Bench) -> tuple[Array, Array, Array]:
    n = b.size(4096, 3)
    return b.uniform((n, n), -1, 1), b.uniform((n, n), -1, 1), b.zeros((n, n))


@job("cuBLAS", 2.2)
def product_loops(b: Bench) -> Case:
    x, y, z = matrices(b)
    return Case(kernels("jobs").product_loops, (x, y, z), (2,), lambda: x @ y)


@job("cuBLAS and a maximum", 1.3)
def dense(b: Bench) -> Case:
    x, y, z = matrices(b)
    return Case(kernels("jobs").dense, (x, y, z), (2,), lambda: b.xp.maximum(x @ y, 0, out=z))


@job("torch.compile", 1.15, slow_to_build=True)
def transposed(b: Bench) -> Case:
    n, m = b.size(12000, 2), b.size(16384, 2)
    x = b.uniform((n, m))
    peer = on_torch(lambda torch, t: t.T.contiguous(), x, compiled=True)
    args = x, b.zeros((m, n))
    return Case(kernels("jobs").transposed, args, (1,), peer, lambda: x.T, tolerance=0)


@job(target=0.4)
def convolve(b: Bench) -> Case:
    n = b.size(8192, 2)
    args = b.uniform((n, n)), b.uniform((7, 7)), b.zeros((n, n))
    peer = plain("plain", "convolve", (n, n), *args, n, n, 7)
    return Case(kernels("jobs").convolve, args, (2,), peer)


@job(target=1.0)
def wave(b: Bench) -> Case:
    shape = (b.size(512, 3),) * 3
    args = b.uniform(shape), b.uniform(shape), b.uniform(shape, 0, 0.1)
    return Case(kernels("jobs").wave, args, (1,), plain("plain", "wave", shape, *args, *shape))


@job(target=1.05)
def boltzmann(b: Bench) -> Case:
    n = b.size(4096, 2)
    args = b.uniform((9, n, n), 0.5, 1), b.zeros((9, n, n))
    peer = plain("plain", "boltzmann", (n, n), *args, n, n)
    return Case(kernels("jobs").boltzmann, args, (1,), peer)


@job(target=0.25)
def nearest(b: Bench) -> Case:
    n = b.size(2**21)
    args = b.uniform((n, 8)), b.uniform((256, 8)), b.zeros(n, "i8")
    peer = plain("plain", "nearest", n, *args, n, 256, 8)
    return Case(kernels("jobs").nearest, args, (2,), peer, outliers=1e-4)


@job("torch.compile", 1.1, slow_to_build=True)
def layer_norm(b: Bench) -> Case:
    n = b.size(2**17)
    x, gain = b.uniform((n, 1024)), b.uniform(1024)

    def reference() -> Array:
        d = x - x.mean(1)[:, None]
        return d * ((d * d).mean(1)[:, None] + 1e-5) ** -0.5 * gain

    def fused(torch: Any, x: Any, gain: Any) -> Any:
        d = x - x.mean(1, keepdim=True)
        return d * torch.rsqrt((d * d).mean(1, keepdim=True) + 1e-5) * gain

    peer = on_torch(fused, x, gain, compiled=True)
    args = x, gain, b.zeros((n, 1024))
    return Case(kernels("jobs").layer_norm, args, (2,), peer, reference)


@job(target=1.05)
def advance(b: Bench) -> Case:
    n, module = b.size(2**25), kernels("jobs")
    args = b.uniform((n, 8)), 0.01
    peer = plain("plain", "advance", n, *args, n)
    return Case(module.advance, args, (0,), peer, structs={0: module.Particle.dtype})


def relaxation(b: Bench, kernel: Any) -> Case:
    # The two grids' edges differ, so the change never reaches 0, however often this is called.
    n, steps = 256, b.size(500)
    u, v = b.uniform((n, n)), b.uniform((n, n))
    sweeps = [plain("plain", "relax", (n, n), *pair, n) for pair in ((u, v), (v, u))]
    peer = graph(in_turn(*sweeps * steps), "plain")
    return Case(kernel, (u, v, steps), (0, 1), peer)


@job("plain CUDA, as a graph", 1.1, portable=None)
def relax(b: Bench) -> Case:
    return relaxation(b, kernels("jobs").relax)


@job("plain CUDA, as a graph", 4, portable=None)
def relax_until(b: Bench) -> Case:
    return relaxation(b, kernels("jobs").relax_until)


@job("a copy of its bytes", 1.3)
def lbm(b: Bench) -> Case:
    n = b.size(320, 3)
    f, out = b.uniform((19, n, n, n), 0.04, 0.06), b.zeros((19, n, n, n))
    square = (np.arange(n, dtype=np.float32) - n / 2) ** 2
    x = b.xp.asarray(square)
    solid = x[:, None, None] + x[:, None] + x < (n / 8) ** 2
    args = f, out, solid, 1.2
    reference = plain("programs", "lbm", (n, n, n), *args, n)
    return Case(kernels("lbm").step, args, (1,), lambda: b.xp.copyto(out, f), reference)


@job("gk, with fixed arrays", 1.1)
def rk45(b: Bench) -> Case:
    n, end, tol = b.size(2**21), 2.0, 1e-6
    arrays = b.uniform((n, 3), 1, 2, "f8"), b.uniform(n, 20, 35, "f8"), b.zeros((n, 3), "f8")
    general, fixed = kernels("rk45", "double"), kernels("rk45_fixed", "double")
    own = [b.to_gk(array, b.device) for array in arrays]
    return Case(
        general.integrate,
        (general.lorenz, *arrays, end, tol),
        (3,),
        lambda: fixed.integrate(fixed.lorenz, *own, end, tol),
        plain("programs", "lorenz", n, *arrays, np.float64(end), 1000, n),
        tolerance=1e-3,
    )


@job(target=1.0)
def mpm(b: Bench) -> Case:
    """A block of snow, with eight particles to a cell."""
    n, g, module = b.size(2**23), b.size(256, 3), kernels("mpm")
    side = int(np.ceil((n / 8) ** (1 / 3)))
    cell = b.xp.arange(n, dtype=np.int32) // 8
    corner = b.xp.stack([cell // side**2, cell // side % side, cell % side], axis=1)
    x = (corner.astype(np.float32) + b.uniform((n, 3)) + (g - side) // 2) / g
    v, affine = b.uniform((n, 3), -0.1, 0.1), b.uniform((n, 3, 3), -1, 1)
    strain = b.uniform((n, 3, 3), -0.01, 0.01) + b.xp.asarray(np.eye(3, dtype=np.float32))
    arrays = x, v, affine, strain, b.zeros((g, g, g, 3)), b.zeros((g, g, g))
    volume = (0.5 / g) ** 3
    p = {"dt": 2e-5, "dx": 1 / g, "vol": volume, "mass": 400 * volume, "mu": 5.8e4, "lam": 3.9e4}
    peer = in_turn(
        lambda: arrays[4].fill(0),
        lambda: arrays[5].fill(0),
        plain("programs", "to_grid", n, *arrays, *p.values(), n, g),
        plain("programs", "on_grid", (g, g, g), *arrays[4:], p["dt"], g),
        plain("programs", "to_particles", n, *arrays[:3], arrays[4], p["dt"], p["dx"], n, g),
    )
    return Case(module.step, (*arrays, module.Params(**p)), (0, 1, 2, 3), peer, tolerance=2e-3)


@job("CuPy's cg", 0.8)
def cg(b: Bench) -> Case:
    """Poisson's equation with seven points."""
    side, steps = b.size(256, 3), 50
    n = side**3
    row = b.xp.arange(n, dtype=np.int32)
    i, j, k = row // side**2, row // side % side, row % side
    last = side - 1
    present = b.xp.stack([i > 0, j > 0, k > 0, row >= 0, k < last, j < last, i < last], axis=1)
    offsets = b.xp.asarray(np.int32([-(side**2), -side, -1, 0, 1, side, side**2]))
    starts, columns = b.starts(present.sum(axis=1)), (row[:, None] + offsets)[present]
    values = b.xp.broadcast_to(b.xp.asarray([-1.0, -1, -1, 6, -1, -1, -1]), (n, 7))[present]
    matrix, rhs = b.csr(starts, columns, values), b.uniform(n, -1, 1, "f8")
    solve = functools.partial(b.sparse(".linalg").cg, matrix, rhs, rtol=1e-30, maxiter=steps)
    args = starts, columns, values, rhs, b.zeros(n, "f8"), 1e-30, steps
    return Case(kernels("cg", "double").solve, args, (4,), lambda: solve()[0], tolerance=1e-7)


@job("CuPy", 1.25)
def sort(b: Bench) -> Case:
    keys = b.uniform(b.size(2**26))
    return Case(gk.stdlib.sort.sort, (keys,), (), lambda: b.xp.sort(keys), tolerance=0)
