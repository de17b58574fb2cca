"""Shortens a variant's guard to the tests on sizes and scalars that a reader needs to see."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.poly import Poly
from ...dsl.types import I64
from ..plan import Misalignment, Offset

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
_LIMIT = 2**14  # a test against this much is about index widths or launch limits


def stated(guard: Iterable[ir.Expr]) -> Iterator[ir.Expr]:
    """The guard's tests, less those on layouts and limits, which a dump's heading covers."""
    for test in guard:
        if isinstance(test, ir.Op) and test.name == "and":
            yield from stated(test.args)
        elif not walk.holds(test, ir.Stride, Misalignment, Offset):
            if all(abs(const.value) < _LIMIT for const in walk.find(test, ir.Const)):
                yield test


def _positive(test: ir.Expr) -> ir.Expr:
    match test:
        case ir.Op(name="not", args=(ir.Op(name=name, args=args),)) if name in _OPPOSITES:
            return build.op(_OPPOSITES[name], *args)
    return test


def _slack(test: ir.Expr) -> Poly | None:
    """A polynomial `p` such that the test means `p >= 0`, or None if it is not an inequality."""
    if not isinstance(test, ir.Op) or test.name not in ("lt", "le", "gt", "ge"):
        return None
    left, right = map(Poly.of, test.args)
    return (left - right if test.name[0] == "g" else right - left) - int(test.name[1] == "t")


def _is_natural(expr: ir.Expr, sizes: Container[ir.Expr]) -> bool:
    """Whether `expr` is plainly not negative."""
    match expr:
        case ir.Const():
            return bool(expr.value >= 0)
        case ir.Op(name="max"):
            return any(_is_natural(arg, sizes) for arg in expr.args)
        case ir.Op(name="add" | "mul" | "floordiv" | "min"):
            return all(_is_natural(arg, sizes) for arg in expr.args)
    return expr in sizes


def simplified(tests: Iterable[ir.Expr], sizes: Container[ir.Expr]) -> list[ir.Expr]:
    """Fewer and simpler tests that mean the same, if `sizes` are not negative and nothing wraps."""

    def is_evident(test: ir.Expr) -> bool:
        slack = _slack(test)
        return slack is not None and _is_natural(slack.expr(), sizes)

    left = [test for test in map(_positive, tests) if not is_evident(test)]
    # Where `max(x, 0)` is said to be above 0, it is just `x`.
    plain: dict[ir.Expr, ir.Expr] = {}
    for test in left:
        match test:
            case ir.Op(name="ge", args=(ir.Op(name="max", args=(x, zero)) as top, ir.Const() as c)):
                if zero == build.index(0) and c.value > 0:
                    plain[top] = x

    def unclamp(node: Any) -> Any:
        return plain.get(node, node)

    bounds: dict[Poly, int] = {}  # for each polynomial, the least that it may be
    others: list[ir.Expr] = []
    for test in (walk.rewrite(test, unclamp) for test in left):
        slack = _slack(test)
        if slack is None:
            others.append(test)
        elif not is_evident(test):
            varying = slack - slack.offset
            bounds[varying] = max(-slack.offset, bounds.get(varying, -slack.offset))
    return [*(_bound(poly, least) for poly, least in bounds.items()), *dict.fromkeys(others)]


def _bound(poly: Poly, least: int) -> ir.Expr:
    if all(factor < 0 for factor in poly.terms.values()):
        return build.op("le", (-poly).expr(), build.const(I64, -least))
    return build.op("ge", poly.expr(), build.const(I64, least))
