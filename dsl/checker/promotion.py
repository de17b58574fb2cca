"""The common type of operands, and the conversions that storing and casting make.

A value's sort is its type or, for a loose number, its Python class. A loose number takes the other
operand's type if that type's level can hold it: `u8 + 1` is u8, but `u8 + 1.0` is a float.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from .. import ir
from ..ir import build
from ..types import (
    BOOL,
    F32,
    F64,
    I64,
    U64,
    UNTYPED,
    UNTYPED_COMPLEX,
    Fixed,
    Scalar,
    Struct,
    Type,
    is_untyped,
    may_match,
    member_type,
    scalar,
    untyped,
    with_width,
)
from .context import Context
from .loose import NUMBERS, Weak, is_literal, is_loose, kind_of
from .precision import TYPES, DType, computed, fixed
from .values import Array, Value, describe

_LEVELS = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}


def level(sort: Scalar | type) -> int:
    """0 to 3 for bool, integer, float and complex, of a type or of a literal's class."""
    return _LEVELS[sort.kind] if isinstance(sort, Scalar) else NUMBERS.index(sort)


def widest(values: Iterable[Value]) -> type:
    """The Python class that can hold all of these untyped numbers."""
    return max(map(kind_of, values), key=level)


def real(cx: Context) -> Scalar:
    type = computed(cx.world.real)
    assert isinstance(type, Scalar)
    return type


def as_type(cx: Context, value: Value) -> DType:
    if not isinstance(value, TYPES):
        raise cx.error(f"expected a type, but this is {describe(value)}")
    return value


def _complex_of(type: Scalar) -> Scalar:
    return UNTYPED_COMPLEX if type is UNTYPED else scalar("complex", 2 * max(type.bits, 32))


def default(cx: Context, kind: type) -> Scalar:
    """The type of a loose number that meets no typed value. A float is at least `real`."""
    floating = UNTYPED if real(cx) is F32 else real(cx)
    return (BOOL, I64, floating, _complex_of(floating))[level(kind)]


def join(cx: Context, a: Type, b: Type) -> Type:
    """The common type of two types."""
    if a == b:
        return a
    if isinstance(a, Struct) and may_match(a, b):  # it stays untyped unless the other is f64
        open, other = (a, b) if is_untyped(a) else (b, a)
        return open if with_width(open) == other else other
    if not (isinstance(a, Scalar) and isinstance(b, Scalar)):
        raise cx.error(f"{a} and {b} have no common type")
    if is_untyped(a) or is_untyped(b):
        return untyped(join(cx, with_width(a), with_width(b)))
    low, high = sorted((a, b), key=lambda t: (level(t), t.bits))
    if (low.kind, high.kind) == ("float", "complex"):
        return scalar("complex", max(2 * low.bits, high.bits))
    if {low.kind, high.kind} != {"int", "uint"}:
        return high
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned is U64:
        raise cx.error(f"u64 and {signed} have no common type", "cast one, as in `u64(...)`")
    return scalar("int", max(signed.bits, 2 * unsigned.bits))


def meet(cx: Context, type: Type | None, kind: type | None) -> Type:
    """The common type of a typed operand and a loose one. Either may be absent."""
    if kind is None:
        assert type is not None
        return type
    if type is None:
        return default(cx, kind)
    if not isinstance(type, Scalar):
        raise cx.error(f"{type} and a number have no common type")
    if level(kind) <= level(type):
        return type
    return _complex_of(type) if type.kind == "float" else default(cx, kind)


def sort_of(cx: Context, value: Value) -> Type | type:
    """The type of a value or of its elements, or for a literal its class."""
    if isinstance(value, Array):
        return value.loose.kind if value.loose else value.type
    if isinstance(value, ir.Expr):
        return ir.element_of(value.type)
    if not is_loose(value):
        raise cx.error(f"expected a number, but this is {describe(value)}")
    return kind_of(value)


def is_complex(cx: Context, value: Value) -> bool:
    sort = None if isinstance(value, tuple) else sort_of(cx, value)
    return isinstance(sort, Scalar | type) and level(sort) == 3


def common(cx: Context, values: Sequence[Value]) -> Type:
    sorts = [sort_of(cx, value) for value in values]
    types = [sort for sort in sorts if not isinstance(sort, type)]
    kind = max((sort for sort in sorts if isinstance(sort, type)), key=level, default=None)
    return meet(cx, reduce(lambda a, b: join(cx, a, b), types) if types else None, kind)


def typed(cx: Context, value: Value) -> ir.Expr:
    """A value as an expression. A literal takes its default type."""
    if isinstance(value, Array) and (value.fixed or value.rank == 0):
        return convert(cx, value, fixed(value.type, value.sizes))
    if isinstance(value, ir.Expr):
        return value
    if not is_loose(value):
        raise cx.error(f"expected a single value, but this is {describe(value)}")
    return convert(cx, value, default(cx, kind_of(value)))


