"""Finds two iterations that race, by trying sizes.

A trial picks a value for each size and integer argument, and rehearses the kernel without its data.
A pair of accesses is a race only if it races in every trial that gives it room to. One trial
without a race acquits it, since the caller may pass only such arguments: an even size for a
periodic red-black sweep, a wide enough stride, or halves that do not overlap. So the trials are
varied: equal sizes, each one far larger or smaller than the rest, and tiny values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, count, islice

import numpy as np

from .. import ir
from ..ir import build, effects, walk
from ..span import Span
from ..types import I64
from .ownership import Sharing
from .rehearsal import RefusedError, Rehearsal, Run, Script, Touch, is_choice

_LEAST_SIZE = 16
_LARGEST_LANDMARK = 1 << 24
_MOST_VARIED = 12  # sizes and arguments that get trials of their own
_MOST_SUSPECTS = 20  # at one time, which is enough to report
_ROOM = 3  # turns of a loop, with fewer of which the lack of a race shows nothing
_MIX = np.int64(0x2545F4914F6CDD1D)

Choices = dict[ir.Expr, int]
Plan = tuple[int, Choices]  # the usual value in a trial, and the exceptions


@dataclass(frozen=True)
class Race:
    """Two accesses, and in words the iterations, the element and the sizes of an example."""

    write: Touch
    other: Touch
    first: str
    second: str
    element: str
    sizes: str


class _Sources:
    """What each variable of a kernel is worked out from."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.table: dict[ir.Node, list[object]] = {}
        for node in walk.find(kernel.body, (ir.Let, ir.Assign, ir.For, ir.Axis)):
            if isinstance(node, ir.For):
                source: object = node.start, node.stop, node.step
            else:
                source = node.count if isinstance(node, ir.Axis) else node.value
            self.table.setdefault(node.var, []).append(source)

    def behind(self, tree: object) -> list[ir.Node]:
        """The nodes that the values in `tree` depend on, short of what is inside a load."""
        found: list[ir.Node] = []
        waiting, seen = walk.children((tree,)), set[ir.Node]()
        while waiting:
            found.append(node := waiting.pop())
            if isinstance(node, ir.Var | ir.Dim) and node not in seen:
                seen.add(node)
                waiting += walk.children(tuple(self.table.get(node, ())))
            elif not isinstance(node, ir.Var | ir.Dim | ir.Load | ir.InBounds):
                waiting += walk.children(node)
        return found


