"""Scalar types, `ndarray`, and questions about dtypes and shapes. None of this reads an element."""

from __future__ import annotations

import builtins
from typing import Any

import numpy
from numpy import (
    complexfloating,
    dtype,
    floating,
    generic,
    inexact,
    integer,
    issubdtype,
    number,
    promote_types,
    signedinteger,
    unsignedinteger,
)

from .. import array_api as xp
from ..runtime.core.array import Array
from ._arguments import NUMBERS, array, cast, lengths, value

# fmt: off
__all__ = [
    "bool", "bool_", "byte", "can_cast", "cdouble", "complex64", "complex128", "complexfloating",
    "csingle", "double", "dtype", "finfo", "float16", "float32", "float64", "floating", "generic",
    "half", "iinfo", "inexact", "int8", "int16", "int32", "int64", "int_", "intc", "integer",
    "intp", "iscomplexobj", "isdtype", "isrealobj", "isscalar", "issubdtype", "ndarray", "ndim",
    "number", "promote_types", "result_type", "shape", "short", "signedinteger", "single", "size",
    "ubyte", "uint", "uint8", "uint16", "uint32", "uint64", "uintc", "uintp", "unsignedinteger",
    "ushort",
]
# fmt: on


class _ScalarType(type):
    """Makes a subclass of one of NumPy's scalar types stand for that type.

    The one difference is in a call such as `uint8(image)`, where NumPy's type would download.
    """

    def __call__(cls, x: Any = 0, /, *imag: Any) -> Any:
        theirs: Any = cls.__base__
        if imag or isinstance(x, (*NUMBERS, str)):
            return theirs(x, *imag)
        return value(cast(x, theirs) if type(x) is Array else xp.asarray(x, dtype=theirs))

    def __instancecheck__(cls, x: Any) -> builtins.bool:
        return issubclass(x.dtype.type if type(x) is Array and x.is_scalar else type(x), cls)

    def __subclasscheck__(cls, other: type) -> builtins.bool:
        return issubclass(other, cls.__mro__[1])

    def __eq__(cls, other: object) -> Any:
        return other is cls or other is cls.__base__ or NotImplemented

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _scalar_type(name: str) -> Any:
    return _ScalarType(name, (getattr(numpy, name),), {"__module__": __package__, "__slots__": ()})


bool = bool_ = _scalar_type("bool")
int8 = byte = _scalar_type("int8")
int16 = short = _scalar_type("int16")
int32 = intc = _scalar_type("int32")
int64 = int_ = intp = _scalar_type("int64")
uint8 = ubyte = _scalar_type("uint8")
uint16 = ushort = _scalar_type("uint16")
uint32 = uintc = _scalar_type("uint32")
uint64 = uint = uintp = _scalar_type("uint64")
float16 = half = _scalar_type("float16")
float32 = single = _scalar_type("float32")
float64 = double = _scalar_type("float64")
complex64 = csingle = _scalar_type("complex64")
complex128 = cdouble = _scalar_type("complex128")


class _ArrayType(type):
    def __call__(cls, shape: Any, dtype: Any = None) -> Array:
        return xp.empty(lengths(shape), dtype=dtype)

    def __instancecheck__(cls, x: Any) -> builtins.bool:
        return not x.is_scalar if type(x) is Array else isinstance(x, numpy.ndarray)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls


class ndarray(metaclass=_ArrayType):
    """For annotations and `isinstance`, which takes gk's arrays and NumPy's. A call is `empty`."""

    def __init_subclass__(cls) -> None:
        raise TypeError("gk.np.ndarray cannot have subclasses")


def _plain(x: Any) -> Any:
    """An array's dtype, or NumPy's own type for one of the scalar types above."""
    return x.dtype if type(x) is Array else x.__base__ if isinstance(x, _ScalarType) else x


def result_type(*arrays_and_dtypes: Any) -> Any:
    """The dtype that these arrays, dtypes and numbers promote to."""
    return numpy.result_type(*map(_plain, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> builtins.bool:
    """Whether the rule `casting` allows the conversion."""
    return numpy.can_cast(_plain(from_), to, casting)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether a dtype is of a kind, such as "integral"."""
    return xp.isdtype(dtype, kind)


def finfo(dtype: Any) -> Any:
    """The limits of a floating dtype."""
    return numpy.finfo(_plain(dtype))


def iinfo(int_type: Any) -> Any:
    """The limits of an integer dtype."""
    return numpy.iinfo(_plain(int_type))


def _described(x: Any) -> Any:
    """Something with the shape and dtype of `x`."""
    if isinstance(x, NUMBERS):
        return numpy.asarray(x)
    return x if isinstance(x, numpy.ndarray) else array(x)


def shape(a: Any) -> tuple[int, ...]:
    """The length of each axis."""
    return tuple(_described(a).shape)


def ndim(a: Any) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: Any, axis: int | None = None) -> int:
    """The number of elements, in all or along an axis."""
    return int(_described(a).size) if axis is None else shape(a)[axis]


def isscalar(element: Any) -> builtins.bool:
    """Whether it is a number, an element such as `a[k]`, or a function's 0-d result."""
    return element.is_scalar if type(element) is Array else numpy.isscalar(element)


def iscomplexobj(x: Any) -> builtins.bool:
    """Whether the dtype is complex."""
    return builtins.bool(_described(x).dtype.kind == "c")


def isrealobj(x: Any) -> builtins.bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)
