"""A value's type in memory and its type in arithmetic, which differ in mixed precision.

A `DType` is what a program writes for an element or a field. `stored` gives the IR type that holds
it in memory, and `computed` the IR type that it has once it is read.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from .. import ir
from ..types import F32, F64, Fixed, Scalar, Struct, Type, with_width


@dataclass(frozen=True)
class Soft:
    """`real` in mixed precision, or a fixed array of it: f32 in memory and f64 in arithmetic."""

    stored: Type = F32

    def __repr__(self) -> str:
        return repr(self.stored).replace("f32", "real")


type DType = Type | Soft


TYPES = (Scalar, Fixed, Struct, Soft)


def stored(dtype: DType) -> Type:
    return dtype.stored if isinstance(dtype, Soft) else dtype


def computed(dtype: DType) -> Type:
    return fixed(F64, fixed_shape(dtype)) if isinstance(dtype, Soft) else dtype


def fixed(element: Type, shape: tuple[int, ...]) -> Type:
    return reduce(Fixed, reversed(shape), element)


def fixed_dtype(element: DType, shape: tuple[int, ...]) -> DType:
    type = fixed(stored(element), shape)
    return Soft(type) if isinstance(element, Soft) else type


def fixed_shape(dtype: DType) -> tuple[int, ...]:
    type = stored(dtype)
    return type.shape if isinstance(type, Fixed) else ()


def element_dtype(dtype: DType) -> DType:
    return Soft() if isinstance(dtype, Soft) else ir.element_of(dtype)


def at_width(dtype: DType, wide: bool) -> DType:
    """The same type, with any untyped float in it made f32 or f64."""
    return dtype if isinstance(dtype, Soft) else with_width(dtype, wide)
