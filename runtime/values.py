"""Values as the host holds them, and checked conversions from the user's objects.

A real scalar is a Python bool, int or float that its type holds exactly. Anything else (a complex
number, a struct, a fixed array) is `bytes` in the type's layout.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..dsl import ir
from ..dsl.types import BOOL, F32, F64, Fixed, Scalar, Struct, Type, members
from . import dtypes

Host = np.ndarray[Any, Any]
NUMBERS = (bool, int, float, complex)

_CODES = {
    **{"bool": "?", "f16": "e", "f32": "f", "f64": "d"},
    **{"i8": "b", "i16": "h", "i32": "i", "i64": "q"},
    **{"u8": "B", "u16": "H", "u32": "I", "u64": "Q"},
}
_pack_f32, _unpack_f32 = struct.Struct("=f").pack, struct.Struct("=f").unpack


def is_real(type: Type) -> bool:
    return isinstance(type, Scalar) and type.kind != "complex"


def code(type: Type) -> str:
    """The `struct` module's format for a host value."""
    return _CODES[str(type)] if is_real(type) else f"{type.dtype.itemsize}s"


def layout_format(fields: list[tuple[str, int]], size: int = 0) -> str:
    """A format that puts each code at its offset, and pads to `size`."""
    parts, end = [], 0
    for field, offset in fields:
        parts.append(f"{offset - end}x{field}")
        end = offset + struct.calcsize(f"={field}")
    return f"={''.join(parts)}{max(size - end, 0)}x"


def member_offsets(type: Type) -> list[int]:
    if isinstance(type, Struct):
        return [type.offset(name) for name, _ in type.fields]
    return [k * part.dtype.itemsize for k, (_, part) in enumerate(members(type))]


def members_format(type: Type) -> str:
    codes = [code(part) for _, part in members(type)]
    return layout_format(list(zip(codes, member_offsets(type), strict=True)), type.dtype.itemsize)


