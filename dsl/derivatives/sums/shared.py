"""Reverses a read that many iterations share as a reduction over those iterations.

    for i in parallel(n):                   for j in parallel(m):
        s = ...                                 total = sum(f(kept_s[i], i, j) for i in range(n))
        for j in range(m):                      d_w[j] += total
            d_w[j] += f(s, i, j)

The loops whose indices pick the element, here `j`, are the *keys*. They become the outer nest, and
the code around them is computed again, or kept on a tape if it is costly. If further subscripts
come from loops that cannot be keys, each thread takes one key and a share of the iterations, adds
into an array of its own, and a last nest adds those arrays up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import ir
from ...ir import build, effects, walk
from ...types import F16, F32, I64
from .. import liveness
from ..nodes import Add, Name, OwnAdd, Pull
from ..reverse import tapes
from ..reverse.bounds import Bounds
from ..writer import ZERO, Index, Writer, is_group, load, sum_of
from .sites import Site, Sites, within

_MANY_KEYS = 2048  # enough to give each a thread
_THREADS = 2**17  # that add into arrays of their own
_MOST_PARTS = 2**24  # elements, in all those arrays
_MOST_UNROLLED = 16  # turns
_MOST_NODES = 20_000  # in a loop that is written out
_LOOPS = (ir.For, ir.Loop, ir.Nest)


@dataclass
class Moved:
    """New nests. They read `tape`, which `prefix` fills in place of the old nest's start."""

    code: ir.Block
    prefix: ir.Block
    replaces: int  # statements
    tape: tapes.Tape


def _product(extents: Sequence[ir.Expr]) -> ir.Expr:
    return build.balanced("mul", list(extents), build.index(1))


def _unrolled(code: ir.Block, arrays: set[ir.Buffer] | None) -> ir.Block:
    """Writes out the short loops that use these arrays, so that those can stay in registers."""
    out: list[ir.Stmt] = []
    for stmt in code:
        if isinstance(stmt, ir.For) and not (arrays and arrays.isdisjoint(walk.names(stmt))):
            bounds = [build.value_of(bound) for bound in (stmt.start, stmt.stop, stmt.step)]
            short = None not in bounds and not range(*bounds)[_MOST_UNROLLED:]
            if short and not effects.jumps_out(stmt.body):
                turns = (build.const(stmt.var.type, turn) for turn in range(*bounds))
                copies = (walk.fresh(stmt.body, {stmt.var: turn}) for turn in turns)
                whole = [s for c in copies for s in _unrolled(walk.rewrite(c, build.refold), None)]
                out += whole if walk.size(whole) <= _MOST_NODES else [stmt]
                continue
        out.append(stmt)
    return tuple(out)


