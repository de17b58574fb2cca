"""Twelve everyday kernels at a CPU's sizes, beside the same loops under Numba."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import everyday
import numba
import numpy as np
from cases import Array, Bench, Case, Job, Suite
from numba import prange

SUITE = Suite("everyday", mean=0.6, worst=1.25)
Loops = Callable[..., None]
f32 = np.float32

# Numba's TBB layer and Intel's OpenCL runtime hang if they share a process.
numba.config.THREADING_LAYER = "omp"


def beside(make: Callable[[Bench], Case], scale: float) -> Callable[[Loops], Loops]:
    """Adds an everyday job, at a share of its work, with the decorated loops as its peer."""

    def add(loops: Loops) -> Loops:
        compiled = numba.njit(parallel=True)(loops)

        def smaller(b: Bench) -> Case:
            case = make(Bench(np, b.device, b.scale * scale))
            return replace(case, peer=lambda: compiled(*case.args), reference=None)

        SUITE.jobs.append(Job(make.__name__, smaller, "Numba", SUITE.worst, portable=None))
        return loops

    return add


@beside(everyday.nbody, 2**-10)
def nbody(p: Array, a: Array) -> None:
    for i in prange(len(p)):
        ax = ay = az = f32(0)
        for j in range(len(p)):
            dx, dy, dz = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            r = f32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + f32(0.01))
            s = p[j, 3] * r * r * r
            ax += s * dx
            ay += s * dy
            az += s * dz
        a[i, 0], a[i, 1], a[i, 2] = ax, ay, az


@beside(everyday.spmv_skewed, 2**-4)
@beside(everyday.spmv, 2**-4)
def spmv(ptr: Array, col: Array, val: Array, x: Array, y: Array) -> None:
    for i in prange(len(y)):
        s = f32(0)
        for k in range(ptr[i], ptr[i + 1]):
            s += val[k] * x[col[k]]
        y[i] = s


@beside(everyday.product_loops, (400 / 4096) ** 3)
def product_loops(a: Array, b: Array, c: Array) -> None:
    for i in prange(c.shape[0]):
        for j in range(c.shape[1]):
            s = f32(0)
            for k in range(len(b)):
                s += a[i, k] * b[k, j]
            c[i, j] = s


@beside(everyday.transposed, 2**-6)
def transposed(a: Array, b: Array) -> None:
    for i in prange(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] = a[j, i]


@beside(everyday.convolve, 2**-6)
def convolve(u: Array, f: Array, v: Array) -> None:
    r = len(f)
    for i in prange(u.shape[0] - r + 1):
        for j in range(u.shape[1] - r + 1):
            s = f32(0)
            for a in range(r):
                for b in range(r):
                    s += u[i + a, j + b] * f[a, b]
            v[i, j] = s


C = f32([-2.847, 1.6, -0.2, 0.0254, -0.00179])


@beside(everyday.wave, 2**-6)
def wave(u: Array, old: Array, speed: Array) -> None:
    for i in prange(4, u.shape[0] - 4):
        for j in range(4, u.shape[1] - 4):
            for k in range(4, u.shape[2] - 4):
                s = f32(3) * C[0] * u[i, j, k]
                for d in range(1, 5):
                    around = u[i - d, j, k] + u[i + d, j, k] + u[i, j - d, k] + u[i, j + d, k]
                    s += C[d] * (around + u[i, j, k - d] + u[i, j, k + d])
                old[i, j, k] = f32(2) * u[i, j, k] - old[i, j, k] + speed[i, j, k] * s


EX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
EY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
W = f32([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)


@beside(everyday.boltzmann, 2**-4)
def boltzmann(f: Array, g: Array) -> None:
    _, h, w = f.shape
    for i in prange(h):
        v = np.empty(9, f32)
        for j in range(w):
            rho = ux = uy = f32(0)
            for q in range(9):
                v[q] = f[q, (np.int64(i) - EY[q]) % h, (j - EX[q]) % w]
                rho += v[q]
                ux += f32(EX[q]) * v[q]
                uy += f32(EY[q]) * v[q]
            ux /= rho
            uy /= rho
            for q in range(9):
                e = f32(EX[q]) * ux + f32(EY[q]) * uy
                shape = f32(1) + f32(3) * e + f32(4.5) * e * e - f32(1.5) * (ux * ux + uy * uy)
                g[q, i, j] = v[q] + f32(1.2) * (W[q] * rho * shape - v[q])


@beside(everyday.nearest, 2**-7)
def nearest(p: Array, q: Array, out: Array) -> None:
    for i in prange(len(p)):
        best, at = f32(np.inf), 0
        for j in range(len(q)):
            s = f32(0)
            for k in range(p.shape[1]):
                e = p[i, k] - q[j, k]
                s += e * e
            if s < best:
                best, at = s, j
        out[i] = at


@beside(everyday.layer_norm, 2**-5)
def layer_norm(x: Array, g: Array, y: Array) -> None:
    n, k = x.shape
    for i in prange(n):
        total = squares = f32(0)
        for j in range(k):
            total += x[i, j]
        mean = total / f32(k)
        for j in range(k):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = f32(1) / np.sqrt(squares / f32(k) + f32(1e-5))
        for j in range(k):
            y[i, j] = (x[i, j] - mean) * scale * g[j]


@beside(everyday.advance, 2**-4)
def advance(p: Array, dt: float) -> None:
    """A row holds x, v, the mass and the age."""
    step = f32(dt)
    for i in prange(len(p)):
        p[i, 4] -= step * f32(9.8)
        for k in range(3):
            p[i, k] += step * p[i, 3 + k]
        p[i, 7] += step


@beside(everyday.relax, 0.2)
def relax(u: Array, v: Array, steps: int) -> None:
    n = len(u)
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                v[i, j] = f32(0.25) * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                u[i, j] = f32(0.25) * (v[i - 1, j] + v[i + 1, j] + v[i, j - 1] + v[i, j + 1])
