"""Joins nests, so that data makes one trip through memory.

Three rules, applied to each block until none does:

- inline: a temporary that is cheap to compute, or is read once, is computed where it is read;
- merge: nests over the same axes become one, if each iteration needs only its counterpart's work;
- contract: a temporary of which each iteration touches one element becomes a variable.

A read never moves past a write to the same storage, and no rule changes the shape of a reduction,
so fusing never changes a bit.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..dsl import build, ir, walk
from ..dsl.effects import accesses
from ..dsl.span import Span
from ..dsl.subscripts import Numbering
from .effects import Effects, Pairs, escapes, inner_nests, is_relied_on
from .inline import Producer
from .simplify import map_blocks, simplify

Notes = list[tuple[Span | None, str]]

_LOOK_BACK = 6  # nests; it keeps the time linear in the length of a kernel
_MOST_BUFFERS = 48  # in a merged nest, so that their addresses fit any device's arguments


def fuse(body: ir.Block, overlapping: Pairs, notes: Notes) -> ir.Block:
    if not walk.holds(body, ir.Nest):
        return body
    while True:
        fuser = _Fuser(body, overlapping, notes)
        body = fuser.block(body)
        if not fuser.changed:
            notes += fuser.boundaries
            return body
        body = simplify(body)


def _line(stmt: ir.Stmt) -> str:
    return f"line {stmt.span.line}" if stmt.span else "an earlier line"


class _Fuser:
    def __init__(self, body: ir.Block, overlapping: Pairs, notes: Notes) -> None:
        self.numbering = Numbering(body)
        self.overlapping = overlapping
        self.notes = notes
        self.boundaries: Notes = []
        self.changed = False
        self._effects: dict[int, tuple[ir.Stmt, Effects]] = {}

    def effects(self, stmt: ir.Stmt) -> Effects:
        if id(stmt) not in self._effects:
            self._effects[id(stmt)] = stmt, Effects.of(stmt)
        return self._effects[id(stmt)][1]

    def block(self, block: ir.Block) -> ir.Block:
        stmts = [map_blocks(stmt, self.block) for stmt in block]
        if not any(isinstance(stmt, ir.Nest) for stmt in stmts):
            return tuple(stmts)
        for alloc in [stmt for stmt in stmts if isinstance(stmt, ir.Alloc)]:
            self._inline(alloc, stmts)
        merged: list[ir.Stmt] = []
        for stmt in stmts:
            if not (isinstance(stmt, ir.Nest) and self._merge(merged, stmt)):
                merged.append(stmt)
        for alloc in [stmt for stmt in merged if isinstance(stmt, ir.Alloc)]:
            self._contract(alloc, merged)
        return tuple(merged)

    def _users(self, alloc: ir.Alloc, stmts: list[ir.Stmt]) -> list[int]:
        """Where the buffer is used, if only ever by loads and stores."""
        users = [
            k
            for k, stmt in enumerate(stmts)
            if stmt is not alloc and alloc.buffer in self.effects(stmt).uses
        ]
        count = Counter(
            isinstance(node, ir.Buffer)
            for node in walk.walk([stmts[k] for k in users])
            if node is alloc.buffer
            or (isinstance(node, ir.Load | ir.Store) and node.buffer is alloc.buffer)
        )
        return users if count[True] == count[False] else []

    def _inline(self, alloc: ir.Alloc, stmts: list[ir.Stmt]) -> None:
        users = self._users(alloc, stmts)
        if len(users) < 2:
            return
        first, *readers = users
        producer = Producer.match(stmts[first], alloc, self.numbering)
        if producer is None or not producer.worth_inlining([stmts[k] for k in readers]):
            return
        inputs = self.effects(stmts[first])
        inputs = Effects(uses=inputs.uses - inputs.sets, reads=inputs.reads)
        for stmt in stmts[first + 1 : readers[-1] + 1]:
            later = self.effects(stmt)
            if alloc.buffer in later.writes or later.tied(inputs):
                return
            if later.clashes(inputs, self.overlapping):
                return
        for k in reversed(readers):
            stmts[k : k + 1] = inlined = producer.inline((stmts[k],))
            self.numbering.learn(inlined)
        self.notes.append(
            (stmts[first].span, f"`{alloc.buffer.name}` is computed where it is read")
        )
        stmts[:] = [stmt for k, stmt in enumerate(stmts) if k != first and stmt is not alloc]
        self.changed = True

    def _merge(self, earlier: list[ir.Stmt], nest: ir.Nest) -> bool:
        """Merges `nest` into one of the last nests before it, if it can."""
        nests = [k for k, stmt in enumerate(earlier) if isinstance(stmt, ir.Nest)][-_LOOK_BACK:]
        nearest = None
        for k in reversed(nests):
            first = earlier[k]
            assert isinstance(first, ir.Nest)
            outcome = self._join(first, earlier[k + 1 :], nest)
            if not isinstance(outcome, str):
                earlier[k:] = outcome
                self.notes.append((nest.span, f"fused with {_line(first)}"))
                self.changed = True
                return True
            nearest = nearest or f"not fused with {_line(first)}: {outcome}"
        if nearest:
            self.boundaries.append((nest.span, nearest))
        return False

    def _join(self, first: ir.Nest, between: list[ir.Stmt], second: ir.Nest) -> list[ir.Stmt] | str:
        """The statements with the two nests as one, or why that cannot be."""
        counts = [[self.numbering.poly(a.count) for a in nest.axes] for nest in (first, second)]
        if counts[0] != counts[1] or first.serial != second.serial:
            return "their shapes differ"
        if inner_nests(second.body) or (inner_nests(first.body) and second.reductions):
            return "they are spread over the device in different ways"
        mine, theirs = self.effects(first), self.effects(second)
        if mine.tied(theirs):
            return (
                "both print" if mine.prints and theirs.prints else "it needs a reduction's result"
            )
        if len(mine.reads | mine.writes | theirs.reads | theirs.writes) > _MOST_BUFFERS:
            return "together they use too many arrays"

        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        for stmt in between:
            if escapes(stmt):
                return f"control may leave between them, at {_line(stmt)}"
            if all(self._commute(stmt, other) for other in (first, *after)):
                before.append(stmt)
            elif self._commute(stmt, second) and not is_relied_on(stmt):
                after.append(stmt)
            elif any(r.var in self.effects(stmt).uses for r in first.reductions):
                return "it needs a reduction's result"
            else:
                return f"{_line(stmt)} must run between them"

        renaming = {b.var: a.var for a, b in zip(first.axes, second.axes, strict=True)}
        joined = replace(
            first,
            body=first.body + walk.fresh(second.body, renaming),
            reductions=first.reductions + second.reductions,
            explicit=first.explicit or second.explicit,
            threads=first.threads or second.threads,
        )
        self.numbering.learn(joined.body[len(first.body) :])
        inside = set(walk.bound(joined))
        for a, b in sorted(mine.clashes(theirs, self.overlapping), key=lambda p: p[0].name):
            if a is not b:
                return f"`{a.name}` and `{b.name}` may be the same array"
            touches = [access for access in accesses(joined) if access.buffer is a]
            if not self.numbering.owned(joined.axes, touches, inside):
                return f"an iteration needs elements of `{a.name}` that others use"
        return [*before, joined, *after]

    def _commute(self, stmt: ir.Stmt, other: ir.Stmt) -> bool:
        """Whether `stmt` may move up past `other`, or `other` past it."""
        mine, theirs = self.effects(stmt), self.effects(other)
        return not mine.tied(theirs) and not mine.clashes(theirs, self.overlapping)

    def _contract(self, alloc: ir.Alloc, stmts: list[ir.Stmt]) -> None:
        users = self._users(alloc, stmts)
        nest = stmts[users[0]] if len(users) == 1 else None
        if not isinstance(nest, ir.Nest) or inner_nests(nest.body):
            return
        touches = [access for access in accesses(nest) if access.buffer is alloc.buffer]
        subscripts = {tuple(map(self.numbering.poly, touch.index)) for touch in touches}
        in_body = set(walk.bound(nest.body))
        if len(subscripts) != 1 or any(
            self.numbering.varies(p, in_body) for p in next(iter(subscripts))
        ):
            return
        if not self.numbering.owned(nest.axes, touches, set(walk.bound(nest))):
            return
        if any(alloc.buffer in Effects.of(inner).writes for inner in walk.find(nest.body, ir.Nest)):
            return
        var = ir.Var(alloc.buffer.type, alloc.buffer.name)

        def change(node: ir.Node) -> ir.Node | ir.Block:
            if isinstance(node, ir.Load) and node.buffer is alloc.buffer:
                plain = not node.path and node.guard is None
                return var if plain else ir.Member(node.type, var, node.path, node.guard)
            if isinstance(node, ir.Store) and node.buffer is alloc.buffer:
                store = ir.Assign(var, node.value, node.path, span=node.span)
                return store if node.guard is None else ir.If(node.guard, (store,))
            return node

        start: ir.Block = (ir.Declare(var), ir.Assign(var, build.filled(var.type, 0)))
        stmts[users[0]] = replace(nest, body=start + walk.rewrite(nest.body, change))
        self.numbering.learn(stmts[users[0]])
        stmts[:] = [stmt for stmt in stmts if stmt is not alloc]
        self.notes.append((nest.span, f"`{alloc.buffer.name}` is never stored"))
        self.changed = True