class Mover:
    """Moves `sites`, which are all under the loops of `keys`."""

    def __init__(
        self,
        writer: Writer,
        found: Sites,
        sites: list[Site],
        keys: list[ir.Var],
        shapes: dict[ir.Buffer, Index],
    ) -> None:
        self.writer, self.found, self.sites = writer, found, sites
        self.keys, self.shapes = keys, shapes
        self.summed = [axis for axis in found.nest.axes if axis.var not in keys]
        self.tape = tapes.Tape(len(found.axes), across=not is_group(found.nest))
        self.prefix: ir.Block = ()
        self.replaces = 0
        # The conditions around all the sites that no iteration can change, with the side taken.
        common = set.intersection(*(set(found.steady_tests(site)) for site in sites))
        self.tests = dict(test for test in found.steady_tests(sites[0]) if test in common)

    def term(self, change: Callable[[Site], ir.Stmt], wanted: list[Name]) -> ir.Block | None:
        """The code for one value of each key and each axis of the old nest."""
        found, nest = self.found, self.found.nest
        first = min(site.position for site in self.sites)
        last = max(site.position for site in self.sites)
        code = found.cut(nest.body[first : last + 1], self.sites, change, wanted)
        if code is None or (outward := self.outward(code, wanted)) is None:
            return None
        code = liveness.prune(walk.rewrite(code, self.one_turn), wanted, replay=True)[0]
        if not outward.isdisjoint(effects.written(code)):
            return None
        prefix = nest.body[:first]
        needed = [name for name in walk.free(code) if name not in wanted]
        before = liveness.prune(prefix, needed, replay=True)[0]
        if effects.written(before) - found.inside or walk.holds(before, ir.Atomic, ir.Update):
            return None
        if not walk.holds(before, *_LOOPS):
            return (*before, *code)
        # What the new nest changes is no longer there for the next key.
        changed = effects.written(code).union(s.var for s in walk.find(code, (ir.Assign, Add)))
        if not changed.isdisjoint(walk.bound(prefix)):
            return None
        bounds, changing = Bounds(nest, set()), set[Name](effects.written(prefix))
        both = tapes.keep(prefix, code, self.tape, tuple(found.axes), changing, bounds, True)
        if both is None:
            return None
        self.prefix, self.replaces = both[0], first
        return both[1]

    def outward(self, code: ir.Block, wanted: list[Name]) -> set[ir.Buffer] | None:
        """The outer arrays that the keys' loops write, or None if a turn may depend on another."""
        arrays: set[ir.Buffer] = set()
        for loop in walk.find(code, (ir.For, ir.Nest)):
            own = [axis.var for axis in loop.axes] if isinstance(loop, ir.Nest) else [loop.var]
            if any(var in self.keys for var in own):
                sets = (s.var for s in walk.find(loop, (ir.Assign, Add, ir.Fold)))
                inside = {*walk.bound(loop.body), *wanted}
                if not inside.issuperset(sets) or effects.jumps_out(loop.body):
                    return None
                for array in effects.written(loop) - inside:
                    rows = (a.index for a in effects.accesses(loop) if a.buffer is array)
                    columns = (
                        {*map(self.found.line, column)} for column in zip(*rows, strict=True)
                    )
                    lines = (column.pop() for column in columns if len(column) == 1)
                    if not {line.var for line in lines if line}.issuperset(own):
                        return None
                    arrays.add(array)
        return arrays

    def one_turn(self, node: Any) -> Any:
        if isinstance(node, ir.If) and node.condition in self.tests:
            return node.then if self.tests[node.condition] else node.otherwise
        if isinstance(node, ir.For) and node.var in self.keys:
            return node.body
        if isinstance(node, ir.Nest):
            if axes := tuple(axis for axis in node.axes if axis.var not in self.keys):
                return replace(node, axes=axes, serial=True)
            return node.body
        return node

    def counts(self) -> Index:
        counts = (self.found.range(key)[1].expr() for key in self.keys)
        return tuple(self.writer.short(build.op("max", count, 0), "size") for count in counts)

    def key_values(self, axes: Index) -> dict[Any, ir.Expr]:
        pairs = zip(self.keys, axes, strict=True)
        sums = {key: build.op("add", self.found.range(key)[0].expr(), at) for key, at in pairs}
        return {key: self.writer.short(value, key.name) for key, value in sums.items()}

    def add(self, site: Site, index: Index, total: ir.Expr) -> None:
        pull = site.pull
        shape, found = self.shapes[pull.buffer], self.found
        doubtful = [k for k, line in enumerate(site.lines) if not found.covers(line, shape[k])]
        with self.writer.when(within([index[k] for k in doubtful], [shape[k] for k in doubtful])):
            self.writer.emit(
                Pull(pull.buffer, index, build.cast(total, pull.value.type), "add", pull.path)
            )

    def finished(self, code: list[ir.Stmt]) -> Moved:
        def explicit(node: Any) -> Any:
            return (
                replace(node, explicit=True)
                if isinstance(node, ir.Nest) and not node.serial
                else node
            )

        block = tuple(code)
        for test, taken in self.tests.items():
            block = (ir.If(test if taken else build.op("not", test), block),)
        return Moved(walk.rewrite(block, explicit), self.prefix, self.replaces, self.tape)

    def as_reductions(self) -> Moved | None:
        """For sites whose every subscript is a key's, or the same in all iterations."""
        writer = self.writer
        targets = {(s.pull.buffer, s.lines, s.pull.path): s for s in self.sites}
        totals = {
            target: ir.Var(F32 if site.pull.value.type is F16 else site.pull.value.type, "total")
            for target, site in targets.items()
        }

        def change(site: Site) -> ir.Stmt:
            total = totals[site.pull.buffer, site.lines, site.pull.path]
            value = build.op("add", total, build.cast(site.pull.value, total.type))
            return ir.Assign(total, value, span=site.pull.span)

        if any(
            isinstance(stmt, ir.Nest) and not {a.var for a in stmt.axes}.issubset(self.keys)
            for s in self.sites
            for stmt in s.around
        ):
            return None
        term = self.term(change, list(totals.values()))
        if term is None or (self.keys and self.repeats_a_loop(term, set(totals.values()))):
            return None

        def start() -> dict[Any, ir.Var]:
            return {
                t: writer.variable(build.identity("add", t.type), "total") for t in totals.values()
            }

        def write(counts: Index, *, in_turn: bool) -> None:
            with writer.each(counts) as axes:
                values = self.key_values(axes)
                if in_turn:
                    results = start()
                    body = term
                    for axis in reversed(self.summed):
                        body = (ir.For(axis.var, ZERO, axis.count, build.index(1), body),)
                    writer.emit(*walk.fresh(body, values | results))
                else:
                    sums = {total: sum_of(total.type, "total") for total in totals.values()}
                    with writer.block() as inner:
                        own = start()
                        writer.emit(*walk.substitute(term, own))
                        writer.emit(*(ir.Fold(sums[total].var, own[total]) for total in sums))
                    nest = ir.Nest(tuple(self.summed), tuple(inner), tuple(sums.values()))
                    results = {total: each.var for total, each in sums.items()}
                    writer.emit(
                        *walk.fresh((nest,), values | {var: var for var in results.values()})
                    )
                for target, site in targets.items():
                    index = tuple(
                        build.op(
                            "add",
                            line.offset.expr(),
                            build.op("mul", values[line.var], line.sign) if line.var else 0,
                        )
                        for line in site.lines
                        if line
                    )
                    self.add(site, index, results[totals[target]])

        with writer.block() as code:
            counts = self.counts()
            if not any(isinstance(self.found.loops[key], ir.For) for key in self.keys):
                write(counts, in_turn=False)
            else:  # as in a loop over all pairs, whose schedules suit this one too
                many = writer.let(build.op("ge", _product(counts), _MANY_KEYS), "many")
                for in_turn in (True, False):
                    with writer.when(many if in_turn else build.op("not", many)):
                        write(counts, in_turn=in_turn)
        return self.finished(code)

    def repeats_a_loop(self, term: ir.Block, totals: set[ir.Var]) -> bool:
        """Whether each key would repeat a loop that the old nest ran once for several keys."""
        depth = min(len(site.around) for site in self.sites)
        around = [stmt for stmt in self.sites[0].around[:depth] if isinstance(stmt, _LOOPS)]
        keyed = [
            s for s in around if not set(self.keys).isdisjoint(walk.bound(replace(s, body=())))
        ]
        shared = set(walk.bound(keyed[-1] if keyed else self.found.nest))
        loops = (loop for loop in walk.find(term, _LOOPS) if totals.isdisjoint(walk.names(loop)))
        return any(not shared.issuperset(walk.bound(loop)) for loop in loops)

    def in_parts(self) -> Moved | None:
        """For sites that have the keys as subscripts, in the same place for each array."""
        writer, op = self.writer, build.op
        targets = {(site.pull.buffer, site.pull.path): site for site in self.sites}
        keyed = {
            target: [k for k, line in enumerate(site.lines) if line and line.var in self.keys]
            for target, site in targets.items()
        }

        def rest(target: tuple[ir.Buffer, ir.Path], index: Index) -> Index:
            return tuple(each for k, each in enumerate(index) if k not in keyed[target])

        shapes = {target: rest(target, self.shapes[target[0]]) for target in targets}
        own = {
            target: ir.Buffer(f"{target[0].name}_own", site.pull.value.type, len(shapes[target]))
            for target, site in targets.items()
        }

        def change(site: Site) -> ir.Stmt:
            pull = site.pull
            target = pull.buffer, pull.path
            index = rest(target, pull.index)
            return OwnAdd(own[target], index, pull.value, "add", (), pull.guard, span=pull.span)

        if len(self.summed) > 1 or (term := self.term(change, list(own.values()))) is None:
            return None
        (axis,) = self.summed
        term = _unrolled(term, set(own.values()))
        with writer.block() as code:
            counts = self.counts()
            keys = writer.let(op("max", _product(counts), 1), "keys")
            each = build.balanced("add", [_product(shape) for shape in shapes.values()], ZERO)
            threads = op("min", op("floordiv", _MOST_PARTS, op("max", each, 1)), _THREADS)
            shares = op("min", op("max", op("floordiv", threads, keys), 1), axis.count)
            shares = writer.let(op("max", shares, 1), "shares")
            parts = {
                target: writer.allocate(buffer.type, (*counts, *shapes[target], shares), "parts")
                for target, buffer in own.items()
            }
            with writer.each((*counts, shares)) as (*axes, share):
                values = self.key_values(tuple(axes))
                for target, buffer in own.items():
                    writer.zeros(buffer, shapes[target])
                loop = ir.For(axis.var, share, axis.count, shares, term)
                writer.emit(*walk.fresh((loop,), values))
                for target, buffer in own.items():
                    with writer.each(shapes[target]) as index:
                        place = (*axes, *index, share)
                        writer.emit(ir.Store(parts[target], place, load(buffer, index)))
            for target, site in targets.items():
                total = sum_of(own[target].type, "total")
                with writer.each((*counts, *shapes[target])) as index:
                    values, others = (
                        self.key_values(index[: len(counts)]),
                        iter(index[len(counts) :]),
                    )
                    k = ir.Var(I64, "share")
                    fold = ir.Fold(total.var, load(parts[target], (*index, k)))
                    writer.emit(ir.Nest((ir.Axis(k, shares),), (fold,), (total,)))
                    subscripts = tuple(
                        op("add", line.offset.expr(), op("mul", values[line.var], line.sign))
                        if line and line.var in self.keys
                        else next(others)
                        for line in site.lines
                    )
                    self.add(site, subscripts, total.var)
        return self.finished(code)