def _literal(cx: Context, value: complex, to: Scalar) -> ir.Expr:
    if to.kind == "complex":
        return complex_number(cx, to, value.real, value.imag)
    if isinstance(value, int):
        low, high = (-(2**1023), 2**1023) if to.kind == "float" else to.limits
        if not low <= value <= high:
            shown = value if value.bit_length() < 200 else "this integer"
            help = f"{to} holds {low} to {high}" if to.is_integer else None
            raise cx.error(f"{shown} does not fit in {to}", help)
        if to.kind == "float" and to.bits < 64 and (extra := value.bit_length() - 53) > 0:
            # Keep a sticky bit, so that passing through f64 does not round twice.
            value = (value >> extra + 1 << 1 | bool(value % (2 << extra))) << extra
    return build.const(to, value)


def _widens(a: Scalar, b: Scalar) -> bool:
    if a.kind == "float" or not b.is_integer:
        return False
    return b.limits[0] <= a.limits[0] and a.limits[1] <= b.limits[1]


def _change(cx: Context, value: ir.Expr, to: Scalar) -> ir.Expr:
    source = value.type
    assert isinstance(source, Scalar)
    if to.kind != "complex" or source is to:
        return build.cast(value, to, exact=_widens(source, to))
    part = member_type(to, "real")
    if source.kind != "complex":
        return build.make(to, (build.cast(value, part), build.const(part, 0)))
    value = cx.let(value)
    return build.make(to, (build.cast(build.member(value, f), part) for f in ("real", "imag")))


def convert(cx: Context, value: Value, to: Type) -> ir.Expr:
    """Converts implicitly, as a store does: to any type of the same level or a higher one."""
    if isinstance(value, ir.Expr) and value.type == to:
        return value
    if isinstance(to, Fixed):
        return cx.checker.to_fixed(cx, value, to)
    if isinstance(value, Array) and value.rank == 0:
        return convert(cx, cx.checker.element(cx, value, ()), to)
    if id(value) in cx.revisions.inferred and (rebuilt := cx.revisions.inferred[id(value)][1](to)):
        return rebuilt
    if isinstance(to, Struct) and isinstance(value, ir.Expr) and may_match(value.type, to):
        whole = cx.let(value)
        return build.make(to, (convert(cx, build.member(whole, f), part) for f, part in to.fields))
    sort = value.type if isinstance(value, ir.Expr) else is_loose(value) and kind_of(value)
    if not (isinstance(to, Scalar) and isinstance(sort, Scalar | type)):
        raise cx.error(f"expected {to}, but this is {describe(value)}")
    if level(sort) > level(to):
        help = "take `.real` or `abs(...)`" if level(sort) == 3 else f"convert it with {to}(...)"
        raise cx.error(f"expected {to}, but this is {describe(value)}", help)
    if isinstance(value, Weak):
        return value.at(to)
    return _literal(cx, value, to) if is_literal(value) else _change(cx, typed(cx, value), to)


def complex_number(cx: Context, type: Type, real: Value, imag: Value) -> ir.Expr:
    return build.make(type, [convert(cx, x, member_type(type, "real")) for x in (real, imag)])


def cast(cx: Context, value: Value, to: Scalar) -> ir.Expr:
    """Converts explicitly, as `i32(x)` does. Unlike `convert`, it may go to a lower level."""
    sort = sort_of(cx, value)
    if not isinstance(sort, Scalar | type) or level(sort) <= level(to):
        return convert(cx, value, to)
    if level(sort) == 3:
        if to is not BOOL:
            return convert(cx, value, to)
        value = cx.let(typed(cx, value))
        parts = (build.cast(build.member(value, field), BOOL) for field in ("real", "imag"))
        return build.op("or", *parts)
    if isinstance(value, int):
        return build.const(BOOL, value)
    if is_loose(value):
        value = convert(cx, value, F64 if sort is float else I64)
    return _change(cx, typed(cx, value), to)


def integer(cx: Context, value: Value, what: str) -> ir.Expr:
    """An index or a size, as i64."""
    if isinstance(value, Array) and value.rank == 0:
        value = cx.checker.element(cx, value, ())
    sort = value.type if isinstance(value, ir.Expr) else is_loose(value) and kind_of(value)
    if not isinstance(sort, Scalar | type) or level(sort) != 1:
        help = "convert it with int(...)" if isinstance(sort, Scalar | type) else None
        raise cx.error(f"{what} must be an integer, but this is {describe(value)}", help)
    return convert(cx, value, I64)


def constant_integer(cx: Context, value: Value, what: str) -> int:
    number = integer(cx, value, what)
    if not isinstance(number, ir.Const):
        raise cx.error(f"{what} must be known at compile time")
    return int(number.value)


def truth(cx: Context, value: Value) -> ir.Expr | bool:
    """A value as a condition. An untyped constant gives a Python bool."""
    if value is None or isinstance(value, (*NUMBERS, tuple, str)):
        return bool(value)
    if isinstance(value, Array) and value.rank:
        help = "reduce it with `any` or `all`, or choose elements with `where`, `&` and `|`"
        raise cx.error("a condition cannot be an array", help)
    condition = typed(cx, value)
    if not isinstance(condition.type, Scalar) or level(condition.type) > 1:
        message = f"a condition must be a bool or an integer, but this is {condition.type}"
        raise cx.error(message, "compare it, as in `x != 0`")
    return condition if condition.type is BOOL else build.op("ne", condition, 0)
