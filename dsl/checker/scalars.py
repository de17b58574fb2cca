"""Operations on single numbers.

Literals are computed now, as Python would. Typed operands are promoted to a common type. The result
is then a row of `ir.ops`, or a call of a def of the prelude, such as `_complex_mul`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .. import ir
from ..ir import build, ops
from ..syntax import MOST_LITERAL_BITS
from ..types import BOOL, C128, F16, F32, F64, I32, I64, U32, U64, UNTYPED, Scalar, is_integer
from . import folding, promotion
from .blocks import Block
from .context import Context
from .frame import Frame
from .loose import Number, Weak, is_literal, is_loose, is_pending, kind_of, placeholder
from .values import Value, describe

BINARY = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "&": "and",
    "|": "or",
    "^": "xor",
    "<<": "shl",
    ">>": "shr",
    "==": "eq",
    "!=": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
    "@": "matmul",
}
UNARY = {"-": "neg", "+": "pos", "~": "not"}
SYMBOLS = {name: symbol for symbol, name in [*BINARY.items(), *UNARY.items()]}

_IN_PYTHON: dict[str, Callable[..., Number]] = {
    **{
        name: getattr(operator, name)
        for name in SYMBOLS
        if name.isalpha() and hasattr(operator, name)
    },
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "abs": abs,
}
_ROUNDING = ("floor", "ceil", "trunc", "round")
_COUNTING = ("add", "sub", "mul", "floordiv", "mod", "pow", "neg", "pos", "shl", "shr")
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_DEEPEST_WEAK = 6
_GREATEST_F16 = 65504
_LARGEST_EXACT_POWER = 1100  # past every f64's exponent


def _refuse(cx: Context, name: str, what: object) -> Exception:
    return cx.error(f"`{SYMBOLS.get(name, name)}` does not work on {what}")


def _check_bits(cx: Context, bits: int) -> None:
    if bits > MOST_LITERAL_BITS:
        raise cx.error("this integer is too large for any type")


def _of_literals(cx: Context, name: str, args: Sequence[Any]) -> Number | None:
    """The result as a literal, or None if the operands must have a type first."""
    kind = promotion.widest(args)
    if name in _IN_PYTHON:
        if kind is int and name in ("pow", "shl", "mul"):
            a, b = args[0].bit_length(), args[1]
            bits = {"pow": max(a - 1, 0) * b, "shl": a + b, "mul": a + b.bit_length()}[name]
            _check_bits(cx, bits)
        try:
            result = _IN_PYTHON[name](*args)
        except TypeError:
            raise _refuse(cx, name, describe(kind())) from None
        except ZeroDivisionError:
            raise cx.error("this expression of literals divides by zero") from None
        except (OverflowError, ValueError) as error:
            raise cx.error(f"this expression of literals has no value: {error.args[-1]}") from None
        _check_bits(cx, result.bit_length() if isinstance(result, int) else 0)
        return result
    row = ops.OPERATIONS[name]
    if kind is complex or "float" not in row.kinds or name in ("fma", "nextafter"):
        return None
    if kind is not float and name in ("min", "max", *_ROUNDING):
        integers: Sequence[int] = args
        return min(integers) if name == "min" else max(integers)
    doubles = [np.asarray(build.value_of(promotion.convert(cx, a, F64))) for a in args]
    with np.errstate(all="ignore"):
        return (bool if row.test else float)(ops.apply(name, BOOL if row.test else F64, doubles))


def _reproducibly(cx: Context, name: str, args: Sequence[Any], found: Value) -> Value:
    """Recomputes a result that Python `found` with the host's C library, which varies by host."""
    is_complex = any(isinstance(value, complex) for value in (found, *args))
    if isinstance(found, int) or not (ops.is_vendors(name) or (name == "abs" and is_complex)):
        return found
    if name == "pow" and not is_complex and found and math.isfinite(found * args[0]):
        base, exponent = args
        if abs(exponent) <= _LARGEST_EXACT_POWER and exponent % 1 == 0:
            return float(Fraction(base) ** int(exponent))
    own = Context(cx.world, Frame(cx.frame.module), cx.span)
    operands = (promotion.convert(own, arg, C128 if is_complex else F64) for arg in args)
    value = folding.folded(own, apply(own, name, *operands)).value
    return complex(*value) if isinstance(value, tuple) else value


