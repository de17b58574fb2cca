"""Proves that the iterations of a parallel loop keep to elements of their own.

A subscript is read as a number in a mixed radix, such as `(i * m + j) * 3 + c`. Each index is a
digit with a weight and a count. If every weight is more than all the lower digits can add up to,
the subscript decides its digits, so iterations that differ in one of them never meet.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import build, effects, ir, walk
from .effects import Access
from .poly import Poly
from .types import I64

Names = set[ir.Var | ir.Buffer]


class Definitions:
    """Sees through the integer `Let`s of a block."""

    def __init__(self, body: ir.Block) -> None:
        self.polys: dict[ir.Var, Poly] = {}
        self.exprs: dict[ir.Expr, ir.Expr] = {}
        declared = {stmt.name for stmt in walk.find(body, ir.Declare)}
        for let in walk.find(body, ir.Let):
            if let.var.type is I64:
                self.exprs[let.var] = let.value
                # An element or a declared variable may hold another value when next read.
                if declared.isdisjoint(walk.names(let)) and not walk.holds(let, ir.Load):
                    self.polys[let.var] = self.poly(let.value)

    def poly(self, expr: ir.Expr) -> Poly:
        return Poly.of(expr, self.polys)

    def resolve(self, expr: ir.Expr) -> ir.Expr:
        while isinstance(expr, ir.Var) and expr in self.exprs:
            expr = self.exprs[expr]
        return expr

    def subscript(self, access: Access, axis: int) -> Poly:
        expr = self.resolve(access.index[axis])
        # Along an axis of extent 1 every subscript is 0, broadcast or not.
        extent = Poly.atom(ir.Dim(I64, access.buffer, axis))
        if isinstance(expr, ir.Op) and expr.name == "spread" and self.poly(expr.args[1]) == extent:
            return self.poly(expr.args[0])
        return self.poly(access.index[axis])

    def count(self, axis: ir.Axis) -> Poly:
        """The axis's count if it is not empty."""
        expr = self.resolve(axis.count)
        if isinstance(expr, ir.Op) and expr.name == "max":
            sides = [poly for arg in expr.args if (poly := self.poly(arg)) != 0]
            if len(sides) == 1:
                return sides[0]
        return self.poly(axis.count)


def mentions(poly: Poly, names: Names) -> bool:
    return not names.isdisjoint(walk.names(poly.atoms))


@dataclass(frozen=True)
class _Digit:
    """It adds `weight` times one of `count` values from 0. A count of None has no bound."""

    weight: Poly
    count: Poly | None
    axis: ir.Expr | None = None  # if it is one of the loop's own


def _magnitude(weight: Poly) -> Poly:
    return -weight if all(factor < 0 for factor in weight.terms.values()) else weight


def _likely_order(digit: _Digit) -> tuple[bool, int, int]:
    terms = digit.weight.terms
    degree = max(sum(power for _, power in monomial) for monomial in terms)
    return digit.count is None, degree, max(terms.values())


