"""The methods of `Array` that need the layers above this one, such as its operators.

This is the only module whose imports may run upwards. They are inside functions, because the upper
layers import `Array`. Each arithmetic operator is a function of `gk.array_api`.
"""

# The methods of `Operators` take an `Array` as `self`, which mypy allows only with this.
# mypy: disable-error-code="misc"

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from . import views

if TYPE_CHECKING:
    from .array import Array
    from .backend import Device

Binary = Callable[[Any, Any], "Array"]

_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_COMPARISONS = {
    getattr(np, name): name
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
}
# For each NumPy ufunc that an operator calls, the name of the function in `gk.array_api`.
_REFLECTED: dict[np.ufunc, str] = dict(_COMPARISONS)


@cache
def namespace() -> Any:
    from ... import array_api

    return array_api


@cache
def numpy_namespace() -> Any:
    from ... import np as gk_np

    return gk_np


@cache
def _elements() -> Any:
    """Cached, because an import statement would slow every `a[k]`."""
    from .. import elements

    return elements


@cache
def _creation() -> Any:
    from .. import creation

    return creation


def _picks(key: Any) -> bool:
    """Whether an index holds a mask or an array of integers. A 0-d one counts as an integer."""
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is int or type(item) is slice:
            continue
        if isinstance(item, list | tuple | range | bool | np.bool_):
            return True
        is_array = isinstance(item, Operators | np.ndarray)
        if is_array and (item.ndim or item.dtype.kind not in "iu"):
            return True
    return False


def downloaded(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Operators) else x


def _unary(name: str) -> Callable[[Any], Array]:
    def method(self: Any, /) -> Any:
        return getattr(namespace(), name)(self)

    return method


def _from_sequence(array: Any, name: str, other: Any) -> Any:
    """An operand that is a sequence, as an array. None if the operator does not take `other`."""
    if not isinstance(other, list | tuple | range):
        return None
    if name == "multiply" and array.is_scalar:  # as with NumPy's scalars, this repeats a list
        return None
    return namespace().asarray(other, device=array.device)


def _forward(name: str) -> Binary:
    def method(self: Any, other: Any, /) -> Any:
        if (
            not isinstance(other, _OPERANDS)
            and (other := _from_sequence(self, name, other)) is None
        ):
            return NotImplemented
        return getattr(namespace(), name)(self, other)

    return method


def _binary(name: str) -> tuple[Binary, Binary, Binary]:
    """Makes the three methods of one operator, such as `__add__`, `__radd__` and `__iadd__`."""
    _REFLECTED[getattr(np, name)] = name

    def reflected(self: Any, other: Any, /) -> Any:
        if (
            not isinstance(other, _OPERANDS)
            and (other := _from_sequence(self, name, other)) is None
        ):
            return NotImplemented
        return getattr(namespace(), name)(other, self)

    def in_place(self: Any, other: Any, /) -> Any:
        if self._is_rebound():
            return NotImplemented
        if (
            not isinstance(other, _OPERANDS)
            and (other := _from_sequence(self, name, other)) is None
        ):
            return NotImplemented
        return namespace().indexing.update(self, getattr(namespace(), name)(self, other))

    return _forward(name), reflected, in_place


