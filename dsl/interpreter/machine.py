"""Runs statements, for many iterations at once.

A task is one thread of control: the kernel's serial code, or one iteration of a nest. Each
statement runs for a whole set of tasks, with one NumPy call for each operation, so a variable holds
an array with a row for each task. In

    for i in parallel(4):
        if i % 2 == 0:
            a[i] = 10 * i

the nest starts four tasks, and `i` is [0, 1, 2, 3]. The `if` picks tasks 0 and 2, so the store
writes [0, 20]. After the `if`, all four go on together.

A `break` or `continue` parks its tasks in `waiting` until the loop reaches the place that they
jumped to. A loop runs until it has no tasks left. A large nest runs in batches, to bound memory,
and `combining` joins the batches' reductions in the order that devices use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from .. import ir
from ..ir import order, walk
from ..ir.limits import MOST_ITERATIONS, require_countable
from ..ir.ops import Values
from ..passes import sums
from ..types import FLOAT_FORMATS, Scalar
from . import batched, combining
from .buffers import Storage, Window
from .evaluator import Evaluator
from .sanitizer import Sanitizer
from .tasks import Cell, Frame, Tasks

# The most tasks in a batch. It is a power of two of whole blocks, so that the batch's share of a
# reduction is a subtree of the reduction order.
_MOST_TASKS = 64 * order.BLOCK
# Fewer tasks run together where one variable or allocation would take more bytes than this.
_MOST_BYTES = 1 << 25


def interpret(
    kernel: ir.Kernel,
    args: Sequence[Values],
    uniforms: Mapping[str, Values],
    region: Sequence[tuple[int, int, int]],
    *,
    sanitize: bool = False,
    quiet: bool = False,
    budget: float = math.inf,
) -> list[Values]:
    """Runs a kernel, changing its array arguments in place, and returns its results.

    A scalar or a struct is a 0-d array, in `args`, in `uniforms` and in the results. With `quiet`,
    the kernel prints nothing. It raises a TimeoutError once it has run `budget` statements, where a
    statement counts once more for each `order.BLOCK` tasks that run it.
    """
    if sanitize and kernel.as_written:
        # The sanitizer reports on the user's arrays, so it watches the kernel as the user wrote it.
        # That run works on copies, and prints nothing.
        copies = [arg.copy() for arg in args]
        interpret(kernel.as_written, copies, uniforms, region, sanitize=True, quiet=True)
        sanitize = False
    machine = _Machine(Sanitizer() if sanitize else None, quiet, budget)
    tasks = Tasks(Frame(), 1)
    given = list(zip(kernel.params, args, strict=True))
    given += ((var, uniforms[key]) for key, var in kernel.uniforms)
    for names, bounds in zip(kernel.region, region or (), strict=True):
        given += zip(names, map(np.asarray, bounds), strict=True)
    for name, arg in given:
        if isinstance(name, ir.Buffer):
            shape = [np.array([extent], np.int64) for extent in arg.shape]
            _point(tasks, name, Storage(name.type, arg), np.zeros(1, np.int64), shape)
        else:
            value = np.empty(1, name.type.dtype)
            value[...] = arg
            tasks.bind(name, value)
    with np.errstate(all="ignore"):
        machine.block(kernel.body, tasks)
        return [
            Window(tasks.get(result)).contents(tasks.frame.behind(result))
            if isinstance(result, ir.Buffer)
            else machine.value(result, tasks)[0, ...].copy()
            for result in kernel.results
        ]


def _point(
    tasks: Tasks, buffer: ir.Buffer, storage: Storage, start: Values, shape: Sequence[Values]
) -> None:
    """Binds `buffer` to a row-major array at `start` in the storage."""
    tasks.bind(buffer, Window.row_major(storage, start, shape).table)
    tasks.frame.storages[buffer] = [storage]


def _unravel(flat: Values, shape: Sequence[Values]) -> list[Values]:
    index = []
    for extent in reversed(shape[1:]):
        # NumPy divides far quicker by a scalar than by an array.
        outer = flat // (extent if len(extent) > 1 else extent[0])
        index.append(flat - outer * extent)
        flat = outer
    return [flat, *reversed(index)][: len(shape)]


@dataclass(frozen=True)
class _Pace:
    """How many of a nest's iterations run together."""

    tasks: int
    # Set if a loop holds an atomic. In lockstep, its tasks could wait for each other for ever, or
    # each retry once for every other task.
    one_by_one: bool

    @staticmethod
    def of(nest: ir.Nest) -> _Pace:
        exprs = walk.find(walk.with_functions(nest), ir.Expr)
        made = (expr for expr in exprs if not isinstance(expr, ir.Const))
        widest = max((expr.type.dtype.itemsize for expr in made), default=1)
        tasks = _MOST_TASKS
        while tasks > order.BLOCK and tasks * widest > _MOST_BYTES:
            tasks //= 2
        return _Pace(tasks, any(walk.holds(loop, ir.Atomic) for loop in walk.find(nest, ir.Loop)))


