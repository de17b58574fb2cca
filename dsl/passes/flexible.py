"""Helpers and values that exist in both f32 and f64, for code that holds untyped floats."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from .. import ir
from ..ir import build
from ..types import I64, Fixed, Type, members


@dataclass(frozen=True, eq=False, kw_only=True)
class Flexible(ir.Function):
    """A helper that takes or returns untyped floats, until `widths` picks one of its versions.

    `narrow` is the f32 version. `wide` compiles the f64 version, or gives None if there is none.
    `cancels` marks a helper like `%`, whose result depends on its operands' low digits. The body
    never runs: it calls `narrow` so that analyses see what the helper can do, such as fail.
    """

    narrow: ir.Function
    wide: Callable[[], ir.Function | None]
    cancels: bool


def make(
    narrow: ir.Function,
    wide: Callable[[], ir.Function | None],
    params: Iterable[Type],
    result: Type,
    cancels: bool = False,
) -> Flexible:
    names = tuple(ir.Var(type, p.name) for type, p in zip(params, narrow.params, strict=True))
    body = (ir.Return(ir.Call(narrow.type, narrow, names)),)
    parts = narrow.name, names, result, body, narrow.span
    return Flexible(*parts, narrow=narrow, wide=cache(wide), cancels=cancels)


def version(function: ir.Function, wide: bool) -> ir.Function:
    if not isinstance(function, Flexible):
        return function
    return (wide and function.wide()) or function.narrow


def convert(value: ir.Expr, to: Type) -> ir.Expr:
    """Changes the width of a float, or of every float in a struct or a fixed array."""
    if value.type == to:
        return value
    if not members(to):
        return build.cast(value, to)
    if isinstance(value, ir.Const):
        parts = (convert(build.member(value, key), part) for key, part in members(to))
        return ir.Const(to, tuple(map(build.value_of, parts)), value.name)
    return ir.Call(to, _converter(value.type, to), (value,))


@cache
def _converter(source: Type, to: Type) -> ir.Function:
    value = ir.Var(source, "value")
    if not isinstance(to, Fixed):
        parts = (convert(build.member(value, key), part) for key, part in members(to))
        return ir.Function("converted", (value,), to, (ir.Return(build.make(to, parts)),))
    out, k = ir.Var(to, "out"), ir.Var(I64, "k")
    item = ir.Assign(out, convert(build.member(value, k), to.item), (k,))
    each = ir.For(k, build.index(0), build.index(to.length), build.index(1), (item,))
    return ir.Function("converted", (value,), to, (ir.Declare(out), each, ir.Return(out)))


def adapted(function: ir.Function, params: tuple[Type, ...], result: Type) -> ir.Function:
    """The function, or one that converts its arguments and its result to these types."""
    if (function.type, *(param.type for param in function.params)) == (result, *params):
        return function
    names = tuple(map(ir.Var, params, (param.name for param in function.params)))
    args = tuple(map(convert, names, (param.type for param in function.params)))
    body = (ir.Return(convert(ir.Call(function.type, function, args), result)),)
    return ir.Function(function.name, names, result, body, function.span)
