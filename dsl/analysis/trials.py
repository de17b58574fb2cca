"""Finds two iterations that race, by trying the kernel at several sizes.

A trial picks a value for each size and integer argument, and runs the kernel without its data (see
`rehearsal`). That lists the elements which each iteration reads and writes. For

    for i in parallel(n - 1):
        a[i] = a[i + 1]

the first trial picks n = 16, and finds that iteration 1 writes `a[1]` while iteration 0 reads it.
That pair of accesses is now a suspect.

A race is a compile error only if no call could avoid it. So one trial without the race acquits a
suspect, since the caller may pass only such arguments: an even size for a periodic red-black sweep,
a wide enough stride, or halves that do not overlap. But the trial must have room for the race, with
enough turns in each loop: n = 2 above has a single iteration, and shows nothing.

To give every suspect a fair chance, the trials vary: equal sizes, even and prime ones, each size
far larger or smaller than the rest, and tiny values.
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
_MOST_SUSPECTS = 20  # kept at one time; more errors than this would not help
_ROOM = 3  # a trial can acquit a suspect only if each loop has this many turns
_MIX = np.int64(0x2545F4914F6CDD1D)

Choices = dict[ir.Expr, int]
Plan = tuple[int, Choices]  # a trial's default value, and the picks that differ from it


@dataclass(frozen=True)
class Race:
    """Two accesses that race, with an example in words: iterations, element and sizes."""

    write: Touch
    other: Touch
    first: str
    second: str
    element: str
    sizes: str


class _Sources:
    """The expressions that each variable of a kernel is computed from."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.table: dict[ir.Node, list[object]] = {}
        for node in walk.find(kernel.body, (ir.Let, ir.Assign, ir.For, ir.Axis)):
            if isinstance(node, ir.For):
                source: object = node.start, node.stop, node.step
            else:
                source = node.count if isinstance(node, ir.Axis) else node.value
            self.table.setdefault(node.var, []).append(source)

    def behind(self, tree: object) -> list[ir.Node]:
        """The nodes that the values in `tree` depend on. It does not look inside loads."""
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
    """The pairs that `condition` wants equal, in both orders. An `or` gives its left side's."""
    match condition:
        case ir.Op(name="eq", args=(a, b)):
            yield from ((a, b), (b, a))
        case ir.Select(otherwise=build.FALSE):
            yield from _equations(condition.condition)
            yield from _equations(condition.then)
        case ir.Select(then=build.TRUE):
            yield from _equations(condition.condition)


class _Trials:
    """Picks the sizes for the trials of one kernel, and runs them."""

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
        self.open: dict[ir.Expr, None] = {}  # the sizes and arguments asked for so far

    def _solve(self, kernel: ir.Kernel) -> dict[ir.Expr, ir.Expr]:
        """Maps each size or argument that a check ties to others to its formula.

        With `y: f32[2 * n]`, for example, a trial must not pick the size of `y` freely.
        """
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
        """The trials to run. Run each before taking the next, as they reveal what there is to pick.

        With `extremes`, some trials set arguments to 0, 1 or 2.
        """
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
        """Runs one trial. The result is None if the kernel's own checks refuse these values."""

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
        """Whether a subscript joins two indices, as `2 * i + j` does.

        Such code may be meant for an axis of length 2, so less room is enough to acquit it.
        """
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
    """A key for all the reads, or all the writes, of one line. It is the same in every trial."""
    reads = isinstance(touch.access, ir.Load)
    return touch.array.name, _line(touch), reads, _fields(touch), *touch.turns


def _joined(touches: Sequence[Touch], by_line: bool) -> Iterator[Touch]:
    """Merges the accesses that are alike into one `Touch`, so that there are few pairs to test."""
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
    """Finds a scalar that one iteration reaches through `a`, and another iteration through `b`.

    The result is the position in `a`, and the other iteration. Subscripts are compared by a 64-bit
    hash.
    """
    hashes = [run.frame.rows[touch.iterations] for touch in (a, b)]
    for pair in zip(a.keys, b.keys, strict=False):
        if not isinstance(pair[0], str):
            hashes = [(h ^ h >> 29) * _MIX + key for h, key in zip(hashes, pair, strict=True)]
    order = np.lexsort((b.iterations, hashes[1]))
    theirs, visitors = hashes[1][order], b.iterations[order]
    low, high = (np.searchsorted(theirs, hashes[0], side) for side in ("left", "right"))
    hits = np.flatnonzero(low < high)
    # The visitors of a scalar are sorted, so if any differs from ours, the first or the last does.
    first, last = visitors[low[hits]], visitors[high[hits] - 1]
    rivals = np.where(first != a.iterations[hits], first, last)
    clashes = np.flatnonzero(rivals != a.iterations[hits])
    return (int(hits[clashes[0]]), int(rivals[clashes[0]])) if len(clashes) else None


def _same_part(a: Touch, b: Touch) -> bool:
    keys = zip(a.keys, b.keys, strict=False)
    return a.array is b.array and not any(isinstance(x, str) and x != y for x, y in keys)


def _pairs(touches: Iterable[Touch]) -> Iterator[tuple[Touch, Touch]]:
    """The pairs of accesses that race if they meet. The first of each pair is a write."""
    for a, b in combinations_with_replacement(touches, 2):
        if _same_part(a, b) and effects.conflict(a.access, b.access):
            yield (a, b) if isinstance(a.access, effects.WRITES) else (b, a)


def _room(a: Touch, b: Touch) -> list[int]:
    """The number of turns of each loop around two accesses, and of iterations that made them."""
    iterations = max(np.count_nonzero(np.bincount(touch.iterations)) for touch in (a, b))
    return [*a.turns.values(), *b.turns.values(), int(iterations)]


def find_collisions(
    kernel: ir.Kernel, loops: Sequence[Sharing], spans: Collection[Span | None], with_reads: bool
) -> set[Span | None]:
    """The `spans` whose write meets another iteration's write in some trial.

    Whatever depends on data is assumed to go the worst way. With `with_reads`, the write must meet
    a read on its own line instead. A write that no trial reaches counts as a collision too.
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
    """A pair of accesses that raced in one trial. A trial needs `room` to acquit them."""

    race: Race
    plan: Plan
    room: list[int]
    heard: int = 0  # how many runs have been passed to `hear`
    acquitted: bool = False

    def hear(self, run: Run) -> None:
        """Acquits the pair if this run had room for the race, and yet had no race."""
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
        self.complete = False  # whether some trial has reached every access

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
    """The races in these loops that no trial acquits."""
    if not loops:
        return []
    trials = _Trials(kernel, loops, worst_case=False)
    evidence = _Evidence(trials)
    evidence.gather(trials.plans())
    # Code under `if mode == 2` ran in only a few trials, so it had few chances to be acquitted.
    # Repeat the trials with `mode` held at 2.
    for suspect in evidence.guilty():
        used = trials.behind(suspect.race.write, suspect.race.other)
        if held := {pick: value for pick, value in suspect.plan[1].items() if pick not in used}:
            evidence.gather((usual, others | held) for usual, others in trials.plans())
    return [suspect.race for suspect in evidence.guilty()]
