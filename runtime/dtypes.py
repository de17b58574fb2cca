"""Conversions between NumPy's dtypes and the language's types."""

from __future__ import annotations

import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from ..dsl.ir import ops
from ..dsl.types import SCALARS, Fixed, Scalar, Struct, Type

DType = np.dtype[Any]

_SCALARS = {(t.dtype.kind, t.dtype.itemsize): t for t in SCALARS.values()}


@lru_cache(maxsize=512)
def type_of(dtype: DType) -> Type:
    """The type with the same values, whatever the byte order and the fields' offsets."""
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return reduce(Fixed, reversed(shape), type_of(base))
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
    """Whether a store may convert: within a kind, or up from bool to integer, float and complex."""
    ranks = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}
    if isinstance(source, Scalar) and isinstance(to, Scalar):
        return ranks[source.kind] <= ranks[to.kind]
    return same_values(source, to)


def _field_bytes(dtype: DType) -> int:
    if not dtype.base.names:
        return dtype.itemsize
    return math.prod(dtype.shape) * sum(_field_bytes(dtype.base[n]) for n in dtype.base.names)


def may_hide_data(array: np.ndarray[Any, Any]) -> bool:
    """Whether gaps between its fields may hold something, as those of `records[["a", "c"]]` do."""
    dtype = array.dtype
    if not dtype.names or _field_bytes(dtype) == dtype.itemsize:
        return False
    # A view of some fields has its base's `isalignedstruct`, so that alone does not tell.
    base = array.base
    while isinstance(base, np.ndarray) and base.dtype == dtype:
        base = base.base
    return isinstance(base, np.ndarray) or not dtype.isalignedstruct


def _saturated(floats: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """Floats that are ready to be stored as integers of `dtype`.

    NumPy's cast is undefined for NaN and for floats out of range, so those get the language's cast.
    """
    type = _SCALARS[dtype.kind, dtype.itemsize]
    low, high = type.limits
    if not floats.size or (low <= float(floats.min()) and float(floats.max()) <= high):
        return floats
    return ops.apply("cast", type, [floats])


def assign(target: np.ndarray[Any, Any], source: np.ndarray[Any, Any]) -> None:
    """`target[...] = source`, with the language's casts and with fields paired by name."""
    if target.dtype.names and (target.dtype != source.dtype or may_hide_data(target)):
        for name in target.dtype.names:
            assign(target[name], source[name])
        return
    with np.errstate(all="ignore"):
        if source.dtype.kind == "f" and target.dtype.kind in "iu":
            source = _saturated(source, target.dtype)
        np.copyto(target, source, casting="unsafe")


def packed(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """`array` as a row-major array of `dtype`; itself if it already is one."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    result = np.zeros(array.shape, dtype) if dtype.names else np.empty(array.shape, dtype)
    assign(result, array)
    return result


def widened(dtype: DType) -> DType:
    """The type in which NumPy adds or multiplies."""
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))
