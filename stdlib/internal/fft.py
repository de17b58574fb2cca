"""Plans and launches the passes of `fft.gk`, which explains the algorithm.

The radices depend on the shape and the precision, never on the device, so every device rounds in
the same way.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...runtime.arrays import transfer
from ...runtime.core.array import Array
from .._call import DType, regrouped
from .._load import load

_LARGEST_DIRECT = 64  # limits the product of a radix's primes above 5, which have no butterfly
_LEAST_WIDTH = 4  # a strided pass takes this many neighbouring lines, so its loads coalesce
_THREADS = {"gpu": 256, "cpu": 8}
_MOST_WIDTH = {"gpu": 64, "cpu": 8}
_LONGEST = 2**31  # for Bluestein's algorithm, which squares an index in 64 bits


class _Form(NamedTuple):
    """`Form` in `fft.gk`."""

    n: int
    mirrored: bool
    inverse: bool
    scale: float


def transform(
    x: Array,
    axis: int,
    n: int,
    *,
    inverse: bool,
    scale: float,
    half_in: bool = False,
    half_out: bool = False,
) -> Array:
    """The transform of length `n` along an axis, times `scale`. The input is cut or padded.

    With `half_in` the input is half of a Hermitian sequence, and the result is real. With
    `half_out` only the result's first half is kept. `x` holds f32, f64, c64 or c128.
    """
    whole = np.result_type(x.dtype, np.complex64)
    dtype = np.finfo(whole).dtype if half_in else whole
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    kept = n // 2 + 1 if half_out else n
    result = transfer.allocate(x.layout.backend, dtype, (*before, kept, *after))
    given = min(x.shape[axis], n // 2 + 1 if half_in else n)
    if not given:
        transfer.clear(result)
    elif result.size:
        outer, inner = math.prod(before), math.prod(after)
        x = x if given == x.shape[axis] else x[(slice(None),) * axis + (slice(given),)]
        lines = regrouped(x, (outer, given, inner)), regrouped(result, (outer, kept, inner))
        _run(*lines, _Form(n, half_in, inverse, scale), whole)
    return result


@lru_cache(maxsize=2)
def _kernels(whole: DType) -> Any:
    return load("fft", precision="single" if whole == np.complex64 else "double")


@lru_cache(maxsize=256)
def _packed(form: _Form, whole: DType) -> Any:
    return _kernels(whole).Form(*form)


def _run(x: Array, y: Array, form: _Form, whole: DType) -> None:
    kernels, backend = _kernels(whole), x.layout.backend
    outer, _, inner = x.shape
    radices = _radices(form.n, kernels.TILE, inner > 1)
    if not radices:
        _convolve(x, y, form, whole)
        return
    schedule, units = backend.target.schedule, backend.target.units
    shape, done = (outer, form.n, inner), 1
    for radix in radices:
        last = done * radix == form.n
        to = y if last else regrouped(transfer.allocate(backend, whole, shape), shape)
        own = _Form(form.n, form.mirrored and done == 1, form.inverse, form.scale if last else 1)
        lines = math.prod(shape) // radix
        spare = max(lines // (2 * units), min(lines, _LEAST_WIDTH))
        width = 1 << min(kernels.TILE // radix, _MOST_WIDTH[schedule], spare).bit_length() - 1
        kernels.radix_pass(x, to, _packed(own, whole), radix, done, width, _THREADS[schedule])
        x, done = to, done * radix


@lru_cache(maxsize=256)
def _radices(n: int, tile: int, strided: bool) -> tuple[int, ...]:
    """Factors `n` into as few radices as fit a tile, all of similar size.

    The result is empty if `n` has a prime factor above `_LARGEST_DIRECT`.
    """
    primes, rest = [], n
    for p in range(2, _LARGEST_DIRECT + 1):
        while rest % p == 0:
            primes.append(p)
            rest //= p
    if rest > 1:
        return ()
    for count in range(1, len(primes) + 1):
        radices, direct = [1] * count, [1] * count
        for p in reversed(primes):
            k = radices.index(min(radices))
            radices[k] *= p
            direct[k] *= p if p > 5 else 1
        most = tile // _LEAST_WIDTH if strided or count > 1 else tile
        if max(radices) <= most and max(direct) <= _LARGEST_DIRECT:
            return tuple(radices)
    return (1,)


def _convolve(x: Array, y: Array, form: _Form, whole: DType) -> None:
    """Bluestein's algorithm: a convolution with a chirp, by transforms of an easy length `m`."""
    if form.n >= _LONGEST:
        raise ValueError(f"a length with a large prime factor must be below 2**31, not {form.n}")
    kernels, (outer, kept, inner) = _kernels(whole), y.shape
    m = min(odd << (-(-(2 * form.n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp = transfer.allocate(x.layout.backend, whole, (form.n,))
    work = transfer.allocate(x.layout.backend, whole, (outer * inner + 1, m))
    kernels.sweep(chirp)
    kernels.modulate(x, chirp, work, _packed(form, whole))
    work = transform(work, 1, m, inverse=False, scale=1)
    kernels.weigh(work[:-1], work[-1])
    work = transform(work[:-1], 1, m, inverse=True, scale=1)
    lines = regrouped(work[:, :kept], (outer, inner, kept))
    kernels.demodulate(lines, chirp[:kept], y, _packed(form._replace(scale=form.scale / m), whole))
