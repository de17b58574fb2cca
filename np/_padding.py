"""`pad`."""

from __future__ import annotations

import operator
from typing import Any

import numpy

from .. import array_api as xp
from ..runtime.core.array import Array
from ._arguments import along, array, cast, one_of
from ._creation import linspace
from ._statistics import median

__all__ = ["pad"]

_STATISTICS: dict[str, Any] = {
    "maximum": xp.max,
    "minimum": xp.min,
    "mean": xp.mean,
    "median": median,
}
# Each mode, and the one option that it takes.
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("edge", "wrap", "empty"), None),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def _pairs(given: Any, rank: int) -> list[tuple[Any, Any]]:
    """An option's value for the start and for the end of each axis."""
    if type(given) is Array and not given.ndim:
        return [(given, given)] * rank
    table = numpy.asarray(given.tolist() if type(given) is Array else given)
    return [tuple(pair) for pair in numpy.broadcast_to(table, (rank, 2)).tolist()]


def _sources(positions: Array, n: int, mode: str) -> Array:
    """The element that each position outside an axis of length `n` copies."""
    if mode == "wrap":
        return positions % n
    if mode == "edge" or n == 1:
        return xp.clip(positions, 0, n - 1)
    period = 2 * n if mode == "symmetric" else 2 * n - 2
    place = positions % period
    return xp.minimum(place, period - place - (mode == "symmetric"))


def _margin(inner: Array, axis: int, width: int, after: bool, mode: str, option: Any) -> Array:
    """What goes before or after `inner` along an axis. It broadcasts to the margin's shape."""
    n = inner.shape[axis]
    if mode == "constant":
        return cast(array(option, inner), inner.dtype)
    if not n:
        raise ValueError(f"an axis of length 0 cannot be padded with the mode {mode!r}")
    if mode == "linear_ramp":
        edge = inner[along(axis, -1 if after else 0)]
        ramp: Array = linspace(option, edge, width, False, dtype=inner.dtype, axis=axis)
        return xp.flip(ramp, axis=axis) if after else ramp
    if mode in _STATISTICS:
        count = n if option is None else min(int(option), n)
        part = inner[along(axis, slice(n - count, None) if after else slice(count))]
        found = _STATISTICS[mode](part, axis=axis, keepdims=True)
        return cast(xp.round(found) if inner.dtype.kind in "iu" else found, inner.dtype)
    start = n if after else -width
    positions = xp.arange(start, start + width, device=inner.device)
    return xp.take(inner, _sources(positions, n, mode), axis=axis)


def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    """A larger array with margins around this one. `mode` says what fills them."""
    x = xp.asarray(array)
    one_of(mode, _OPTIONS, "mode")
    if unknown := kwargs.keys() - {_OPTIONS[mode]}:
        raise ValueError(f"pad with the mode {mode!r} does not take {min(unknown)!r}")
    one_of(kwargs.pop("reflect_type", "even"), ["even"], "reflect_type")
    if isinstance(pad_width, dict):
        own = {range(x.ndim)[k]: _pairs(width, 1)[0] for k, width in pad_width.items()}
        pad_width = [own.get(k, (0, 0)) for k in range(x.ndim)]
    widths = [(operator.index(a), operator.index(b)) for a, b in _pairs(pad_width, x.ndim)]
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"pad cannot take the negative widths in {pad_width}")
    options = _pairs(next(iter(kwargs.values()), None if mode in _STATISTICS else 0), x.ndim)
    inside = [slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True)]
    shape = tuple(part.stop + after for part, (_, after) in zip(inside, widths, strict=True))
    out = xp.empty(shape, dtype=x.dtype, device=x.device)
    out[*inside, ...] = x
    for k in range(x.ndim) if mode != "empty" else ():
        # The margins of the axes before this one are filled, and are extended with the rest.
        band = out[..., *inside[k + 1 :]]
        sides = slice(inside[k].start), slice(inside[k].stop, None)
        for after, side, width, option in zip(
            (False, True), sides, widths[k], options[k], strict=True
        ):
            if width:
                inner = band[along(k, inside[k])]
                band[along(k, side)] = _margin(inner, k, width, after, mode, option)
    return out