def _equations(condition: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Equalities that help to make the condition true."""
    match condition:
        case ir.Op(name="eq", args=(a, b)):
            yield from ((a, b), (b, a))
        case ir.Select(otherwise=build.FALSE):
            yield from _equations(condition.condition)
            yield from _equations(condition.then)
        case ir.Select(then=build.TRUE):
            yield from _equations(condition.condition)


class _Trials:
    def __init__(self, kernel: ir.Kernel, loops: Sequence[Sharing], worst_case: bool) -> None:
        self.sources, nests = _Sources(kernel), tuple(loop.nest for loop in loops)
        self.lets = {stmt.var: stmt.value for stmt in kernel.body if isinstance(stmt, ir.Let)}
        self.derived = self._solve(kernel)
        written, families = effects.written(nests), loops[0].families
        buffers = written.union(*(families.get(buffer, ()) for buffer in written))
        places = tuple((a.index, a.path) for a in effects.accesses(nests) if a.buffer in buffers)
        views = tuple((v.origin, v.steps) for v in walk.find(kernel.body, ir.View))
        tests = tuple(n.condition for n in walk.find(kernel.body, (ir.If, ir.Check)))
        selects = walk.find(nests, ir.Select)
        tests += tuple(s.condition for s in selects if not buffers.isdisjoint(walk.names(s)))
        indices = tuple(node.var for node in walk.find(kernel.body, (ir.Axis, ir.For)))
        nodes = self.sources.behind((places, views, tests, indices))
        calls = [node for node in nodes if isinstance(node, ir.Call) and node.type is I64]
        constants = [node for node in nodes if isinstance(node, ir.Const)]
        constants += walk.find([f.body for f in walk.functions(calls)], ir.Const)
        sizes = {abs(c.value) for c in constants if is_choice(c)}
        self.landmarks = sorted((c for c in sizes if 1 < c <= _LARGEST_LANDMARK), reverse=True)
        needed = {node for node in nodes if isinstance(node, ir.Var)}
        first_axes = {nest.axes[0].var for nest in nests}
        self.script = Script(kernel, first_axes, buffers, needed, self.landmarks, worst_case)
        around = [n for n in walk.find(kernel.body, ir.Nest) if first_axes & walk.names(n).keys()]
        own = tuple(node.var for node in walk.find(around, (ir.Axis, ir.For)))
        self.counting = {n for n in self.sources.behind(own) if isinstance(n, ir.Expr)}
        self.open: dict[ir.Expr, None] = {}  # what the rehearsals so far have asked for

    def _solve(self, kernel: ir.Kernel) -> dict[ir.Expr, ir.Expr]:
        """The sizes and arguments that a check ties to others, as `y: f32[2 * n]` does."""
        derived: dict[ir.Expr, ir.Expr] = {}
        for check in kernel.body:
            for side, value in _equations(check.condition) if isinstance(check, ir.Check) else ():
                while isinstance(side, ir.Var) and side in self.lets:
                    side = self.lets[side]
                if side in derived or not (isinstance(side, ir.Dim) or side in kernel.params):
                    continue
                nodes = self.sources.behind(value)
                loads = any(isinstance(node, ir.Load) for node in nodes)
                if side not in nodes and len(nodes) < 100 and not loads:
                    derived[side] = value
                    self.sources.table[side] = [value]
        return derived

    def plans(self, extremes: bool = True) -> Iterator[Plan]:
        """The first trial finds what there is to pick. The `extremes` are 0, 1 and 2."""
        size = max(_LEAST_SIZE, 1 << (4 * max(self.landmarks, default=1) - 1).bit_length())
        yield size, {}
        picks = list(islice(self.open, _MOST_VARIED))
        arguments = [pick for pick in picks if not isinstance(pick, ir.Dim)]
        for tiny in (1, 0, 2) if arguments and extremes else ():
            yield size, dict.fromkeys(arguments, tiny)
        common = math.lcm(12, *(c for c in self.landmarks if c <= 16))
        prime = next(n for n in count(size + 2) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        for usual in (size + 1, -(-size // common) * common, prime):
            yield usual, {}
        # Later trials may reach code that the first did not.
        picks = list(islice(self.open, _MOST_VARIED))
        free = [pick for pick in self.open if pick not in self.counting]
        for usual in (size, size + 1) if free else ():  # strides, offsets and masks
            yield usual, dict.fromkeys(free, size << 16)
            yield usual, dict.fromkeys(free, (size << 16) - 1)
            yield usual, {pick: (size << 8) + 7919 * k**3 + 1 for k, pick in enumerate(free)}
        for pick in picks:
            for usual in (size, size + 1) if len(picks) > 1 else ():
                yield usual, {pick: 4 * size + usual % 2}
                yield 4 * size + usual % 2, {pick: usual}
            if extremes:
                yield 2, {pick: size}
                for tiny in (2,) if isinstance(pick, ir.Dim) else (0, 1, 2):
                    yield size, {pick: tiny}

    def rehearse(self, usual: int, choices: Choices) -> Rehearsal | None:
        def choose(expr: ir.Expr) -> int | ir.Expr:
            if expr in self.derived:
                return self.derived[expr]
            self.open[expr] = None
            return choices.get(expr, usual)

        try:
            return Rehearsal(self.script, choose)
        except RefusedError:
            return None

    def behind(self, *touches: Touch) -> set[ir.Node]:
        """What the subscripts of these accesses and the loops around them depend on."""
        places = tuple((touch.access.index, touch.access.path, *touch.turns) for touch in touches)
        return set(self.sources.behind(places))

    def is_flattened(self, run: Run, touch: Touch) -> bool:
        """Whether a subscript joins two indices, as `2 * i + j` does. A short axis may suit it."""
        indices = {node.var for node in walk.find(run.nest, (ir.Axis, ir.For))}
        behind = map(self.sources.behind, touch.access.index)
        return any(len(indices.intersection(nodes)) > 1 for nodes in behind)

    def describe(
        self, rehearsal: Rehearsal, run: Run, a: Touch, b: Touch, at: int, rival: int
    ) -> Race:
        def iteration(task: int) -> str:
            lets = [let for nest in run.nests for let in effects.loop_indices(nest)]
            values = (rehearsal.value(let.value, run.frame) for let in lets)
            pairs = zip(lets, values, strict=True)
            return ", ".join(f"{i.var.name}={v[task % len(v)]}" for i, v in pairs if v is not None)

        rank = len(a.keys) - len(a.access.path)
        keys = [key if isinstance(key, str) else int(key[at]) for key in a.keys]
        path = "".join(f".{s}" if isinstance(s, str) else f"[{s}]" for s in keys[rank:])
        element = f"{a.array.name}[{', '.join(map(str, keys[:rank])) or '()'}]{path}"
        used = self.behind(a, b)
        names = {value: var.name for var, value in reversed(self.lets.items())}
        sizes = ", ".join(
            f"{names.get(expr) or _name(expr)} = {value[0]}"
            for expr, value in rehearsal.chosen.items()
            if expr in used and value is not None
        )
        return Race(a, b, iteration(int(a.iterations[at])), iteration(rival), element, sizes)


def _name(expr: ir.Expr) -> str:
    if isinstance(expr, ir.Dim):
        return f"{expr.buffer.name}.shape[{expr.axis}]"
    if isinstance(expr, ir.Member):
        keys = (f".{s}" if isinstance(s, str) else f"[{build.value_of(s)}]" for s in expr.path)
        return _name(expr.value) + "".join(keys)
    return str(getattr(expr, "name", ""))


def _line(touch: Touch) -> tuple[str, int] | None:
    return (touch.span.source.name, touch.span.line) if touch.span else None


def _fields(touch: Touch) -> tuple[str | None, ...]:
    return tuple(key if isinstance(key, str) else None for key in touch.keys)


def _identity(touch: Touch) -> object:
    """The same in every trial, for all the reads or all the writes of one line."""
    reads = isinstance(touch.access, ir.Load)
    return touch.array.name, _line(touch), reads, _fields(touch), *touch.turns


def _joined(touches: Sequence[Touch], by_line: bool) -> Iterator[Touch]:
    """Joins the accesses that are alike, so that there are few pairs."""
    groups: dict[object, list[Touch]] = {}
    for touch in touches:
        kind = _identity(touch) if by_line else _fields(touch)
        groups.setdefault((touch.array, effects.verb(touch.access), kind), []).append(touch)
    for group in groups.values():
        columns = zip(*(touch.keys for touch in group), strict=True)
        keys = tuple(c[0] if isinstance(c[0], str) else np.concatenate(c) for c in columns)
        iterations = np.concatenate([touch.iterations for touch in group])
        yield replace(group[0], keys=keys, iterations=iterations)


def _meeting(run: Run, a: Touch, b: Touch) -> tuple[int, int] | None:
    """A position in `a`, and another iteration that reaches the same scalar through `b`."""
    hashes = [run.frame.rows[touch.iterations] for touch in (a, b)]
    for pair in zip(a.keys, b.keys, strict=False):
        if not isinstance(pair[0], str):
            hashes = [(h ^ h >> 29) * _MIX + key for h, key in zip(hashes, pair, strict=True)]
    order = np.lexsort((b.iterations, hashes[1]))
    theirs, visitors = hashes[1][order], b.iterations[order]
    low, high = (np.searchsorted(theirs, hashes[0], side) for side in ("left", "right"))
    hits = np.flatnonzero(low < high)
    # If any other iteration reaches the scalar, then the first or the last of those is another.
    first, last = visitors[low[hits]], visitors[high[hits] - 1]
    rivals = np.where(first != a.iterations[hits], first, last)
    clashes = np.flatnonzero(rivals != a.iterations[hits])
    return (int(hits[clashes[0]]), int(rivals[clashes[0]])) if len(clashes) else None


def _same_part(a: Touch, b: Touch) -> bool:
    keys = zip(a.keys, b.keys, strict=False)
    return a.array is b.array and not any(isinstance(x, str) and x != y for x, y in keys)


def _pairs(touches: Iterable[Touch]) -> Iterator[tuple[Touch, Touch]]:
    """The accesses that race if they meet, with a write first."""
    for a, b in combinations_with_replacement(touches, 2):
        if _same_part(a, b) and effects.conflict(a.access, b.access):
            yield (a, b) if isinstance(a.access, effects.WRITES) else (b, a)


def _room(a: Touch, b: Touch) -> list[int]:
    """How many turns each loop around two accesses had, and how many iterations made them."""
    iterations = max(np.count_nonzero(np.bincount(touch.iterations)) for touch in (a, b))
    return [*a.turns.values(), *b.turns.values(), int(iterations)]


def find_collisions(
    kernel: ir.Kernel, loops: Sequence[Sharing], spans: Collection[Span | None], with_reads: bool
) -> set[Span | None]:
    """Those of the writes that meet another in some trial, if data decides for the worst.

    `with_reads`, it is the reads of their own line that they must meet instead. A write that no
    trial reaches counts too.
    """
    trials = _Trials(kernel, loops, worst_case=True)
    met: set[Span | None] = set()
    reached: set[Span | None] = set()
    for plan in trials.plans(extremes=False):
        rehearsal = trials.rehearse(*plan)
        for run in rehearsal.runs if rehearsal else ():
            writes = [touch for touch in run.touches if isinstance(touch.access, effects.WRITES)]
            reads = [touch for touch in run.touches if isinstance(touch.access, ir.Load)]
            others = list(_joined(reads if with_reads else writes, by_line=with_reads))
            for a in (write for write in writes if write.span in spans and write.span not in met):
                reached.add(a.span)
                rivals = (b for b in others if not with_reads or _line(a) == _line(b))
                if any(_same_part(a, b) and _meeting(run, a, b) for b in rivals):
                    met.add(a.span)
        if met.issuperset(spans):
            break
    return met | set(spans) - reached


@dataclass
class _Suspect:
    """A pair of accesses that raced in one trial. To acquit them, another needs this much room."""

    race: Race
    plan: Plan
    room: list[int]
    heard: int = 0  # how many of the runs so far have been weighed
    acquitted: bool = False

    def hear(self, run: Run) -> None:
        wanted = _identity(self.race.write), _identity(self.race.other)
        touches = [touch for touch in run.touches if _identity(touch) in wanted]
        pairs = _pairs(_joined(touches, by_line=True))
        pairs = ((a, b) for a, b in pairs if (_identity(a), _identity(b)) == wanted)
        self.acquitted |= any(
            all(map(operator.ge, _room(a, b), self.room)) and not _meeting(run, a, b)
            for a, b in pairs
        )


class _Evidence:
    """What the trials have shown so far."""

    def __init__(self, trials: _Trials) -> None:
        self.trials = trials
        self.runs: list[Run] = []
        self.suspects: dict[tuple[ir.Var, object, object], _Suspect] = {}
        self.complete = False  # one trial has reached every access

    def gather(self, plans: Iterable[Plan]) -> None:
        for plan in plans:
            if self.complete and not self.guilty():
                return
            if rehearsal := self.trials.rehearse(*plan):
                self.complete |= not rehearsal.missed
                self.runs += rehearsal.runs
                for run in rehearsal.runs:
                    self._accuse(rehearsal, run, plan)

    def _accuse(self, rehearsal: Rehearsal, run: Run, plan: Plan) -> None:
        if not any(_meeting(run, *pair) for pair in _pairs(_joined(run.touches, by_line=False))):
            return
        guilty = len(self.guilty())
        for a, b in _pairs(_joined(run.touches, by_line=True)):
            if guilty >= _MOST_SUSPECTS:
                return
            key = run.nest.axes[0].var, _identity(a), _identity(b)
            if key not in self.suspects and (met := _meeting(run, a, b)):
                enough = _ROOM - any(self.trials.is_flattened(run, touch) for touch in (a, b))
                race = self.trials.describe(rehearsal, run, a, b, *met)
                room = [min(turns, enough) for turns in _room(a, b)]
                self.suspects[key] = _Suspect(race, plan, room)
                guilty = len(self.guilty())

    def guilty(self) -> list[_Suspect]:
        for (loop, *_), suspect in self.suspects.items():
            for run in self.runs[suspect.heard :]:
                if run.nest.axes[0].var is loop and not suspect.acquitted:
                    suspect.hear(run)
            suspect.heard = len(self.runs)
        return [suspect for suspect in self.suspects.values() if not suspect.acquitted]


def find_races(kernel: ir.Kernel, loops: Sequence[Sharing]) -> list[Race]:
    if not loops:
        return []
    trials = _Trials(kernel, loops, worst_case=False)
    evidence = _Evidence(trials)
    evidence.gather(trials.plans())
    # Code under `if mode == 2` ran in few of those. Its trials are repeated with `mode` held at 2.
    for suspect in evidence.guilty():
        used = trials.behind(suspect.race.write, suspect.race.other)
        if held := {pick: value for pick, value in suspect.plan[1].items() if pick not in used}:
            evidence.gather((usual, others | held) for usual, others in trials.plans())
    return [suspect.race for suspect in evidence.guilty()]
