"""Statements: control flow over lanes, writes, and nests."""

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
from . import reductions, values
from .evaluator import Evaluator
from .lanes import Cell, Frame, Lanes
from .memory import Storage, Window
from .sanitizer import Sanitizer

# A batch of iterations has at most this many lanes: a power of two of whole blocks, so that its
# part of a reduction is a subtree.
_MOST_LANES = 64 * order.BLOCK
# Fewer lanes run together where one variable or allocation would take more bytes than this.
_MOST_BYTES = 1 << 25


def interpret(
    kernel: ir.Kernel,
    args: Sequence[Values],
    uniforms: Mapping[str, Values],
    region: Sequence[tuple[int, int, int]],
    *,
    sanitize: bool = False,
    most_steps: float = math.inf,
) -> list[Values]:
    """Runs a kernel, changing its array arguments in place, and gives its results.

    A scalar or struct, among `args`, `uniforms` or the results, is a 0-d array. After
    `most_steps`, each a statement in up to a block of iterations, it raises a TimeoutError.
    """
    if sanitize and kernel.as_written:
        # The sanitizer speaks of the user's arrays, so it watches their kernel run on copies.
        copies = [arg.copy() for arg in args]
        _run(kernel.as_written, copies, uniforms, region, _Machine(Sanitizer(), quiet=True))
        sanitize = False
    machine = _Machine(Sanitizer() if sanitize else None)
    machine.steps_left = most_steps
    return _run(kernel, args, uniforms, region, machine)


def _run(
    kernel: ir.Kernel,
    args: Sequence[Values],
    uniforms: Mapping[str, Values],
    region: Sequence[tuple[int, int, int]],
    machine: _Machine,
) -> list[Values]:
    lanes = Lanes(Frame(), 1)
    given = [
        *zip(kernel.params, args, strict=True),
        *((v, uniforms[k]) for k, v in kernel.uniforms),
    ]
    for names, bounds in zip(kernel.region, region or (), strict=True):
        given += zip(names, map(np.asarray, bounds), strict=True)
    for name, arg in given:
        if isinstance(name, ir.Buffer):
            shape = [np.array([extent], np.int64) for extent in arg.shape]
            _point(lanes, name, Storage(name.type, arg), np.zeros(1, np.int64), shape)
        else:
            value = np.empty(1, name.type.dtype)
            value[...] = arg
            lanes.bind(name, value)
    with np.errstate(all="ignore"):
        machine.block(kernel.body, lanes)
        return [
            Window(lanes.get(result)).contents(lanes.frame.behind(result))
            if isinstance(result, ir.Buffer)
            else machine.value(result, lanes)[0, ...].copy()
            for result in kernel.results
        ]


def _point(
    lanes: Lanes, buffer: ir.Buffer, storage: Storage, start: Values, shape: Sequence[Values]
) -> None:
    lanes.bind(buffer, Window.row_major(storage, start, shape).table)
    lanes.frame.storages[buffer] = [storage]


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

    lanes: int
    # A loop around an atomic may wait for another iteration, or retry once for each.
    one_by_one: bool

    @staticmethod
    def of(nest: ir.Nest) -> _Pace:
        bodies = [nest, *(function.body for function in walk.functions(nest))]
        made = (e for e in walk.find(bodies, ir.Expr) if not isinstance(e, ir.Const))
        widest = max((expr.type.dtype.itemsize for expr in made), default=1)
        lanes = _MOST_LANES
        while lanes > order.BLOCK and lanes * widest > _MOST_BYTES:
            lanes //= 2
        return _Pace(lanes, any(walk.holds(loop, ir.Atomic) for loop in walk.find(nest, ir.Loop)))


