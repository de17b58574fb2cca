"""Finds the additions to adjoints in a nest, and cuts out the code that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...analysis.ownership import Definitions, Ownership
from ...ir import build, effects, scoping, walk
from ...ir.poly import Poly
from ...types import I64
from .. import liveness
from ..nodes import Name, Pull

Loop = ir.Axis | ir.For


@dataclass(frozen=True)
class Line:
    """The subscript `sign * var + offset`, or just `offset` if there is no `var`."""

    var: ir.Var | None
    sign: int
    offset: Poly


@dataclass(frozen=True, eq=False)
class Site:
    """An addition. A subscript's line is None if it is not of that form."""

    pull: Pull
    around: tuple[ir.Stmt, ...]  # outermost first, without the nest itself
    position: int  # of the nest's own statement that holds it
    lines: tuple[Line | None, ...]

    @property
    def keys(self) -> list[ir.Var]:
        return [line.var for line in self.lines if line and line.var]


class Sites:
    """`all` has the additions to each array from outside that `nest` does nothing else with."""

    def __init__(self, nest: ir.Nest, known: Definitions) -> None:
        self.nest, self.known, self.inside = nest, known, set(walk.bound(nest))
        self.axes = [axis.var for axis in nest.axes]
        # The loops that run over the same values in every iteration.
        self.loops: dict[ir.Var, Loop] = {}
        for loop in walk.find(nest, (ir.Axis, ir.For)):
            if isinstance(loop, ir.For):
                if loop.var.type is not I64 or build.value_of(loop.step) != 1:
                    continue
            if all(self.is_steady(known.poly(bound)) for bound in _range(loop)):
                self.loops[loop.var] = loop
        others = {a.buffer for a in effects.accesses(nest) if not isinstance(a, Pull)}
        self.all = [
            Site(pull, around, k, tuple(map(self.line, pull.index)))
            for k, stmt in enumerate(nest.body)
            for pull, around in _pulls(stmt, ())
            if pull.buffer not in others and pull.buffer not in self.inside
            if all(isinstance(key, str | ir.Const) for key in pull.path)
        ]

    def is_steady(self, poly: Poly) -> bool:
        return self.inside.isdisjoint(walk.names(poly.atoms)) and not walk.holds(
            poly.atoms, ir.Load
        )

    def steady_tests(self, site: Site) -> Iterator[tuple[ir.Expr, bool]]:
        """Each condition around a site that is the same in all iterations, with its side."""
        for stmt, inner in zip(site.around, (*site.around[1:], site.pull), strict=False):
            if isinstance(stmt, ir.If) and self.inside.isdisjoint(walk.names(stmt.condition)):
                yield stmt.condition, any(each is inner for each in stmt.then)

    def range(self, var: ir.Var) -> tuple[Poly, Poly]:
        """A loop's first value, and its count, which may be negative."""
        start, stop = map(self.known.poly, _range(self.loops[var]))
        return start, stop - start

    def line(self, subscript: ir.Expr) -> Line | None:
        poly = self.known.poly(subscript)
        if self.is_steady(poly):
            return Line(None, 0, poly)
        for var in poly.atoms:
            if isinstance(var, ir.Var) and var in self.loops and (parts := poly.split(var)):
                if parts[0].constant in (1, -1) and self.is_steady(parts[1]):
                    return Line(var, parts[0].offset, parts[1])
        return None

    def covers(self, line: Line | None, extent: ir.Expr) -> bool:
        """Whether a subscript runs from 0 to the end of its axis."""
        if not (line and line.var and line.sign == 1 and line.offset == 0):
            return False
        return self.range(line.var) == (Poly.number(0), self.known.poly(extent))

    def collide(self, sites: Sequence[Site]) -> bool:
        return Ownership(self.nest, self.known).apart([s.pull for s in sites]) != build.TRUE

    def cut(
        self,
        block: ir.Block,
        sites: Sequence[Site],
        change: Callable[[Site], ir.Stmt],
        wanted: Sequence[Name],
    ) -> ir.Block | None:
        """What `block` does for `wanted`, once `change` has replaced these sites.

        It is None if that includes writing an array from outside the nest.
        """
        code = liveness.prune(replaced(block, sites, change), wanted, replay=True)[0]
        outward = effects.written(code) - self.inside - set(wanted)
        return None if outward or walk.holds(code, ir.Atomic, ir.Update) else code


def replaced[T: walk.Walkable](tree: T, sites: Sequence[Site], change: Callable[[Site], Any]) -> T:
    chosen = {id(site.pull): site for site in sites}

    def visit(node: Any) -> Any:
        if id(node) in chosen:
            return change(chosen[id(node)])
        return walk.map_children(node, visit) if isinstance(node, ir.Stmt) else node

    return walk.map_children(tree, visit)


def _range(loop: Loop) -> tuple[ir.Expr, ir.Expr]:
    return (build.index(0), loop.count) if isinstance(loop, ir.Axis) else (loop.start, loop.stop)


def _pulls(
    stmt: ir.Stmt, around: tuple[ir.Stmt, ...]
) -> Iterator[tuple[Pull, tuple[ir.Stmt, ...]]]:
    if isinstance(stmt, Pull):
        yield stmt, around
    for block in scoping.blocks_of(stmt).values():
        for inner in block:
            yield from _pulls(inner, (*around, stmt))


def within(index: Sequence[ir.Expr], shape: Sequence[ir.Expr]) -> ir.Expr:
    """Whether the subscripts are inside the shape. It reports nothing."""
    pairs = zip(index, shape, strict=True)
    tests = (t for k, n in pairs for t in (build.op("ge", k, 0), build.op("lt", k, n)))
    return build.balanced("and", list(tests), build.TRUE)