class Ownership:
    """What can be shown about the iterations of one nest."""

    def __init__(self, nest: ir.Nest, known: Definitions) -> None:
        self.known, self.inside = known, set(walk.bound(nest))
        self.own: set[ir.Expr] = {axis.var for axis in nest.axes if known.count(axis) != 1}
        # The least value and the count of each index, of this nest or of a loop inside it.
        self.ranges: dict[ir.Expr, tuple[Poly, Poly]] = {
            axis.var: (Poly.number(0), known.count(axis)) for axis in walk.find(nest, ir.Axis)
        }
        for loop in walk.find(nest, ir.For):
            if loop.var.type is I64 and (build.value_of(loop.step) or 0) > 0:
                start = known.poly(loop.start)
                self.ranges[loop.var] = start, known.poly(loop.stop) - start
        self.steps: dict[ir.Expr, Poly] = {}  # a loop's own step is never 0
        for axis, let in zip(nest.axes, effects.loop_indices(nest), strict=True):
            if line := known.poly(let.value).split(axis.var):
                self.steps[axis.var] = _magnitude(line[0])

    def apart(self, accesses: Sequence[Access]) -> ir.Expr:
        """A condition under which no two iterations meet through these accesses to one array.

        It depends only on values from outside the nest, and is usually a constant.
        """
        columns = [
            [self.known.subscript(access, axis) for access in accesses]
            for axis in range(accesses[0].buffer.rank)
        ]
        for steps in zip(*(access.path for access in accesses), strict=False):
            polys = [self.known.poly(step) for step in steps if not isinstance(step, str)]
            columns += [polys] if len(polys) == len(steps) else []
        answers = filter(None, (self._decides(list(dict.fromkeys(column))) for column in columns))
        undecided, needed = set(self.own), list[Poly]()
        for axes, margins in sorted(answers, key=lambda answer: len(answer[1])):
            if undecided & axes:
                undecided -= axes
                needed += margins
        if undecided:
            return build.FALSE
        return build.all_of(build.op("ge", margin.expr(), 0) for margin in dict.fromkeys(needed))

    def _varies(self, poly: Poly) -> bool:
        return mentions(poly, self.inside) or walk.holds(poly.atoms, ir.Load, ir.InBounds, ir.Call)

    def _range(self, atom: ir.Expr) -> tuple[Poly, Poly | None]:
        if atom in self.ranges and not any(map(self._varies, self.ranges[atom])):
            return self.ranges[atom]
        if isinstance(atom, ir.Op) and atom.name in ("mod", "and"):
            if (bound := build.value_of(atom.args[1]) or 0) > 0:
                return Poly.number(0), Poly.number(bound + (atom.name == "and"))
        return Poly.number(0), None

    def _digits(self, subscript: Poly) -> tuple[list[_Digit], Poly] | None:
        """The digits of a subscript, and the part of it that is the same in all iterations."""
        digits, rest = [], subscript
        for atom in subscript.atoms:
            if self._varies(Poly.atom(atom)):
                line = rest.split(atom)
                if line is None or self._varies(line[0]):
                    return None
                (slope, rest), (least, count) = line, self._range(atom)
                weight = _magnitude(slope)
                # A digit that counts down is one that counts up from its other end.
                rest += slope * (least if weight == slope or count is None else least + count - 1)
                digits.append(_Digit(weight, count, atom if atom in self.own else None))
        return digits, rest

    def _decides(self, subscripts: list[Poly]) -> tuple[set[ir.Expr], list[Poly]] | None:
        """The axes that these subscripts tell apart, provided that no margin is negative."""
        parts = [part for part in map(self._digits, subscripts) if part]
        if len(parts) < len(subscripts):
            return None
        digits = list(dict.fromkeys(digit for found, _ in parts for digit in found))
        axes = {digit.axis for digit in digits if digit.axis}
        if not axes or any(len(set(found)) < len(found) for found, _ in parts):
            return None
        for axis in axes:
            if len({line and line[0] for line in (poly.split(axis) for poly in subscripts)}) > 1:
                return None
        margins = [
            digit.count - 1  # its loop may be empty while the other accesses still run
            for digit in digits
            if digit.count is not None and not all(digit in found for found, _ in parts)
        ]
        first, *others = dict.fromkeys(rest for _, rest in parts)
        gaps = [(other - first).constant for other in others]
        if constants := [gap for gap in gaps if gap is not None]:
            unit, spread = math.gcd(*constants), max(0, *constants) - min(0, *constants)
            digits.append(_Digit(Poly.number(unit), Poly.number(spread // unit + 1)))
        if None in gaps:
            if len(others) > 1:
                return None
            digits.append(_Digit(_magnitude(others[0] - first), Poly.number(2)))
        if len(digits) == 1 and digits[0].weight == self.steps.get(*axes):
            return axes, []
        reach: Poly | None = Poly.number(0)
        wanted = False
        for digit in sorted(digits, key=_likely_order):
            if reach is None:
                return None
            # Digits below the loop's own need not be told apart, but must not count down.
            wanted = wanted or digit.axis is not None
            margins.append(digit.weight - reach - 1 if wanted else digit.weight)
            reach = None if digit.count is None else reach + digit.weight * (digit.count - 1)
        if any((margin.constant or 0) < 0 for margin in margins):
            return None
        return axes, [margin for margin in margins if margin.constant is None]


def _is_snapshot(view: ir.View) -> bool:
    """Whether the view has its source's own subscripts."""
    axes = range(view.source.rank)
    steps = tuple(tuple(build.index(int(a == b)) for b in axes) for a in axes)
    return view.steps == steps and all(start == build.index(0) for start in view.origin)


class Sharing:
    """The arrays that the iterations of one parallel loop write and can all reach."""

    def __init__(
        self, nest: ir.Nest, known: Definitions, families: effects.Families, library: bool
    ) -> None:
        self.nest, self.families, self.library = nest, families, library
        self.ownership = Ownership(nest, known)
        inside = self.ownership.inside
        views = list(walk.find(nest, ir.View))
        pointed = Counter(view.buffer for view in views)
        sources: dict[ir.Buffer, ir.Buffer] = {}
        for view in views:
            source = sources.get(view.source, view.source)
            if pointed[view.buffer] == 1 and source not in pointed and _is_snapshot(view):
                sources[view.buffer] = source
        self.sources = sources
        self.accesses: dict[ir.Buffer, list[Access]] = {}
        for access in effects.accesses(nest.body):
            array = self.array(access)
            if array not in inside or (array in pointed and not families[array] <= inside):
                self.accesses.setdefault(array, []).append(access)

    def array(self, access: Access) -> ir.Buffer:
        return self.sources.get(access.buffer, access.buffer)

    def apart(self, accesses: Sequence[Access]) -> ir.Expr:
        """As `Ownership.apart`. A name that the iteration itself binds may lead anywhere."""
        if self.array(accesses[0]) in self.ownership.inside:
            return build.FALSE
        return self.ownership.apart(accesses)

    def may_race(self, all_updates: bool) -> bool:
        for array, accesses in self.accesses.items():
            writes = [access for access in accesses if isinstance(access, effects.WRITES)]
            if writes and len(self.accesses.keys() & self.families.get(array, ())) > 1:
                return True
            for write in {
                write.path[:1] if _is_field(write) else (): write for write in writes
            }.values():
                near = [
                    a for a in accesses if not _is_field(a, write) or a.path[0] == write.path[0]
                ]
                kinds = {effects.verb(access): access for access in near}.values()
                conflicts = all_updates or any(effects.conflict(a, b) for a in kinds for b in kinds)
                if conflicts and self.apart(near) != build.TRUE:
                    return True
        return False

    def rewrites(self) -> Iterator[tuple[ir.Load, ir.Store | ir.Scatter]]:
        """The pairs of a load and a write that may be to the same scalar."""
        for accesses in self.accesses.values():
            loads = [access for access in accesses if isinstance(access, ir.Load)]
            for write in accesses if loads else ():
                if isinstance(write, ir.Store | ir.Scatter):
                    yield from ((load, write) for load in loads if effects.may_meet(load, write))


def _is_field(*accesses: Access) -> bool:
    return all(access.path and isinstance(access.path[0], str) for access in accesses)


def doubtful_loops(body: ir.Block, *, all_updates: bool = False) -> list[Sharing]:
    """The parallel loops that are not proved free of races. Most kernels have none.

    With `all_updates`, it also counts if atomic updates may meet each other.
    """
    nests = [nest for nest in walk.find(body, ir.Nest) if nest.explicit and not nest.serial]
    if not nests:
        return []
    known, families = Definitions(body), effects.families(body)
    library = {id(inner) for nest in nests if nest.library for inner in walk.find(nest, ir.Nest)}
    loops = (Sharing(nest, known, families, id(nest) in library) for nest in nests)
    return [loop for loop in loops if loop.may_race(all_updates)]
