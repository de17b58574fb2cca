"""Everything about an array but its address. Layouts are interned, so launches key on identity."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import DType, natural

if TYPE_CHECKING:
    from .backend import Backend

Shape = tuple[int, ...]


class Layout:
    """`low` and `high` bound the bytes that the elements span, counted from the first element."""

    __slots__ = (
        "aligned",
        "backend",
        "contiguous",
        "dtype",
        "high",
        "low",
        "misalignment",
        "nbytes",
        "shape",
        "strides",
        "writable",
    )

    def __init__(
        self,
        backend: Backend,
        dtype: DType,
        shape: Shape,
        strides: Shape,
        misalignment: int,
        writable: bool,
    ) -> None:
        self.backend, self.dtype, self.shape, self.strides = backend, dtype, shape, strides
        self.misalignment, self.writable = misalignment, writable
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.low, self.high = extent(shape, strides, dtype.itemsize)
        used = [s for n, s in zip(shape, strides, strict=True) if n > 1]
        dense = [s for n, s in zip(shape, row_major(shape, dtype.itemsize), strict=True) if n > 1]
        self.contiguous = not self.nbytes or used == dense
        self.aligned = (
            not self.nbytes or math.gcd(misalignment, *used) % natural(dtype).alignment == 0
        )


# Equal layouts are normally one object. If the cache drops one, the next is a new object, which
# costs only a miss in the tables that are keyed by layouts.
intern = lru_cache(maxsize=8192)(Layout)


@lru_cache(maxsize=4096)
def dense(backend: Backend, dtype: DType, shape: Shape) -> Layout:
    """The layout of new storage."""
    return intern(backend, dtype, shape, row_major(shape, dtype.itemsize), 0, True)


def row_major(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


@lru_cache(maxsize=1024)
def extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The range of bytes that the elements span, counted from the first element."""
    if 0 in shape:
        return 0, 0
    reach = [(n - 1) * s for n, s in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + itemsize


class _Interface:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def at_address(
    address: int, dtype: DType, shape: Shape, strides: Shape, owner: object, writable: bool = True
) -> np.ndarray[Any, Any]:
    """A NumPy array over this address, which keeps `owner` alive."""
    raw = f"|V{dtype.itemsize}"
    interface = {
        "version": 3,
        "data": (address or 256, not writable),
        "typestr": raw,
        "descr": [("", raw)],  # the default, but NumPy 2.1 crashes without it
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(_Interface(interface, owner)).view(dtype)


def phantom(
    dtype: DType, shape: Shape, strides: Shape, address: int = 1 << 46
) -> np.ndarray[Any, Any]:
    """An array with no memory behind it, for NumPy's arithmetic on views. It must not be read."""
    return at_address(address, dtype, shape, strides, None)


def address_of(array: np.ndarray[Any, Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


Window = tuple[int, Shape, Shape]  # item size, shape and strides


@lru_cache(maxsize=1024)
def windows_overlap(a: Window, b: Window, distance: int) -> bool:
    """Whether two views share a byte, if `b` starts `distance` bytes after `a`.

    It says yes if NumPy cannot decide in reasonable time.
    """
    left, right = (
        phantom(np.dtype(f"V{size}"), shape, strides, (1 << 46) + offset)
        for (size, shape, strides), offset in ((a, 0), (b, distance))
    )
    try:
        return bool(np.shares_memory(left, right, max_work=1_000_000))
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=1024)
def repeats_elements(window: Window) -> bool:
    """Whether two indices reach the same byte, as in a broadcast or a sliding window."""
    size, shape, strides = window
    if 0 in shape:
        return False
    axes = sorted((abs(s), n) for n, s in zip(shape, strides, strict=True) if n > 1)
    reach = size
    for k, (stride, length) in enumerate(axes):
        if stride < reach:
            # Test whether index 0 of this axis shares a byte with its other indices.
            lengths, inner = tuple(n for _, n in axes[:k]), tuple(s for s, _ in axes[:k])
            rest = (size, (*lengths, length - 1), (*inner, stride))
            if windows_overlap((size, lengths, inner), rest, stride):
                return True
        reach += stride * (length - 1)
    return False
