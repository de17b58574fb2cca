"""Cheaper forms of operations, for operands whose range is known."""

from __future__ import annotations

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import I32, is_integer
from ... import low
from ..facts import Facts
from .ranges import Interval, Ranges, fits

_LONG_PERIOD = 64  # the least period that `wrapped` plans for; more than a stencil's radius
_MOST_REPEATED = 12  # nodes


def wrapped(
    ranges: Ranges, facts: Facts, expr: ir.Op, args: list[ir.Expr], polys: list[Poly]
) -> ir.Expr | None:
    """A remainder without a division, if the value is at most one period out of range.

    `(i + 1) % n` becomes `i + 1 - n if i + 1 >= n else i + 1`.
    """
    (value, period), (a, b), proves = args, polys, ranges.proves
    if b.constant is not None or facts.is_host(expr) or not all(map(_is_cheap, args)):
        return None
    near = (b - 1, a + b, b * 2 - 1 - a)
    # The host is asked only if the rewrite holds for every long period. Otherwise a value such
    # as a shift or a count of time steps would choose between variants.
    with ranges.scope():
        ranges.assume(b - _LONG_PERIOD)
        usual = all(proves(side, ask=False) for side in near)
    # A value with no such term may still be known only through another size, as `n // 2`.
    if not usual and not any(map(facts.is_host, a.atoms)):
        usual = proves(a + _LONG_PERIOD, ask=False) and proves(b + _LONG_PERIOD - a)
    if not usual or not all(map(proves, near)):
        return None
    new = value
    if not proves(a, ask=False):
        raised = build.op("add", value, period, exact=True)
        new = build.select(build.op("lt", value, 0), raised, new)
    if not proves(b - 1 - a, ask=False):
        lowered = build.op("sub", value, period, exact=True)
        new = build.select(build.op("ge", value, period), lowered, new)
    return new


def _is_cheap(expr: ir.Expr) -> bool:
    """Whether `expr` is small and simple enough to be evaluated several times."""
    plain = all(isinstance(node, ir.Op | ir.Var | ir.Const) for node in walk.walk(expr))
    return plain and walk.size(expr) <= _MOST_REPEATED


def clipped(args: list[ir.Expr], interval: Interval) -> list[ir.Expr] | None:
    """The operands of `min` in `clip(int(x), low, high)`, with the float `x` converted to i32.

    A conversion saturates, so if the limits fit an i32, the result is the same as by way of an i64.
    """
    match args[0]:
        case ir.Op(name="max", args=(ir.Op(name="cast", args=(x,)), ir.Const() as least)):
            if not is_integer(x.type) and fits(interval, I32) and fits((least.value,) * 2, I32):
                floor = build.op("max", build.cast(x, I32), low.to(least, I32))
                return [floor, low.to(args[1], I32)]
    return None
