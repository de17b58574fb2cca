"""Extends the life of arrays that are used after the block that makes them, in a parallel loop.

A nest has no allocator, so an array's storage ends with its block. If a name from further out may
come to hold the array, this pass moves the allocation out to that name's block. In

    for i in parallel(n):
        ...
        for s in range(t):
            u, old = u + old, u

each turn makes a new array while `u` and `old` may still hold those of earlier turns. So one
allocation is not enough when a sequential loop lies between. The array gets a pool of versions: one
for each name that may hold an earlier array, and one more, which here makes three. Each name has a
variable with the number of the version that it holds, and each turn takes a version that none
holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import ir
from ..errors import CompileError, Diagnostic
from ..ir import build, scoping, walk
from ..types import I64

# The way from a kernel's body down to a statement, with one entry for each enclosing block: the
# name of the field that holds the block, a position in the block, and the statement there.
_Route = tuple[tuple[str, int, ir.Stmt], ...]
_NO_VERSION = build.index(-1)
_MOST_UNROLLED = 4  # with more versions than this, a loop searches for a free one


def extend(kernel: ir.Kernel, *, everywhere: bool = False) -> ir.Kernel:
    """Makes every array last as long as its views. The kernel must have been through `tidy`.

    With `everywhere`, it treats the arrays outside nests in the same way.
    """
    body = kernel.body
    if not everywhere and not any(walk.holds(nest, ir.View) for nest in walk.find(body, ir.Nest)):
        return kernel
    index = _Index(body)
    for alloc in list(walk.find(body, ir.Alloc)):
        if (extended := _extended(body, alloc.buffer, index, everywhere)) is not body:
            body, index = extended, _Index(extended)
    if body is kernel.body:
        return kernel
    return replace(kernel, body=scoping.tidy(body, kernel.results))


def _routes(block: ir.Block, field: str = "", above: _Route = ()) -> Iterator[_Route]:
    for position, stmt in enumerate(block):
        yield (route := (*above, (field, position, stmt)))
        for name, inner in scoping.blocks_of(stmt).items():
            yield from _routes(inner, name, route)


def _shared_level(a: _Route, b: _Route) -> int:
    """The level of the innermost block that holds both statements."""
    level, last = 0, min(len(a), len(b)) - 1
    while level < last and a[level][1] == b[level][1] and a[level + 1][0] == b[level + 1][0]:
        level += 1
    return level


def _in_scope(declaration: _Route, at: _Route) -> bool:
    level = len(declaration) - 1
    return _shared_level(declaration, at) == level and declaration[level][1] < at[level][1]


class _Index:
    """Where each array is allocated or declared, and which views are taken directly of it."""

    def __init__(self, body: ir.Block) -> None:
        self.routes: dict[object, _Route] = {}
        self._views: defaultdict[ir.Buffer, list[ir.Buffer]] = defaultdict(list)
        for route in _routes(body):
            if isinstance(stmt := route[-1][2], ir.Alloc | ir.Declare):
                self.routes[stmt.buffer if isinstance(stmt, ir.Alloc) else stmt.name] = route
            elif isinstance(stmt, ir.View):
                self._views[stmt.source].append(stmt.buffer)

    def holders(self, buffer: ir.Buffer) -> list[ir.Buffer]:
        """The names that may come to hold the buffer's storage."""
        return list(walk.reachable([buffer], self._views.__getitem__))[1:]


def _extended(body: ir.Block, buffer: ir.Buffer, index: _Index, everywhere: bool) -> ir.Block:
    """`body`, with the allocation of `buffer` moved out as far as the names that may hold it."""
    if not (holders := index.holders(buffer)):
        return body
    routes = index.routes
    *around, alloc = (stmt for _, _, stmt in routes[buffer])
    assert isinstance(alloc, ir.Alloc)
    level = min(_shared_level(routes[buffer], routes[holder]) for holder in holders)
    left = around[level:]
    in_nest = any(isinstance(stmt, ir.Nest) for stmt in around[:level])
    if not left or not (in_nest or everywhere):
        return body
    if not set(walk.bound(left[0])).isdisjoint(walk.names(alloc.shape)):
        assert alloc.span is not None
        where = "in a parallel loop" if in_nest else "in a kernel that is differentiated"
        message = (
            f"{where}, `{buffer.name}` is kept after the block that makes it, "
            "so its size must be known before that block"
        )
        raise CompileError([Diagnostic(alloc.span, message, "compute the size earlier")])

    # The check that a size is not negative does not move with the allocation, so clamp the size.
    shape = tuple(build.op("max", extent, 0) for extent in alloc.shape)
    versions: dict[object, ir.Var] = {
        b: ir.Var(I64, f"{b.name}_version") for b in (buffer, *holders)
    }
    taking: ir.Block = ()
    storage = replace(alloc, shape=shape)
    if any(isinstance(stmt, ir.For | ir.Loop) for stmt in left):
        held = [versions[name] for name in holders if _in_scope(routes[name], routes[buffer])]
        pool = ir.Buffer(f"{buffer.name}_versions", buffer.type, buffer.rank + 1)
        storage = replace(alloc, buffer=pool, shape=(build.index(len(held) + 1), *shape))
        taking = _take_version(alloc, pool, versions[buffer], held)

    def change(node: Any) -> Any:
        if isinstance(node, ir.Alloc) and node.buffer is buffer:
            return taking
        if taking and isinstance(node, ir.Declare) and node.name in versions:
            version = versions[node.name]
            return node, ir.Declare(version), ir.Assign(version, _NO_VERSION, span=node.span)
        if taking and isinstance(node, ir.View) and node.buffer in versions:
            source = versions.get(node.source, _NO_VERSION)
            return node, ir.Assign(versions[node.buffer], source, span=node.span)
        if not isinstance(node, ir.Stmt):
            return node
        changed = walk.map_children(node, change)
        return (storage, changed) if node is left[0] else changed

    return walk.map_children(body, change)


def _take_version(
    alloc: ir.Alloc, pool: ir.Buffer, version: ir.Var, held: list[ir.Var]
) -> ir.Block:
    """Points the array at a version not in `held`. If all the others are held, number 0 is free."""
    span, zero, rank = alloc.span, build.index(0), alloc.buffer.rank
    choice: list[ir.Stmt] = [ir.Declare(version), ir.Assign(version, zero, span=span)]

    def take_if_free(k: ir.Expr) -> ir.Stmt:
        free = build.balanced("and", [build.op("ne", other, k) for other in held], build.TRUE)
        return ir.If(free, (ir.Assign(version, k, span=span),), span=span)

    if len(held) <= _MOST_UNROLLED:
        choice += (take_if_free(build.index(k + 1)) for k in range(len(held)))
    else:
        k, one, stop = ir.Var(I64, "version"), build.index(1), build.index(len(held) + 1)
        choice.append(ir.For(k, one, stop, one, (take_if_free(k),), span=span))
    steps = build.unit_steps(rank + 1)[1:]  # every axis of the pool but the first
    view = ir.View(
        alloc.buffer, pool, alloc.shape, (version, *[zero] * rank), steps, True, span=span
    )
    return (*choice, ir.Declare(alloc.buffer), view)
