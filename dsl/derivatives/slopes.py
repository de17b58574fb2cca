"""The derivative of each primitive operation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from .. import ir
from ..ir import build
from .nodes import Ruled
from .writer import is_float, zero


@dataclass(frozen=True)
class Slope:
    """How a result changes with one `operand`.

    A change of the operand is multiplied by `factor`, divided by `divisor` and negated, as far as
    those are given. Where `when` is false, the operand has no effect at all.
    """

    operand: ir.Expr
    factor: ir.Expr | None = None
    divisor: ir.Expr | None = None
    negated: bool = False
    when: ir.Expr | None = None

    @property
    def is_tame(self) -> bool:
        """Whether a change of zero is sure to give zero, and not NaN."""
        if self.divisor is not None and not _is_ordinary(self.divisor):
            return False
        return self.factor is None or _is_ordinary(self.factor)

    def scale(self, change: ir.Expr) -> ir.Expr:
        """Applies the slope, without `when`."""
        if self.factor is not None:
            is_one = build.value_of(change) == 1
            change = self.factor if is_one else build.op("mul", change, self.factor)
        if self.divisor is not None:
            change = build.op("div", change, self.divisor)
        return build.op("neg", change) if self.negated else change


def _is_ordinary(value: ir.Expr) -> bool:
    return isinstance(value, ir.Const) and math.isfinite(value.value) and value.value != 0


def slopes(value: ir.Expr, result: ir.Var) -> list[Slope]:
    """The slopes of `result = value`, where the operands of `value` are variables or constants."""
    match value:
        case ir.Var():
            return [Slope(value)]
        case Ruled(like=like):
            return [Slope(like)] if like else []
        case ir.Select(condition=test):
            return [
                Slope(value.then, when=test),
                Slope(value.otherwise, when=build.op("not", test)),
            ]
        case ir.Op() if is_float(value.args[0].type):
            return _of_operation(value.name, value.args, result)
    return []


def _of_operation(name: str, args: tuple[ir.Expr, ...], y: ir.Expr) -> list[Slope]:
    op, select = build.op, build.select
    a, b = args[0], args[min(1, len(args) - 1)]

    def number(value: float) -> ir.Expr:
        return build.const(y.type, value)

    def square(x: ir.Expr) -> ir.Expr:
        return op("mul", x, x)

    def times(x: ir.Expr, value: float) -> ir.Expr:
        return op("mul", x, number(value))

    def sign(x: ir.Expr) -> ir.Expr:
        return select(
            op("gt", x, 0), number(1), select(op("lt", x, 0), number(-1), op("mul", x, 0))
        )

    def gaussian() -> ir.Expr:
        return times(op("exp", op("neg", square(a))), 2 / math.sqrt(math.pi))

    def from_one() -> ir.Expr:
        return op("mul", op("sub", 1, a), op("add", 1, a))

    def share(x: ir.Expr, other: ir.Expr) -> Slope:
        # A NaN that `min` passes on is chosen, and one that `fmin` skips is not.
        loses = op("gt" if name.endswith("min") else "lt", x, other)
        loses = op("or", loses, op("isnan", x if name.startswith("f") else other))
        loses = op("and", loses, op("not", op("and", op("isnan", x), op("isnan", other))))
        half = select(op("eq", x, other), number(0.5), number(1))
        return Slope(x, half, when=op("not", loses))

    def radius() -> ir.Expr:
        return op("hypot", a, b)

    rules: dict[str, Callable[[], list[Slope]]] = {
        **dict.fromkeys(("floor", "ceil", "trunc", "round"), list),
        **dict.fromkeys(("cast", "bitcast", "nextafter"), lambda: [Slope(a)]),
        **dict.fromkeys(("min", "max", "fmin", "fmax"), lambda: [share(a, b), share(b, a)]),
        "add": lambda: [Slope(a), Slope(b)],
        "sub": lambda: [Slope(a), Slope(b, negated=True)],
        "neg": lambda: [Slope(a, negated=True)],
        "mul": lambda: [Slope(a, op("add", a, a))] if a is b else [Slope(a, b), Slope(b, a)],
        "fma": lambda: [Slope(a, b), Slope(b, a), Slope(args[2])],
        "div": lambda: [Slope(a, divisor=b), Slope(b, y, b, negated=True)],
        "abs": lambda: [Slope(a, sign(a), when=op("ne", a, 0))],
        "copysign": lambda: [Slope(a, op("mul", sign(a), sign(y)), when=op("ne", a, 0))],
        "fmod": lambda: [
            Slope(a),
            Slope(b, op("round", op("div", op("sub", a, y), b)), negated=True),
        ],
        "sqrt": lambda: [Slope(a, divisor=op("add", y, y))],
        "rsqrt": lambda: [Slope(a, op("mul", times(y, -0.5), square(y)))],
        # x ** 0 is 1 for every x, and 0 ** e is 0 for every positive e.
        "pow": lambda: [
            Slope(a, op("mul", b, op("pow", a, op("sub", b, 1))), when=_either(op("ne", b, 0), a)),
            Slope(b, op("mul", y, op("log", a)), when=_either(op("lt", b, 0), a)),
        ],
        "atan2": lambda: [
            Slope(a, op("div", b, radius()), radius()),
            Slope(b, op("div", a, radius()), radius(), negated=True),
        ],
        # As with `abs`, the slope at the origin is 0.
        "hypot": lambda: [Slope(x, op("div", x, y), when=op("ne", y, zero(y.type))) for x in args],
        "exp": lambda: [Slope(a, y)],
        "exp2": lambda: [Slope(a, times(y, math.log(2)))],
        "expm1": lambda: [Slope(a, op("exp", a))],
        "log": lambda: [Slope(a, divisor=a)],
        "log1p": lambda: [Slope(a, divisor=op("add", a, 1))],
        "log2": lambda: [Slope(a, divisor=times(a, math.log(2)))],
        "log10": lambda: [Slope(a, divisor=times(a, math.log(10)))],
        "sin": lambda: [Slope(a, op("cos", a))],
        "cos": lambda: [Slope(a, op("sin", a), negated=True)],
        "tan": lambda: [Slope(a, op("add", square(y), 1))],
        "sinh": lambda: [Slope(a, op("cosh", a))],
        "cosh": lambda: [Slope(a, op("sinh", a))],
        "tanh": lambda: [Slope(a, op("mul", op("sub", 1, y), op("add", 1, y)))],
        "asin": lambda: [Slope(a, divisor=op("sqrt", from_one()))],
        "acos": lambda: [Slope(a, divisor=op("sqrt", from_one()), negated=True)],
        "atan": lambda: [Slope(a, divisor=op("add", square(a), 1))],
        "asinh": lambda: [Slope(a, divisor=op("hypot", a, 1))],
        "acosh": lambda: [
            Slope(a, divisor=op("mul", op("sqrt", op("sub", a, 1)), op("sqrt", op("add", a, 1))))
        ],
        "atanh": lambda: [Slope(a, divisor=from_one())],
        "erf": lambda: [Slope(a, gaussian())],
        "erfc": lambda: [Slope(a, gaussian(), negated=True)],
    }
    return rules[name]()


def _either(condition: ir.Expr, base: ir.Expr) -> ir.Expr | None:
    """`condition or base != 0`, or None if that always holds."""
    return None if condition == build.TRUE else build.op("or", condition, build.op("ne", base, 0))