def _of_pending(name: str, args: Sequence[Value]) -> Value:
    """A stand-in for the result, when an operand is a variable whose type is not known yet."""
    row = ops.OPERATIONS.get(name)
    if row and row.test:
        return ir.Var(BOOL, "placeholder")
    floats = row and "int" not in row.kinds and name not in ("pow", *_ROUNDING)
    return placeholder(promotion.widest([*args, 0.0 if floats else 0]))


def _shift(cx: Context, name: str, value: Value, count: Value) -> ir.Expr:
    sorts = [promotion.sort_of(cx, operand) for operand in (value, count)]
    for sort, operand in zip(sorts, (value, count), strict=True):
        if not isinstance(sort, Scalar | type) or promotion.level(sort) > 1:
            raise _refuse(cx, name, describe(operand))
    left = promotion.common(cx, [value, count] if is_loose(value) else [value])
    assert isinstance(left, Scalar)
    left = I64 if left is BOOL else left
    if isinstance(count, int):
        count = build.const(left, min(max(count, -1), left.bits))
    count = promotion.typed(cx, count)
    if isinstance(right := count.type, Scalar) and right.bits > left.bits:
        count = build.op("min", count, left.bits)
        count = build.op("max", count, -1) if right.kind == "int" else count
    return build.op(name, promotion.convert(cx, value, left), build.cast(count, left))


def apply(cx: Context, name: str, *args: Value) -> Value:
    """Applies a row of `ops.OPERATIONS`, or unary plus, to single numbers of any types."""
    for arg in args:
        if not (is_loose(arg) or (isinstance(arg, ir.Expr) and isinstance(arg.type, Scalar))):
            raise _refuse(cx, name, describe(arg))
    if all(map(is_literal, args)) and (result := _of_literals(cx, name, args)) is not None:
        usual = cx.options.math != "reproducible"
        return result if usual else _reproducibly(cx, name, args, result)
    if all(map(is_loose, args)) and any(map(is_pending, args)):
        return _of_pending(name, args)
    if name in ("shl", "shr"):
        return _shift(cx, name, *args)

    if name == "div" and all(promotion.level(_sort(cx, arg)) < 2 for arg in args):
        type = promotion.default(cx, float)
    else:
        common = promotion.common(cx, args)
        assert isinstance(common, Scalar)
        type = I64 if common is BOOL and name in _COUNTING else common
    if name == "pow" and is_literal(args[1]) and args[1] == 2:
        base = cx.let(promotion.convert(cx, args[0], type))
        return apply(cx, "mul", base, base)
    whole = promotion.level(type) < 2
    if name == "pos" or (whole and name in _ROUNDING) or (type is BOOL and name == "abs"):
        return promotion.convert(cx, args[0], type)
    kinds = ops.OPERATIONS[name].kinds
    if whole and name in ("fmin", "fmax"):
        return apply(cx, name[1:], *args)
    if whole and name != "pow" and kinds == ("float",):
        type = promotion.default(cx, float)
    if type is UNTYPED and name == "nextafter":  # whose result depends on the width
        type = F32
    if ops.OPERATIONS[name].test and (exact := _compare_exactly(cx, name, type, args)):
        return exact
    if type is F16 and any(map(_is_past_f16, args)):
        wide = promotion.typed(cx, apply(cx, name, *(promotion.convert(cx, a, F32) for a in args)))
        return wide if wide.type is BOOL else build.cast(wide, F16)

    operands = [promotion.convert(cx, arg, type) for arg in args]
    if type.kind in kinds and not (type is F16 and name == "nextafter"):
        if type is F16 and cx.options.math == "reproducible" and ops.is_vendors(name):
            # The functions that will replace the operation take only f32 and f64.
            return build.cast(build.op(name, *(build.cast(x, F32) for x in operands)), F16)
        return build.op(name, *operands)
    if whole and name == "pow" and (build.value_of(operands[1]) or 0) <= 0:
        operands = [cx.let(operands[0], "base"), cx.let(operands[1], "exponent")]
        _check_power(cx, *operands)
    family = "integer" if type.is_integer else type.kind
    try:
        helper = cx.checker.library_def(f"_{family}_{name}")
    except KeyError:
        raise _refuse(cx, name, type) from None
    return cx.checker.call(cx, helper, operands)


