"""Between NumPy's dtypes and the language's types."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ..dsl.types import SCALARS, Fixed, Scalar, Struct, Type

DType = np.dtype[Any]

_SCALARS = {(t.dtype.kind, t.dtype.itemsize): t for t in SCALARS.values()}


@lru_cache(maxsize=512)
def type_of(dtype: DType) -> Type:
    """The type with the same values, whatever the byte order and the fields' offsets."""
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        type = type_of(base)
        for length in reversed(shape):
            type = Fixed(type, length)
        return type
    if dtype.names and dtype.itemsize:
        return Struct("record", tuple((name, type_of(dtype[name])) for name in dtype.names))
    if (dtype.kind, dtype.itemsize) not in _SCALARS:
        raise TypeError(f"gk has no type for the dtype {dtype}")
    return _SCALARS[dtype.kind, dtype.itemsize]


def natural(dtype: Any) -> DType:
    """The dtype that devices use for these values: native byte order and C's layout."""
    return type_of(np.dtype(dtype)).dtype


def same_values(a: Type, b: Type) -> bool:
    """Whether the types differ at most in their structs' names and the order of fields."""
    if isinstance(a, Struct) and isinstance(b, Struct):
        fields = dict(b.fields)
        return len(a.fields) == len(fields) and all(
            name in fields and same_values(type, fields[name]) for name, type in a.fields
        )
    if isinstance(a, Fixed) and isinstance(b, Fixed):
        return a.length == b.length and same_values(a.item, b.item)
    return a is b


def describe(type: Type) -> str:
    if isinstance(type, Struct):
        fields = ", ".join(f"{name}: {describe(field)}" for name, field in type.fields)
        return f"{type.name} {{{fields}}}"
    return str(type)


def converts(source: Type, to: Type) -> bool:
    """Whether storing converts: within a kind, or up from bool to integer, float and complex."""
    ranks = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}
    if isinstance(source, Scalar) and isinstance(to, Scalar):
        return ranks[source.kind] <= ranks[to.kind]
    return same_values(source, to)


def assign(target: np.ndarray[Any, Any], source: np.ndarray[Any, Any]) -> None:
    """`target[...] = source`, but fields pair up by name, where NumPy goes by position."""
    # Gaps between fields may hold the other fields of a larger record.
    if target.dtype.names and not (target.dtype == source.dtype and target.dtype.isalignedstruct):
        for name in target.dtype.names:
            assign(target[name], source[name])
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="unsafe")


def packed(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """`array` as a row-major array of `dtype`; itself if it already is one."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    result = np.zeros(array.shape, dtype) if dtype.names else np.empty(array.shape, dtype)
    assign(result, array)
    return result
