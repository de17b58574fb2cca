"""Finds where an iteration reads a shared scalar and then writes it, and makes the two atomic.

    for i in parallel(n):
        k = key[i]
        a[k] = a[k] * 3 + x[i]

Two iterations may have the same `k`, and then one's result could be lost. So the last line becomes
an `Update` of `a[k]`. The pass works on the IR, so the spelling does not matter: an operator, a
helper, a view, or a variable that holds the subscript. For each loop that `ownership` left in
doubt:

1. `_Splitter` rewrites updates of structs and the like as updates of their scalars.
2. `_Converter` pairs each write with the first read of the same scalar, and has `retries` make the
   statements between them atomic.

Where iterations are proved apart, the load and the store stay plain. If the proof has a condition,
the code tests it and has both forms.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from .. import ir
from ..analysis.addresses import Addresses
from ..analysis.ownership import Sharing, doubtful_loops
from ..ir import build, effects, scoping, walk
from ..ir.effects import Access, Write
from ..ir.scoping import header
from ..span import Span
from ..types import has_floats, members
from . import leaves
from .retries import NotAtomicError, ReadModifyWrite, chain


def within_statements(
    kernel: ir.Kernel, loops: Sequence[Sharing], but: Collection[Span | None] = ()
) -> tuple[ir.Kernel, list[ir.Store]]:
    """Makes atomic each source statement in `loops` that reads and writes one scalar.

    Writes at the spans in `but` are left alone. The second result has the stores that had to stay
    plain, because their scalars depend on each other's old values.
    """
    split = _Splitter(kernel, loops, but, across=False).run()
    loops = loops if split is kernel else doubtful_loops(split.body)
    converter = _Converter(split, loops, but, across=False)
    return converter.run(), converter.coupled


def across_statements(
    kernel: ir.Kernel, loops: Sequence[Sharing], but: Collection[Span | None] = ()
) -> tuple[ir.Kernel, set[Span | None]]:
    """Makes a read and a later statement's write atomic, wherever that is possible.

    The second result has the spans of the writes that it converted.
    """
    converter = _Converter(kernel, [loop for loop in loops if not loop.library], but, across=True)
    return converter.run(), converter.converted


def row_updates(loops: Sequence[Sharing]) -> Iterator[Write]:
    """The whole-array writes to a row whose statement also reads other elements of that row."""
    for loop in loops:
        nests = (nest for nest in walk.find(loop.nest, ir.Nest) if not nest.explicit)
        axes = {axis.var for nest in nests for axis in nest.axes}
        pairs = [
            (load, write)
            for load, write in (loop.rewrites() if axes and not loop.library else ())
            if _encloses(write.span, load.span) and not axes.isdisjoint(walk.names(write.index))
        ]
        if not pairs:
            continue
        addresses = Addresses(loop.nest, loop.families)
        for load, write in pairs:
            keys = list(zip(addresses.of(load) or (), addresses.of(write) or (), strict=False))
            rows = (a == b and isinstance(a, int) for a, b in keys)
            same_row = any(
                is_same and axes.isdisjoint(walk.names(subscript))
                for is_same, subscript in zip(rows, write.index, strict=False)
            )
            if same_row and any(a != b for a, b in keys):
                yield write


def _encloses(statement: Span | None, part: Span | None) -> bool:
    if statement is None or part is None or statement.source is not part.source:
        return False
    starts = (statement.line, statement.column) <= (part.line, part.column)
    return starts and (part.end_line, part.end_column) <= (statement.end_line, statement.end_column)


@dataclass
class _Pass(ABC):
    """Calls `block` on each block of the `candidates` in which a scalar may be read and written."""

    kernel: ir.Kernel
    candidates: Sequence[Sharing]
    but: Collection[Span | None]  # the writes to leave as they are
    across: bool  # whether the read may be in an earlier statement of the source than the write

    def __post_init__(self) -> None:
        self.doubtful = {
            loop.nest.axes[0].var: loop
            for loop in self.candidates
            if any(self.across or _encloses(w.span, r.span) for r, w in loop.rewrites())
        }
        self.loops: list[Sharing] = []  # around the present block
        self.addresses: Addresses
        self.changed = False
        self._indexed: ir.Block = ()
        self._loads: dict[object, list[tuple[int, ir.Load]]] = {}  # of `_indexed`, by element

    def run(self) -> ir.Kernel:
        body = self._visit(self.kernel.body) if self.doubtful else ()
        return replace(self.kernel, body=body) if self.changed else self.kernel

    @abstractmethod
    def block(self, block: ir.Block) -> ir.Block:
        """Rewrites the block's own statements. It is called again for the blocks inside them."""

    def _visit(self, block: ir.Block) -> ir.Block:
        out = []
        for stmt in self.block(block) if self.loops else block:
            axes = stmt.axes if isinstance(stmt, ir.Nest) else ()
            loop = self.doubtful.get(axes[0].var) if axes else None
            if loop and not self.loops:
                self.addresses = Addresses(loop.nest, loop.families)
            self.loops += [loop] if loop else []
            blocks = {key: self._visit(inner) for key, inner in scoping.blocks_of(stmt).items()}
            out.append(scoping.with_blocks(stmt, blocks))
            del self.loops[len(self.loops) - bool(loop) :]
        return tuple(out)

    def overlap(self, a: Access, b: Access) -> bool:
        return self.addresses.covers(a, b) or self.addresses.covers(b, a)

    def apart(self, write: Write) -> ir.Expr:
        """The condition that no other iteration updates the same scalar."""
        conditions = []
        for loop in self.loops:
            near = loop.accesses.get(loop.array(write), [])
            near = [access for access in near if self.addresses.may_meet(access, write)]
            read = {self.addresses.of(a) for a in near if isinstance(a, ir.Load)}
            rivals: list[Access] = [a for a in near if isinstance(a, effects.INDIVISIBLE)]
            for store in near:
                keys = self.addresses.of(store) if isinstance(store, ir.Store) else None
                if keys is not None and any(keys[:k] in read for k in range(len(keys) + 1)):
                    rivals.append(store)
            conditions += [loop.apart([write, *rivals])] if near else []
        return build.FALSE if build.FALSE in conditions else build.all_of(conditions)

    def first_read(self, block: ir.Block, end: int, write: Write) -> int | None:
        """The position of the first statement up to `end` that reads what `write` writes."""
        if self._indexed is not block:
            self._indexed, self._loads = block, {}
            for k, stmt in enumerate(block):
                for load in walk.find(stmt, ir.Load):
                    self._loads.setdefault(self._element(load), []).append((k, load))
        for k, load in self._loads.get(self._element(write), ()):
            if k <= end and (self.across or _encloses(write.span, load.span)):
                if self.overlap(load, write):
                    return k
        return None

    def _element(self, access: Access) -> object:
        return access.buffer, (self.addresses.of(access) or ())[: access.buffer.rank]