def _check_power(cx: Context, base: ir.Expr, exponent: ir.Expr) -> None:
    if getattr(exponent.type, "kind", "") != "int" or build.value_of(exponent) == 0:
        return
    whole = build.op("or", build.op("ge", exponent, 0), build.op("eq", build.op("abs", base), 1))
    message = "an integer to a negative power is not an integer"
    help = "make the base a float, as in `10.0 ** k`"
    if whole == build.FALSE and cx.frame.flow.decided:
        raise cx.error(message, help)
    cx.check(whole, f"{message}: {help}")


def _is_past_f16(value: Value) -> bool:
    """Whether this is an integer that f16 may round, or a literal one that it overflows."""
    if isinstance(value, ir.Expr):
        return is_integer(value.type) and value.type.dtype.itemsize > 1
    return kind_of(value) is int and not (is_literal(value) and abs(value) <= _GREATEST_F16)


def _compare_exactly(cx: Context, name: str, type: Scalar, args: Sequence[Value]) -> ir.Expr | None:
    """Compares an integer with a float exactly, where converting the integer could round it.

    It gives None for any other operands.
    """
    long = [a for a in args if isinstance(a, ir.Expr) and a.type in (I32, I64, U32, U64)]
    if type.kind != "float" or len(args) != 2 or not long:
        return None
    integer, other = long[0], args[1] if long[0] is args[0] else args[0]
    if not (isinstance(other, int | float) and math.isfinite(other)):
        typed = type in (F16, F32)  # the pass `widths` deals with an untyped float
        return build.op(name, *(promotion.convert(cx, a, F64) for a in args)) if typed else None
    # Against a literal, no float is needed at all.
    name = name if integer is args[0] else _MIRRORED[name]
    bound = math.ceil(other) if name in ("lt", "ge") else math.floor(other)
    assert isinstance(integer.type, Scalar)
    low, high = integer.type.limits
    if low <= bound <= high and (bound == other or name not in ("eq", "ne")):
        return build.op(name, integer, bound)
    # The result is the same for every integer. The operand is kept, since reading it may fail.
    return build.op("ge" if _IN_PYTHON[name](low, other) else "lt", integer, low)


def _sort(cx: Context, value: Value) -> Scalar | type:
    sort = promotion.sort_of(cx, value)
    assert isinstance(sort, Scalar | type)
    return sort


def select(cx: Context, condition: ir.Expr, then: Value, otherwise: Value) -> Value:
    """Chooses between two values that need no statements. Between loose ones, it is loose too."""
    sides = (then, otherwise)
    if all(map(is_loose, sides)):
        weak = [side for side in sides if isinstance(side, Weak)]
        kind = promotion.widest(sides)
        if any(side.pending for side in weak):
            return placeholder(kind)

        def at(type: Scalar) -> ir.Expr:
            return build.select(condition, *(promotion.convert(cx, x, type) for x in sides))

        if kind is bool:
            return at(BOOL)
        return Weak(kind, at, depth=1 + max((side.depth for side in weak), default=0))
    type = promotion.common(cx, sides)
    return build.select(condition, *(promotion.convert(cx, side, type) for side in sides))


def branch(cx: Context, run: Callable[[], Value]) -> tuple[Block, Value]:
    """Evaluates one side of a choice, keeping its statements apart."""
    with cx.gather(control=True) as block:
        value = run()
        if isinstance(value, Weak) and value.depth >= _DEEPEST_WEAK:
            value = promotion.typed(cx, value)
        return block, cx.shallow(value)


def choose(cx: Context, condition: ir.Expr, *branches: tuple[Block, Value]) -> Value:
    """One of two single values. Only the statements of the chosen side run."""
    values = [value for _, value in branches]
    if not all(map(is_loose, values)) or any(block.stmts for block, _ in branches):
        type = promotion.common(cx, values)
        for k, (block, value) in enumerate(branches):
            with cx.gather(block):
                values[k] = promotion.convert(cx, value, type)
    if not any(block.stmts for block, _ in branches):
        return cx.shallow(select(cx, condition, *values))
    result = cx.declare(type, "chosen")
    for (block, _), value in zip(branches, values, strict=True):
        cx.emit(ir.Assign(result, promotion.typed(cx, value)), block)
    cx.emit(ir.If(condition, *(tuple(block.stmts) for block, _ in branches)))
    return cx.let(result, "chosen")
