"""Turning arguments into exact integers, or naming the first entry that is not one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]
Namer = Callable[[tuple[int, ...]], str]

INT32 = (-(2**31), 2**31 - 1)
INT64 = (-(2**63), 2**63 - 1)


def numbers(name: str, value: Any) -> NDArray[Any]:
    if np.ma.is_masked(value):
        raise TypeError(f"{name} has masked entries, and its mask would be ignored; use .filled()")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    # NumPy keeps an integer of more than 64 bits as an object.
    huge = array.dtype == object and all(isinstance(v, int | float) for v in array.flat)
    if array.dtype.kind not in "biuf" and not huge:
        given = f"an array of {array.dtype}" if array.ndim else repr(value)
        raise TypeError(f"{name} must hold whole numbers, but it is {given}")
    return array


def integers(name: str, value: Any, low: int, high: int, namer: Namer | None = None) -> Ints:
    """`value` as an array, uncopied, once each entry is known to be whole and within bounds."""
    array = numbers(name, value)
    if array.dtype == bool:
        array = array.view(np.uint8)
    if not array.size:
        return array
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        above = limits.min >= low or int(array.min()) >= low
        if above and (limits.max <= high or int(array.max()) <= high):
            return array
        bad = (array < low) | (array > high)
    else:
        wide = array.astype(np.float64) if array.dtype.itemsize < 8 else array
        with np.errstate(invalid="ignore"):
            # `high + 1` is exact as a float, where 2^63 - 1 is not.
            bad = (wide < low) | (wide >= high + 1) | (wide % 1 != 0)
        if not np.any(bad):
            return array
    index = tuple(map(int, np.unravel_index(np.argmax(bad), array.shape)))
    if namer:
        name = namer(index)
    elif index:
        name = f"{name}{list(index)}"
    raise ValueError(f"{name} is {array[index]}, but it must be a whole number in {low}..{high}")


def integer(name: str, value: Any, low: int, high: int = INT32[1]) -> int:
    array = integers(name, value, low, high)
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}, but it must be one number")
    return int(array)


def each(name: str, value: Any, count: int, bounds: tuple[int, int], what: str) -> Ints:
    """A checked copy of `value` with `count` entries. One number is repeated for each `what`."""
    array = numbers(name, value)
    if array.shape not in ((), (count,)):
        raise ValueError(
            f"{name} has shape {array.shape}, but it must be one number, "
            f"or {count}: one for each {what}"
        )
    dtype = np.int32 if bounds[1] <= INT32[1] else np.int64
    return np.broadcast_to(integers(name, array, *bounds).astype(dtype), (count,))
