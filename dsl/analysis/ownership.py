"""Proves that the iterations of a parallel loop keep to elements of their own.

A subscript is read as a number in a mixed radix. Each index is a digit, with a weight and a count
of values. In

    for i, j in parallel(n, m):
        for c in range(3):
            a[(i * m + j) * 3 + c] = 0

`c` has weight 1 and count 3, `j` has weight 3 and count m, and `i` has weight 3m. If each weight is
more than all the lower digits can add up to, the subscript's value determines every digit. Then
iterations that differ in `i` or `j` never reach the same element.

A digit's margin is its weight, less the most that the lower digits add up to, less 1. No margin may
be negative. Here all are 0. A margin that depends on arguments becomes a condition to test at run
time: `a[i * s]` and `a[i * s + 1]` keep iterations apart if `s - 2 >= 0`. As that shows, the
constant offsets between several accesses count as one more digit.

A quotient or a remainder can be a digit too, so `a[k // m, k % m]` determines `k`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from .. import ir
from ..ir import build, effects, walk
from ..ir.effects import Access
from ..ir.poly import Poly
from ..types import I64

Names = set[ir.Var | ir.Buffer]


class Definitions:
    """Expands a block's i64 variables to polynomials, through the `Let`s that define them."""

    def __init__(self, body: ir.Block) -> None:
        self.polys: dict[ir.Var, Poly] = {}
        self.exprs: dict[ir.Expr, ir.Expr] = {}
        declared = {stmt.name for stmt in walk.find(body, ir.Declare)}
        for let in walk.find(body, ir.Let):
            if let.var.type is I64:
                self.exprs[let.var] = let.value
                # Loads and declared variables are not expanded, as they may change between reads.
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
        """The axis's count, on the assumption that it is not 0: `n` for `max(n, 0)`."""
        expr = self.resolve(axis.count)
        if isinstance(expr, ir.Op) and expr.name == "max":
            sides = [poly for arg in expr.args if (poly := self.poly(arg)) != 0]
            if len(sides) == 1:
                return sides[0]
        return self.poly(axis.count)


def mentions(poly: Poly, names: Names) -> bool:
    return not names.isdisjoint(walk.names(poly.atoms))


@dataclass(frozen=True)
class _Part:
    """`whole // unit % count`, or `whole // unit` if `count` is None."""

    whole: Poly
    unit: Poly
    count: Poly | None


# What a subscript may reveal about an iteration: one of its indices, or a quotient or remainder.
_Clue = ir.Expr | _Part


@dataclass(frozen=True)
class _Digit:
    """A term of a subscript: `slope` times a value from 0 to `count - 1`.

    A count of None means that there is no known bound. `clue` is what the value says of the
    iteration.
    """

    slope: Poly
    count: Poly | None
    clue: _Clue | None = None

    @property
    def weight(self) -> Poly:
        return _magnitude(self.slope)


def _magnitude(slope: Poly) -> Poly:
    return -slope if all(factor < 0 for factor in slope.terms.values()) else slope


def _likely_order(digit: _Digit) -> tuple[bool, int, int]:
    """A sort key that guesses which digits are the lower ones. The margins check the guess."""
    terms = digit.weight.terms
    degree = max(sum(power for _, power in monomial) for monomial in terms)
    return digit.count is None, degree, max(terms.values())


def _wholes(clues: Collection[_Clue]) -> Iterator[Poly]:
    """The numbers that these parts determine, as `k // m` and `k % m` determine `k`."""
    counts = {(part.whole, part.unit): part.count for part in clues if isinstance(part, _Part)}
    for whole in dict.fromkeys(whole for whole, _ in counts):
        unit = Poly.number(1)
        for _ in counts:
            if (whole, unit) not in counts:
                break
            if (count := counts[whole, unit]) is None:
                yield whole
                break
            unit *= count