class _Machine(Evaluator):
    """A statement that steers gives the lanes that go on to the next, or None if there are none."""

    def __init__(self, sanitizer: Sanitizer | None, quiet: bool = False) -> None:
        super().__init__(sanitizer)
        self.steps_left = math.inf
        self.waiting: dict[ir.Stmt, list[Lanes]] = {}  # the lanes that took each open jump
        self.results: list[Cell] = []  # of the running functions
        self.paces: dict[int, _Pace] = {}
        self.actions: dict[type, Callable[[Any, Lanes], None]] = {
            ir.Let: lambda let, lanes: lanes.bind(let.var, self.value(let.value, lanes)),
            ir.Declare: self.declare,
            ir.Assign: self.assign,
            ir.View: self.view,
            ir.Store: self.store,
            ir.Scatter: self.scatter,
            ir.Atomic: self.atomic,
            ir.Update: self.update,
            ir.Check: self.check,
            ir.Print: (lambda stmt, lanes: None) if quiet else self.print,
            ir.Fold: self.fold,
            ir.Nest: self.nest,
        }
        self.steering: dict[type, Callable[[Any, Lanes], Lanes | None]] = {
            ir.If: self.branch,
            ir.For: self.count,
            ir.Loop: self.loop,
            ir.Scope: self.scope,
            ir.Break: lambda jump, lanes: self.waiting[jump].append(lanes),
            ir.Continue: lambda jump, lanes: self.waiting[jump].append(lanes),
            ir.Return: lambda s, lanes: self.results[-1].write(lanes, self.value(s.value, lanes)),
        }

    def block(self, block: ir.Block, lanes: Lanes) -> Lanes | None:
        self.steps_left -= (len(block) or 1) * (1 + lanes.count // order.BLOCK)
        if self.steps_left < 0:
            raise TimeoutError
        for k, stmt in enumerate(block):
            self.span = stmt.span or self.span
            if action := self.actions.get(type(stmt)):
                action(stmt, lanes)
            elif isinstance(stmt, ir.Alloc):
                fit = self.allocate(stmt, lanes)
                if fit < lanes.count:
                    return lanes.join([self.block(block[k:], some) for some in lanes.pieces(fit)])
            elif going := self.steering[type(stmt)](stmt, lanes):
                lanes = going
            else:
                return None
        return lanes

    def call(self, function: ir.Function, args: Sequence[Values], count: int) -> Values:
        lanes = Lanes(Frame(), count)
        for param, arg in zip(function.params, args, strict=True):
            lanes.bind(param, arg)
        self.results.append(Cell(lanes))
        self.callers.append(self.span)
        # These work out cases that they do not choose, so only a result counts as a new NaN.
        whole = function.span is not None and function.span.source.name == "std/math.gk"
        sanitizer, self.sanitizer = self.sanitizer, None if whole else self.sanitizer
        self.block(function.body, lanes)
        self.span, self.sanitizer = self.callers.pop(), sanitizer
        result = self.results.pop().read(lanes)
        if whole:
            self.computed(function.name, args, result)
        return result

    # Variables and arrays

    def declare(self, declare: ir.Declare, lanes: Lanes) -> None:
        lanes.bind(declare.name, None)

    def assign(self, assign: ir.Assign, lanes: Lanes) -> None:
        value = self.value(assign.value, lanes)
        steps = self.steps(assign.var.type, assign.path, assign.guard, lanes)
        cell = lanes.frame.cells[assign.var]
        if steps and cell.value is None:
            cell.value = np.zeros(1, assign.var.type.dtype)
        cell.write(lanes, value, steps)

    def allocate(self, alloc: ir.Alloc, lanes: Lanes) -> int:
        """Gives the number of lanes whose arrays fit at once, and allocates if that is all."""
        shape = self.each(alloc.shape, lanes)
        type = alloc.buffer.type
        assert all((extent >= 0).all() for extent in shape), "an extent is negative"
        largest = math.prod(int(extent.max()) for extent in shape)
        fit = max(1, _MOST_BYTES // max(1, largest * type.dtype.itemsize))
        if fit >= lanes.count:
            storage = Storage.allocate(type, largest * lanes.count)
            _point(lanes, alloc.buffer, storage, np.arange(lanes.count) * largest, shape)
            if self.sanitizer:
                self.sanitizer.allocated(storage)
        return fit

    def view(self, view: ir.View, lanes: Lanes) -> None:
        shape, origin = self.each(view.shape, lanes), self.each(view.origin, lanes)
        steps = [self.each(step, lanes) for step in view.steps]
        frame, cell = lanes.frame, lanes.frame.cells[view.buffer]
        cell.write(lanes, Window(lanes.get(view.source)).view(shape, origin, steps).table)
        storages = {*frame.storages.get(view.buffer, ()), *frame.behind(view.source)}
        seen = Window(cell.read(cell.lanes)).parts(list(storages))
        frame.storages[view.buffer] = [storage for storage, _ in seen]

    def store(self, store: ir.Store, lanes: Lanes) -> None:
        value = Cell(lanes, self.value(store.value, lanes))
        for place, those in self.places(store, lanes):
            place.store(value.read(those))

    def scatter(self, scatter: ir.Scatter, lanes: Lanes) -> None:
        value = Cell(lanes, self.value(scatter.value, lanes))
        for place, those in self.places(scatter, lanes):
            before = place.load() if self.sanitizer else None
            place.scatter(scatter.op, value.read(those))
            # A NaN that one lane brings also shows in the others that hit its element.
            if before is not None and not np.isnan(value.read(those)).any():
                self.computed(scatter.op, [before, value.read(those)], place.load())

    def atomic(self, atomic: ir.Atomic, lanes: Lanes) -> None:
        type = atomic.var.type
        assert isinstance(type, Scalar)
        expected = atomic.expected and Cell(lanes, self.value(atomic.expected, lanes))
        value, found = Cell(lanes, self.value(atomic.value, lanes)), Cell(lanes)
        for place, those in self.places(atomic, lanes):
            operands = value.read(those), (expected or value).read(those)
            found.write(those, place.atomic(atomic.op, type, *operands))
        lanes.bind(atomic.var, found.read(lanes))
        if self.sanitizer and atomic.op == "add":
            self.apply("add", type, [found.read(lanes), value.read(lanes)])  # to see any new NaN

    def update(self, update: ir.Update, lanes: Lanes) -> None:
        """Lanes that meet at a scalar take turns, and all others run together."""
        found = Cell(lanes)
        for place, those in self.places(update, lanes):
            for rows in place.turns():
                some, part = those.pick(rows), place.pick(rows)
                old = part.load()
                found.write(some, old)
                some.bind(update.var, old)
                self.block(update.body, some)
                part.store(self.value(update.value, some))
        lanes.bind(update.var, found.read(lanes))

    def check(self, check: ir.Check, lanes: Lanes) -> None:
        if failed := lanes.where(~self.value(check.condition, lanes)):
            raise check.failure.error(values.at_lane(self.each(check.values, failed), 0))

    def print(self, stmt: ir.Print, lanes: Lanes) -> None:
        columns = [
            [piece] * lanes.count
            if isinstance(piece, str)
            else [
                FLOAT_FORMATS.get(item.dtype, "%s") % item
                for item in values.widen(self.value(piece, lanes), lanes.count)
            ]
            for piece in stmt.pieces
        ]
        for lane in range(lanes.count):
            print("".join(column[lane] for column in columns))

    # Control flow

    def branch(self, stmt: ir.If, lanes: Lanes) -> Lanes | None:
        condition = self.value(stmt.condition, lanes)
        then, otherwise = lanes.where(condition), lanes.where(~condition)
        return lanes.join(
            [
                then and self.block(stmt.then, then),
                otherwise and self.block(stmt.otherwise, otherwise),
            ]
        )

    def until(self, jump: ir.Stmt, block: ir.Block, lanes: Lanes) -> Lanes | None:
        """Runs a block. The lanes that take `jump` rejoin those that reach its end."""
        self.waiting[jump] = []
        ended = self.block(block, lanes)
        return lanes.join([ended, *self.waiting.pop(jump)])

    def scope(self, scope: ir.Scope, lanes: Lanes) -> Lanes | None:
        return self.until(ir.Break(scope.label), scope.body, lanes)

    def loop(self, loop: ir.Loop, lanes: Lanes) -> Lanes | None:
        leave, again = ir.Break(loop.label), ir.Continue(loop.label)
        self.waiting[leave] = []
        going: Lanes | None = lanes
        while going:
            going = self.until(again, loop.body, going)
        return lanes.join(self.waiting.pop(leave))

    def count(self, loop: ir.For, lanes: Lanes) -> Lanes | None:
        start, stop, step = self.each([loop.start, loop.stop, loop.step], lanes)
        assert step.all(), "a loop's step is 0"
        # Unsigned, the distance is right even where it does not fit the index's type.
        up = step > 0
        low, high = np.where(up, start, stop), np.where(up, stop, start)
        distance = high.astype(np.uint64) - low.astype(np.uint64)
        stride = np.where(up, step.astype(np.uint64), -step.astype(np.uint64))
        rounds = np.where(low < high, (distance - 1) // stride + 1, 0)
        first, advance, length = (Cell(lanes, value) for value in (start, step, rounds))

        label = loop.label or ir.Label()
        leave, again = ir.Break(label), ir.Continue(label)
        done = self.waiting[leave] = []
        shortest, round = int(rounds.min()), 0
        going: Lanes | None = lanes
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
        return lanes.join(self.waiting.pop(leave))

    # Nests

    def combine(self, reducer: ir.Reducer, a: Values, b: Values) -> Values:
        if isinstance(reducer.op, ir.Function):
            return self.call(reducer.op, [a, b], max(len(a), len(b)))
        return self.apply(reducer.op, ir.element_of(reducer.type), [a, b])

    def fold(self, fold: ir.Fold, lanes: Lanes) -> None:
        value = self.value(fold.value, lanes)
        steps = self.steps(fold.var.type, fold.path, fold.guard, lanes)
        cell, reducer = lanes.frame.cells[fold.var], lanes.frame.reducers[fold.var]
        cell.write(lanes, self.combine(reducer, cell.read(lanes, steps), value), steps)

    def nest(self, nest: ir.Nest, lanes: Lanes) -> None:
        counts = self.each([axis.count for axis in nest.axes], lanes)
        assert all((count >= 0).all() for count in counts), "a count is negative"
        if math.prod(max(int(count.max()), 1) for count in counts) > MOST_ITERATIONS:
            for column in zip(*np.broadcast_arrays(*counts), strict=True):
                require_countable([int(count) for count in column], nest.span)
        totals = [Cell(lanes, self.value(r.reducer.identity, lanes)) for r in nest.reductions]
        if nest.serial:
            self.in_turn(nest, lanes, counts, totals)
        else:
            watching = self.sanitizer.watching(nest, lanes) if self.sanitizer else nullcontext(None)
            with watching as indices:
                for those, shape in _by_shape(lanes, counts):
                    self.side_by_side(nest, those, shape, totals, indices)
        for reduction, total in zip(nest.reductions, totals, strict=True):
            lanes.bind(reduction.var, total.read(lanes))

    def enter(self, nest: ir.Nest, outer: Lanes, width: int, index: Sequence[Values]) -> Lanes:
        """A batch of `width` iterations for each outer lane."""
        lanes = Lanes(Frame(outer, width), outer.count * width)
        for axis, value in zip(nest.axes, index, strict=True):
            lanes.bind(axis.var, value)
        for reduction in nest.reductions:
            lanes.bind(reduction.var, self.value(reduction.reducer.identity, lanes))
            lanes.frame.reducers[reduction.var] = reduction.reducer
        return lanes

    def in_turn(
        self, nest: ir.Nest, lanes: Lanes, counts: Sequence[Values], totals: Sequence[Cell]
    ) -> None:
        sizes = math.prod(counts, start=np.ones(1, np.int64))
        compensated = (sums.is_compensated(reduction.reducer) for reduction in nest.reductions)
        blocks = [
            (total, Cell(lanes, total.read(lanes))) for total in compress(totals, compensated)
        ]
        for flat in range(int(sizes.max())):
            going = lanes.where(sizes > flat)
            assert going is not None
            shape = [values.take(count, going.rows_in(lanes)) for count in counts]
            batch = self.enter(nest, going, 1, _unravel(np.array([flat], np.int64), shape))
            self.block(nest.body, batch)
            self.span = nest.span or self.span
            for reduction, total in zip(nest.reductions, totals, strict=True):
                operands = total.read(going), batch.get(reduction.var)
                total.write(going, self.combine(reduction.reducer, *operands))
            for total, carried in blocks if (flat + 1) % sums.BLOCK == 0 else ():
                new, rest = reductions.carry(carried.read(going), total.read(going))
                carried.write(going, new)
                total.write(going, rest)
        for total, carried in blocks:
            total.write(lanes, carried.read(lanes) + total.read(lanes))

    def side_by_side(
        self,
        nest: ir.Nest,
        lanes: Lanes,
        shape: Sequence[int],
        totals: Sequence[Cell],
        watched: Sequence[ir.Let] | None,
    ) -> None:
        """Runs a parallel nest for outer lanes that agree on its shape."""
        size = math.prod(shape)
        if not size:
            return
        pace = self.paces.get(id(nest)) or self.paces.setdefault(id(nest), _Pace.of(nest))
        extents = [np.array([extent], np.int64) for extent in shape]
        combines = [partial(self.combine, reduction.reducer) for reduction in nest.reductions]
        for outer in lanes.pieces(max(1, pace.lanes // size)):
            subtrees = [reductions.Subtrees(combine) for combine in combines]
            for first in range(0, size, pace.lanes):
                width = min(pace.lanes, size - first)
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
                    each = values.widen(batch.get(reduction.var), batch.count)
                    rows = each.reshape(outer.count, width, *each.shape[1:])
                    tree.add(rows, reduction.reducer.commutative)
            for total, tree in zip(totals, subtrees, strict=True):
                total.write(outer, tree.result())


def _by_shape(lanes: Lanes, counts: Sequence[Values]) -> Iterator[tuple[Lanes, list[int]]]:
    """Parts the lanes by the counts that they have."""
    if all(len(count) == 1 for count in counts):
        yield lanes, values.at_lane(counts, 0)
        return
    table = np.stack(np.broadcast_arrays(*counts))
    rows = np.lexsort(table)
    changes = np.flatnonzero(np.diff(table[:, rows]).any(axis=0)) + 1
    for alike in np.split(rows, changes):
        yield lanes.pick(alike), table[:, alike[0]].tolist()
