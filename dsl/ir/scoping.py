"""Tidies IR that has just been made: its early exits, its unused values and its declarations."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache
from operator import is_

from .. import ir
from ..span import Span
from . import build, walk

_MOST_NESTED_EXITS = 8

Name = ir.Var | ir.Buffer


@cache
def _block_fields(kind: type) -> tuple[str, ...]:
    if issubclass(kind, ir.If):
        return "then", "otherwise"
    if issubclass(kind, ir.Composite):
        return "setup", "body"
    return ("body",) if issubclass(kind, ir.For | ir.Loop | ir.Scope | ir.Nest) else ()


def blocks_of(stmt: ir.Stmt) -> dict[str, ir.Block]:
    """The blocks directly inside a statement, by the names of their fields."""
    kind: type = type(stmt)
    names = _block_fields(kind)
    return {name: getattr(stmt, name) for name in names} if names else {}


def with_blocks(stmt: ir.Stmt, blocks: dict[str, ir.Block]) -> ir.Stmt:
    """An unchanged statement is returned itself, with what `walk` has already found in it."""
    for name, block in blocks.items():
        old = getattr(stmt, name)
        if len(old) != len(block) or not all(map(is_, old, block)):
            return replace(stmt, **blocks)  # type: ignore[arg-type]
    return stmt


def header(stmt: ir.Stmt) -> ir.Stmt:
    """The statement with its inner blocks emptied."""
    return with_blocks(stmt, dict.fromkeys(blocks_of(stmt), ()))


def _leaves(block: ir.Block, label: ir.Label) -> bool:
    """Whether every path through the block ends in `Break(label)`."""
    last = block[-1] if block else None
    if isinstance(last, ir.If):
        return _leaves(last.then, label) and _leaves(last.otherwise, label)
    return last == ir.Break(label)


def _without_exits(block: ir.Block, label: ir.Label, depth: int) -> ir.Block:
    """Removes `Break(label)` where it can, by moving the code after it under an `else`.

    The end of `block` must be where the label leads.
    """
    for k, stmt in enumerate(block):
        if isinstance(stmt, ir.Break) and stmt.label is label:
            return block[:k]
        if not isinstance(stmt, ir.If) or depth >= _MOST_NESTED_EXITS:
            continue
        sides, rest = [stmt.then, stmt.otherwise], block[k + 1 :]
        staying = [n for n, side in enumerate(sides) if not _leaves(side, label)]
        if rest and len(staying) == 2:
            continue
        for n in staying:
            sides[n] += rest
        then, otherwise = (_without_exits(side, label, depth + 1) for side in sides)
        if not then:
            return (*block[:k], ir.If(build.op("not", stmt.condition), otherwise, span=stmt.span))
        return (*block[:k], replace(stmt, then=then, otherwise=otherwise))
    return block


def leave_early(label: ir.Label, body: ir.Block, span: Span | None) -> ir.Block:
    """Wraps `body` so that `Break(label)` leaves it. It prefers plain `If`s to a `Scope`."""

    def exits(block: ir.Block) -> bool:
        return any(
            (isinstance(stmt, ir.Break) and stmt.label is label)
            or any(map(exits, blocks_of(stmt).values()))
            for stmt in block
        )

    if exits(body):
        body = _without_exits(body, label, 0)
    return (ir.Scope(label, body, span=span),) if exits(body) else body


def _written(stmt: ir.Stmt) -> Name | None:
    if isinstance(stmt, ir.Let | ir.Assign):
        return stmt.var
    return stmt.buffer if isinstance(stmt, ir.View) else None


def _needed(body: ir.Block, results: tuple[ir.Node, ...]) -> set[Name]:
    """The names that results or effects depend on."""
    sources: dict[Name, list[ir.Stmt]] = {}
    work = list(walk.names(results))
    stack = list(body)
    while stack:
        stmt = stack.pop()
        if (name := _written(stmt)) is not None:
            sources.setdefault(name, []).append(stmt)
        elif not isinstance(stmt, ir.Declare):
            work += walk.names(header(stmt))
            stack += [inner for block in blocks_of(stmt).values() for inner in block]
    needed = walk.reachable(work, lambda name: walk.names(sources.get(name, ())))
    # An unused value must stay if computing it can fail.
    failing = (name for name in sources if name not in needed and build.can_fail(sources[name]))
    more = walk.reachable(failing, lambda n: () if n in needed else walk.names(sources.get(n, ())))
    return {*needed, *more}


def _pruned(block: ir.Block, needed: set[Name], writes: Counter[Name]) -> ir.Block:
    """The block without unused values or declarations. It counts assignments in `writes`."""
    kept = []
    for stmt in block:
        name = _written(stmt)
        if isinstance(stmt, ir.Declare) or (name is not None and name not in needed):
            continue
        if name is not None and not isinstance(stmt, ir.Let):
            writes[name] += 1
        blocks = {key: _pruned(inner, needed, writes) for key, inner in blocks_of(stmt).items()}
        kept.append(with_blocks(stmt, blocks))
    return tuple(kept)


def _declared(
    block: ir.Block, names: list[Name], writes: Counter[Name], pinned: frozenset[Name] = frozenset()
) -> ir.Block:
    """Declares each name in the innermost block that holds all its uses, just before the first.

    That is safe inside a loop too, because every path assigns a name before it reads it. `pinned`
    names are read after `block`, so they are declared in `block` itself.
    """
    if not names:
        return block
    users: dict[Name, list[int]] = {name: [] for name in names}
    for k, stmt in enumerate(block):
        for name in walk.names(stmt):
            if name in users:
                users[name].append(k)
    starting: dict[int, list[Name]] = {}
    for name, positions in users.items():
        starting.setdefault(positions[0], []).append(name)

    result: list[ir.Stmt] = []
    for k, stmt in enumerate(block):
        blocks = blocks_of(stmt) if k in starting else {}
        mentions = {key: walk.names(inner) for key, inner in blocks.items()}
        own = walk.names(header(stmt)) if blocks else {}
        moved: dict[str, list[Name]] = {key: [] for key in blocks}
        for name in starting.get(k, ()):
            inside = [key for key in blocks if name in mentions[key]]
            if len(users[name]) == len(inside) == 1 and name not in own and name not in pinned:
                moved[inside[0]].append(name)
            elif isinstance(stmt, ir.Assign) and stmt.var is name and writes[name] == 1:
                stmt = ir.Let(stmt.var, stmt.value, span=stmt.span)
            else:
                result.append(ir.Declare(name, span=stmt.span))
        blocks = {key: _declared(blocks[key], moved[key], writes) for key in blocks}
        result.append(with_blocks(stmt, blocks))
    return tuple(result)


def tidy(body: ir.Block, results: tuple[ir.Node, ...] = ()) -> ir.Block:
    """Drops unused values, moves declarations inwards, and makes a `Let` of a single assignment."""
    writes: Counter[Name] = Counter()
    body = _pruned(body, _needed(body, results), writes)
    return _declared(body, list(writes), writes, frozenset(walk.names(results)))