class _Splitter(_Pass):
    """Splits into scalars the statements of an update that involves a struct or the like."""

    def block(self, block: ir.Block) -> ir.Block:
        chosen: set[int] = set()
        for end, write in enumerate(block):
            if isinstance(write, Write) and write.span not in self.but:
                start = self.first_read(block, end, write)
                if start is None:
                    continue
                stmts = block[start : end + 1]
                whole = any(members(expr.type) for expr in walk.find(stmts, ir.Expr))
                # A loop over a long fixed array does not show which old item gives which new one.
                loops = walk.find(list(walk.find(stmts, ir.For)), ir.Load)
                whole = whole and not any(self.overlap(load, write) for load in loops)
                if whole and self.apart(write) != build.TRUE:
                    chosen.update(range(start, end + 1))
        if not chosen:
            return block
        self.changed, splitter = True, leaves.Splitter()
        out: list[ir.Stmt] = []
        for k, stmt in enumerate(block):
            out += (
                splitter.statement(stmt) if k in chosen else [walk.substitute(stmt, splitter.parts)]
            )
        return tuple(out)


class _Converter(_Pass):
    """Replaces each read and write of one shared scalar with an `Update` or a `Scatter`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.converted: set[Span | None] = set()
        self.coupled: list[ir.Store] = []
        self.preset: set[ir.Var] = set()

    def run(self) -> ir.Kernel:
        def change(node: Any) -> Any:
            if isinstance(node, ir.Declare) and isinstance(node.name, ir.Var):
                if node.name in self.preset:
                    zero = build.filled(node.name.type, 0)
                    return node, ir.Assign(node.name, zero, span=node.span)
            return node

        kernel = super().run()
        return replace(kernel, body=walk.rewrite(kernel.body, change)) if self.preset else kernel

    def block(self, block: ir.Block) -> ir.Block:
        tried: dict[int, Write] = {}
        while True:
            for end, write in self._writes(block):
                if id(write) not in tried and write.span and write.span not in self.but:
                    tried[id(write)] = write
                    if (new := self._convert(block, end, write)) is not None:
                        block, self.changed = new, True
                        self.converted.add(write.span)
                        break
            else:
                return block

    def _writes(self, block: ir.Block) -> Iterator[tuple[int, Write]]:
        for k, stmt in enumerate(block):
            if self.across or isinstance(stmt, Write):
                yield from ((k, write) for write in walk.find(stmt, (ir.Store, ir.Scatter)))

    def _convert(self, block: ir.Block, end: int, write: Write) -> ir.Block | None:
        start = self.first_read(block, end, write)
        if start is None or (apart := self.apart(write)) == build.TRUE:
            return None
        update = ReadModifyWrite(write, self.addresses, self.preset)
        reads = header(block[end]) if start == end else block[start : end + 1]
        if not (any(map(update.is_own, walk.find(reads, ir.Load))) or members(write.value.type)):
            # The read is part of a larger load, or lies in an inner block, which is visited later.
            return None

        def is_sibling(stmt: ir.Stmt) -> bool:
            return isinstance(stmt, Write) and stmt.span == write.span

        later = list(takewhile(is_sibling, block[end + 1 :]))
        siblings = [*takewhile(is_sibling, block[end::-1]), *later]
        if members(write.value.type) or self._is_coupled(block, siblings):
            self.coupled += [write] if isinstance(write, ir.Store) else []
            return None
        end += len(list(takewhile(update.is_own, later)))  # a sum has a scatter for each term
        stmts, rest = block[start : end + 1], block[end + 1 :]
        live = set(walk.names(rest))
        with suppress(NotAtomicError):
            return (*block[:start], *update.indivisible(stmts, live, apart), *rest)
        sunk = update.sunk(stmts) if live.isdisjoint(walk.bound(stmts)) else None
        return None if sunk is None else (*block[:start], sunk, *rest)

    def _is_coupled(self, block: ir.Block, stmts: Sequence[ir.Stmt]) -> bool:
        """Whether a scalar that `stmts` write depends on another scalar that they write."""
        writes = [stmt for stmt in stmts if isinstance(stmt, Write)]
        for write in writes if len(writes) > 1 else ():
            sources, loads = set(walk.names(write.value)), list[ir.Load]()
            for stmt in reversed(block):
                if any(s.var in sources for s in walk.find(stmt, (ir.Let, ir.Assign))):
                    sources.update(walk.names(stmt))
                    loads += walk.find(stmt, ir.Load)
            for other in writes:
                if not self.addresses.may_meet(write, other):
                    if any(self.overlap(load, other) for load in loads):
                        return True
        return False


def _depends_on(tree: object, nest: ir.Nest) -> set[ir.Var | ir.Buffer]:
    """The names behind the values in `tree`, following the nest's own variables."""
    sources: dict[object, list[ir.Stmt]] = {}
    for stmt in walk.find(nest, (ir.Let, ir.Assign, ir.For, ir.Atomic, ir.Update, ir.Fold)):
        sources.setdefault(stmt.var, []).append(header(stmt))
    return set(walk.reachable(walk.names(tree), lambda name: walk.names(sources.get(name, ()))))


