"""The types of values. Each has C's natural layout in memory, on every device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "int", "uint", "float", "complex"]


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number or a bool. There is one instance of each, so `is` compares them."""

    name: str
    kind: Kind
    dtype: np.dtype[Any]

    @property
    def bits(self) -> int:
        return self.dtype.itemsize * 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or of bool."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


@dataclass(frozen=True)
class Fixed:
    """An array that is a value. `real[2, 3]` is two items that are each `real[3]`."""

    item: Type
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *(self.item.shape if isinstance(self.item, Fixed) else ()))

    @property
    def element(self) -> Scalar | Struct:
        return self.item.element if isinstance(self.item, Fixed) else self.item

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype((self.element.dtype, self.shape))

    def __repr__(self) -> str:
        return f"{self.element}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Struct:
    """Named fields. Each instance of a generic struct is its own `Struct`, named like `S[f32]`."""

    name: str
    fields: tuple[tuple[str, Type], ...]
    variant: int = 0  # tells apart two files' structs that differ only in defaults or in `real`

    def __hash__(self) -> int:
        return hash(self.name)  # hashing the fields would walk every inner struct

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([(name, field.dtype) for name, field in self.fields], align=True)

    def offset(self, field: str) -> int:
        assert self.dtype.fields is not None
        return int(self.dtype.fields[field][1])

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class UntypedStruct(Struct):
    """An instance of a generic struct that holds untyped floats.

    `widths` has the two instances that it may become: the one for f32, and the one for f64.
    """

    widths: tuple[Struct, Struct]

    __hash__ = Struct.__hash__


Type = Scalar | Fixed | Struct

BOOL = Scalar("bool", "bool", np.dtype(np.bool_))
I8, I16, I32, I64 = (Scalar(f"i{8 * n}", "int", np.dtype(f"i{n}")) for n in (1, 2, 4, 8))
U8, U16, U32, U64 = (Scalar(f"u{8 * n}", "uint", np.dtype(f"u{n}")) for n in (1, 2, 4, 8))
F16, F32, F64 = (Scalar(f"f{8 * n}", "float", np.dtype(f"f{n}")) for n in (2, 4, 8))
C64, C128 = (Scalar(f"c{8 * n}", "complex", np.dtype(f"c{n}")) for n in (8, 16))

SCALARS = {
    t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64, C128)
}
# The types of untyped floats, which exist only until the pass `widths`. They act as f32 and c64,
# but their constants keep all of Python's digits, since that pass may make them f64 and c128.
UNTYPED = Scalar("f32", "float", F64.dtype)
UNTYPED_COMPLEX = Scalar("c64", "complex", C128.dtype)
_WIDTHS = {UNTYPED: (F32, F64), UNTYPED_COMPLEX: (C64, C128)}

_BY_WIDTH = {(t.kind, t.bits): t for t in SCALARS.values()}


# How `print` shows a float: with enough digits to tell it from every other float.
FLOAT_FORMATS = {F16.dtype: "%.5g", F32.dtype: "%.9g", F64.dtype: "%.17g"}


def scalar(kind: Kind, bits: int) -> Scalar:
    return _BY_WIDTH[kind, bits]


def is_integer(type: Type) -> bool:
    return isinstance(type, Scalar) and type.is_integer


def is_untyped(type: object) -> bool:
    element = type.element if isinstance(type, Fixed) else type
    return element is UNTYPED or element is UNTYPED_COMPLEX or isinstance(element, UntypedStruct)


def with_width(type: Type, wide: bool = False) -> Type:
    """Makes each untyped float in the type f32, or f64 if `wide`."""
    if not is_untyped(type):
        return type
    if isinstance(type, Fixed):
        return Fixed(with_width(type.item, wide), type.length)
    if isinstance(type, UntypedStruct):
        return type.widths[wide]
    assert isinstance(type, Scalar)
    return _WIDTHS[type][wide]


def untyped(type: Type) -> Type:
    """Makes f32 and c64 untyped, also in a fixed array. Any other type stays as it is."""
    if isinstance(type, Fixed):
        return Fixed(untyped(type.item), type.length)
    return UNTYPED if type is F32 else UNTYPED_COMPLEX if type is C64 else type


def may_match(a: Type, b: Type) -> bool:
    """Whether two types are the same, or could be once untyped floats get their widths."""
    return any(with_width(a, wide) == with_width(b, wide) for wide in (False, True))


def has_floats(type: Type) -> bool:
    return any(isinstance(part, Scalar) and part.kind == "float" for part in contained(type))


def members(type: Type) -> tuple[tuple[str | int, Type], ...]:
    """The parts of a value. A complex number has the two fields `real` and `imag`."""
    if isinstance(type, Struct):
        return type.fields
    if isinstance(type, Fixed):
        return tuple((k, type.item) for k in range(type.length))
    if type.kind == "complex":
        part = UNTYPED if type is UNTYPED_COMPLEX else scalar("float", type.bits // 2)
        return ("real", part), ("imag", part)
    return ()


def scalar_count(type: Type) -> int:
    """How many real scalars a value holds."""
    if isinstance(type, Fixed):
        return type.length * scalar_count(type.item)
    return sum(scalar_count(part) for _, part in members(type)) or 1


def member_type(type: Type, key: object) -> Type:
    """The type of the field named `key`, or of any item of a fixed array."""
    if isinstance(type, Fixed):
        return type.item
    return next(member for name, member in members(type) if name == key)


def contained(type: Type) -> Iterator[Type]:
    """The type and every type inside it, parts before wholes."""
    for part in [type.item] if isinstance(type, Fixed) else {t: None for _, t in members(type)}:
        yield from contained(part)
    yield type
