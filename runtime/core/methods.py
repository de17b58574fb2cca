"""The methods and attributes that `Array` shares with NumPy's `ndarray`.

Most are the function of the same name in `gk.np`, with the array as its first argument.
"""

# These methods take an `Array` as `self`, which mypy allows only with this.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import views
from .operators import Operators, downloaded, numpy_namespace

if TYPE_CHECKING:
    from .array import Array

# NumPy's functions of these names would call a method below, and so stay on the device.
_DELEGATING = {"amax", "amin", "around", "imag", "moveaxis", "real", "rollaxis", "transpose"}
_DELEGATING |= {"argpartition", "compress", "cumulative_prod", "cumulative_sum", "reshape"}
_HOST = np.empty(0)


def _function(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return getattr(numpy_namespace(), name)(self, *arguments, **options)

    method.__name__, method.__qualname__ = name, f"Array.{name}"
    method.__doc__ = f"`gk.np.{name}` of this array."
    _DELEGATING.add(name)
    return method


class Flags(NamedTuple):
    """How an array lies in memory. As in NumPy, `flags["C_CONTIGUOUS"]` works too."""

    c_contiguous: bool
    f_contiguous: bool
    writeable: bool

    def __getitem__(self, name: Any) -> Any:
        return getattr(self, {"C": "c_contiguous", "F": "f_contiguous"}.get(name, name.lower()))


class Flat:
    """`a.flat`: the elements of `a` in row-major order, to read, write or iterate over."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, int) and -len(self) <= key < len(self):
            return self._array[np.unravel_index(key % len(self), self._array.shape)]
        return self._array.reshape(-1)[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        array, gk_np = self._array, numpy_namespace()
        gk_np.put(array, gk_np.arange(array.size, device=array.device)[key], value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return self._array.__array__(dtype, copy).reshape(-1)


def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    return 0 in shape or views.merged(shape, strides)[1] in ((), (itemsize,))


class Methods(Operators):
    __slots__ = ()

    all = _function("all")
    any = _function("any")
    argmax = _function("argmax")
    argmin = _function("argmin")
    argpartition = _function("argpartition")
    argsort = _function("argsort")
    choose = _function("choose")
    clip = _function("clip")
    cumprod = _function("cumprod")
    cumsum = _function("cumsum")
    diagonal = _function("diagonal")
    dot = _function("dot")
    max = _function("max")
    mean = _function("mean")
    min = _function("min")
    nonzero = _function("nonzero")
    prod = _function("prod")
    put = _function("put")
    ravel = _function("ravel")
    repeat = _function("repeat")
    round = _function("round")
    searchsorted = _function("searchsorted")
    squeeze = _function("squeeze")
    std = _function("std")
    sum = _function("sum")
    swapaxes = _function("swapaxes")
    take = _function("take")
    trace = _function("trace")
    var = _function("var")

    @property
    def itemsize(self: Array) -> int:
        return self.dtype.itemsize

    @property
    def flags(self: Array) -> Flags:
        shape, strides, size = self.shape, self.strides, self.itemsize
        columns = _is_packed(shape[::-1], strides[::-1], size)
        return Flags(_is_packed(shape, strides, size), columns, self.layout.writable)

    @property
    def flat(self: Array) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self: Array, value: Any) -> None:
        Flat(self)[:] = value

    def _part(self: Array, index: int) -> Array:
        part = np.finfo(self.dtype).dtype
        view = self.restrided(self.shape, self.strides, index * part.itemsize, part)
        return view[()] if self.is_scalar else view

    @property
    def real(self: Array) -> Array:
        """A view of the real parts."""
        return self._part(0) if self.dtype.kind == "c" else self

    @real.setter
    def real(self: Array, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Array) -> Array:
        """A view of the imaginary parts; or for a real dtype, new zeros."""
        if self.dtype.kind == "c":
            return self._part(1)
        zeros: Array = numpy_namespace().zeros_like(self)
        return zeros[()] if self.is_scalar else zeros

    @imag.setter
    def imag(self: Array, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"an array of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    def conj(self: Array) -> Array:
        """The complex conjugates; or for a real dtype, the array itself."""
        result: Array = numpy_namespace().conj(self) if self.dtype.kind == "c" else self
        return result

    conjugate = conj

    def copy(self: Array, order: str = "C") -> Array:
        """A copy, in row-major memory unless `order` is "F"."""
        result: Array = numpy_namespace().copy(self, order)
        return result[()] if self.is_scalar else result

    def astype(self: Array, dtype: Any, *, casting: Any = "unsafe", copy: bool = True) -> Array:
        """The elements in another dtype. Floats become integers by truncating and saturating."""
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"the rule {casting!r} does not cast {self.dtype} to {np.dtype(dtype)}")
        result: Array = numpy_namespace().astype(self, dtype, copy=copy)
        return result

    def flatten(self: Array, order: str = "C") -> Array:
        """A copy of the elements, as a vector."""
        return self.reshape(-1, order=order, copy=True)

    def transpose(self: Array, *axes: Any) -> Array:
        """A view with the axes reversed, or in the given order."""
        order = axes[0] if len(axes) == 1 else axes or None
        result: Array = numpy_namespace().transpose(self, order)
        return result

    def view(self: Array, dtype: Any = None) -> Array:
        """A view that reads the same bytes as another dtype.

        If the dtypes differ in size, the last axis must be contiguous, and its length changes.
        """
        to = self.dtype if dtype is None else np.dtype(dtype)
        shape, strides = self.shape, self.strides
        if to != self.dtype and (to.kind not in "iufc" or not to.isnative):
            raise TypeError(f"an array cannot be viewed as {to}; convert it with astype")
        if to.itemsize != self.itemsize:
            if not shape or not _is_packed(shape[-1:], strides[-1:], self.itemsize):
                raise ValueError(f"a view as {to} needs a last axis that is contiguous")
            length, spare = divmod(shape[-1] * self.itemsize, to.itemsize)
            if spare:
                raise ValueError(f"the last axis does not hold a whole number of {to}")
            shape, strides = (*shape[:-1], length), (*strides[:-1], to.itemsize)
        view = self.restrided(shape, strides, 0, to)
        return view[()] if self.is_scalar else view

    def compress(self: Array, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """`gk.np.compress` of this array."""
        return numpy_namespace().compress(condition, self, axis, out)

    def fill(self: Array, value: Any) -> None:
        """Sets every element to one value."""
        self[...] = numpy_namespace().full((), value, self.dtype, device=self.device)

    def sort(self: Array, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
        """Sorts the array in place."""
        self[...] = numpy_namespace().sort(self, int(axis), kind, stable=stable)

    def partition(self: Array, kth: Any, axis: int = -1) -> None:
        """`gk.np.partition`, in place."""
        self[...] = numpy_namespace().partition(self, kth, int(axis))

    def tolist(self: Array) -> Any:
        """Waits, and gives the elements as nested lists of Python values."""
        return self._on_host().tolist()

    def tobytes(self: Array, order: Any = "C") -> bytes:
        """Waits, and gives the elements' bytes."""
        return self._on_host().tobytes(order)

    def __round__(self: Array, ndigits: int | None = None) -> Any:
        """Waits, and rounds a single number as NumPy's scalars do."""
        if self.shape:
            raise TypeError("round takes a single number; for an array, use its method round")
        return round(self._on_host()[()], ndigits)

    def __trunc__(self: Array) -> int:
        return int(self)

    def __divmod__(self: Array, other: Any, /) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Array, other: Any, /) -> tuple[Array, Array]:
        return other // self, other % self

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        """NumPy calls this for a function that is given a `gk.Array`. Its result is NumPy's."""
        if function.__name__ in _DELEGATING:
            if any(
                isinstance(x, Methods)
                for x in (options.get("out"), *arguments[: function is np.put])
            ):
                raise TypeError(f"NumPy's {function.__name__} cannot write to a gk.Array")
            arguments = tuple(map(downloaded, arguments))
            options = {name: downloaded(x) for name, x in options.items()}
        # This runs NumPy's own code, as if no argument had such a method.
        return _HOST.__array_function__(function, (np.ndarray,), arguments, options)