def order_dependent(kernel: ir.Kernel) -> Iterator[ir.Update]:
    """The updates whose final value may depend on the order in which iterations run."""
    families = effects.families(kernel.body)
    for nest in walk.find(kernel.body, ir.Nest):
        updates = list(walk.find(nest, ir.Update)) if nest.explicit and not nest.serial else []
        addresses = Addresses(nest, families) if updates else None
        for update in updates:
            assert addresses is not None
            rivals = walk.find(nest, effects.INDIVISIBLE)
            kinds = {_kind(rival, nest) for rival in rivals if addresses.may_meet(rival, update)}
            if len(kinds) > 1 or None in kinds:
                yield update


def _kind(write: ir.Scatter | ir.Atomic | ir.Update, nest: ir.Nest) -> object:
    """A key that is equal for writes which commute. It is None if a write's own order matters."""
    if not isinstance(write, ir.Update):
        return write.op
    names = {name for name, _ in chain(write) or ()}
    if names in ({"fmin"}, {"fmax"}) or (names == {"mul"} and not has_floats(write.var.type)):
        return names.pop()
    # If every iteration applies the same function, only their number counts.
    function = write.body, write.value
    inputs = [name for name in walk.free(function) if name is not write.var]
    steady = {let.var for let in walk.find(nest, ir.Let)}
    varying = set(walk.bound(nest)) - steady | effects.written(nest)
    return id(write) if varying.isdisjoint(_depends_on(inputs, nest)) else None
