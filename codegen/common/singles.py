"""Does f64 arithmetic in f32 (single precision) where that gives the same bits.

The rules for untyped floats make `i - n / 2` and `x[i] < n` f64, because f32 may not hold the
integers exactly. Usually it does. If f32 holds both operands exactly, then comparing them in f32
gives the same answer. Adding them in f32 also gives the same result as adding in f64 and rounding
to f32.

Planning prepares the host's operands with `offered`, and `lowering.prove` calls `in_f32`.
"""

from __future__ import annotations

from collections.abc import Callable

from ...dsl import ir
from ...dsl.ir import build
from ...dsl.types import F16, F32, F64, is_integer

GREATEST_WHOLE = 2**24  # f32 holds every integer up to this
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def is_conversion(expr: ir.Expr) -> bool:
    """Whether this converts an integer to f64."""
    is_cast = isinstance(expr, ir.Op) and expr.name == "cast" and expr.type is F64
    return is_cast and isinstance(expr, ir.Op) and is_integer(expr.args[0].type)


def candidate(expr: ir.Expr) -> ir.Op | None:
    """The f64 operation in `expr` that might be done in f32, if there is one.

    That is a comparison, or a sum or a difference that is rounded to f32 at once. One of its
    operands must be a converted integer.
    """
    names: tuple[str, ...] = _COMPARISONS
    if isinstance(expr, ir.Op) and expr.name == "cast" and expr.type is F32:
        expr, names = expr.args[0], ("add", "sub")
    if isinstance(expr, ir.Op) and expr.name in names and any(map(is_conversion, expr.args)):
        return expr
    return None


def offered(value: ir.Expr, on_host: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    """Rewrites an f64 of the host's as `f64(single) if held else wide`, which has the same value.

    A guard cannot test floats. But the host computes `held`, which says that f32 holds the value
    exactly, and lowering can ask about that bool. `on_host` gives an expression to the host to
    compute.
    """
    wide = on_host(value)
    single = on_host(build.cast(wide, F32))
    held = on_host(build.op("eq", build.cast(single, F64), wide))
    return ir.Select(F64, held, build.cast(single, F64), wide)


def in_f32(
    operation: ir.Op, is_small: Callable[[ir.Expr], bool], holds: Callable[[ir.Expr], bool]
) -> ir.Expr | None:
    """A `candidate` as an f32 operation, or None if f32 may not hold an operand.

    `is_small` proves that f32 holds an integer, and `holds` asks the host about a condition.
    """

    def single(expr: ir.Expr) -> ir.Expr | None:
        match expr:
            case ir.Const() if build.cast(expr, F32) == ir.Const(F32, expr.value):
                return build.cast(expr, F32)
            case ir.Op(name="cast", args=(source,)):
                small = is_integer(source.type) and is_small(source)
                return build.cast(source, F32) if small or source.type in (F16, F32) else None
            case ir.Select() if holds(expr.condition):
                return single(expr.then)
        return None

    # The integer is tried last. A question about its size lengthens the guard, which is wasted if
    # the other operand then fails.
    operands: dict[int, ir.Expr] = {}
    for k, arg in sorted(enumerate(operation.args), key=lambda pair: is_conversion(pair[1])):
        if (narrow := single(arg)) is None:
            return None
        operands[k] = narrow
    return build.op(operation.name, operands[0], operands[1])