class Operators:
    __slots__ = ()
    __array_priority__ = 100  # so that the operators of NumPy's subclasses leave the work to these

    def to_device(self: Array, device: Device | str, /, *, stream: Any = None) -> Array:
        """The array on `device`: itself if it is there, else a copy, made on `stream` if given."""
        from ..arrays.streams import Stream
        from ..creation import asarray

        if stream is not None and not isinstance(stream, Stream):
            raise TypeError(f"stream must be a gk.Stream, not {type(stream).__name__}")
        with stream or contextlib.nullcontext():
            return asarray(self, device=device)

    def __getitem__(self: Array, key: Any, /) -> Array:
        layout = self.layout
        if found := views.plain_index(layout.shape, layout.strides, key):
            shape, strides, offset = found
            if shape:
                return self.restrided(shape, strides, offset)
            return self if self.is_scalar else _elements().value_at(self, offset)
        if isinstance(key, str):
            view = self.field_view(key)
            return _elements().value_at(view, 0) if self.is_element and not view.shape else view
        if _picks(key):
            picked: Array = namespace().indexing.select(self, key)
            return picked
        shape, strides, offset = views.index(layout.shape, layout.strides, key)
        if shape or key is ... or (isinstance(key, tuple) and any(item is ... for item in key)):
            return self.restrided(shape, strides, offset)
        return self if self.is_scalar else _elements().value_at(self, offset)

    def __setitem__(self: Array, key: Any, value: Any, /) -> None:
        layout, assign = self.layout, _creation().assign
        if found := views.plain_index(layout.shape, layout.strides, key):
            assign(self.restrided(*found), value)
        elif isinstance(key, str):
            if self.is_element and self.dtype.names:
                _elements().set_field(self, key, value)
            else:
                assign(self.field_view(key), value)
        elif _picks(key):
            namespace().indexing.place(self, key, value)
        else:
            assign(self.restrided(*views.index(self.shape, self.strides, key)), value)

    def item(self: Array, *index: Any) -> Any:
        """Waits, and gives the only element as a Python value; or the one at an index.

        A single integer counts the elements in row-major order.
        """
        if index:
            key = index[0] if len(index) == 1 else index
            return (self[key] if isinstance(key, tuple) else self.flat[key]).item()
        if self.layout.nbytes != self.layout.dtype.itemsize:
            raise ValueError(f"an array of shape {self.shape} is not one value")
        return _elements().item(self)

    def _on_host(self: Array) -> np.ndarray[Any, Any]:
        """A download that the user asked for, so `gk.no_transfers` allows it."""
        host: np.ndarray[Any, Any] = _elements().to_numpy(self)
        return host

    def _is_rebound(self: Array) -> bool:
        """Whether `x += y` means `x = x + y`, as for NumPy's scalars.

        A replay cannot rebind a name, so a scalar from before a recording is updated in place.
        """
        return self.is_scalar and not _elements().predates_recording(self)

    def __array__(self: Array, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a gk.Array becomes a NumPy array by a copy; np.from_dlpack shares")
        result: np.ndarray[Any, Any] = _elements().implicitly_to_numpy(self)
        return result if dtype is None else result.astype(dtype, copy=False)

    def __reduce__(self: Array) -> tuple[Any, ...]:
        from ..creation import pickled

        return pickled(self)

    def __copy__(self: Array) -> Array:
        from ..creation import asarray

        return asarray(self, copy=True)

    def __deepcopy__(self: Array, memo: object) -> Array:
        return self.__copy__()

    def _exported(self: Array) -> Array:
        """The array to export.

        An element gives a writable view of its own copy, because some libraries refuse read-only
        memory.
        """
        exported: Array = _elements().writable(self) if self.is_element else self.stored()
        return exported

    def __dlpack__(
        self: Array,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        from ..arrays.exchange import export_dlpack

        return export_dlpack(self._exported(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Array) -> tuple[int, int]:
        from ..arrays.exchange import dlpack_device

        return dlpack_device(self.stored())

    @property
    def __cuda_array_interface__(self: Array) -> dict[str, Any]:
        from ..arrays.exchange import export_cuda_interface

        return export_cuda_interface(self._exported() if self.is_element else self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """NumPy calls this for a ufunc that is given a `gk.Array`.

        `host + x` runs on the device. Anything else, such as `host += x` or `np.sin(x)`, downloads
        `x` and runs in NumPy.
        """
        if method == "__call__" and not options and ufunc in _REFLECTED:
            first, second = inputs
            if isinstance(first, np.ndarray | np.generic):
                # NumPy passes a scalar that is compared as a 0-d array, so turn it back into a
                # scalar.
                compared = ufunc in _COMPARISONS and not first.ndim
                return getattr(namespace(), _REFLECTED[ufunc])(
                    np.asarray(first)[()] if compared else first, second
                )
        written = (*options.get("out", ()), *inputs[: method == "at"])
        if any(isinstance(x, Operators) for x in written):
            raise TypeError(f"NumPy's {ufunc.__name__} cannot write to a gk.Array")
        named = {name: downloaded(x) for name, x in options.items()}
        return getattr(ufunc, method)(*map(downloaded, inputs), **named)

    def __contains__(self, value: Any, /) -> bool:
        return bool(namespace().any(namespace().equal(self, value)))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """`gk.array_api`."""
        if api_version not in _VERSIONS:
            known = ", ".join(filter(None, _VERSIONS))
            raise ValueError(f"api_version is {api_version!r}, but gk.array_api has only {known}")
        return namespace()

    __abs__ = _unary("abs")
    __invert__ = _unary("bitwise_invert")
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")

    __eq__: Any = _forward("equal")
    __ne__: Any = _forward("not_equal")
    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = _binary("pow")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("bitwise_right_shift")


_OPERANDS = (Operators, float, int, complex, np.ndarray, np.number, np.bool_)
