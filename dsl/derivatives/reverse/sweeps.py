"""Reverse mode: the kernel runs forwards, and then the reverse of each statement runs, last first.

The reverse of a statement needs values that the statement read or made. A `Let` is simply still in
scope. For a statement that holds a block there are two ways to get them:

- *Replay*: run the block again just before its reverse, on copies of whatever has been overwritten
  since. That is the rule for a nest, and for a loop whose turns can be reversed one by one.
- *Tape* (tapes.py): have the forward sweep keep the values. That is the rule for an `if`, and for a
  loop that hands needed values from turn to turn, with checkpoints.py to bound the memory.

Of an array that it shares with others, an iteration can copy only a row that the block just reads.
For the rest, the tape is the only way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import ir
from ...ir import build, effects, scoping, walk
from ...span import Span
from ...types import I64, Fixed, Type, member_type, members
from .. import liveness
from ..forward import rebound
from ..nodes import Add, Bind, Name, refusal, without_rules
from ..rows import Row
from ..writer import ONE, ZERO, Index, is_group, load, part, sum_of, zero
from . import checkpoints, tapes
from .adjoints import Adjoint, Adjoints
from .bounds import Bounds, turns
from .jumps import ending
from .tapes import Tape

_LONGEST_OWN_TAPE = 128  # entries, in an iteration's tape that has no checkpoints
_MOST_KEPT = 16  # values of each iteration, that are kept to save time

_Sweeps = tuple[ir.Block, ir.Block]


@dataclass
class _Turn:
    """A loop's body in both directions.

    `start` has the first value of each variable that carries an adjoint through the reverse loop.
    `ordered` says that one turn's reverse reads an adjoint that another's writes.
    """

    forward: ir.Block
    backward: ir.Block
    carriers: dict[ir.Var, ir.Var]
    start: dict[ir.Var, ir.Expr]
    ordered: bool


class Reverse(Adjoints):
    """Works on a kernel in normal form, without jumps. `limit` is each loop's share of memory."""

    def __init__(
        self,
        body: ir.Block,
        shapes: dict[ir.Buffer, Index],
        active: set[Name],
        library: Callable[..., ir.Expr],
        smooth: bool,
        span: Span | None,
    ) -> None:
        super().__init__(active, smooth, span)
        self.library, self.limit = library, ir.Var(I64, "share")
        self.limited: set[object] = set()  # the loops whose tapes may exist together
        self.shapes = shapes
        self.mutable = {s.name for s in walk.find(body, ir.Declare) if isinstance(s.name, ir.Var)}
        self.binds = {bind.buffer: bind for bind in walk.find(body, Bind)}
        on_host = tapes.host_scalars(body, set())
        self.on_device = {name for name in walk.bound(body) if name not in on_host}
        self.entries = 1  # of the tapes around the present statement, or 0 if that is no constant

    def written(self, tree: object) -> set[Name]:
        found: set[Name] = {*effects.written(tree)}
        for buffer in self.binds.keys() & found:
            found.update(view.source for view in self.binds[buffer].views)
        return found

    def open(self, name: Name) -> None:
        """Makes the adjoint of an array or a table."""
        if isinstance(name, ir.Var):
            adjoint = self.memory_of(name)
            self.emit(ir.Declare(adjoint), ir.Assign(adjoint, self.nothing(name.type)))
        elif bind := self.binds.get(name):
            arrays = {b: self.memory_of(b) for b in (name, *(view.source for view in bind.views))}
            self.emit(ir.Declare(arrays[name]), rebound(bind, arrays))
        else:
            self.zeros(self.memory_of(name), self.shapes[name])

    def sweep(
        self,
        block: ir.Block,
        later: set[Name],
        finish: Callable[[], None] = lambda: None,
        opened: Iterable[Name] = (),
        inputs: Sequence[Name] = (),
    ) -> _Sweeps:
        """The block's two sweeps. `later` has the arrays that are written between them.

        `finish` writes the end of the reverse sweep. That sweep makes the adjoints of `inputs` and
        of the block's own arrays and tables, apart from `opened`, each just before its first use.
        """
        closed = {name for stmt in block for name in tapes.binds(stmt)}.difference(opened)
        later = later - closed
        closed.update(inputs)
        pieces: list[ir.Block] = []

        def open_all(code: Iterable[ir.Stmt]) -> None:
            for adjoint in walk.names(list(code)):
                if (name := self.primals.get(adjoint)) in closed:
                    closed.remove(name)
                    with self.block() as opening:
                        self.open(name)
                    open_all(opening)
                    self.emit(*opening)

        with self.block() as backward:
            for stmt in reversed(block):
                later = later | self.written(stmt)
                self.span = stmt.span or self.span
                with self.block() as own:
                    pieces.append(without_rules(self.statement(stmt, later)))
                open_all(own)
                self.emit(*own)
            for name in (name for name in inputs if name in closed):
                self.open(name)
            finish()
        return tuple(stmt for piece in reversed(pieces) for stmt in piece), tuple(backward)

    def statement(self, stmt: ir.Stmt, later: set[Name]) -> ir.Block:
        """Writes a statement's reverse, and returns what the forward sweep runs in its place."""
        if not scoping.blocks_of(stmt):
            self.undo(stmt)
            return (stmt,)
        sets = (s.var for s in walk.find(stmt, (ir.Assign, ir.Fold, Add)))
        if self.active.isdisjoint(sets) and self.active.isdisjoint(effects.written(stmt)):
            return (stmt,)
        if isinstance(stmt, ir.If):
            return self.branch(stmt, later)
        if isinstance(stmt, ir.Nest):
            return self.nest(stmt, later)
        assert isinstance(stmt, ir.For | ir.Loop)
        return self.repeat(stmt, later)

    # The two ways

    def trim(
        self, code: Iterable[ir.Stmt], results: Iterable[Name] = ()
    ) -> tuple[ir.Block, set[Name]]:
        """Reverse code without what no adjoint depends on, and the names that it reads first."""
        block = tuple(code)
        wanted = self.own.intersection(walk.free(block)).union(results)
        return liveness.prune(block, wanted, replay=True)

    def replay(
        self, code: Iterable[ir.Stmt], later: set[Name], results: Iterable[Name] = ()
    ) -> _Sweeps | None:
        """The copies that `code` needs from before a statement, and `code` as it works on them.

        It is None if that cannot be done. `results` are names that `code` binds for later use.
        """
        names: dict[Any, Any] = {name: name for name in results}
        backward, live = self.trim(code, names)
        if walk.holds(backward, ir.Atomic, ir.Update):  # these may give other values next time
            return None
        changed = {s.var for s in walk.find(backward, (ir.Assign, Add))}
        private = set(walk.bound(self.nests[-1])) if self.nests else None
        unbound = () if self.nests else self.binds  # the reverse sweep may run outside their scope
        start: list[ir.Stmt] = []
        with self.block() as copies:
            for name in walk.free(backward):
                if name in self.mutable:
                    assert isinstance(name, ir.Var)
                    names[name] = self.let(name, name.name) if name in live else zero(name.type)
                    if name in changed:
                        own = replace(name)
                        start += ir.Declare(own), ir.Assign(own, names[name], span=self.span)
                        names[name] = own
                elif isinstance(name, ir.Buffer) and (name in later or name in unbound):
                    row = Row({}, self.shapes[name])
                    if private is not None and name not in private:
                        touches = [a for a in effects.accesses(backward) if a.buffer is name]
                        row = Row.of(touches, row.shape, {*walk.bound(backward), *self.mutable})
                        if len(row.fixed) < min(name.rank, 1) or name in effects.written(backward):
                            return None
                        backward = _in_row(backward, name, row)
                    names[name] = replace(name, name=f"{name.name}_kept")
                    self.emit(ir.Alloc(names[name], row.shape))
                    with self.each(row.shape) as index:
                        self.emit(ir.Store(names[name], index, load(name, row.in_array(index))))
        return tuple(copies), (*start, *walk.fresh(backward, names))

    def taped(
        self,
        sweeps: _Sweeps,
        tape: Tape,
        index: Index,
        later: set[Name],
        binders: ir.Node | None = None,
    ) -> _Sweeps | None:
        """`binders` is the loop or nest whose index the sweeps use, without its body."""
        forward, backward = sweeps[0], self.trim(sweeps[1])[0]
        changing: set[Name] = {*later, *self.mutable, *self.binds}
        bounds = Bounds((binders, forward), self.mutable)
        return tapes.keep(forward, backward, tape, index, changing, bounds, bool(self.nests))

    def replayed(self, block: ir.Block, sweeps: _Sweeps, later: set[Name]) -> _Sweeps:
        """Sweeps for a block whose own arrays cannot go on a tape, from those for a replay."""
        found = self.replay((*sweeps[0], *sweeps[1]), later - set(walk.bound(block)))
        if found is None:
            raise self.unbounded()
        return (*found[0], *without_rules(block)), found[1]

    def unbounded(self) -> Exception:
        message = (
            "the reverse pass needs values that this overwrites, and their number has no bound"
        )
        help = "bound the loop or the size with `min`, or work in an array of the iteration's own"
        return refusal(self.span, message, help)

    # Branches

    def branch(self, stmt: ir.If, later: set[Name]) -> ir.Block:
        outer, carriers = self.values, dict[ir.Var, ir.Var]()

        def finish() -> None:
            for var in outer | self.values:
                if self.values.get(var) != outer.get(var):
                    carrier = carriers.get(var) or carriers.setdefault(var, self.carrier(var))
                    self.emit(ir.Assign(carrier, self.current(var)))

        def sweeps(block: ir.Block, later: set[Name]) -> _Sweeps:
            self.values = dict(outer)
            return self.sweep(block, later, finish)

        sides: list[_Sweeps] = []
        with self.block() as before:
            for block in (stmt.then, stmt.otherwise):
                if not (side := self.taped(sweeps(block, later), tape := Tape(0), (), later)):
                    whole = self.replayed(block, sweeps(block, set()), later)
                    side = self.taped(whole, tape := Tape(0), (), later)
                assert side is not None
                tape.allocate(self, ())
                sides.append((side[0], walk.fresh(side[1])))
        self.values = outer
        for var, carrier in carriers.items():
            self.emit(ir.Declare(carrier), ir.Assign(carrier, self.current(var)))
        self.emit(ir.If(stmt.condition, sides[0][1], sides[1][1]))
        for var, carrier in carriers.items():
            outer[var] = Adjoint(self.let(carrier, carrier.name))
        return (*before, replace(stmt, then=sides[0][0], otherwise=sides[1][0]))

    # Nests

    def nest(self, nest: ir.Nest, later: set[Name]) -> ir.Block:
        for reduction in nest.reductions:
            self.totals.pop(reduction.var, None)
            if reduction.var in self.values:
                self.totals[reduction.var] = self.values.pop(reduction.var)
        outer, entries, inside = self.values, self.entries, set(walk.bound(nest))
        sums: dict[tuple[ir.Var, ir.Path], ir.Reduction] = {}

        def total(var: ir.Var, path: ir.Path, type: Type) -> ir.Var:
            if (var, path) not in sums:
                sums[var, path] = sum_of(type, var.name if path else f"d_{var.name}")
                self.own.add(sums[var, path].var)
            return sums[var, path].var

        def finish() -> None:
            for var in self.values:
                self.emit(ir.Fold(total(var, (), var.type), self.current(var)))

        def fold(node: Any) -> Any:
            """Iterations cannot assign a table from outside, so they reduce a part of it."""
            if not isinstance(node, Add) or self.primals.get(node.var, node.var) in inside:
                return node
            if node.var not in self.primals:
                return node
            pattern, type = _pattern(node.var.type, node.path, node.value.type)
            keys = tuple(key for key, mark in zip(node.path, pattern, strict=True) if mark == _ANY)
            if node.guard is not None and not keys:
                return ir.If(node.guard, (fold(replace(node, guard=None)),), span=node.span)
            return ir.Fold(
                total(node.var, pattern, type), node.value, keys, node.guard, span=node.span
            )

        def sweeps(later: set[Name], entries: int) -> _Sweeps:
            self.values, self.entries = {}, entries
            with self.block(nest):
                forward, backward = self.sweep(nest.body, later, finish)
            return forward, walk.rewrite(backward, fold)

        def around(body: ir.Block) -> ir.Nest:
            explicit = nest.explicit or (not nest.serial and walk.holds(body, ir.Scatter))
            return replace(nest, body=body, reductions=tuple(sums.values()), explicit=explicit)

        both = sweeps(set(), 1)
        joint = around((*both[0], *both[1]))
        found = self.replay((joint,), later, [r.var for r in sums.values()])
        forward = (*found[0], nest) if found else ()
        copied = len([s for s in found[0] if isinstance(s, ir.Alloc)]) if found else 0
        # A long loop whose result the reverse needs is not worth running twice.
        slow = bool(found) and not self.nests and entries == 1 and self.needs_long_loop(both, joint)
        if not found or (copied and _is_flat(nest)) or slow:
            both, tape = (
                sweeps(later.union(self.binds), 0),
                Tape(len(nest.axes), across=not is_group(nest)),
            )
            with self.block(nest):
                index = tuple(axis.var for axis in nest.axes)
                split = self.taped(both, tape, index, later, scoping.header(nest))
            if slow:
                small = all(len(shape) <= 1 for shape in tape.arrays.values())
                better = small and len(tape.arrays) <= _MOST_KEPT
            else:
                better = len(tape.arrays) <= _loads_of(nest, later, self.binds)
            if split and (better or not found):
                with self.block() as before:
                    tape.allocate(self, tuple(axis.count for axis in nest.axes))
                forward = (*before, replace(nest, body=split[0]))
                same = {reduction.var: reduction.var for reduction in sums.values()}
                found = (), walk.fresh((around(split[1]),), same)
        if not found:
            raise self.unbounded()
        self.values, self.entries = outer, entries
        self.emit(*found[1])
        bound = set(walk.bound(found[1]))
        for (var, pattern), reduction in sums.items():
            if reduction.var in bound and pattern:
                self.join(var, pattern, reduction.var)
            elif reduction.var in bound:
                self.add(var, Adjoint(reduction.var))
        return forward

    def needs_long_loop(self, sweeps: _Sweeps, joint: ir.Nest) -> bool:
        """Whether a nest's replay holds a loop of its forward sweep, of no constant length."""
        long = {
            loop.var if isinstance(loop, ir.For) else loop.label
            for loop in sweeps[0]
            if isinstance(loop, ir.Loop)
            or (isinstance(loop, ir.For) and not isinstance(turns(loop), ir.Const))
        }
        kept = self.trim(joint.body)[0] if long else ()
        loops = (stmt for stmt in kept if isinstance(stmt, ir.For | ir.Loop))
        return any((s.var if isinstance(s, ir.For) else s.label) in long for s in loops)

    def join(self, table: ir.Var, pattern: ir.Path, total: ir.Var) -> None:
        """Adds a nest's sums to the part of a table that `pattern` picks."""

        def add(keys: ir.Path) -> None:
            rest = iter(keys)
            path = tuple(next(rest) if key == _ANY else key for key in pattern)
            self.emit(Add(table, part(total, keys), path))

        self.scalars(total.type, add)

    # Loops

    def turn(self, body: ir.Block, later: set[Name], incoming: Mapping[ir.Var, ir.Expr]) -> _Turn:
        """`incoming` has the adjoints, after the loop, of the scalars that it assigns."""
        outer = self.values
        arriving = {var: ir.Var(var.type, f"d_{var.name}") for var in incoming}
        self.values = {var: Adjoint(value) for var, value in arriving.items()}
        carriers: dict[ir.Var, ir.Var] = {}
        start: dict[ir.Var, ir.Expr] = {}

        def finish() -> None:
            for var in arriving | self.values:
                if var in arriving and self.values.get(var) == Adjoint(arriving[var]):
                    continue
                carrier = carriers[var] = self.carrier(var)
                start[carrier], value = incoming.get(var, self.nothing(var.type)), self.current(var)
                total = value if var in arriving else build.op("add", carrier, value)
                self.emit(ir.Assign(carrier, total))

        forward, backward = self.sweep(body, later, finish)
        self.values = outer
        first = (ir.Let(arriving[var], carriers.get(var, incoming[var])) for var in arriving)
        backward = self.trim((*first, *backward))[0]
        outside = self.primals.keys() & walk.free(backward)
        read: set[Name] = {load.buffer for load in walk.find(backward, ir.Load)}
        read.update(view.source for view in walk.find(backward, ir.View) if view.buffer in read)
        read.update(name for m in walk.find(backward, ir.Member) for name in walk.names(m.value))
        changed = effects.written(backward).union(
            s.var for s in walk.find(backward, (ir.Assign, Add))
        )
        ordered = bool(outside & read & changed or arriving.keys() & carriers)
        return _Turn(forward, backward, carriers, start, ordered)

    def repeat(self, loop: ir.For | ir.Loop, later: set[Name]) -> ir.Block:
        body = ending(loop)[0]
        assigned = {stmt.var for stmt in walk.find(body, ir.Assign)} & self.active
        incoming = {
            var: self.current(var)
            for var in walk.free(body)
            if isinstance(var, ir.Var) and var in assigned and not members(var.type)
        }
        entries, self.entries = self.entries, 1
        turn = self.turn(body, set(), incoming)
        self.entries = entries
        found = self.turn_by_turn(loop, turn, later)
        if not found:
            turn, found = self.from_tape(loop, turn, later, incoming)
        for carrier, value in turn.start.items():
            self.emit(ir.Declare(carrier), ir.Assign(carrier, value))
        self.emit(*found[1])
        for var, carrier in turn.carriers.items():
            if var in incoming:
                self.values.pop(var, None)
            self.add(var, Adjoint(self.let(carrier, carrier.name)))
        return found[0]

    def counted(self, loop: ir.For | ir.Loop) -> tuple[ir.Block, ir.Expr]:
        """The loop, with what it takes to know how many turns it began, and that number."""
        with self.block() as out:
            if isinstance(loop, ir.For) and not ending(loop)[1]:
                count = self.short(turns(loop), "turns")
                self.emit(loop)
            else:
                so_far = self.variable(ZERO, "turns")
                step = ir.Assign(so_far, build.op("add", so_far, 1), span=self.span)
                self.emit(replace(loop, body=(step, *loop.body)))
                count = self.let(so_far, "turns")
        return tuple(out), count

    def index_at(self, loop: ir.For | ir.Loop, turn: ir.Expr) -> ir.Block:
        """Binds the loop's own index."""
        if isinstance(loop, ir.Loop):
            return ()
        moved = build.op("mul", build.cast(turn, loop.var.type), loop.step)
        return (ir.Let(loop.var, build.op("add", loop.start, moved), span=loop.span),)

    def backwards(self, count: ir.Expr, turn: ir.Var, body: ir.Block) -> ir.Block:
        with self.block() as out, self.loop(ZERO, count, "back") as back:
            self.emit(ir.Let(turn, build.op("sub", build.op("sub", count, 1), back)), *body)
        return tuple(out)

    def turn_by_turn(self, loop: ir.For | ir.Loop, turn: _Turn, later: set[Name]) -> _Sweeps | None:
        """Replays each turn just before its reverse, if some order of the turns allows that."""
        both = (*turn.forward, *turn.backward)
        if not turn.ordered:
            found = self.replay((replace(loop, body=(*both, *ending(loop)[1])),), later)
            if found:
                return (*found[0], loop), found[1]
        changed = self.written(loop).union(s.var for s in walk.find(loop, (ir.Assign, Add)))
        if not changed.isdisjoint(self.trim(both)[1]):
            return None
        (forward, count), number = self.counted(loop), ir.Var(I64, "turn")
        code = self.backwards(count, number, (*self.index_at(loop, number), *both))
        found = self.replay(code, later)
        return found and ((*found[0], *forward), found[1])

    def from_tape(
        self,
        loop: ir.For | ir.Loop,
        joint: _Turn,
        later: set[Name],
        incoming: Mapping[ir.Var, ir.Expr],
    ) -> tuple[_Turn, _Sweeps]:
        body, test = ending(loop)
        number, entry, entries = ir.Var(I64, "turn"), ir.Var(I64, "entry"), self.entries
        most = turns(loop) if isinstance(loop, ir.For) else None
        if most and self.nests:
            most = Bounds(self.nests[0], self.mutable).size(most)
        short = (
            self.nests and most and 0 < entries * (build.value_of(most) or 0) <= _LONGEST_OWN_TAPE
        )
        self.entries = entries * build.value_of(most) if short and most else 0
        turn = self.turn(body, later, incoming)
        self.entries = entries

        def split(sweeps: _Sweeps) -> tuple[_Sweeps | None, Tape]:
            forward = (*self.index_at(loop, number), *sweeps[0])
            tape = Tape(1, checkpoints.HOST_TURNS)
            if not self.nests and walk.holds(loop, ir.Nest):
                outside = self.mutable - self.on_device
                tape.on_host = tapes.host_scalars(forward, self.on_device) | outside
            header = ir.Axis(number, most) if most else ir.Declare(number)
            return self.taped((forward, sweeps[1]), tape, (entry,), later, header), tape

        sweeps, tape = split((turn.forward, turn.backward))
        if sweeps is None:
            turn = joint
            sweeps, tape = split(self.replayed(body, (turn.forward, turn.backward), later))
        assert sweeps is not None

        if not short:
            forward, count = self.counted(loop)
            parts = checkpoints.Turns(count, number, entry, *sweeps, tape)
            limit = None if self.nests else self.limit
            schedule = checkpoints.Schedule(self, parts, self.shapes, limit, self.library)
            # Outside all tapes, the forward sweep itself can fill this one.
            recorded = not (self.nests or test) and entries == 1 and isinstance(loop, ir.For)
            with self.block() as first:
                if recorded:
                    self.emit(*forward[:-1])
                    schedule.allocate()
                    schedule.record(ZERO, count, lambda _: None)
            with self.block() as last:
                if not recorded:
                    schedule.allocate()
                schedule.reverse(recorded=recorded)
            if found := self.replay(last, later):
                if not self.nests:  # a tape that the reverse sweep fills does not outlast its loop
                    self.limited.add(id(loop) if recorded else None)
                return turn, ((*found[0], *(first or forward)), found[1])
        if not most or not isinstance(loop, ir.For):
            raise self.unbounded()
        return turn, self.whole_tape(loop, sweeps, tape, most, number, entry)

    def whole_tape(
        self,
        loop: ir.For,
        sweeps: _Sweeps,
        tape: Tape,
        most: ir.Expr,
        number: ir.Var,
        entry: ir.Var,
    ) -> _Sweeps:
        """Tapes every turn, with no checkpoints."""
        forward, backward = walk.substitute(sweeps, {entry: number})
        with self.block() as before:
            if tape.variables:
                assert self.span is not None
                text = f"the reverse pass can follow this loop for at most {tape.length} turns"
                failure = ir.Failure("value", (text,), self.span)
                self.emit(ir.Check(build.op("le", most, tape.length), failure))
            tape.allocate(self, (most,))
            own = ir.For(number, ZERO, turns(loop), ONE, (*forward, *ending(loop)[1]), loop.label)
            counted, count = self.counted(own)
            self.emit(*counted)
        return tuple(before), walk.fresh(self.backwards(count, number, backward))


