"""Joins nests, so that data makes one trip through memory.

Each whole-array statement starts as a nest of its own. Three rules are applied to each block, again
and again, until none applies:

- Inline: a temporary array that is cheap to compute, or is read once, is computed where it is read.
- Merge: two nests with the same counts become one, if iteration `i` of the second needs nothing
  from the first but the work of its iteration `i`.
- Contract: a temporary array becomes a variable, if one nest uses it and each iteration touches one
  element of its own.

For example, these four nests become one, and neither temporary is stored:

    a = 2 * x                       for i in elements(n):
    b = exp(a)                          a = 2 * x[i]
    y[:] = b + 1                        b = exp(a)
    z[:] = b * b * x + y                y[i] = b + 1
                                        z[i] = b * b * x[i] + y[i]

`a` is inlined. `b` is too slow to compute three times, so its nest is merged with the two that read
it, and then it is contracted.

A read never moves past a write to the same storage, and no rule changes the shape of a reduction.
So fusing never changes a bit of a result.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from ...dsl import ir
from ...dsl.analysis.subscripts import Numbering
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.span import Span
from ..common.footprint import Effects, escapes, has_long_loop, inner_nests, is_relied_on
from ..common.simplify import map_blocks, simplify
from .aliasing import overlaps
from .inline import Producer

Notes = list[tuple[Span | None, str]]

# A nest tries to merge with only this many nests before it, which keeps the time linear in the
# length of a kernel.
_LOOK_BACK = 6
# Each inlining or merge walks all the code that the nest has taken in so far, so a long chain would
# take quadratic time. A nest therefore takes in only this many in one round, and later rounds join
# the pieces.
_MOST_IN_A_ROUND = 16
_MOST_BUFFERS = 48  # in a merged nest, so that their addresses fit any device's arguments


def fuse(body: ir.Block, notes: Notes) -> ir.Block:
    """Applies the rules until none applies. It adds to `notes` what fused, and what did not."""
    if not walk.holds(body, ir.Nest):
        return body
    while True:
        fuser = _Fuser(body, notes)
        body = fuser.block(body)
        if not fuser.changed:
            notes += fuser.boundaries
            return body
        body = simplify(body)


def _line(stmt: ir.Stmt) -> str:
    return f"line {stmt.span.line}" if stmt.span else "an earlier line"


class _IndexedBlock:
    """A block whose statements keep their positions as they change, so that it can be indexed."""

    def __init__(self, stmts: Sequence[ir.Stmt], effects: Callable[[ir.Block], Effects]) -> None:
        self.parts: list[ir.Block] = [()] * len(stmts)
        self.absorbed = [0] * len(stmts)  # how many producers have been inlined into each part
        self._effects = effects
        self._mentions: defaultdict[object, set[int]] = defaultdict(set)
        for k, stmt in enumerate(stmts):
            self.put(k, (stmt,))

    def put(self, k: int, part: ir.Block) -> None:
        for name in self._effects(self.parts[k]).uses:
            self._mentions[name].discard(k)
        self.parts[k] = part
        for name in self._effects(part).uses:
            self._mentions[name].add(k)

    def each_temporary(
        self, remove: Callable[[ir.Alloc, list[int], _IndexedBlock], bool]
    ) -> ir.Block:
        """Offers each temporary to `remove`, and returns the block that is left.

        `remove` gets the buffer's `Alloc` and the positions of its users, and says whether it got
        rid of the buffer. A buffer is offered only if nothing but loads and stores uses it.
        """
        for k, part in enumerate(self.parts):
            if part and isinstance(alloc := part[-1], ir.Alloc):
                users = sorted(self._mentions[alloc.buffer] - {k})
                parts = [self.parts[user] for user in users]
                touches = [access for access in accesses(parts) if access.buffer is alloc.buffer]
                plain = sum(isinstance(touch, ir.Load | ir.Store) for touch in touches)
                mentions = sum(name is alloc.buffer for name in walk.find(parts, ir.Buffer))
                if plain == mentions and remove(alloc, users, self):
                    self.put(k, part[:-1])
        return tuple(stmt for part in self.parts for stmt in part)


class _Fuser:
    def __init__(self, body: ir.Block, notes: Notes) -> None:
        self.numbering = Numbering(body)
        self.overlapping = overlaps(body)
        self.notes = notes
        self.boundaries: Notes = []
        self.changed = False
        self._effects: dict[int, tuple[object, Effects]] = {}
        self._merges: Counter[int] = Counter()

    def effects(self, part: ir.Stmt | ir.Block) -> Effects:
        key = part[0] if isinstance(part, tuple) and len(part) == 1 else part
        if id(key) not in self._effects:
            self._effects[id(key)] = key, Effects.of(key)
        return self._effects[id(key)][1]

    def block(self, block: ir.Block) -> ir.Block:
        stmts = tuple(map_blocks(stmt, self.block) for stmt in block)
        if not any(isinstance(stmt, ir.Nest) for stmt in stmts):
            return stmts
        merged: list[ir.Stmt] = []
        for stmt in _IndexedBlock(stmts, self.effects).each_temporary(self._inline):
            if not (isinstance(stmt, ir.Nest) and self._merge(merged, stmt)):
                merged.append(stmt)
        return _IndexedBlock(merged, self.effects).each_temporary(self._contract)

    def _inline(self, alloc: ir.Alloc, users: list[int], block: _IndexedBlock) -> bool:
        """Inlines a temporary, if nothing changes its inputs before its last reader has run."""
        if len(users) < 2 or block.absorbed[users[0]] >= _MOST_IN_A_ROUND:
            return False
        first, *readers = users
        stmt, *others = block.parts[first]
        producer = None if others else Producer.match(stmt, alloc, self.numbering)
        if not producer or not producer.worth_inlining(
            [s for k in readers for s in block.parts[k]]
        ):
            return False
        inputs = self.effects(stmt)
        inputs = Effects(uses=inputs.uses - inputs.sets, reads=inputs.reads)
        for part in filter(None, block.parts[first + 1 : readers[-1] + 1]):
            later = self.effects(part)
            if alloc.buffer in later.writes or later.tied(inputs):
                return False
            if later.clashes(inputs, self.overlapping):
                return False
        for k in reversed(readers):
            block.put(k, producer.inline(block.parts[k]))
            block.absorbed[k] += block.absorbed[first] + 1
            self.numbering.learn(block.parts[k])
        block.put(first, ())
        self.notes.append((stmt.span, f"`{alloc.buffer.name}` is computed where it is read"))
        self.changed = True
        return True

    def _merge(self, earlier: list[ir.Stmt], nest: ir.Nest) -> bool:
        """Merges `nest` into one of the last few nests of `earlier`, in place, if it can."""
        nests = (k for k in reversed(range(len(earlier))) if isinstance(earlier[k], ir.Nest))
        nearest = None
        for k in islice(nests, _LOOK_BACK):
            first = earlier[k]
            assert isinstance(first, ir.Nest)
            if self._merges[id(first)] >= _MOST_IN_A_ROUND:
                break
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
        """The same statements with the two nests as one, or else the reason why they cannot join.

        Each statement between the nests must move to before the first or to after the second.
        """
        counts = [[self.numbering.poly(a.count) for a in nest.axes] for nest in (first, second)]
        if counts[0] != counts[1] or first.serial != second.serial:
            return "their shapes differ"
        if inner_nests(second.body) or (inner_nests(first.body) and second.reductions):
            return "they are spread over the device in different ways"
        # The schedules for a long sequential loop take only one, and joining two saves little.
        loops = ([s for s in nest.body if isinstance(s, ir.For)] for nest in (first, second))
        if not first.serial and all(map(has_long_loop, loops)):
            return "each has a long loop"
        if first.reductions and walk.holds(list(walk.find(second, ir.For)), ir.Scatter):
            return "its loop of scatters would be copied for each lane of the reduction"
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

        # The second body's variables are renamed, because `numbering` knows the old ones in terms
        # of the old axes. Buffers are not, because `overlapping` lists them by identity.
        renaming = {b.var: a.var for a, b in zip(first.axes, second.axes, strict=True)}
        renaming |= {v: replace(v) for v in walk.bound(second.body) if isinstance(v, ir.Var)}
        joined = replace(
            first,
            body=first.body + walk.substitute(second.body, renaming),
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
        self.effects(joined)  # the cache keeps `joined` alive, so its `id` is not reused
        self._merges[id(joined)] = self._merges[id(first)] + 1
        return [*before, joined, *after]

    def _commute(self, stmt: ir.Stmt, other: ir.Stmt) -> bool:
        """Whether the two statements have the same effect in either order."""
        mine, theirs = self.effects(stmt), self.effects(other)
        return not mine.tied(theirs) and not mine.clashes(theirs, self.overlapping)

    def _contract(self, alloc: ir.Alloc, users: list[int], block: _IndexedBlock) -> bool:
        """Makes a temporary a variable, if each iteration of one nest has one element of it."""
        nest = block.parts[users[0]][0] if len(users) == 1 else None
        if not isinstance(nest, ir.Nest):
            return False
        touches = [access for access in accesses(nest) if access.buffer is alloc.buffer]
        subscripts = {tuple(map(self.numbering.poly, touch.index)) for touch in touches}
        in_body = set(walk.bound(nest.body))
        if len(subscripts) != 1 or any(
            self.numbering.varies(p, in_body) for p in next(iter(subscripts))
        ):
            return False
        if not self.numbering.owned(nest.axes, touches, set(walk.bound(nest))):
            return False
        if any(alloc.buffer in Effects.of(inner).writes for inner in walk.find(nest.body, ir.Nest)):
            return False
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
        block.put(users[0], (replace(nest, body=start + walk.rewrite(nest.body, change)),))
        self.numbering.learn(block.parts[users[0]])
        self.notes.append((nest.span, f"`{alloc.buffer.name}` is never stored"))
        self.changed = True
        return True
