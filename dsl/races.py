"""The races that are compile errors, and when one view may stand for two parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from . import effects, ir, walk
from .effects import Access
from .errors import Diagnostic
from .poly import Poly
from .span import Span
from .types import I64


class _Definitions:
    """Sees through a kernel's `Let`s, but for those of `opaque` variables."""

    def __init__(self, kernel: ir.Kernel, opaque: Iterable[ir.Var] = ()) -> None:
        self.polys: dict[ir.Var, Poly] = {}
        self.exprs: dict[ir.Expr, ir.Expr] = {}
        kept = set(opaque)
        declared = {stmt.name for stmt in walk.find(kernel.body, ir.Declare)}
        for let in walk.find(kernel.body, ir.Let):
            if let.var.type is I64 and let.var not in kept:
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

    def reach(self, poly: Poly) -> float:
        """How large a count can be made by the choice of arguments."""
        match poly.atoms:
            case []:
                return poly.offset
            case [ir.Op(name="min" | "max") as op] if poly - poly.offset == Poly.atom(op):
                sides = [self.reach(self.poly(arg)) for arg in op.args]
                return poly.offset + (min(sides) if op.name == "min" else max(sides))
        free = (ir.Var, ir.Dim, ir.Load)
        grows = all(
            isinstance(atom, free)
            or (
                isinstance(atom, ir.Op)
                and atom.name in ("floordiv", "cast", "max", "min")
                and (min if atom.name == "min" else max)(
                    self.reach(self.poly(arg)) if arg.type is I64 else math.inf for arg in atom.args
                )
                == math.inf
            )
            for atom in poly.atoms
        )
        return math.inf if grows else 1


def _mentions(poly: Poly, names: set[ir.Var | ir.Buffer]) -> bool:
    return not names.isdisjoint(walk.names(poly.atoms))


# Races


@dataclass(frozen=True)
class _Range:
    """A loop with unit step. Its index takes `reach` values from `start`, for some arguments."""

    start: Poly
    reach: float


@dataclass(frozen=True)
class _Touch:
    """An unconditional access. `loops` are those from the parallel loop inwards."""

    access: Access
    span: Span | None
    loops: Mapping[ir.Expr, _Range]
    steps: tuple[str | Poly, ...]  # the subscripts, then the path


def check_races(kernel: ir.Kernel) -> list[Diagnostic]:
    """The races between unconditional accesses at constants, or loop indices plus constants."""
    nests = [nest for nest in walk.find(kernel.body, ir.Nest) if nest.explicit]
    if not nests:
        return []
    finder = _Finder(kernel, nests)
    found: dict[Span, Diagnostic] = {}
    for nest in nests:
        for write, other in () if nest.serial else finder.races(nest):
            span = write.span or nest.span or kernel.span
            assert span is not None
            found.setdefault(span, _diagnostic(span, write, other))
    return list(found.values())


def _diagnostic(span: Span, write: _Touch, other: _Touch) -> Diagnostic:
    name, where = write.access.buffer.name, f" on line {other.span.line}" if other.span else ""
    if other is write:
        message = f"race: several iterations write the same element of '{name}'"
        help = "give each iteration its own element, or combine the values with +=, min or max"
    else:
        message = (
            f"race: one iteration {effects.verb(write.access)} an element of '{name}' "
            f"that another {effects.verb(other.access)}{where}"
        )
        help = "write to a second array, or use a sequential loop: for ... in range(...)"
    return Diagnostic(span, message, help)


def _evaluated(tree: object) -> Iterator[Access]:
    """The accesses that a simple statement or an expression makes whatever the values."""
    if isinstance(tree, ir.Select):
        yield from _evaluated(tree.condition)
    elif isinstance(tree, ir.Node | tuple):
        if isinstance(tree, Access):
            yield tree
        for child in walk.children(tree):
            yield from _evaluated(child)


