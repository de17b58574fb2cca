"""An array's operators, each of which is a function of `gk.array_api`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .array import Array

Binary = Callable[[Any, Any], "Array"]

_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_COMPARISONS = {
    getattr(np, name): name
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
}
# By NumPy's ufunc, the function behind each operator.
_REFLECTED: dict[np.ufunc, str] = dict(_COMPARISONS)


@cache
def namespace() -> Any:
    from ... import array_api

    return array_api


def _downloaded(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Operators) else x


def _unary(name: str) -> Callable[[Any], Array]:
    def method(self: Any, /) -> Any:
        return getattr(namespace(), name)(self)

    return method


def _forward(name: str) -> Binary:
    def method(self: Any, other: Any, /) -> Any:
        # A sequence is refused by the function, or `x == [1, 2]` would quietly be False.
        if not isinstance(other, _OPERANDS) and not isinstance(other, list | tuple):
            return NotImplemented
        return getattr(namespace(), name)(self, other)

    return method


def _binary(name: str) -> tuple[Binary, Binary, Binary]:
    """The operator, its reflection, and its form in place."""
    _REFLECTED[getattr(np, name)] = name

    def reflected(self: Any, other: Any, /) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return getattr(namespace(), name)(other, self)

    def in_place(self: Any, other: Any, /) -> Any:
        if not isinstance(other, _OPERANDS) or self._is_rebound():
            return NotImplemented
        return namespace()._update(self, getattr(namespace(), name)(self, other))

    return _forward(name), reflected, in_place


class Operators:
    __slots__ = ()
    __array_priority__ = 100  # so that the operators of NumPy's subclasses leave the work to these

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """`host + x` is gk's work. The rest, such as `host += x`, is NumPy's, on a download."""
        if method == "__call__" and not options and ufunc in _REFLECTED:
            first, second = inputs
            if isinstance(first, np.ndarray | np.generic):
                # NumPy's scalars come to comparisons as 0-d arrays.
                compared = ufunc in _COMPARISONS and not first.ndim
                return getattr(namespace(), _REFLECTED[ufunc])(
                    np.asarray(first)[()] if compared else first, second
                )
        written = (*options.get("out", ()), *inputs[: method == "at"])
        if any(isinstance(x, Operators) for x in written):
            raise TypeError(f"NumPy's {ufunc.__name__} cannot write to a gk.Array")
        named = {name: _downloaded(x) for name, x in options.items()}
        return getattr(ufunc, method)(*map(_downloaded, inputs), **named)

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
