"""Everything about an array but its address. Layouts are interned, so launches key on identity."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import DType, natural

if TYPE_CHECKING:
    from .backend import Backend

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """The part of a layout that decides which operations and kernels accept an array.

    It has no lengths. So a table that is keyed by kinds serves `x[:n]` for every `n`.
    """

    backend: Backend
    dtype: DType
    rank: int
    aligned: bool
    assignable: bool  # it is writable, and no two indices reach the same byte
    pending: bool


_interned_kind = lru_cache(maxsize=4096)(Kind)


@lru_cache(maxsize=4096)
def _kind(
    backend: Backend, dtype: DType, rank: int, low_bits: int, assignable: bool, pending: bool
) -> Kind:
    """`low_bits` has each of the last four bits that is set in some element's address."""
    aligned = low_bits % natural(dtype).alignment == 0
    return _interned_kind(backend, dtype, rank, aligned, assignable, pending)


class Layout:
    """`low` and `high` bound the bytes that the elements span, counted from the first element.

    A pending array's layout has `stored`, which is the one that the array gets with its memory.
    """

    __slots__ = (
        "aligned",
        "backend",
        "contiguous",
        "dtype",
        "high",
        "kind",
        "low",
        "misalignment",
        "nbytes",
        "shape",
        "stored",
        "strides",
        "writable",
    )
    stored: Layout

    def __init__(
        self,
        backend: Backend,
        dtype: DType,
        shape: Shape,
        strides: Shape,
        misalignment: int,
        writable: bool,
        pending: bool = False,
    ) -> None:
        # A loop over slices of changing length comes here at every turn, so this is one pass.
        nbytes = high = dtype.itemsize
        low, bits, axis = 0, misalignment, len(shape)
        contiguous = nested = True
        while axis:
            axis -= 1
            if (n := shape[axis]) != 1:
                stride = strides[axis]
                if stride != nbytes:
                    contiguous = False
                if abs(stride) < high - low:
                    nested = False
                if stride < 0:
                    low += (n - 1) * stride
                else:
                    high += (n - 1) * stride
                bits |= stride
                nbytes *= n
        if not nbytes:
            low = high = bits = 0
            contiguous = nested = True
        assignable = writable and (nested or not repeats_elements((dtype.itemsize, shape, strides)))
        self.kind = kind = _kind(backend, dtype, len(shape), bits & 15, assignable, pending)
        self.backend, self.dtype, self.aligned = backend, dtype, kind.aligned
        self.shape, self.strides, self.contiguous = shape, strides, contiguous
        self.misalignment, self.writable = misalignment, writable
        self.nbytes, self.low, self.high = nbytes, low, high


# Equal layouts are normally one object. If the cache drops one, the next is a new object, which
# costs only a miss in the tables that are keyed by layouts.
intern = lru_cache(maxsize=8192)(Layout)


@lru_cache(maxsize=4096)
def dense(backend: Backend, dtype: DType, shape: Shape) -> Layout:
    """The layout of new storage."""
    return intern(backend, dtype, shape, row_major(shape, dtype.itemsize), 0, True)


def pending_form(stored: Layout) -> Layout:
    """The layout that an array has until it is computed, and gets the layout `stored`.

    It has a kind of its own. So no kernel's table has it, and a call with a pending array takes the
    path that starts the array.
    """
    old = stored
    layout = Layout(old.backend, old.dtype, old.shape, old.strides, 0, old.writable, True)
    layout.stored = stored
    return layout


def row_major(shape: Shape, itemsize: int) -> Shape:
    strides: Shape = ()
    for length in shape[::-1]:
        strides = (itemsize, *strides)
        itemsize *= length or 1
    return strides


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
    if not distance:
        return 0 not in a[1] and 0 not in b[1]
    # The elements of both lie on grids of this pitch. The grids of two columns never meet.
    if pitch := math.gcd(*a[2], *b[2]):
        if a[0] <= distance % pitch <= pitch - b[0]:
            return False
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