class _Machine(Evaluator):
    """Runs statements. `actions` has those that never jump, and `steering` has the others.

    A method in `steering` returns the tasks that go on to the next statement, or None if there are
    none.
    """

    def __init__(self, sanitizer: Sanitizer | None, quiet: bool, budget: float) -> None:
        super().__init__(sanitizer)
        self.budget = budget
        self.waiting: dict[ir.Stmt, list[Tasks]] = {}  # the tasks that took each jump
        self.results: list[Cell] = []  # of the running functions
        self.paces: dict[int, _Pace] = {}
        self.actions: dict[type, Callable[[Any, Tasks], None]] = {
            ir.Let: lambda let, tasks: tasks.bind(let.var, self.value(let.value, tasks)),
            ir.Declare: lambda declare, tasks: tasks.bind(declare.name, None),
            ir.Assign: self.assign,
            ir.View: self.view,
            ir.Store: self.store,
            ir.Scatter: self.scatter,
            ir.Atomic: self.atomic,
            ir.Update: self.update,
            ir.Check: self.check,
            ir.Print: (lambda stmt, tasks: None) if quiet else self.print,
            ir.Fold: self.fold,
            ir.Nest: self.nest,
        }
        self.steering: dict[type, Callable[[Any, Tasks], Tasks | None]] = {
            ir.If: self.branch,
            ir.For: self.count,
            ir.Loop: self.loop,
            ir.Scope: self.scope,
            ir.Break: lambda jump, tasks: self.waiting[jump].append(tasks),
            ir.Continue: lambda jump, tasks: self.waiting[jump].append(tasks),
            ir.Return: lambda s, tasks: self.results[-1].write(tasks, self.value(s.value, tasks)),
        }

    def block(self, block: ir.Block, tasks: Tasks) -> Tasks | None:
        self.budget -= (len(block) or 1) * (1 + tasks.count // order.BLOCK)
        if self.budget < 0:
            raise TimeoutError
        for k, stmt in enumerate(block):
            self.span = stmt.span or self.span
            if action := self.actions.get(type(stmt)):
                action(stmt, tasks)
            elif isinstance(stmt, ir.Alloc):
                fit = self.allocate(stmt, tasks)
                if fit < tasks.count:
                    return tasks.join([self.block(block[k:], some) for some in tasks.pieces(fit)])
            elif going := self.steering[type(stmt)](stmt, tasks):
                tasks = going
            else:
                return None
        return tasks

    def call(self, function: ir.Function, args: Sequence[Values], count: int) -> Values:
        tasks = Tasks(Frame(), count)
        for param, arg in zip(function.params, args, strict=True):
            tasks.bind(param, arg)
        self.results.append(Cell(tasks))
        self.callers.append(self.span)
        # The functions of math.gk compute values that they then discard. So the sanitizer looks for
        # a new NaN only in their results.
        whole = function.span is not None and function.span.source.name == "std/math.gk"
        sanitizer, self.sanitizer = self.sanitizer, None if whole else self.sanitizer
        self.block(function.body, tasks)
        self.span, self.sanitizer = self.callers.pop(), sanitizer
        result = self.results.pop().read(tasks)
        if whole:
            self.computed(function.name, args, result)
        return result

    # Variables and arrays

    def assign(self, assign: ir.Assign, tasks: Tasks) -> None:
        value = self.value(assign.value, tasks)
        keys = self.keys(assign.var.type, assign.path, assign.guard, tasks)
        cell = tasks.frame.cells[assign.var]
        if keys and cell.value is None:
            cell.value = np.zeros(1, assign.var.type.dtype)
        cell.write(tasks, value, keys)

    def allocate(self, alloc: ir.Alloc, tasks: Tasks) -> int:
        """Returns how many tasks' arrays fit in memory at once. It allocates only if all fit."""
        shape = self.each(alloc.shape, tasks)
        type = alloc.buffer.type
        assert all((extent >= 0).all() for extent in shape), "an extent is negative"
        largest = math.prod(int(extent.max()) for extent in shape)
        fit = max(1, _MOST_BYTES // max(1, largest * type.dtype.itemsize))
        if fit >= tasks.count:
            storage = Storage.allocate(type, largest * tasks.count)
            _point(tasks, alloc.buffer, storage, np.arange(tasks.count) * largest, shape)
            if self.sanitizer:
                self.sanitizer.allocated(storage)
        return fit

    def view(self, view: ir.View, tasks: Tasks) -> None:
        shape, origin = self.each(view.shape, tasks), self.each(view.origin, tasks)
        steps = [self.each(step, tasks) for step in view.steps]
        frame, cell = tasks.frame, tasks.frame.cells[view.buffer]
        cell.write(tasks, Window(tasks.get(view.source)).view(shape, origin, steps).table)
        storages = {*frame.storages.get(view.buffer, ()), *frame.behind(view.source)}
        seen = Window(cell.read(cell.tasks)).parts(list(storages))
        frame.storages[view.buffer] = [storage for storage, _ in seen]

    def store(self, store: ir.Store, tasks: Tasks) -> None:
        value = Cell(tasks, self.value(store.value, tasks))
        for place, those in self.places(store, tasks):
            place.store(value.read(those))

    def scatter(self, scatter: ir.Scatter, tasks: Tasks) -> None:
        value = Cell(tasks, self.value(scatter.value, tasks))
        for place, those in self.places(scatter, tasks):
            before = place.load() if self.sanitizer else None
            place.scatter(scatter.op, value.read(those))
            # If one task scatters a NaN, the others at that element would seem to have made it.
            if before is not None and not np.isnan(value.read(those)).any():
                self.computed(scatter.op, [before, value.read(those)], place.load())

    def atomic(self, atomic: ir.Atomic, tasks: Tasks) -> None:
        type = atomic.var.type
        assert isinstance(type, Scalar)
        expected = atomic.expected and Cell(tasks, self.value(atomic.expected, tasks))
        value, found = Cell(tasks, self.value(atomic.value, tasks)), Cell(tasks)
        for place, those in self.places(atomic, tasks):
            operands = value.read(those), (expected or value).read(those)
            found.write(those, place.atomic(atomic.op, type, *operands))
        tasks.bind(atomic.var, found.read(tasks))
        if self.sanitizer and atomic.op == "add":
            self.apply("add", type, [found.read(tasks), value.read(tasks)])  # to see any new NaN

    def update(self, update: ir.Update, tasks: Tasks) -> None:
        """Tasks that update the same scalar take turns. All the others run together."""
        found = Cell(tasks)
        for place, those in self.places(update, tasks):
            for rows in place.turns():
                some, part = those.pick(rows), place.pick(rows)
                old = part.load()
                found.write(some, old)
                some.bind(update.var, old)
                self.block(update.body, some)
                part.store(self.value(update.value, some))
        tasks.bind(update.var, found.read(tasks))

    def check(self, check: ir.Check, tasks: Tasks) -> None:
        if failed := tasks.where(~self.value(check.condition, tasks)):
            raise check.failure.error(batched.at_task(self.each(check.values, failed), 0))

    def print(self, stmt: ir.Print, tasks: Tasks) -> None:
        def texts(piece: str | ir.Expr) -> list[str]:
            if isinstance(piece, str):
                return [piece] * tasks.count
            items = batched.widen(self.value(piece, tasks), tasks.count)
            return [FLOAT_FORMATS.get(item.dtype, "%s") % item for item in items]

        columns = list(map(texts, stmt.pieces))
        for task in range(tasks.count):
            print("".join(column[task] for column in columns))

    # Control flow

    def branch(self, stmt: ir.If, tasks: Tasks) -> Tasks | None:
        condition = self.value(stmt.condition, tasks)
        if len(condition) == 1:
            return self.block(stmt.then if condition[0] else stmt.otherwise, tasks)
        then, otherwise = tasks.where(condition), tasks.where(~condition)
        then = then and self.block(stmt.then, then)
        otherwise = otherwise and self.block(stmt.otherwise, otherwise)
        return tasks.join([then, otherwise])

    def until(self, jump: ir.Stmt, block: ir.Block, tasks: Tasks) -> Tasks | None:
        """Runs a block. The tasks that take `jump` rejoin those that reach its end."""
        self.waiting[jump] = []
        ended = self.block(block, tasks)
        return tasks.join([ended, *self.waiting.pop(jump)])

    def scope(self, scope: ir.Scope, tasks: Tasks) -> Tasks | None:
        return self.until(ir.Break(scope.label), scope.body, tasks)

    def loop(self, loop: ir.Loop, tasks: Tasks) -> Tasks | None:
        leave, again = ir.Break(loop.label), ir.Continue(loop.label)
        self.waiting[leave] = []
        going: Tasks | None = tasks
        while going:
            going = self.until(again, loop.body, going)
        return tasks.join(self.waiting.pop(leave))

    def count(self, loop: ir.For, tasks: Tasks) -> Tasks | None:
        """Runs a `for` loop. Each task has its own bounds, and leaves after its last turn."""
        start, stop, step = self.each([loop.start, loop.stop, loop.step], tasks)
        assert step.all(), "a loop's step is 0"
        # Unsigned, the distance is right even where it does not fit the index's type.
        up = step > 0
        low, high = np.where(up, start, stop), np.where(up, stop, start)
        distance = high.astype(np.uint64) - low.astype(np.uint64)
        stride = np.where(up, step.astype(np.uint64), -step.astype(np.uint64))
        rounds = np.where(low < high, (distance - 1) // stride + 1, 0)
        first, advance, length = (Cell(tasks, value) for value in (start, step, rounds))

        label = loop.label or ir.Label()
        leave, again = ir.Break(label), ir.Continue(label)
        done = self.waiting[leave] = []
        shortest, round = int(rounds.min()), 0
        going: Tasks | None = tasks
        while going:
            if round >= shortest:
                more = length.read(going) > round
                if ended := going.where(~more):
                    done.append(ended)
                if not (going := going.where(more)):
                    break
            times = np.array([round], np.uint64).astype(start.dtype)
            going.bind(loop.var, first.read(going) + advance.read(going) * times)
            going = self.until(again, loop.body, going)
            round += 1
        return tasks.join(self.waiting.pop(leave))

    # Nests

    def combine(self, reducer: ir.Reducer, a: Values, b: Values) -> Values:
        if isinstance(reducer.op, ir.Function):
            return self.call(reducer.op, [a, b], max(len(a), len(b)))
        return self.apply(reducer.op, ir.element_of(reducer.type), [a, b])

    def fold(self, fold: ir.Fold, tasks: Tasks) -> None:
        value = self.value(fold.value, tasks)
        keys = self.keys(fold.var.type, fold.path, fold.guard, tasks)
        cell, reducer = tasks.frame.cells[fold.var], tasks.frame.reducers[fold.var]
        cell.write(tasks, self.combine(reducer, cell.read(tasks, keys), value), keys)

    def nest(self, nest: ir.Nest, tasks: Tasks) -> None:
        counts = self.each([axis.count for axis in nest.axes], tasks)
        assert all((count >= 0).all() for count in counts), "a count is negative"
        if math.prod(max(int(count.max()), 1) for count in counts) > MOST_ITERATIONS:
            for column in zip(*np.broadcast_arrays(*counts), strict=True):
                require_countable([int(count) for count in column], nest.span)
        totals = [Cell(tasks, self.value(r.reducer.identity, tasks)) for r in nest.reductions]
        if nest.serial:
            self.in_turn(nest, tasks, counts, totals)
        else:
            watching = self.sanitizer.watching(nest, tasks) if self.sanitizer else nullcontext(None)
            with watching as indices:
                for those, shape in _by_shape(tasks, counts):
                    self.side_by_side(nest, those, shape, totals, indices)
        for reduction, total in zip(nest.reductions, totals, strict=True):
            tasks.bind(reduction.var, total.read(tasks))

    def enter(self, nest: ir.Nest, outer: Tasks, width: int, index: Sequence[Values]) -> Tasks:
        """Starts a batch with `width` iterations of the nest for each outer task."""
        tasks = Tasks(Frame(outer, width), outer.count * width)
        for axis, value in zip(nest.axes, index, strict=True):
            tasks.bind(axis.var, value)
        for reduction in nest.reductions:
            tasks.bind(reduction.var, self.value(reduction.reducer.identity, tasks))
            tasks.frame.reducers[reduction.var] = reduction.reducer
        return tasks

    def in_turn(
        self, nest: ir.Nest, tasks: Tasks, counts: Sequence[Values], totals: Sequence[Cell]
    ) -> None:
        """Runs a serial nest, one iteration at a time."""
        sizes = math.prod(counts, start=np.ones(1, np.int64))
        compensated = (sums.is_compensated(reduction.reducer) for reduction in nest.reductions)
        blocks = [
            (total, Cell(tasks, total.read(tasks))) for total in compress(totals, compensated)
        ]
        for flat in range(int(sizes.max())):
            going = tasks.where(sizes > flat)
            assert going is not None
            shape = [batched.take(count, going.rows_in(tasks)) for count in counts]
            batch = self.enter(nest, going, 1, _unravel(np.array([flat], np.int64), shape))
            self.block(nest.body, batch)
            self.span = nest.span or self.span
            for reduction, total in zip(nest.reductions, totals, strict=True):
                operands = total.read(going), batch.get(reduction.var)
                total.write(going, self.combine(reduction.reducer, *operands))
            for total, carried in blocks if (flat + 1) % sums.BLOCK == 0 else ():
                new, rest = combining.carry(carried.read(going), total.read(going))
                carried.write(going, new)
                total.write(going, rest)
        for total, carried in blocks:
            total.write(tasks, carried.read(tasks) + total.read(tasks))

    def side_by_side(
        self,
        nest: ir.Nest,
        tasks: Tasks,
        shape: Sequence[int],
        totals: Sequence[Cell],
        watched: Sequence[ir.Let] | None,
    ) -> None:
        """Runs a parallel nest, for outer tasks that all give it the same shape."""
        size = math.prod(shape)
        if not size:
            return
        pace = self.paces.get(id(nest)) or self.paces.setdefault(id(nest), _Pace.of(nest))
        extents = [np.array([extent], np.int64) for extent in shape]
        combines = [partial(self.combine, reduction.reducer) for reduction in nest.reductions]
        for outer in tasks.pieces(max(1, pace.tasks // size)):
            subtrees = [combining.Subtrees(combine) for combine in combines]
            for first in range(0, size, pace.tasks):
                width = min(pace.tasks, size - first)
                index = _unravel(np.arange(first, first + width), extents)
                if outer.count > 1:
                    index = [np.tile(subscript, outer.count) for subscript in index]
                batch = self.enter(nest, outer, width, index)
                if self.sanitizer and watched is not None:
                    self.sanitizer.begin(batch, self.each([let.value for let in watched], batch))
                for some in batch.pieces(1) if pace.one_by_one else [batch]:
                    self.block(nest.body, some)
                self.span = nest.span or self.span
                for reduction, tree in zip(nest.reductions, subtrees, strict=True):
                    each = batched.widen(batch.get(reduction.var), batch.count)
                    rows = each.reshape(outer.count, width, *each.shape[1:])
                    tree.add(rows, reduction.reducer.commutative)
            for total, tree in zip(totals, subtrees, strict=True):
                total.write(outer, tree.result())


def _by_shape(tasks: Tasks, counts: Sequence[Values]) -> Iterator[tuple[Tasks, list[int]]]:
    """Groups the tasks by their values of `counts`."""
    if all(len(count) == 1 for count in counts):
        yield tasks, batched.at_task(counts, 0)
        return
    table = np.stack(np.broadcast_arrays(*counts))
    rows = np.lexsort(table)
    changes = np.flatnonzero(np.diff(table[:, rows]).any(axis=0)) + 1
    for alike in np.split(rows, changes):
        yield tasks.pick(alike), table[:, alike[0]].tolist()
