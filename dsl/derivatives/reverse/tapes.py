"""Carries values from a block's forward sweep to its reverse sweep, when other code runs between.

    for t in range(n):              for t in range(n):
        a = s * x[t]                    tape[t] = s
        s = sin(a)                      ...
                                    for t in reversed(range(n)):
                                        s = tape[t]; a = s * x[t]
                                        ...

Whatever can be computed again from arrays that nothing overwrites is computed again. The rest goes
on a *tape*, which has an entry for each turn or iteration. An array that the block makes is not
copied there: it is given its place on the tape from the start.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from ... import ir
from ...ir import build, effects, scoping, walk
from ...types import Fixed, Type
from ..nodes import Name
from ..writer import ZERO, Index, Writer, boxed, zero
from .bounds import Bounds


@dataclass
class Tape:
    """Storage with `rank` axes that pick an entry.

    Those axes come first, unless `across` puts them last. That suits entries of single threads,
    whose neighbours then use neighbouring elements.

    A scalar is kept in a variable if there are no such axes, or if it is in `on_host`. Then it is a
    fixed array of `length` entries, which the host can read without waiting for the device.
    """

    rank: int
    length: int = 0
    on_host: Collection[ir.Var] = ()
    across: bool = False
    arrays: dict[ir.Buffer, Index] = field(default_factory=dict)  # with the shape of an entry
    variables: list[ir.Var] = field(default_factory=list)

    def at(self, entry: Index, within: Index) -> Index:
        return (*within, *entry) if self.across else (*entry, *within)

    def array(self, name: str, type: Type, shape: Index) -> ir.Buffer:
        buffer = ir.Buffer(f"{name.removesuffix('_tape')}_tape", type, self.rank + len(shape))
        self.arrays[buffer] = shape
        return buffer

    def scalar(self, var: ir.Var) -> Name:
        if self.rank and var not in self.on_host:
            return self.array(var.name, boxed(var.type)[0], ())
        type = Fixed(var.type, self.length) if self.rank else var.type
        self.variables.append(ir.Var(type, f"{var.name}_tape"))
        return self.variables[-1]

    @property
    def entry_bytes(self) -> ir.Expr:
        sizes = [
            reduce(lambda a, b: build.op("mul", a, b), shape, _item_bytes(buffer))
            for buffer, shape in self.arrays.items()
        ]
        return build.balanced("add", sizes, ZERO)

    def allocate(self, writer: Writer, entries: Index) -> None:
        for buffer, shape in self.arrays.items():
            writer.emit(ir.Alloc(buffer, self.at(entries, shape)))
        for var in self.variables:
            writer.emit(ir.Declare(var), ir.Assign(var, zero(var.type)))


def _item_bytes(buffer: ir.Buffer) -> ir.Expr:
    return build.index(buffer.type.dtype.itemsize)


def put(place: Name, index: Index, var: ir.Var) -> ir.Stmt:
    if isinstance(place, ir.Var):
        return ir.Assign(place, var, index)
    return ir.Store(place, index, var, boxed(var.type)[1])


def get(place: Name, index: Index, type: Type) -> ir.Expr:
    if isinstance(place, ir.Var):
        return ir.Member(type, place, index) if index else place
    return ir.Load(type, place, index, boxed(type)[1])


def binds(stmt: ir.Stmt) -> Iterator[Name]:
    """The names that stay in scope after a statement."""
    match stmt:
        case ir.Nest():
            yield from (reduction.var for reduction in stmt.reductions)
        case ir.Let() | ir.Atomic() | ir.Update():
            yield stmt.var
        case ir.Declare() | ir.Alloc():
            yield from walk.bound(stmt)


def keep(
    forward: ir.Block,
    backward: ir.Block,
    tape: Tape,
    index: Index,
    changing: set[Name],
    bounds: Bounds,
    checks: bool,
) -> tuple[ir.Block, ir.Block] | None:
    """Both sweeps, changed so that they share only `tape`, or None if an array has no bound.

    `changing` has the variables and arrays that may change between the sweeps. With `checks`, the
    reverse sweep repeats the checks that its subscripts rely on, since an iteration that failed one
    leaves its entry unwritten.
    """
    inside = {name: stmt for stmt in forward for name in binds(stmt)}
    changing = changing.union(
        name for name, stmt in inside.items() if not isinstance(stmt, ir.Let | ir.Nest)
    )
    operands: dict[Name, list[Name]] = {}  # of the variables whose `Let` can be repeated
    pure: set[Name] = set()  # those that need nothing from the tape
    for name, stmt in inside.items():
        if isinstance(stmt, ir.Let) and changing.isdisjoint(names := walk.names(stmt.value)):
            if not walk.holds(walk.with_functions(stmt.value), ir.Print):
                operands[name] = [other for other in names if other in inside]
                if pure.issuperset(operands[name]):
                    pure.add(name)
    relied_on = [
        stmt
        for stmt in forward
        if checks and backward and isinstance(stmt, ir.Check) and stmt.failure.kind != "assert"
    ]
    wanted = [name for name in walk.free((relied_on, backward)) if name in inside]

    def cut(repeated: Collection[Name]) -> tuple[list[Name], Collection[Name]]:
        found = walk.reachable(wanted, lambda name: operands[name] if name in repeated else ())
        return [name for name in found if name not in repeated], found

    taped, needed = min(cut(pure), cut(operands), key=lambda choice: len(choice[0]))
    places: dict[Name, Name] = {}
    for name in taped:
        if isinstance(name, ir.Var):
            places[name] = tape.scalar(name)
            continue
        alloc = inside[name]
        shape = tuple(map(bounds.size, alloc.shape)) if isinstance(alloc, ir.Alloc) else (None,)
        if None in shape:
            return None
        places[name] = tape.array(name.name, name.type, tuple(filter(None, shape)))

    assigned = {stmt.var for stmt in walk.find(backward, ir.Assign)}
    start: list[ir.Stmt] = []
    end: list[ir.Stmt] = []
    for stmt in forward:
        start += [stmt] if any(stmt is check for check in relied_on) else []
        for name in binds(stmt):
            if name in needed and name not in places:
                start.append(stmt)
            elif name in places and isinstance(name, ir.Var):
                end.append(replace(put(places[name], index, name), span=stmt.span))
                value = get(places[name], index, name.type)
                again = ir.Declare(name), ir.Assign(name, value, span=stmt.span)
                start += again if name in assigned else [ir.Let(name, value, span=stmt.span)]

    def move(node: Any) -> Any:
        if isinstance(node, ir.Alloc) and node.buffer in places:
            return ()
        if isinstance(node, effects.Access) and node.buffer in places:
            return replace(node, buffer=places[node.buffer], index=tape.at(index, node.index))  # type: ignore[arg-type]
        if isinstance(node, ir.View) and node.source in places:
            steps = tuple(tape.at((ZERO,) * len(index), step) for step in node.steps)
            origin = tape.at(index, node.origin)
            return replace(node, source=places[node.source], origin=origin, steps=steps)  # type: ignore[arg-type]
        return node

    both = (*forward, *end), (*start, *backward)
    if any(isinstance(name, ir.Buffer) for name in taped):
        both = walk.rewrite(both, move)
    return both


def host_scalars(block: ir.Block, on_device: set[Name]) -> set[ir.Var]:
    """The variables of `block` that depend neither on an array's elements nor on `on_device`."""
    takers: defaultdict[Name | None, list[Name]] = defaultdict(list)  # None stands for any array

    def reads(tree: object) -> list[Name | None]:
        found: list[Name | None] = [*walk.find(tree, ir.Var)]
        return found + [None] * walk.holds(tree, ir.Load)

    def visit(block: ir.Block, control: list[Name | None]) -> None:
        for stmt in block:
            if isinstance(stmt, ir.Nest | ir.Atomic | ir.Update):
                takers[None] += binds(stmt)
                continue
            own = reads(scoping.header(stmt))
            if isinstance(stmt, ir.Let | ir.Assign | ir.For):
                for source in own + control * isinstance(stmt, ir.Assign):
                    takers[source].append(stmt.var)
            # The host steers whatever holds a nest, so it knows which way that goes.
            steers = walk.holds(stmt, ir.Nest, ir.Alloc) and not isinstance(stmt, ir.If)
            if (
                isinstance(stmt, ir.For | ir.Loop)
                and stmt.body
                and walk.holds(stmt.body[-1], ir.Break)
            ):
                own += reads(scoping.header(stmt.body[-1]))
            for inner in scoping.blocks_of(stmt).values():
                visit(inner, control if steers else control + own)

    visit(block, [])
    device = walk.reachable([None, *on_device], takers.__getitem__)
    return {name for name in walk.bound(block) if isinstance(name, ir.Var) and name not in device}
