"""The standard's `fft` extension: discrete Fourier transforms of any length."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..runtime.core.array import Array
from ..runtime.creation import DeviceLike
from ..runtime.device import backend_for
from ..stdlib.internal.fft import transform
from . import _common, _creation, _dtypes, _elementwise, _manipulation

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_OVER_AXES = ("fftn", "ifftn", "rfftn", "irfftn")
_Norm = Literal["backward", "ortho", "forward"]
_Ints = Sequence[int] | None


def _transform(
    what: str,
    x: Array,
    lengths: Sequence[int | None] | None,
    axes: _Ints,
    norm: _Norm,
    *,
    inverse: bool = False,
    half: Literal["in", "out"] | None = None,
) -> Array:
    """Along the last of the axes, the input or the output may be `half` of a Hermitian sequence."""
    _common.array(x, what, _dtypes.ORDERED if half == "out" else _dtypes.ANY)
    if norm not in ("backward", "ortho", "forward"):
        raise ValueError(f"norm is {norm!r}, but it must be 'backward', 'ortho' or 'forward'")
    if axes is None:
        axes = range(-(x.ndim if lengths is None else len(lengths)), 0)
    axes = [_common.axis_of(k, x.ndim) for k in axes]
    lengths = [None] * len(axes) if lengths is None else lengths
    if len(lengths) != len(axes):
        raise ValueError(f"{what} needs a length for each of {len(axes)} axes, not {lengths}")
    if half and not axes:
        raise ValueError(f"{what} needs at least one axis")
    transforms = []
    for place, (k, given) in enumerate(zip(axes, lengths, strict=True), 1):
        own = half if place == len(axes) else None
        usual = 2 * (x.shape[k] - 1) if own == "in" else x.shape[k]
        n = usual if given is None else operator.index(given)
        n = x.shape[k] if given == -1 and what in _OVER_AXES else n
        if n < 1:
            raise ValueError(f"{what} cannot take a length of {n} along axis {k} of {x.shape}")
        transforms.append((k, n, own))

    dtype = _dtypes.floating(x.dtype, x.layout.backend)
    least = _dtypes.complex64 if half == "in" or not axes else _dtypes.float32
    x = (_common.cast if axes else _common.copied)(x, np.promote_types(dtype, least))
    for k, n, own in transforms if half == "in" else reversed(transforms):
        scale = 1 / {"ortho": math.sqrt(n), "backward" if inverse else "forward": n}.get(norm, 1)
        x = transform(
            x, k, n, inverse=inverse, scale=scale, half_in=own == "in", half_out=own == "out"
        )
    return x


def fft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The transform along an axis, which is first cut or padded with zeros to the length `n`."""
    return _transform("fft", x, [n], [axis], norm)


def ifft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", x, [n], [axis], norm, inverse=True)


def rfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The first `n // 2 + 1` terms of the transform of real numbers."""
    return _transform("rfft", x, [n], [axis], norm, half="out")


def irfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `rfft`. `n` is the result's length, and by default even."""
    return _transform("irfft", x, [n], [axis], norm, inverse=True, half="in")


def hfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The real transform of the Hermitian sequence that begins with `x`."""
    return _transform("hfft", x, [n], [axis], norm, half="in")


def ihfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return _transform("ihfft", x, [n], [axis], norm, inverse=True, half="out")


def fftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """`fft` along several axes, or all. A length of -1 in `s` is the axis's own."""
    return _transform("fftn", x, s, axes, norm)


def ifftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    return _transform("ifftn", x, s, axes, norm, inverse=True)


def rfftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """`rfft` along the last of the axes, and `fft` along the others."""
    return _transform("rfftn", x, s, axes, norm, half="out")


def irfftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """The inverse of `rfftn`."""
    return _transform("irfftn", x, s, axes, norm, inverse=True, half="in")


def _frequencies(what: str, n: int, d: float, dtype: Any, device: DeviceLike, half: bool) -> Array:
    if operator.index(n) < 1 or not d:
        raise ValueError(f"{what} needs a positive length and a spacing, not n={n} and d={d}")
    working = _dtypes.default("f", backend_for(device))
    wanted = working if dtype is None else _dtypes.as_dtype(dtype, what)
    _dtypes.require(wanted, _dtypes.REAL_FLOATING, what)
    k = _creation.arange(n // 2 + 1 if half else n, device=device)
    k = k if half else _elementwise.where(k < (n + 1) // 2, k, k - n)
    return _common.cast(_common.cast(k, working) * (1 / (n * float(d))), wanted)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike = None) -> Array:
    """The frequencies of `fft`'s terms, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device, False)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike = None) -> Array:
    """The frequencies of `rfft`'s terms, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device, True)


def _shifted(what: str, x: Array, axes: Any, sign: int) -> Array:
    chosen = _common.axes_of(axes, _common.array(x, what).ndim)
    return _manipulation.roll(x, tuple(sign * (x.shape[k] // 2) for k in chosen), axis=chosen)


def fftshift(x: Array, /, *, axes: int | _Ints = None) -> Array:
    """Moves the term of frequency zero to the middle of these axes, or all."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: Array, /, *, axes: int | _Ints = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
