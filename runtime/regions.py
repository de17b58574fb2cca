"""`region=`, and regions from physical coordinates."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Beyond any real index, yet a sum of a few does not overflow i64.
_FAR = 1 << 61
_SEQUENCES, _STRETCHES = (tuple, list), (slice, range)


def bounds(region: Any) -> tuple[int, ...]:
    """The start, stop and step of each axis, in one flat tuple."""
    flat: list[int] = []
    try:
        # An `isinstance` that fails is slow, so a lone slice is tested for first.
        several = type(region) is not slice and isinstance(region, _SEQUENCES)
        for item in region if several else (region,):
            if type(item) is int and 0 <= item < _FAR:
                flat += item, item + 1, 1
                continue
            if isinstance(item, _STRETCHES):
                start = 0 if item.start is None else operator.index(item.start)
                stop = _FAR if item.stop is None else operator.index(item.stop)
                step = 1 if item.step is None else operator.index(item.step)
            else:
                start = operator.index(item)
                stop, step = start + 1, 1
            if start < 0 or stop < 0 or step <= 0:
                raise ValueError(
                    f"region has {item!r}, but its bounds cannot be negative and its steps "
                    "must be positive"
                )
            if start + step > _FAR or stop > _FAR:
                start, stop, step = min(start, _FAR), min(stop, _FAR), min(step, _FAR)
            flat += start, stop, step
    except TypeError:
        raise TypeError(
            f"region takes an integer or a slice for each axis, not {region!r}"
        ) from None
    if not flat:
        raise ValueError("region needs an integer or a slice for each axis of the parallel loop")
    return tuple(flat)


def _each(value: Any) -> tuple[Any, ...]:
    return tuple(value) if hasattr(value, "__iter__") else (value,)


@dataclass(frozen=True, init=False)
class Domain:
    """A 1-, 2- or 3-D grid of cells in physical space. Coordinate k is array axis k."""

    origin: tuple[float, ...]
    size: tuple[float, ...]
    shape: tuple[int, ...]

    def __init__(
        self,
        origin: Sequence[float] | float,
        size: Sequence[float] | float,
        shape: Sequence[int] | int,
    ) -> None:
        object.__setattr__(self, "shape", tuple(map(operator.index, _each(shape))))
        if not 1 <= len(self.shape) <= 3 or min(self.shape) < 1:
            raise ValueError(f"shape is {self.shape}, but it must be 1 to 3 positive lengths")
        object.__setattr__(self, "origin", point_in(self, origin, "origin"))
        object.__setattr__(self, "size", point_in(self, size, "size"))
        if not all(map(math.isfinite, self.origin + self.size)) or min(self.size) <= 0:
            raise ValueError("a domain's origin must be finite, and its size finite and positive")

    def _count(self, axis: int, x: float, within: float, *, equal: bool) -> int:
        """How many cells have their point `within` below `x`, or with `equal` not above it."""
        origin, size, n = self.origin[axis], self.size[axis], self.shape[axis]
        search = bisect.bisect_right if equal else bisect.bisect_left
        return search(range(n), x, key=lambda i: origin + size * (i + within) / n)

    def point(self, *coordinates: Any) -> tuple[slice, ...]:
        """The region of the cell that holds the point, which is empty outside the domain.

        A cell includes its lower edge.
        """
        point = point_in(
            self, coordinates[0] if len(coordinates) == 1 else coordinates, "the point"
        )
        if not all(o <= x < o + s for x, o, s in zip(point, self.origin, self.size, strict=True)):
            return (slice(0, 0),) * len(point)
        stops = [self._count(axis, x, 0.0, equal=True) for axis, x in enumerate(point)]
        return tuple(slice(stop - 1, stop) for stop in stops)

    def box(self, lo: Sequence[float] | float, hi: Sequence[float] | float) -> tuple[slice, ...]:
        """The region of the cells whose centres lie in the box, its faces included."""
        corners = list(zip(point_in(self, lo, "lo"), point_in(self, hi, "hi"), strict=True))
        if not all(low <= high for low, high in corners):
            return (slice(0, 0),) * len(corners)
        return tuple(
            slice(
                self._count(axis, low, 0.5, equal=False), self._count(axis, high, 0.5, equal=True)
            )
            for axis, (low, high) in enumerate(corners)
        )

    def coarsen(self, levels: int = 1) -> Domain:
        """The same space with half as many cells along each axis, `levels` times over."""
        if not 0 <= operator.index(levels) < 64 or any(n % (1 << levels) for n in self.shape):
            raise ValueError(f"the shape {self.shape} cannot be halved {levels} times")
        return Domain(self.origin, self.size, [n >> levels for n in self.shape])


def point_in(domain: Domain, value: Any, name: str) -> tuple[float, ...]:
    """`value` as one float for each of the domain's axes. Errors call it `name`."""
    point = tuple(map(float, _each(value)))
    if len(point) != len(domain.shape):
        raise ValueError(f"{name} needs {len(domain.shape)} coordinates, but has {len(point)}")
    return point