class _Finder:
    def __init__(self, kernel: ir.Kernel, nests: Sequence[ir.Nest]) -> None:
        self.lets = {id(nest): effects.loop_indices(nest) for nest in nests}
        indices = [let.var for lets in self.lets.values() for let in lets]
        self.known = _Definitions(kernel, indices)
        self.indices: set[ir.Expr] = {*indices, *(f.var for f in walk.find(kernel.body, ir.For))}

    def ranges(self, loop: ir.Nest | ir.For) -> dict[ir.Expr, tuple[Poly, Poly]] | None:
        """The start and the count of each index, or None unless all steps are 1."""
        poly = self.known.poly
        if isinstance(loop, ir.For):
            start = poly(loop.start)
            return {loop.var: (start, poly(loop.stop) - start)} if poly(loop.step) == 1 else None
        found: dict[ir.Expr, tuple[Poly, Poly]] = {}
        for axis, let in zip(loop.axes, self.lets[id(loop)], strict=True):
            line = poly(let.value).split(axis.var)
            if line is None or line[0] != 1:
                return None
            found[let.var] = line[1], poly(axis.count)
        return found

    def touches(
        self,
        loop: ir.Nest | ir.For,
        outer: Mapping[ir.Expr, _Range],
        varying: set[ir.Var | ir.Buffer],
    ) -> Iterator[_Touch]:
        ranges = self.ranges(loop)
        # Bounds that differ between iterations are a condition.
        if ranges is None or any(_mentions(p, varying) for pair in ranges.values() for p in pair):
            return
        loops = {**outer, **{i: _Range(a, self.known.reach(n)) for i, (a, n) in ranges.items()}}
        for stmt in effects.unconditional(loop.body):
            evaluated: object = stmt
            match stmt:
                case ir.If():
                    evaluated = stmt.condition
                case ir.Loop():
                    evaluated = ()
                case ir.For():
                    evaluated = stmt.start, stmt.stop, stmt.step
                    breaks = any(b.label is stmt.label for b in walk.find(stmt, ir.Break))
                    if not (breaks or effects.jumps_out(stmt)):
                        yield from self.touches(stmt, loops, varying)
                case ir.Nest():
                    evaluated = stmt.axes
                    if stmt.explicit:
                        yield from self.touches(stmt, loops, varying)
            for access in _evaluated(evaluated):
                steps = tuple(
                    step if isinstance(step, str) else self.known.poly(step)
                    for step in (*access.index, *access.path)
                )
                if access.buffer not in varying and all(map(self.is_simple, steps)):
                    yield _Touch(access, access.span or stmt.span, loops, steps)

    def is_simple(self, step: str | Poly) -> bool:
        if isinstance(step, str) or not step.atoms:
            return True
        return step.atoms[0] in self.indices and step - step.offset == Poly.atom(step.atoms[0])

    def races(self, nest: ir.Nest) -> Iterator[tuple[_Touch, _Touch]]:
        written = effects.written(nest)
        unique: dict[object, _Touch] = {}
        for touch in self.touches(nest, {}, set(walk.bound(nest))):
            if touch.access.buffer in written:
                key = touch.access.buffer, effects.verb(touch.access), touch.steps, *touch.loops
                unique.setdefault(key, touch)
        touches = list(unique.values())
        own = [let.var for let in self.lets[id(nest)]]
        for k, write in enumerate(touches):
            if isinstance(write.access, effects.WRITES):
                earlier_reads = [t for t in touches[:k] if isinstance(t.access, ir.Load)]
                for other in (*touches[k:], *earlier_reads):
                    a, b = write.access, other.access
                    if a.buffer is b.buffer and effects.conflict(a, b) and _meet(write, other, own):
                        yield write, other
                        break


def _meet(a: _Touch, b: _Touch, own: Sequence[ir.Var]) -> bool:
    """Whether two iterations that differ in one of the `own` indices reach the same scalar.

    The unknowns are how far each side's loops have got. Each pair of subscripts ties two of them,
    or one and zero, at a fixed distance.
    """
    # Each unknown is the leader of its group plus an offset. The key None is zero.
    tied: dict[object, tuple[object, int]] = {None: (None, 0)}
    reach: dict[object, float] = {None: 1}
    for side, touch in enumerate((a, b)):
        for index, loop in touch.loops.items():
            tied[side, index], reach[side, index] = ((side, index), 0), loop.reach

    def unknown(side: int, touch: _Touch, subscript: Poly) -> tuple[object, Poly]:
        for index in subscript.atoms:
            if index in touch.loops:
                leader, offset = tied[side, index]
                return leader, touch.loops[index].start + subscript.offset + offset
        leader, offset = tied[None]
        return leader, subscript + offset

    for left, right in zip(a.steps, b.steps, strict=False):
        if isinstance(left, str) or isinstance(right, str):
            if left != right:
                return False
            continue
        (x, from_x), (y, from_y) = unknown(0, a, left), unknown(1, b, right)
        gap = (from_x - from_y).constant
        if gap is None or (x == y and gap):
            return False
        tied = {k: (x, at + gap) if lead == y else (lead, at) for k, (lead, at) in tied.items()}

    low: dict[object, float] = {}
    high: dict[object, float] = {}
    for key, (leader, offset) in tied.items():
        low[leader] = max(low.get(leader, -math.inf), -offset)
        high[leader] = min(high.get(leader, math.inf), reach[key] - 1 - offset)
    if any(low[leader] > high[leader] for leader in low):
        return False
    for index in own:
        (x, at_x), (y, at_y) = tied[0, index], tied[1, index]
        values = {low[x] + at_x, high[x] + at_x, low[y] + at_y, high[y] + at_y}
        if (at_x != at_y) if x == y else len(values) > 1:
            return True
    return False