class Ownership:
    """Proves things about the iterations of one nest."""

    def __init__(self, nest: ir.Nest, known: Definitions) -> None:
        self.known, self.inside = known, set(walk.bound(nest))
        self.own: set[_Clue] = {axis.var for axis in nest.axes if known.count(axis) != 1}
        self.axes: dict[ir.Expr, ir.Axis] = {axis.var: axis for axis in walk.find(nest, ir.Axis)}
        self.loops: dict[ir.Expr, ir.For] = {loop.var: loop for loop in walk.find(nest, ir.For)}
        self.steps: dict[_Clue | None, Poly] = {}  # of each axis's loop; never 0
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
        for keys in zip(*(access.path for access in accesses), strict=False):
            polys = [self.known.poly(key) for key in keys if not isinstance(key, str)]
            columns += [polys] if len(polys) == len(keys) else []
        answers = [a for a in (self._decides(list(dict.fromkeys(c))) for c in columns) if a]
        margins = [margin for _, more in answers for margin in more]
        for whole in _wholes([clue for clues, _ in answers for clue in clues]):
            if answer := self._decides([whole]):
                answers.append((answer[0], answer[1] + margins))
        undecided, needed = set(self.own), list[Poly]()
        for clues, margins in sorted(answers, key=lambda answer: len(answer[1])):
            if undecided & clues:
                undecided -= clues
                needed += margins
        if undecided:
            return build.FALSE
        return build.all_of(build.op("ge", margin.expr(), 0) for margin in dict.fromkeys(needed))

    def _varies(self, poly: Poly) -> bool:
        return mentions(poly, self.inside) or walk.holds(poly.atoms, ir.Load, ir.InBounds, ir.Call)

    def _most(self, count: Poly) -> Poly | None:
        """An upper bound on a count that is not 0, which is the same in all iterations."""
        if not self._varies(count):
            return count
        for atom in count.atoms:
            line = count.split(atom)
            if isinstance(atom, ir.Op) and line and line[0] == 1:
                sides = [self.known.poly(arg) for arg in atom.args if atom.name in ("min", "max")]
                if atom.name == "max":
                    sides = sides[:1] if line[1] == 0 and sides[1] == 0 else []
                if bound := next(filter(None, (self._most(s + line[1]) for s in sides)), None):
                    return bound
        return None

    def _turns(self, loop: ir.For) -> tuple[Poly, Poly, Poly | None]:
        """A start, a step and a count that cover the values of a sequential loop's index."""
        start, stop, step = map(self.known.poly, (loop.start, loop.stop, loop.step))
        if step.constant is not None:
            low, high = (start, stop) if step.constant > 0 else (stop + 1, start + 1)
            if count := self._most(high - low):
                return low, Poly.number(1), count
        return start, step, None

    def _part(self, atom: ir.Expr) -> _Part | None:
        if not (isinstance(atom, ir.Op) and atom.name in ("floordiv", "mod")):
            return None
        value, divisor = map(self.known.poly, atom.args)
        if self._varies(divisor) or walk.holds(value.atoms, ir.Load):
            return None
        inner = self._part(value.atoms[0]) if len(value.atoms) == 1 else None
        if not (inner and inner.count is None and value == Poly.atom(value.atoms[0])):
            inner = _Part(value, Poly.number(1), None)
        if atom.name == "mod":
            return _Part(inner.whole, inner.unit, divisor)
        return _Part(inner.whole, inner.unit * divisor, None)

    def _digit(self, atom: ir.Expr, slope: Poly) -> _Digit:
        if atom in self.axes:
            count = self._most(self.known.count(self.axes[atom]))
            return _Digit(slope, count, atom if atom in self.own else None)
        if part := self._part(atom):
            return _Digit(slope, part.count, part)
        mask = build.value_of(atom.args[1]) if isinstance(atom, ir.Op) and atom.name == "and" else 0
        return _Digit(slope, Poly.number(mask + 1) if mask and mask > 0 else None)

    def _digits(self, subscript: Poly) -> tuple[list[_Digit], Poly] | None:
        """The digits of a subscript, and the part of it that is the same in all iterations."""
        digits, rest = [], subscript
        while varying := [atom for atom in rest.atoms if self._varies(Poly.atom(atom))]:
            # A sequential loop may start from outer indices, so the innermost goes first.
            atom = next((var for var in reversed(self.loops) if var in varying), varying[0])
            line = rest.split(atom)
            if line is None or self._varies(line[0]):
                return None
            slope, rest = line
            if atom in self.loops:
                start, step, count = self._turns(self.loops[atom])
                if self._varies(step) or step == 0:
                    return None
                digit, rest = _Digit(slope * step, count), rest + slope * start
            else:
                digit = self._digit(atom, slope)
            # A digit that counts down is one that counts up from its other end.
            if digit.count is not None and digit.weight != digit.slope:
                rest += digit.slope * (digit.count - 1)
            digits.append(digit)
        return digits, rest

    def _decides(self, subscripts: list[Poly]) -> tuple[set[_Clue], list[Poly]] | None:
        """The clues that one axis's subscripts determine, and the margins that this needs.

        The answer holds if none of those margins is negative at run time. None means that nothing
        is proved.
        """
        parts = [part for part in map(self._digits, subscripts) if part]
        if len(parts) < len(subscripts) or any(len(set(d)) < len(d) for d, _ in parts):
            return None
        digits = list(dict.fromkeys(digit for found, _ in parts for digit in found))
        common = [digit for digit in digits if all(digit in found for found, _ in parts)]
        # A digit that some accesses lack may have no values while the others still run.
        margins = [d.count - 1 for d in digits if d.count is not None and d not in common]
        first, *others = dict.fromkeys(rest for _, rest in parts)
        gaps = [(other - first).constant for other in others]
        if constants := [gap for gap in gaps if gap is not None]:
            unit, spread = math.gcd(*constants), max(0, *constants) - min(0, *constants)
            digits.append(_Digit(Poly.number(unit), Poly.number(spread // unit + 1)))
        if None in gaps:
            if len(others) > 1:
                return None
            digits.append(_Digit(others[0] - first, Poly.number(2)))
        match common:
            case [only] if (
                only.clue and digits == common and only.weight == self.steps.get(only.clue)
            ):
                return {only.clue}, []
        clues: set[_Clue] = set()
        reach: Poly | None = Poly.number(0)
        for digit in (ordered := sorted(digits, key=_likely_order)):
            if reach is None:
                return None
            margin = digit.weight - reach - 1
            if digit.clue and digit in common and (margin.constant or 0) >= 0:
                clues.add(digit.clue)
            # Digits below all the clues need not be told apart, but must not count down.
            margins.append(margin if clues else digit.weight)
            if isinstance(digit.clue, _Part) and digit.count and digit is not ordered[-1]:
                margins.append(digit.count - 1)  # a remainder has its divisor's sign
            reach = None if digit.count is None else reach + digit.weight * (digit.count - 1)
        if not clues or any((margin.constant or 0) < 0 for margin in margins):
            return None
        return clues, [margin for margin in margins if margin.constant is None]


def _is_snapshot(view: ir.View) -> bool:
    """Whether the view has its source's own subscripts."""
    steps = build.unit_steps(view.source.rank)
    return view.steps == steps and all(start == build.index(0) for start in view.origin)


class Sharing:
    """The accesses of one parallel loop to the arrays that all its iterations can reach."""

    def __init__(
        self, nest: ir.Nest, known: Definitions, families: effects.Families, library: bool
    ) -> None:
        self.nest, self.families, self.library = nest, families, library
        self.ownership = Ownership(nest, known)
        inside = self.ownership.inside
        views = list(walk.find(nest, ir.View))
        pointed = Counter(view.buffer for view in views)
        self.sources: dict[ir.Buffer, ir.Buffer] = {}
        for view in views:
            source = self.sources.get(view.source, view.source)
            if pointed[view.buffer] == 1 and source not in pointed and _is_snapshot(view):
                self.sources[view.buffer] = source
        self.accesses: dict[ir.Buffer, list[Access]] = {}
        for access in effects.accesses(nest.body):
            array = self.array(access)
            if array not in inside or (array in pointed and not families[array] <= inside):
                self.accesses.setdefault(array, []).append(access)

    def array(self, access: Access) -> ir.Buffer:
        """The array that an access reaches, looking through views that change no subscript."""
        return self.sources.get(access.buffer, access.buffer)

    def apart(self, accesses: Sequence[Access]) -> ir.Expr:
        """As `Ownership.apart`, but false for a view made in the loop, which may point anywhere."""
        if self.array(accesses[0]) in self.ownership.inside:
            return build.FALSE
        return self.ownership.apart(accesses)

    def may_race(self, all_updates: bool) -> bool:
        for array, accesses in self.accesses.items():
            writes = [access for access in accesses if isinstance(access, effects.WRITES)]
            if writes and len(self.accesses.keys() & self.families.get(array, ())) > 1:
                return True
            for field in {_field(write) for write in writes}:
                near = [a for a in accesses if field is None or _field(a) in (field, None)]
                kinds = {effects.verb(access): access for access in near}.values()
                conflicts = all_updates or any(effects.conflict(a, b) for a in kinds for b in kinds)
                if conflicts and self.apart(near) != build.TRUE:
                    return True
        return False

    def rewrites(self) -> Iterator[tuple[ir.Load, ir.Store | ir.Scatter]]:
        """Each pair of a load and a write that may reach the same scalar."""
        for accesses in self.accesses.values():
            loads = [access for access in accesses if isinstance(access, ir.Load)]
            for write in accesses if loads else ():
                if isinstance(write, ir.Store | ir.Scatter):
                    yield from ((load, write) for load in loads if effects.may_meet(load, write))


def _field(access: Access) -> str | ir.Expr | None:
    """The field of a struct that an access stays within, if any."""
    return access.path[0] if access.path and isinstance(access.path[0], str) else None


def doubtful_loops(body: ir.Block, *, all_updates: bool = False) -> list[Sharing]:
    """The parallel loops that are not proved free of races. Most kernels have none.

    With `all_updates`, a loop is also doubtful if two iterations may update one element atomically.
    """
    nests = [nest for nest in walk.find(body, ir.Nest) if nest.explicit and not nest.serial]
    if not nests:
        return []
    known, families = Definitions(body), effects.families(body)
    library = {id(inner) for nest in nests if nest.library for inner in walk.find(nest, ir.Nest)}
    loops = (Sharing(nest, known, families, id(nest) in library) for nest in nests)
    return [loop for loop in loops if loop.may_race(all_updates)]
