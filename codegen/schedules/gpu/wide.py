"""Joins a thread's accesses to neighbouring elements into wide ones.

    x = p[4 * j]                    p_pack = load 16 bytes at p[4 * j]
    y = p[4 * j + 1]        ->      x = p_pack[0]
    m = p[4 * j + 3]                y = p_pack[1]
                                    m = p_pack[3]

`packs` makes wide accesses from neighbouring iterations. This pass finds them within one: in short
rows, in structs and in unrolled loops. It runs on an entry point's finished code, one straight
stretch at a time. A pack is a private array, which the C compiler keeps in registers.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.effects import Access, accesses
from ....dsl.ir.poly import ONE, Poly
from ....dsl.types import I32, I64, Struct
from ... import low
from ...common.footprint import Effects, escapes
from ...common.simplify import map_blocks
from ...low import Memory
from ...lowering.context import Context
from ...lowering.offsets import span
from ...middle.values import Lets, certain
from ...plan import Misalignment
from . import packs

_LARGEST_STRUCT = 128  # bytes
_COMPOUND = (ir.If, ir.For, ir.Loop, ir.Scope)


@dataclass(frozen=True)
class _Touch:
    """An access that is certain to run, at `line` plus `offset`, in the statement at `position`."""

    position: int
    access: ir.Load | ir.Store
    line: Poly
    offset: int


@dataclass
class _Edit:
    """What to put around one statement, and where each of its accesses goes, by the node's id."""

    before: list[ir.Stmt] = field(default_factory=list)
    places: dict[int, tuple[Memory, int]] = field(default_factory=dict)
    after: list[ir.Stmt] = field(default_factory=list)

    def apply(self, stmt: ir.Stmt) -> ir.Block:
        def redirect(node: Any) -> Any:
            new = walk.map_children(node, lambda n: n if isinstance(n, ir.Stmt) else redirect(n))
            if id(node) not in self.places:
                return new
            pack, place = self.places[id(node)]
            return replace(new, buffer=pack, index=(low.to(place, I32),), guard=None)

        return (*self.before, redirect(stmt) if self.places else stmt, *self.after)


def widen(context: Context, body: ir.Block) -> ir.Block:
    wanted = context.tuned and _candidates(body)
    return _Widener(context, body).block(body) if wanted else body


def _candidates(tree: object) -> set[ir.Buffer]:
    """The arrays in global memory that `tree` touches twice, or whose elements have parts."""
    places = {
        (access.buffer, access.index)
        for access in accesses(tree)
        if getattr(access.buffer, "origin", None)
    }
    counts = Counter(memory for memory, _ in places)
    return {memory for memory, count in counts.items() if count > 1 or _has_parts(memory)}


def _has_parts(memory: ir.Buffer) -> bool:
    dtype = memory.type.dtype
    return dtype.alignment < dtype.itemsize or isinstance(memory.type, Struct)


