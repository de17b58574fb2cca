"""Removes the statements whose effects nothing needs, and finds what the rest reads.

The reverse sweep is written as if it had to repeat everything. This pass cuts that down, and what
the remainder takes from outside is all that has to be kept for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .. import ir
from ..ir import build, effects, scoping, walk
from ..types import BOOL
from .nodes import Add, Bind, Name, Pull


def prune(block: ir.Block, wanted: Iterable[Name], *, replay: bool) -> tuple[ir.Block, set[Name]]:
    """The code that decides the final values of `wanted`, and the names that it reads first.

    A `replay` repeats code that has run before, so it need not print, assert or test subscripts.
    """
    pruner = _Pruner(block, replay)
    live = set(wanted)
    kept = pruner.block(block, live)
    return _without_idle_names(kept, set(wanted)), live


def _without_idle_names(block: ir.Block, wanted: set[Name]) -> ir.Block:
    used = wanted.union(_set_names(block))

    def keep(block: ir.Block) -> ir.Block:
        out = []
        for stmt in block:
            if isinstance(stmt, ir.Declare) and stmt.name not in used:
                continue
            inner = {key: keep(part) for key, part in scoping.blocks_of(stmt).items()}
            out.append(scoping.with_blocks(stmt, inner))
        return tuple(out)

    return keep(block)


def _set_names(block: ir.Block) -> list[Name]:
    """The declared names that some statement sets."""
    return [
        s.var if isinstance(s, ir.Assign) else s.buffer for s in walk.find(block, (ir.Assign, Bind))
    ]


class _Pruner:
    def __init__(self, block: ir.Block, replay: bool) -> None:
        self.replay = replay
        self.roots: defaultdict[Name, set[Name]] = defaultdict(set)
        for view in walk.find(block, ir.View):
            self.roots[view.buffer].add(view.source)
        self.shapes = {alloc.buffer: alloc.shape for alloc in walk.find(block, ir.Alloc)}
        self.jumps: dict[ir.Stmt, set[Name]] = {}  # what is live where each jump leads
        self.mentioned: set[Name] = set()  # the arrays that kept statements use

    def read(self, tree: object, live: set[Name]) -> None:
        for node in walk.find(tree, (ir.Var, ir.Load)):
            if isinstance(node, ir.Var):
                live.add(node)
            else:
                self.mentioned.add(node.buffer)
                live.add(node.buffer)
                live.update(self.roots.get(node.buffer, ()))

    def is_live(self, buffer: ir.Buffer, live: set[Name]) -> bool:
        return buffer in live or not live.isdisjoint(self.roots.get(buffer, ()))

    def block(self, block: ir.Block, live: set[Name]) -> ir.Block:
        """Changes `live` from the names read after `block` to those read from its start on."""
        out: list[ir.Stmt] = []
        for stmt in reversed(block):
            if kept := self.statement(stmt, live, bool(out)):
                out.append(kept)
        return tuple(reversed(out))

    def statement(self, stmt: ir.Stmt, live: set[Name], followed: bool) -> ir.Stmt | None:
        match stmt:
            case ir.Let():
                if stmt.var not in live and not self.is_heard(stmt.value):
                    return None
                live.discard(stmt.var)
                self.read(stmt.value, live)
            case ir.Declare():
                live.discard(stmt.name)
                return stmt if followed else None
            case ir.Assign() | Add() | ir.Fold():
                if stmt.var not in live:
                    return self.tested(stmt, live)
                if isinstance(stmt, ir.Assign) and not stmt.path:
                    live.discard(stmt.var)
                self.read((stmt.value, stmt.path, stmt.guard), live)
            case ir.Store() | ir.Scatter():
                if not self.is_live(stmt.buffer, live):
                    return self.tested(stmt, live)
                self.mentioned.add(stmt.buffer)
                self.read(stmt, live)
            case ir.Atomic() | ir.Update():
                if stmt.var not in live and not self.is_live(stmt.buffer, live):
                    return None
                self.read((stmt, ir.Load(stmt.var.type, stmt.buffer, ())), live)
                live.difference_update(walk.bound(stmt))
            case ir.Alloc() | Bind():
                if stmt.buffer not in self.mentioned and stmt.buffer not in live:
                    return None
                live.discard(stmt.buffer)
                self.mentioned.update(self.roots.get(stmt.buffer, ()))
                self.read(stmt, live)
            case ir.Check():
                relied_on = followed and stmt.failure.kind != "assert"
                if self.replay and not relied_on:
                    return None
                self.read(stmt, live)
            case ir.Print():
                if self.replay:
                    return None
                self.read(stmt, live)
            case ir.Break() | ir.Continue():
                live.clear()
                live |= self.jumps[stmt]
            case ir.If():
                other = set(live)
                then, otherwise = self.block(stmt.then, live), self.block(stmt.otherwise, other)
                live |= other
                if not (then or otherwise):
                    return None
                self.read(stmt.condition, live)
                return scoping.with_blocks(stmt, {"then": then, "otherwise": otherwise})
            case ir.Nest():
                return self.nest(stmt, live)
            case ir.Scope():
                self.jumps[ir.Break(stmt.label)] = set(live)
                body = self.block(stmt.body, live)
                return scoping.with_blocks(stmt, {"body": body}) if body else None
            case ir.For() | ir.Loop():
                return self.loop(stmt, live)
        return stmt

    def tested(self, write: Any, live: set[Name]) -> ir.Stmt | None:
        """What is left of a write that nothing reads: the test of its subscripts."""
        if self.replay or write.guard is None or isinstance(write, Pull):
            return None
        self.read(write.guard, live)
        return ir.Let(ir.Var(BOOL, "inside"), write.guard, span=write.span)

    def is_heard(self, value: object) -> bool:
        """Whether a value that nothing reads must be computed, for what it reports."""
        return not self.replay and build.can_fail(value)

    def has_effect(self, stmt: ir.Stmt, live: set[Name]) -> bool:
        if any(s.var in live for s in walk.find(stmt, (ir.Assign, Add, ir.Fold))):
            return True
        if any(self.is_live(s.buffer, live) for s in walk.find(stmt, effects.WRITES)):
            return True
        return self.is_heard(stmt) or effects.jumps_out(stmt)

    def loop(self, loop: ir.For | ir.Loop, live: set[Name]) -> ir.Stmt | None:
        if not self.has_effect(loop, live):
            return None
        label = loop.label or ir.Label()
        self.jumps[ir.Break(label)] = set(live)
        changed = {s.var for s in walk.find(loop, (ir.Assign, Add))} | effects.written(loop)
        changed.update(root for name in list(changed) for root in self.roots.get(name, ()))
        while True:
            start = set(live)
            self.jumps[ir.Continue(label)] = set(live)
            body = self.block(loop.body, start)
            again = not changed.isdisjoint(start - live)
            live |= start
            if not again:
                break
        if isinstance(loop, ir.For):
            live.discard(loop.var)
            self.read((loop.start, loop.stop, loop.step), live)
        return scoping.with_blocks(loop, {"body": body})

    def nest(self, nest: ir.Nest, live: set[Name]) -> ir.Stmt | None:
        atomics = walk.holds(nest, ir.Atomic, ir.Update)
        while True:  # only through an atomic can one iteration read what another wrote
            start = set(live)
            body = self.block(nest.body, start)
            again = atomics and not effects.written(nest).isdisjoint(start - live)
            live |= start
            if not again:
                break
        totals = tuple(reduction for reduction in nest.reductions if reduction.var in live)
        if not (body or totals):
            return None
        live.difference_update([axis.var for axis in nest.axes], [total.var for total in totals])
        self.read([axis.count for axis in nest.axes], live)
        live.difference_update(self.overwritten(nest))
        if len(totals) < len(nest.reductions):
            return replace(nest, body=body, reductions=totals)
        return scoping.with_blocks(nest, {"body": body})

    def overwritten(self, nest: ir.Nest) -> list[ir.Buffer]:
        """The arrays whose every element the nest stores, and whose old elements it never reads."""
        counts, index = tuple(a.count for a in nest.axes), tuple(a.var for a in nest.axes)
        found = [
            store.buffer
            for store in effects.unconditional(nest.body)
            if isinstance(store, ir.Store) and store.index == index and not store.path
            if self.shapes.get(store.buffer) == counts
        ]
        read = (
            {a.buffer for a in effects.accesses(nest) if not isinstance(a, ir.Store)}
            if found
            else ()
        )
        return [buffer for buffer in found if buffer not in read]
