"""The comparisons of integers that follow from a condition."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ....dsl import ir
from ....dsl.ir import build
from ....dsl.ir.poly import Poly
from ....dsl.types import is_integer
from .ranges import Ranges

NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def comparisons(
    condition: ir.Expr, holds: bool, named: Mapping[ir.Var, ir.Expr]
) -> Iterator[tuple[str, ir.Expr, ir.Expr]]:
    """They come last first. `named` has the value of each variable that holds a condition."""
    waiting, seen = [(condition, holds)], set()
    while waiting:
        condition, holds = waiting.pop()
        match condition:
            case ir.Var() if condition in named and (condition, holds) not in seen:
                seen.add((condition, holds))
                waiting.append((named[condition], holds))
            case ir.Op(name="not", args=(inner,)):
                waiting.append((inner, not holds))
            case ir.Op(name="and" | "or") if holds == (condition.name == "and"):
                waiting += ((part, holds) for part in condition.args)
            case ir.Select(otherwise=build.FALSE) if holds:
                waiting += ((condition.condition, True), (condition.then, True))
            case ir.Select(then=build.TRUE) if not holds:
                waiting += ((condition.condition, False), (condition.otherwise, False))
            case ir.InBounds() if holds:
                for at, extent in zip(condition.index, condition.shape, strict=True):
                    waiting += (
                        (build.op("ge", at, 0), True),
                        (build.op("lt", at, extent), True),
                    )
            case ir.Op(args=(a, b)) if condition.name in NEGATED and is_integer(a.type):
                yield condition.name if holds else NEGATED[condition.name], a, b


def assume_gap(ranges: Ranges, name: str, gap: Poly) -> None:
    """Learns the comparison `name` of `a` with `b`, where `gap` is `b - a`."""
    if name == "ne":
        # `i != 0` says something only if 0 is an end of the range of `i`, which then shrinks.
        sides = [side - 1 for side in (gap, -gap) if ranges.proves(side)]
    else:
        table = {"lt": [gap - 1], "le": [gap], "gt": [-gap - 1], "ge": [-gap]}
        sides = table.get(name, [gap, -gap])
    for side in sides:
        ranges.assume(side)