class _Widener:
    def __init__(self, context: Context, body: ir.Block) -> None:
        self.context, self.lets = context, Lets(body)
        self.written = {getattr(memory, "family", None) for memory in Effects.of(body).writes}

    def block(self, block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        stretch: list[ir.Stmt] = []
        for stmt in block:
            self.lets.see(stmt)
            stretch.append(stmt)
            if escapes(stmt) or walk.holds(stmt, low.Barrier) or stmt is block[-1]:
                out += self._stretch(stretch)
                stretch = []
        return tuple(map(self._enter, out))

    def _enter(self, stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, _COMPOUND) or not _candidates(stmt):
            return stmt
        with self.lets.inside(stmt):
            return map_blocks(stmt, self.block)

    def _stretch(self, stmts: list[ir.Stmt]) -> list[ir.Stmt]:
        wanted = _candidates([stmt for stmt in stmts if not isinstance(stmt, _COMPOUND)])
        if not wanted:
            return stmts
        lines: defaultdict[object, list[_Touch]] = defaultdict(list)
        for position, stmt in enumerate(stmts):
            for access in (*certain(stmt), stmt) if wanted & walk.names(stmt).keys() else ():
                if (
                    not isinstance(access, ir.Load | ir.Store)
                    or access.buffer not in wanted
                    or not self._may_join(access)
                ):
                    continue
                at = self.lets.poly(access.index[0])
                line = at - at.offset
                if self.lets.is_steady(at.atoms):
                    touch = _Touch(position, access, line, at.offset)
                    lines[access.buffer, access.guard, line].append(touch)
        edits: defaultdict[int, _Edit] = defaultdict(_Edit)
        for touches in lines.values():
            for start, width, members in self._packs(touches):
                self._join(stmts, members, start, width, edits)
        return [new for k, stmt in enumerate(stmts) for new in edits[k].apply(stmt)]

    def _may_join(self, access: ir.Load | ir.Store) -> bool:
        memory = access.buffer
        if not isinstance(memory, Memory) or memory.origin is None or memory.bytewise:
            return False
        if not all(isinstance(step, str | ir.Const) for step in access.path):
            return False
        if access.guard is None:
            return True
        named = isinstance(access.guard, ir.Var) and self.lets.is_steady(access.guard)
        return named and memory.family not in self.written

    def _packs(self, touches: list[_Touch]) -> Iterator[tuple[int, int, list[_Touch]]]:
        """Each pack's first offset, its number of elements, and the accesses that fall in it."""
        memory, line = touches[0].access.buffer, touches[0].line
        assert isinstance(memory, Memory)
        if _has_parts(memory):
            for offset in dict.fromkeys(touch.offset for touch in touches):
                members = [touch for touch in touches if touch.offset == offset]
                if self._is_wide_struct(memory, members):
                    yield offset, 1, members
            return
        width = packs.per_pack(self.context, memory)
        while width > 1 and len({touch.offset for touch in touches}) > 1:
            place = self._place(memory, line, width)
            chunks: defaultdict[int, list[_Touch]] = defaultdict(list)
            for touch in touches if place is not None else ():
                chunks[touch.offset - (touch.offset + (place or 0)) % width].append(touch)
            for start, members in chunks.items():
                if self._fills(memory, members, width):
                    yield start, width, members
                    touches = [t for t in touches if not start <= t.offset < start + width]
            width //= 2

    def _place(self, memory: Memory, line: Poly, width: int) -> int | None:
        is_host = self.context.facts.is_host
        for monomial, factor in line.terms.items():
            if monomial != ONE and factor % width and not any(is_host(a) for a, _ in monomial):
                return None
        return packs.residue(self.context, memory, line, width, packs.NOTHING)

    def _fills(self, memory: Memory, members: list[_Touch], width: int) -> bool:
        """Whether the accesses cover enough of a pack. A store must cover all of it."""
        used = {touch.offset for touch in members}
        stored = {touch.offset for touch in members if isinstance(touch.access, ir.Store)}
        if stored or len(used) == width:
            return len(stored or used) == width
        if 2 * len(used) <= width or memory.family in self.written:
            return False
        if memory.origin not in self.context.site.buffers:
            return False
        # The unused elements must exist, so the array must start and end on the edge of a pack.
        assert memory.origin is not None
        edges = (packs.start_of(self.context, memory).expr(), span(memory.origin))
        return self.context.facts.hope(*(build.op("eq", low.mod(e, width), 0) for e in edges))

    def _is_wide_struct(self, memory: Memory, members: list[_Touch]) -> bool:
        size = memory.type.dtype.itemsize
        alignment = math.gcd(size, self.context.choices.pack_bytes)
        if alignment <= memory.type.dtype.alignment or size > _LARGEST_STRUCT:
            return False
        touches = [touch.access for touch in members]
        if any(isinstance(touch, ir.Store) and touch.path for touch in touches):
            return False
        parts = {t.path: t.type.dtype.itemsize if isinstance(t, ir.Load) else size for t in touches}
        if 2 * sum(parts.values()) < size:
            return False
        if memory.origin not in self.context.site.buffers:
            return True
        assert memory.origin is not None
        skew = build.op("mod", Misalignment(I64, memory.origin), alignment)
        return self.context.facts.ask(build.op("eq", skew, 0))

    def _join(
        self,
        stmts: list[ir.Stmt],
        members: list[_Touch],
        start: int,
        width: int,
        edits: defaultdict[int, _Edit],
    ) -> None:
        """Has `members` use a private pack, unless an access between them might touch it too."""
        first, last = members[0], members[-1]
        memory, guard = first.access.buffer, first.access.guard
        assert isinstance(memory, Memory)
        index = first.access.index[0]
        if not self.lets.is_steady(index):
            return
        between = stmts[first.position : last.position + 1]
        if memory.family in self.written and not self._stands_alone(between, members, start, width):
            return
        pack, declare = low.array(f"{memory.name}_pack", memory.type, width)
        for k in range(first.position, last.position + 1):
            edits[k].places |= {id(t.access): (pack, t.offset - start) for t in members}
        at = low.add(index, start - first.offset)
        zero = low.to(0, I32)
        stored, loads = set[int](), False
        for touch in members:
            if isinstance(touch.access, ir.Store):
                stored.add(touch.offset)
            else:
                loads |= touch.offset not in stored
        fill: ir.Block = (low.Move(pack, zero, memory, at, width, span=first.access.span),)
        if guard is not None:
            zeros = (low.store(pack, k, build.filled(memory.type, 0)) for k in range(width))
            fill = (*zeros, *low.when(guard, fill))
        edits[first.position].before += (declare, *(fill if loads else ()))
        if stored:
            edits[last.position].after.append(
                low.Move(memory, at, pack, zero, width, span=last.access.span)
            )

    def _stands_alone(
        self, stmts: list[ir.Stmt], members: list[_Touch], start: int, width: int
    ) -> bool:
        """Whether every other access to the array in `stmts` is known to miss the pack."""
        memory, line = members[0].access.buffer, members[0].line
        assert isinstance(memory, Memory)
        own = {id(touch.access) for touch in members}

        def misses(access: Access) -> bool:
            gap = (self.lets.poly(access.index[0]) - line).constant
            return access.buffer is memory and gap is not None and not start <= gap < start + width

        def related(buffer: ir.Buffer) -> bool:
            return getattr(buffer, "family", None) is memory.family

        if any(related(m.buffer) or related(m.source) for m in walk.find(stmts, low.Move)):
            return False
        nested = (s for s in stmts if isinstance(s, _COMPOUND))
        if any(related(access.buffer) for stmt in nested for access in accesses(stmt)):
            return False
        return all(id(a) in own or misses(a) for a in accesses(stmts) if related(a.buffer))
