"""Runs a loop's reverse sweep in bounded memory, however many turns it has.

The turns are cut into *segments* that fit on the tape, and those are reversed last to first. To
tape a segment, the loop is run again from the nearest *checkpoint*, which is a copy of all that one
turn hands to the next. On the way it takes more checkpoints, where Griewank's binomial schedule
puts them. With `s` checkpoints, running each turn `k` times serves `C(s + k, k)` segments.

Running again gives the same values, so the gradient does not depend on the segments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ... import ir
from ...ir import build, effects, walk
from ...types import I64, Fixed
from .. import liveness
from ..nodes import Add, Name
from ..writer import ONE, ZERO, Index, Writer, load, zero
from . import tapes
from .tapes import Tape

# In a parallel iteration, storage is small and its size is a constant.
_OWN_TURNS, _OWN_SLOTS = 32, 8
_MOST_SLOTS = 64
HOST_TURNS = 2048  # the entries of a tape that the host keeps


@dataclass
class Turns:
    """The two sweeps of turn `turn`, which share entry `entry` of the tape."""

    count: ir.Expr
    turn: ir.Var
    entry: ir.Var
    forward: ir.Block
    backward: ir.Block
    tape: Tape


class Schedule:
    """`limit` is the loop's bytes. It is None in a parallel iteration."""

    def __init__(
        self,
        writer: Writer,
        turns: Turns,
        shapes: dict[ir.Buffer, Index],
        limit: ir.Expr | None,
        library: Callable[..., ir.Expr],
    ) -> None:
        self.writer, self.turns, self.shapes = writer, turns, shapes
        self.limit, self.library = limit, library
        loop = ir.For(turns.turn, ZERO, turns.count, ONE, turns.forward)
        filled: list[Name] = [*turns.tape.arrays, *turns.tape.variables]
        again, live = liveness.prune((loop,), filled, replay=True)
        changed = effects.written(again).union(s.var for s in walk.find(again, (ir.Assign, Add)))
        self.slots = Tape(1, _MOST_SLOTS, turns.tape.on_host)
        self.state: dict[Name, Name] = {
            name: self.slots.scalar(name)
            if isinstance(name, ir.Var)
            else self.slots.array(name.name, name.type, shapes[name])
            for name in walk.free(again)
            if name in live and name in changed and name not in filled
        }
        self.length = ir.Var(I64, "segment")

    def allocate(self) -> None:
        """Chooses the length of a segment, and makes the tape."""
        writer, turns, tape = self.writer, self.turns, self.turns.tape
        if self.limit is None:
            writer.emit(ir.Let(self.length, build.index(_OWN_TURNS)))
            tape.allocate(writer, (build.index(_OWN_TURNS),))
            return
        entry, state = (writer.let(each.entry_bytes, "bytes") for each in (tape, self.slots))
        most = build.index(HOST_TURNS) if tape.variables else turns.count
        length = self.library("segment_length", turns.count, most, entry, state, self.limit)
        writer.emit(ir.Let(self.length, length))
        assert writer.span is not None
        pieces = ("`memory_limit` leaves this loop ", " bytes, but its reverse pass needs ", "")
        least = self.library("least_memory", turns.count, entry, state)
        failure = ir.Failure("value", pieces, writer.span)
        writer.emit(ir.Check(build.op("le", least, self.limit), failure, (self.limit, least)))
        tape.allocate(writer, (self.length,))

    def record(self, start: ir.Expr, stop: ir.Expr, before: Callable[[ir.Var], None]) -> None:
        """Runs turns forwards. The tape ends up with the last segment among them."""
        writer, turns = self.writer, self.turns
        with writer.loop(start, stop) as turn:
            before(turn)
            entry = writer.let(build.op("mod", turn, self.length), "entry")
            writer.emit(*walk.fresh(turns.forward, {turns.turn: turn, turns.entry: entry}))

    def move(self, slot: ir.Expr, *, saving: bool) -> None:
        writer = self.writer
        for name, place in self.state.items():
            if isinstance(name, ir.Var):
                restore = ir.Assign(name, tapes.get(place, (slot,), name.type))
                writer.emit(tapes.put(place, (slot,), name) if saving else restore)
                continue
            assert isinstance(place, ir.Buffer)
            with writer.each(self.shapes[name]) as index:
                ends = (place, (slot, *index)), (name, index)
                target, source = ends if saving else ends[::-1]
                writer.emit(ir.Store(*target, load(*source)))

    def reverse(self, *, recorded: bool) -> None:
        """`recorded` says that the tape already holds the last segment."""
        writer, turns, length, op = self.writer, self.turns, self.length, build.op
        segments = writer.let(op("floordiv", op("add", turns.count, op("sub", length, 1)), length))
        slots: ir.Expr = build.index(_OWN_SLOTS)
        if self.limit is not None:
            left = op("sub", self.limit, op("mul", length, writer.let(turns.tape.entry_bytes)))
            wanted = op("min", op("sub", segments, int(recorded)), _MOST_SLOTS)
            state = writer.let(self.slots.entry_bytes)
            slots = writer.let(self.library("checkpoint_count", wanted, state, left), "slots")
        self.slots.allocate(writer, (slots,))
        most = _OWN_SLOTS if self.limit is None else _MOST_SLOTS
        marks = writer.variable(zero(Fixed(I64, most)), "marks")  # the turn that each one is before
        top = writer.variable(ZERO, "top")
        with writer.when(op("gt", segments, int(recorded))):
            self.move(ZERO, saving=True)

        with writer.loop(ZERO, segments, "done") as done:
            first = writer.let(op("mul", op("sub", op("sub", segments, 1), done), length), "first")
            stop = writer.let(op("min", op("add", first, length), turns.count), "stop")

            def after(turn: ir.Expr) -> ir.Expr:
                ahead = op("floordiv", op("sub", first, turn), length)
                step = self.library("checkpoint_step", ahead, op("sub", op("sub", slots, 1), top))
                return op("add", turn, op("mul", step, length))

            def save(turn: ir.Var) -> None:
                with writer.when(op("and", op("eq", turn, due), op("lt", turn, first))):
                    writer.emit(ir.Assign(top, op("add", top, 1)))
                    slot = writer.let(top, "slot")
                    writer.emit(ir.Assign(marks, turn, (slot,)), ir.Assign(due, after(turn)))
                    self.move(slot, saving=True)

            with writer.when(op("gt", done, 0) if recorded else build.TRUE):
                with writer.when(op("gt", build.member(marks, top), first)):
                    writer.emit(ir.Assign(top, op("sub", top, 1)))
                slot = writer.let(top, "slot")
                start = writer.let(build.member(marks, slot), "start")
                self.move(slot, saving=False)
                due = writer.variable(after(start), "due")
                self.record(start, stop, save)

            with writer.loop(ZERO, op("sub", stop, first), "back") as back:
                turn = writer.let(op("sub", op("sub", stop, 1), back), "turn")
                entry = writer.let(op("sub", turn, first), "entry")
                writer.emit(*walk.fresh(turns.backward, {turns.turn: turn, turns.entry: entry}))