def round_f32(value: float) -> float:
    try:
        rounded: float = _unpack_f32(_pack_f32(value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)
    return rounded


def from_constant(constant: ir.Const) -> Any:
    type = constant.type
    if is_real(type):
        return constant.value
    parts = zip(members(type), constant.value, strict=True)
    items = (from_constant(ir.Const(part, value)) for (_, part), value in parts)
    return struct.pack(members_format(type), *items)


def from_bytes(type: Type, data: bytes) -> Any:
    return struct.unpack("=" + code(type), data)[0]


def to_numpy(type: Type, value: Any) -> Host:
    """A 0-d array, or for a fixed array one of its shape. It is a view if `value` is mutable."""
    if is_real(type):
        return np.array(value, type.dtype)
    data = value if isinstance(value, bytearray) else bytearray(value)
    return np.frombuffer(data, type.dtype.base).reshape(type.dtype.shape)


def _kind_of(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    return "None" if value is None else type(value).__name__


def _number(type: Scalar, value: Any, what: str) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    wanted: Any = {
        "bool": (bool, np.bool_),
        "float": (int, float, np.integer, np.floating, np.bool_),
        "complex": (int, float, complex, np.number, np.bool_),
    }.get(type.kind, (int, np.integer, np.bool_))
    if not isinstance(value, wanted):
        raise TypeError(f"{what} must be {type}, but it is {_kind_of(value)}")
    if type is BOOL:
        return bool(value)
    if type.is_integer:
        low, high = type.limits
        if not low <= int(value) <= high:
            shown = value if int(value).bit_length() < 256 else "a huge integer"
            raise ValueError(f"{what} is {shown}, which does not fit {type} ({low} to {high})")
        return int(value)
    try:
        with np.errstate(all="ignore"):
            number = type.dtype.type(value)
    except OverflowError:
        raise ValueError(f"{what} is an integer too large for {type}") from None
    return number.tobytes() if type.kind == "complex" else float(number)


def _fixed(type: Fixed, value: Any, what: str, defaults: Defaults) -> bytes:
    exact = (type.dtype.base, type.shape)
    if isinstance(value, np.ndarray) and (value.dtype, value.shape) == exact:
        return value.tobytes()
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        raise TypeError(f"{what} must be {type}, but it is {_kind_of(value)}")
    if len(value) != type.length:
        raise ValueError(f"{what} must have {type.length} items, but it has {len(value)}")
    items = (convert(type.item, item, f"{what}[{k}]", defaults) for k, item in enumerate(value))
    return struct.pack(members_format(type), *items)


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """The fields of a dict, a NumPy record or an instance of a struct."""
    record = getattr(value, "_gk_record", value)
    if isinstance(record, np.void | np.ndarray) and record.ndim == 0 and record.dtype.names:
        return {name: record[name] for name in record.dtype.names}
    return value if isinstance(value, Mapping) else None


def _struct(type: Struct, value: Any, what: str, defaults: Defaults) -> bytes:
    given = fields_of(value)
    if given is None:
        raise TypeError(
            f"{what} must be {type} (an instance, a dict or a record), but it is {_kind_of(value)}"
        )
    fields, fallback = dict(type.fields), defaults(type)
    if unknown := [name for name in given if name not in fields]:
        raise TypeError(f"{what} has a field {unknown[0]!r}, but {dtypes.describe(type)} has not")
    if missing := [name for name in fields if name not in given and name not in fallback]:
        raise TypeError(f"{what} lacks the field {missing[0]!r} of {dtypes.describe(type)}")
    items = (
        convert(part, given[name] if name in given else fallback[name], f"{what}.{name}", defaults)
        for name, part in type.fields
    )
    return struct.pack(members_format(type), *items)


# Gives a struct's default fields, as objects that `convert` takes.
Defaults = Callable[[Struct], Mapping[str, Any]]


def convert(type: Type, value: Any, what: str, defaults: Defaults = lambda _: {}) -> Any:
    """The host value for `value`. Errors call it `what`."""
    if isinstance(type, Struct):
        return _struct(type, value, what, defaults)
    if isinstance(type, Fixed):
        return _fixed(type, value, what, defaults)
    return _number(type, value, what)


def shortcut(type: Type, kind: type, name: str, slow: str) -> str:
    """Python that converts the variable `name`, of class `kind`, to a host value of `type`.

    `slow` is Python that calls `convert` on the variable. The result does the same, but skips that
    call in the common cases.
    """
    if issubclass(kind, float) and type is F32:
        # Veltkamp's splitting, by 2**29 + 1, rounds to the 24 bits of a normal f32, ties to even.
        split = f"(big := {name} * 536870913.0) - (big - {name})"
        plain = name if kind is float else f"{name} := float({name})"
        normal = f"1.2e-38 < ({plain}) < 3e38 or -3e38 < {name} < -1.2e-38"
        return f"{split} if {normal} or not {name} else round_f32({name})"
    if (kind is float and type is F64) or (kind is bool and type is BOOL):
        return name
    if kind is int and isinstance(type, Scalar):
        if type.is_integer:
            return f"{name} if {type.limits[0]} <= {name} <= {type.limits[1]} else {slow}"
        if type in (F32, F64):
            return f"float({name}) if -16777216 <= {name} <= 16777216 else {slow}"
    if isinstance(type, Scalar) and is_real(type) and kind is type.dtype.type:
        return f"{({'float': 'float', 'bool': 'bool'}).get(type.kind, 'int')}({name})"
    if getattr(kind, "_gk_type", None) == type:
        return f"bytes({name}._gk_data)"
    return slow


def as_shape(shape: Any) -> tuple[int, ...]:
    several = isinstance(shape, list | tuple) or (isinstance(shape, np.ndarray) and shape.ndim)
    return tuple(map(operator.index, shape if several else (shape,)))
