"""Runs a kernel with chosen sizes and no data, to list the elements that its iterations reach.

All the turns of a loop run at once, each as a task. A value is a NumPy array with an item for each
task (or one item for all), or None if it depends on the contents of an array. With n = 4, in

    for i in parallel(n):
        a[2 * i] = 0
        if x[i] > 0:
            a[i] = 1

`i` is [0, 1, 2, 3], so the first store touches the elements [0, 2, 4, 6]. The condition is None, so
the second store is left out. Since all that data decides is left out, each access in the list is
one that the kernel surely makes. (`Script.worst_case` asks for the opposite.)

An inner loop gives each outer task several tasks. A long loop runs only a sample of its turns,
which keeps the number of tasks small. `trials` picks the sizes, and looks for races in the list.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import ir
from ..ir import effects, ops, scoping, walk
from ..ir.effects import Access
from ..ir.ops import Values
from ..span import Span
from ..types import BOOL, I64, Scalar, is_integer

_MOST_TASKS = 1 << 10
_FEWEST_TURNS = 4  # a loop gets this many unless there are far too many tasks
_HOST_TURNS = 4  # for a sequential loop outside all nests

Known = Values | None
Name = ir.Var | ir.Buffer


class RefusedError(Exception):
    """The kernel's own checks rule these sizes out."""


class Frame:
    """The variables of a loop's tasks. `rows` gives each task's parent in the `outer` frame."""

    def __init__(self, outer: Frame | None, rows: Values) -> None:
        self.outer, self.rows, self.count = outer, rows, len(rows)
        self.active = np.ones(self.count, bool)
        self.values: dict[ir.Var, Known] = {}
        self.left: dict[ir.Label | None, Values] = {}  # the tasks that jumped to each label

    def get(self, var: ir.Var) -> Known:
        if var not in self.values:
            value = self.outer.get(var) if self.outer else None
            self.values[var] = value if value is None or len(value) == 1 else value[self.rows]
        return self.values[var]


@dataclass(frozen=True)
class Touch:
    """One access, in all the tasks that make it. `keys` are its subscripts, and then its path."""

    access: Access
    span: Span | None
    array: _Array
    keys: tuple[str | Values, ...]
    iterations: Values  # tasks of the parallel loop's frame
    turns: dict[ir.Var, int]  # the number of turns of each enclosing loop


@dataclass
class Run:
    """The accesses that one parallel loop made.

    Tasks with different `frame.rows` belong to different executions of the loop, so they cannot
    race.
    """

    nest: ir.Nest
    frame: Frame
    number: ir.Var
    nests: tuple[ir.Nest, ...]  # the enclosing nests, and then `nest`
    touches: list[Touch] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Array:
    """Storage that was made inside `depth` watched loops. The loops further in share it."""

    name: str
    depth: int


@dataclass(frozen=True)
class _Window:
    """Element `k` is `origin + k @ steps` of `source`, as in `ir.View`."""

    source: _Window | _Array
    origin: tuple[ir.Var, ...]
    steps: tuple[tuple[ir.Var, ...], ...]


_Arrays = dict[ir.Buffer, _Window | _Array | None]  # None where the tasks' views differ


@dataclass(frozen=True)
class Script:
    """What all rehearsals of a kernel share.

    `needed` has the names that subscripts and conditions depend on, and `landmarks` has the integer
    constants in those expressions. With `worst_case`, a condition on data goes both ways in every
    iteration, and a subscript that depends on data is 0.
    """

    kernel: ir.Kernel
    loops: Collection[ir.Var]  # the first axis of each parallel loop to watch
    buffers: Collection[ir.Buffer]
    needed: Collection[Name]
    landmarks: Sequence[int]
    worst_case: bool = False


def is_choice(expr: ir.Expr) -> bool:
    """Whether a trial can pick a value of this type: an integer or a bool."""
    return is_integer(expr.type) or expr.type is BOOL


def _depth(block: ir.Block) -> int:
    """How many loop indices there are around the innermost statement."""
    deepest = 0
    for stmt in block:
        own = len(stmt.axes) if isinstance(stmt, ir.Nest) else isinstance(stmt, ir.For)
        deepest = max([deepest, *(own + _depth(b) for b in scoping.blocks_of(stmt).values())])
    return deepest