# One view for two parameters


def touches_own_element(kernel: ir.Kernel, buffer: ir.Buffer) -> bool:
    """Whether, in every nest that writes `buffer`, each iteration keeps to elements of its own.

    All accesses must use the same subscripts. Those of a nest that holds others need only agree in
    the subscripts that tell its iterations apart, and then its inner nests must pass too.
    """
    if buffer not in effects.written(kernel.body):
        return True
    if any(view.source is buffer for view in walk.find(kernel.body, ir.View)):
        return False
    known = _Definitions(kernel)
    return all(
        _keeps_apart(nest, buffer, known)
        for nest in walk.find(kernel.body, ir.Nest)
        if buffer in effects.written(nest)
    )


def _subscript(access: Access, axis: int, known: _Definitions) -> Poly:
    expr = known.resolve(access.index[axis])
    # Along an axis of extent 1 every subscript is 0, broadcast or not.
    extent = Poly.atom(ir.Dim(I64, access.buffer, axis))
    if isinstance(expr, ir.Op) and expr.name == "spread" and known.poly(expr.args[1]) == extent:
        return known.poly(expr.args[0])
    return known.poly(access.index[axis])


def _count(axis: ir.Axis, known: _Definitions) -> Poly:
    """The axis's count if it is not empty."""
    expr = known.resolve(axis.count)
    if isinstance(expr, ir.Op) and expr.name == "max":
        sides = [poly for arg in expr.args if (poly := known.poly(arg)) != 0]
        if len(sides) == 1:
            return sides[0]
    return known.poly(axis.count)


def _keeps_apart(nest: ir.Nest, buffer: ir.Buffer, known: _Definitions) -> bool:
    rows = {
        tuple(_subscript(access, axis, known) for axis in range(buffer.rank))
        for access in effects.accesses(nest.body)
        if access.buffer is buffer
    }
    if len(rows) > 1 and not walk.holds(nest.body, ir.Nest):
        return False
    if nest.serial:
        return True
    varying = set(walk.bound(nest))
    counts: dict[ir.Expr, Poly] = {a.var: _count(a, known) for a in walk.find(nest, ir.Axis)}
    own: set[ir.Expr] = {axis.var for axis in nest.axes}
    strides: dict[ir.Expr, Poly] = {}  # a loop's own step is never 0
    for axis, let in zip(nest.axes, effects.loop_indices(nest), strict=True):
        if line := known.poly(let.value).split(axis.var):
            strides[axis.var] = line[0]

    def decided(subscript: Poly) -> tuple[Poly, frozenset[ir.Expr]] | None:
        """The subscript less its inner nests' axes, and the own axes that its value decides."""
        slopes, rest = {}, subscript
        for atom in subscript.atoms:
            if atom in counts and (line := rest.split(atom)):
                slopes[atom], rest = line
        if any(_mentions(poly, varying) for poly in (rest, *slopes.values())):
            return None
        match sorted(slopes, key=lambda axis: slopes[axis] == 1):
            case [only] if only in own:
                distinct = bool(slopes[only].constant) or slopes[only] == strides.get(only)
            case [high, low] if high in own and slopes[low] == 1:
                spare = (slopes[high] - counts[low]).constant
                distinct = spare is not None and spare >= 0
            case _:
                distinct = False
        outer = sum((slopes[a] * Poly.atom(a) for a in slopes if a in own), rest)
        return (outer, frozenset(own & slopes.keys())) if distinct else None

    open_axes = {axis for axis in own if counts[axis] != 1}
    for column in zip(*rows, strict=True):
        answers = {decided(subscript) for subscript in column}
        if len(answers) == 1 and (answer := answers.pop()):
            open_axes -= answer[1]
    return not open_axes