_ANY = "*"  # in a pattern, a subscript that is computed


def _pattern(type: Type, path: ir.Path, scalar: Type) -> tuple[ir.Path, Type]:
    """The path with `_ANY` for each computed subscript, and the type of all that it may pick."""
    if not path:
        return (), scalar
    key = path[0]
    rest, inner = _pattern(member_type(type, key), path[1:], scalar)
    if isinstance(key, str | ir.Const):
        return (key, *rest), inner
    assert isinstance(type, Fixed)
    return (_ANY, *rest), Fixed(inner, type.length)


def _in_row(block: ir.Block, buffer: ir.Buffer, row: Row) -> ir.Block:
    def change(node: Any) -> Any:
        own = isinstance(node, ir.Load) and node.buffer is buffer
        return replace(node, index=row.in_row(node.index)) if own else node

    return walk.rewrite(block, change)


def _is_flat(nest: ir.Nest) -> bool:
    return not walk.holds(nest.body, ir.For, ir.Loop, ir.Nest, ir.Alloc)


def _loads_of(nest: ir.Nest, later: set[Name], bound: Iterable[ir.Buffer]) -> int:
    """How many scalars each iteration would need of copies: those that no other one reads."""
    lets = {let.var: let.value for let in walk.find(nest, ir.Let)}
    axes = {axis.var for axis in nest.axes}

    def reached(load: ir.Load) -> Iterable[Name]:
        return walk.reachable(walk.names(load.index), lambda name: walk.names(lets.get(name)))  # type: ignore[arg-type]

    return len(
        {
            (load.buffer, load.path, tuple(map(build.value_of, load.index)))
            for load in walk.find(nest, ir.Load)
            if (load.buffer in later or load.buffer in bound) and axes.issubset(reached(load))
        }
    )