class Rehearsal:
    """The constructor runs the kernel, and leaves the accesses in `runs`.

    `choose` gives each size and integer argument its value, or an expression for the value.
    """

    def __init__(self, script: Script, choose: Callable[[ir.Expr], int | ir.Expr]) -> None:
        self.script, self.choose = script, choose
        self.frame = self.top = Frame(None, np.zeros(1, np.int64))
        self.chosen: dict[ir.Expr, Known] = {}
        self.runs: list[Run] = []
        self.missed = False  # whether some access ran too seldom, or never, at these sizes
        self._open: list[Run] = []
        self._span: Span | None = None
        self._inside: tuple[ir.Nest, ...] = ()  # nests of any kind
        self._turns: dict[ir.Var, int] = {}
        buffers = (param for param in script.kernel.params if isinstance(param, ir.Buffer))
        self._arrays: _Arrays = {buffer: _Array(buffer.name, 0) for buffer in buffers}
        self._unsure = 0  # counts the jumps that data decides
        self._result = ir.Var(BOOL, "result")  # of the running function
        kernel = script.kernel
        self._definitions = {s.var: s.value for s in kernel.body if isinstance(s, ir.Let)}
        region = (var for axis in kernel.region for var in axis)
        self._arguments = {*kernel.params, *region, *(var for _, var in kernel.uniforms)}
        with np.errstate(all="ignore"):
            self._block(kernel.body, everything=False)

    # Expressions

    def _choice(self, expr: ir.Expr) -> Known:
        if expr not in self.chosen:
            choice = self.choose(expr)
            if isinstance(choice, ir.Expr):
                return self.value(self._written_out(choice), self.top)
            self.chosen[expr] = np.array([choice], np.int64).astype(expr.type.dtype)
        return self.chosen[expr]

    def _written_out(self, expr: ir.Expr) -> ir.Expr:
        """The expression in terms of the arguments, since its variables may not be bound yet."""
        lets = self._definitions
        return walk.rewrite(expr, lambda n: self._written_out(lets[n]) if n in lets else n)

    def value(self, expr: ir.Expr, frame: Frame) -> Known:
        match expr:
            case ir.Var() if expr in self._arguments and is_choice(expr):
                return self._choice(expr)
            case ir.Var():
                return frame.get(expr)
            case ir.Const() if not isinstance(expr.value, tuple):
                return np.array([expr.value], expr.type.dtype)
            case ir.InBounds():  # passes, since the sizes picked for the arrays are arbitrary
                return np.ones(1, bool)
            case ir.Dim():
                return self._choice(expr)
            case ir.Op() if isinstance(expr.type, Scalar):
                args = self._all(expr.args, frame)
                return None if args is None else ops.apply(expr.name, expr.type, args)
            case ir.Select():
                test = self.value(expr.condition, frame)
                if test is not None and (test.all() or not test.any()):
                    return self.value(expr.then if test.all() else expr.otherwise, frame)
                sides = self._all((expr.then, expr.otherwise), frame)
                return None if test is None or sides is None else np.where(test, *sides)
            case ir.Member(value=ir.Var() as whole) if whole in self._arguments and is_choice(expr):
                return self._choice(expr) if not any(walk.names(expr.path)) else None
            case ir.Member(value=ir.Const() as table) if is_choice(expr):
                return self._entry(table, expr, frame)
            case ir.Call() if is_choice(expr):
                return self._call(expr, frame)
        return None

    def _all(self, exprs: Sequence[ir.Expr], frame: Frame) -> list[Values] | None:
        found = []
        for expr in exprs:
            if (value := self.value(expr, frame)) is None:
                return None
            found.append(value)
        return found

    def _entry(self, table: ir.Const, member: ir.Member, frame: Frame) -> Known:
        """An item of a table of integers, such as a stencil's offsets."""
        keys = [key for key in member.path if not isinstance(key, str)]
        index = self._all(keys, frame) if ir.element_of(table.type) == member.type else None
        if index is None:
            return None
        items = np.array(table.value, member.type.dtype)
        found: Values = items[tuple(k % n for k, n in zip(index, items.shape, strict=True))]
        return found

    def _call(self, call: ir.Call, frame: Frame) -> Known:
        function = call.function
        args = [self.value(arg, frame) for arg in call.args]
        if walk.holds(function.body, ir.For, ir.Loop) or all(arg is None for arg in args):
            return None
        saved = self.frame, self._result, self._unsure, self._inside
        self.frame, self._result = Frame(None, frame.rows), ir.Var(call.type, "result")
        self.frame.values.update(zip(function.params, args, strict=True))
        self.frame.active = frame.active
        self._declare(self._result)
        self._inside += (ir.Nest((), ()),)  # as in a nest, trials cannot pick its data
        self._block(function.body, everything=True)
        result = self.frame.values.get(self._result) if self._unsure == saved[2] else None
        self.frame, self._result, self._unsure, self._inside = saved
        return result

    # Accesses

    def _subscripts(self, exprs: Sequence[ir.Expr]) -> list[Values] | None:
        if not self.script.worst_case:
            return self._all(exprs, self.frame)
        found = (self.value(expr, self.frame) for expr in exprs)
        return [np.zeros(1, np.int64) if value is None else value for value in found]

    def _locate(self, access: Access) -> tuple[_Array, list[Values]] | None:
        index, place = self._subscripts(access.index), self._arrays.get(access.buffer)
        while index is not None and isinstance(place, _Window):
            origin = self._subscripts(place.origin)
            steps = [self._subscripts(row) for row in place.steps]
            for subscript, row in zip(index, steps, strict=True):
                if origin is None or row is None:
                    return None
                origin = [at + subscript * step for at, step in zip(origin, row, strict=True)]
            index, place = origin, place.source
        return (place, index) if index is not None and isinstance(place, _Array) else None

    def _record(self, access: Access, span: Span | None, active: Values) -> None:
        frame, located = self.frame, self._locate(access)
        items = self._subscripts([key for key in access.path if not isinstance(key, str)])
        if located is None or items is None:
            return
        self.missed |= not active.any()

        def chosen(value: Known) -> Values:
            assert value is not None
            return (value.repeat(frame.count) if len(value) < frame.count else value)[active]

        array, index = located
        path = [key if isinstance(key, str) else items.pop(0) for key in access.path]
        keys = tuple(s if isinstance(s, str) else chosen(s) for s in (*index, *path))
        for run in self._open[array.depth :] if active.any() else ():
            iterations = chosen(frame.get(run.number))
            run.touches.append(Touch(access, span, array, keys, iterations, dict(self._turns)))

    def _accesses(self, node: ir.Node, span: Span | None, active: Values) -> None:
        if isinstance(node, ir.Select):
            self._accesses(node.condition, span, active)
            if self._matters((node.then, node.otherwise)):
                test = self.value(node.condition, self.frame)
                for side, taken in ((node.then, True), (node.otherwise, False)):
                    if test is not None or self.script.worst_case:
                        self._accesses(side, span, active & (test is None or test == taken))
            return
        for child in walk.children(node):
            if not isinstance(child, ir.Stmt | ir.Var | ir.Const | ir.Buffer | ir.InBounds):
                self._accesses(child, span, active)
        if isinstance(node, Access) and node.buffer in self.script.buffers:
            self._record(node, node.span or span, active)

    def _matters(self, tree: object) -> bool:
        """Whether `tree` holds a watched loop or, inside one, an access to a watched array."""
        if not self._open:
            nests = walk.find(tree, ir.Nest)
            return any(nest.axes and nest.axes[0].var in self.script.loops for nest in nests)
        return any(access.buffer in self.script.buffers for access in effects.accesses(tree))

    # Statements

    def _block(self, block: ir.Block, everything: bool) -> None:
        """Runs a block. It computes only the `needed` variables, unless `everything` is set."""
        frame = self.frame
        for k, stmt in enumerate(block):
            if not frame.active.any():
                self.missed |= self._matters(block[k:])
                return
            if self._open and not everything and self._matters(stmt):
                self._span = stmt.span or self._span
                self._accesses(stmt, self._span, frame.active)
            match stmt:
                case ir.Let() if everything or stmt.var in self.script.needed:
                    frame.values[stmt.var] = self.value(stmt.value, frame)
                    if frame.values[stmt.var] is None:
                        self._unknown(stmt.var)
                case ir.Assign() if everything or stmt.var in self.script.needed:
                    self._assign(stmt.var, None if stmt.path else self.value(stmt.value, frame))
                case ir.Declare(name=ir.Var() as var) if everything or var in self.script.needed:
                    self._declare(var)
                case ir.Alloc():
                    self._arrays[stmt.buffer] = _Array(stmt.buffer.name, len(self._open))
                case ir.View() if stmt.buffer in self.script.buffers:
                    self._view(stmt)
                case ir.Check():
                    holds = self.value(stmt.condition, frame)
                    if holds is not None and (frame.active & ~holds).any():
                        raise RefusedError
                case ir.Return():
                    self._assign(self._result, self.value(stmt.value, frame))
                    frame.active = np.zeros(frame.count, bool)
                case ir.Break() | ir.Continue():
                    frame.left[stmt.label] = frame.left.get(stmt.label, False) | frame.active
                    frame.active = np.zeros(frame.count, bool)
                case ir.If():
                    self._branch(stmt, everything)
                case ir.Scope():
                    self._scope(stmt, everything)
                case ir.For() | ir.Loop() | ir.Nest():
                    self._loop(stmt)

    def _declare(self, var: ir.Var) -> None:
        """Any first value will do, since no task reads a variable before it assigns it."""
        self.frame.values[var] = np.zeros(1, var.type.dtype) if is_choice(var) else None

    def _assign(self, var: ir.Var, value: Known) -> None:
        frame = self.frame
        if value is not None and not frame.active.all():
            old = frame.get(var)
            value = None if old is None else np.where(frame.active, value, old)
        frame.values[var] = value

    def _unknown(self, var: ir.Var) -> None:
        """Notes that data decides `var`. Outside all loops, the trial picks it like an argument."""
        is_open = not self._inside and self.frame.count == 1 and var.type is I64
        wanted = is_open and var in self.script.needed
        self.frame.values[var] = self._choice(var) if wanted else None

    def _forget(self, stmt: ir.Stmt) -> None:
        """Forgets the values and views that a statement sets, if it was skipped or run in part."""
        for node in walk.find(stmt, (ir.Assign, ir.View, ir.Reduction)):
            if isinstance(node, ir.View):
                self._arrays[node.buffer] = _Array(node.buffer.name, len(self._open))
            else:
                self._unknown(node.var)

    def _view(self, view: ir.View) -> None:
        def named(expr: ir.Expr) -> ir.Var:
            self.frame.values[var := ir.Var(I64, "step")] = self.value(expr, self.frame)
            return var

        source, origin = self._arrays.get(view.source), tuple(map(named, view.origin))
        steps = tuple(tuple(map(named, row)) for row in view.steps)
        self._arrays[view.buffer] = source and _Window(source, origin, steps)

    def _leave_out(self, stmt: ir.Stmt) -> None:
        """Stops a nest's tasks after a jump that data decides, since the rest may not run."""
        if effects.jumps_out(stmt) or walk.holds(stmt, ir.Return):
            self._unsure += 1
            if self._inside and not self.script.worst_case:
                self.frame.active = np.zeros(self.frame.count, bool)

    def _branch(self, stmt: ir.If, everything: bool) -> None:
        frame, test = self.frame, self.value(stmt.condition, self.frame)
        entry, going = frame.active, np.zeros(frame.count, bool)
        if test is None:
            for block in (stmt.then, stmt.otherwise):
                if (self.script.worst_case or not self._inside) and self._matters(block):
                    saved = dict(frame.values), dict(frame.left), dict(self._arrays)
                    self._block(block, everything)
                    frame.values, frame.left, self._arrays = saved
                    frame.active = entry
            self._forget(stmt)
            return self._leave_out(stmt)
        arrays = self._arrays
        for block, taken in ((stmt.then, test), (stmt.otherwise, ~test)):
            frame.active = entry & taken
            whole = np.array_equal(frame.active, entry)
            self._arrays = arrays if whole else dict(arrays)
            self._block(block, everything)
            going = going | frame.active
            for view in walk.find(block, ir.View) if (entry & taken).any() and not whole else ():
                arrays[view.buffer] = None
        frame.active, self._arrays = going, arrays

    def _scope(self, scope: ir.Scope, everything: bool) -> None:
        frame, entry, unsure = self.frame, self.frame.active, self._unsure
        self._block(scope.body, everything)
        frame.active = frame.active | frame.left.pop(scope.label, False)
        if self._unsure != unsure or walk.holds(scope, ir.View):
            self._forget(scope)
            frame.active = frame.active if effects.jumps_out(scope) else entry

    # Loops

    def _loop(self, loop: ir.For | ir.Loop | ir.Nest) -> None:
        if self._matters(loop):
            saved = self.frame, self._inside, self._turns, self._open, dict(self._arrays)
            self._inside += (loop,) if isinstance(loop, ir.Nest) else ()
            if self._enter(loop):
                self._block(loop.body, everything=False)
            self.frame, self._inside, self._turns, self._open, self._arrays = saved
        self._forget(loop)
        self._leave_out(loop)

    def _enter(self, loop: ir.For | ir.Loop | ir.Nest) -> bool:
        """Starts a frame with a task for each turn of the loop. Returns whether the body runs."""
        outer = self.frame
        if isinstance(loop, ir.Nest):
            return self._enter_nest(loop)
        # Values are not carried from turn to turn. If the loop needs that, only one turn runs.
        inside = set(walk.bound(loop))
        changed = {assign.var for assign in walk.find(loop, ir.Assign)} - inside
        breaks = any(jump.label is loop.label for jump in walk.find(loop, ir.Break))
        views = any(view.buffer not in inside for view in walk.find(loop, ir.View))
        carries = views or any(var in self.script.needed for var in changed)
        first_only = isinstance(loop, ir.Loop) or carries or breaks or effects.jumps_out(loop)
        bounds = None
        if isinstance(loop, ir.For):
            bounds = self._all((loop.start, loop.stop, loop.step), outer)
        if isinstance(loop, ir.Loop) or bounds is None:
            self.frame = Frame(outer, np.flatnonzero(outer.active))
            return isinstance(loop, ir.Loop) or self.script.worst_case or not self._inside
        start, stop, step = (bound.astype(np.int64) for bound in bounds)
        counts = np.maximum(-((start - stop) // step), 0)
        most = 1 if first_only else None if self._inside else _HOST_TURNS
        turns = self._spread(loop.var, counts, 1 + _depth(loop.body), most)
        first, stride = (np.broadcast_to(x, outer.count)[self.frame.rows] for x in (start, step))
        self.frame.values[loop.var] = (first + stride * turns).astype(loop.var.type.dtype)
        return bool(self.frame.count)

    def _enter_nest(self, nest: ir.Nest) -> bool:
        outer, depth = self.frame, _depth((nest,))
        outer.values[task := ir.Var(I64, "task")] = np.arange(outer.count)
        for k, axis in enumerate(nest.axes):
            counts = self.value(axis.count, self.frame)
            if counts is None and not self.script.worst_case:
                return False
            counts = np.array([_FEWEST_TURNS]) if counts is None else counts
            turns = self._spread(axis.var, counts, depth - k, None)
            self.frame.values[axis.var] = turns
            if not self.frame.count:
                return False
        rows = np.broadcast_to(self.frame.get(task), self.frame.count)  # type: ignore[arg-type]
        frame = Frame(outer, rows if nest.axes else np.flatnonzero(outer.active))
        frame.values = {axis.var: self.frame.get(axis.var) for axis in nest.axes}
        self.frame = frame
        if nest.axes and nest.axes[0].var in self.script.loops:
            frame.values[number := ir.Var(I64, "iteration")] = np.arange(frame.count)
            self.runs.append(Run(nest, frame, number, self._inside))
            self._open = [*self._open, self.runs[-1]]
        return True

    def _spread(self, var: ir.Var, counts: Values, depth: int, most: int | None) -> Values:
        """Starts a frame with up to `most` turns for each active task, and returns their numbers.

        If `most` is None, this loop takes a fair share of `_MOST_TASKS` among `depth` nested loops.
        """
        outer = self.frame
        rows = np.flatnonzero(outer.active)
        counts = np.broadcast_to(counts, outer.count)[rows, None]
        longest = int(counts.max())
        if self._inside:
            self._turns = {**self._turns, var: longest}
        self.missed |= longest < 1 + bool(self._inside)
        if most is None:
            share = math.floor((_MOST_TASKS / len(rows)) ** (1 / depth) + 0.01)
            most = max(share, _FEWEST_TURNS if len(rows) <= 16 * _MOST_TASKS else 1)
        turns = np.arange(min(longest, most))[None] + 0 * counts
        if longest > most > 1:
            # Sample both ends, the middle, and turns near the program's constants.
            apart = (turn for c in self.script.landmarks for turn in (c, 2 * c, c + 1))
            marks = [np.full_like(counts, turn) for turn in apart]
            spots = [counts - 1, *marks, counts // 2, counts - 2][: most // 2]
            early = turns[:, : most - len(spots)]
            sample = np.where(counts > most, np.hstack([early, *spots]), turns)
            turns = np.sort(sample, axis=1)
        wanted = turns < counts
        wanted[:, 1:] &= turns[:, 1:] != turns[:, :-1]
        self.frame = Frame(outer, rows[np.nonzero(wanted)[0]])
        found: Values = turns[wanted]
        return found
