"""`numpy.fft`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from .. import array_api as xp
from ..runtime.core.array import Array
from ._arguments import array, deliver, device_of, lacking

# fmt: off
__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]
# fmt: on


def __getattr__(name: str) -> Any:
    lacking(__name__, lambda: numpy.fft, name)


def _named(function: Callable[..., Array], name: str, doc: str | None) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _along_one(transform: Any) -> Callable[..., Array]:
    def function(
        a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
    ) -> Array:
        return deliver(transform(array(a), n=n, axis=axis, norm=norm or "backward"), out)

    return _named(function, transform.__name__, transform.__doc__)


def _along_many(transform: Any, usual: tuple[int, int] | None = None) -> Callable[..., Array]:
    def function(
        a: Any, s: Any = None, axes: Any = usual, norm: str | None = None, out: Any = None
    ) -> Array:
        return deliver(transform(array(a), s=s, axes=axes, norm=norm or "backward"), out)

    name = transform.__name__
    if usual is None:
        return _named(function, name, transform.__doc__)
    return _named(function, f"{name[:-1]}2", f"`{name}`, by default along the last two axes.")


fft, ifft = _along_one(xp.fft.fft), _along_one(xp.fft.ifft)
rfft, irfft = _along_one(xp.fft.rfft), _along_one(xp.fft.irfft)
hfft, ihfft = _along_one(xp.fft.hfft), _along_one(xp.fft.ihfft)
fftn, ifftn = _along_many(xp.fft.fftn), _along_many(xp.fft.ifftn)
rfftn, irfftn = _along_many(xp.fft.rfftn), _along_many(xp.fft.irfftn)
fft2, ifft2 = _along_many(xp.fft.fftn, (-2, -1)), _along_many(xp.fft.ifftn, (-2, -1))
rfft2, irfft2 = _along_many(xp.fft.rfftn, (-2, -1)), _along_many(xp.fft.irfftn, (-2, -1))


def fftfreq(n: int, d: Any = 1.0, device: Any = None) -> Array:
    """The frequencies of `fft`'s terms, for `n` samples that lie `d` apart."""
    return xp.fft.fftfreq(n, d=d, device=device or device_of(d))


def rfftfreq(n: int, d: Any = 1.0, device: Any = None) -> Array:
    """The frequencies of `rfft`'s terms, for `n` samples that lie `d` apart."""
    return xp.fft.rfftfreq(n, d=d, device=device or device_of(d))


def fftshift(x: Any, axes: Any = None) -> Array:
    """Moves the term of frequency zero to the middle of these axes, or all."""
    return xp.fft.fftshift(array(x), axes=axes)


def ifftshift(x: Any, axes: Any = None) -> Array:
    """The inverse of `fftshift`."""
    return xp.fft.ifftshift(array(x), axes=axes)
