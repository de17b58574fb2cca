"""Keeps in registers what a loop would read or write again and again.

    for k in range(n):                      a_value = a[i]
        c[i] += a[i] * b[k]      ->         c_value = c[i]
                                            for k in range(n):
                                                c_value += a_value * b[k]
                                            c[i] = c_value

C compilers do some of this, but only when they can tell that arrays are distinct. Doing it here
also leaves a loop with no stores, which is the form that tiling needs. The same rule turns a
struct whose fields an iteration updates into one load and one store, which can then be wide.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import Access, accesses
from ...dsl.types import Fixed, Struct, Type, members
from .. import low
from ..common.footprint import Effects, escapes, inner_nests, is_slow
from ..low import Memory
from ..lowering.context import Context
from .values import certain_length, is_arithmetic, is_failure_test, map_certain, outside

_LARGEST_STRUCT = 128  # bytes


def keep_in_registers(context: Context, body: ir.Block) -> ir.Block:
    nests = inner_nests(body)
    if not nests or not context.tuned:
        return body
    keeper = _Keeper(context, body)
    nest = replace(nests[0], body=walk.rewrite(nests[0].body, keeper.around_loop))
    if len(nests) == 1:
        nest = replace(nest, body=keeper.within(nest.body))
    return tuple(nest if stmt is nests[0] else stmt for stmt in body)


def _family(access: Access) -> object:
    assert isinstance(access.buffer, Memory)
    return access.buffer.family


def _is_plain(access: Access) -> bool:
    memory = access.buffer
    assert isinstance(memory, Memory)
    fixed = all(isinstance(step, str | ir.Const) for step in access.path)
    whole = memory.origin is not None and not memory.bytewise
    return isinstance(access, ir.Load | ir.Store) and access.guard is None and fixed and whole


def _filled_bytes(type: Type) -> int:
    if isinstance(type, Fixed):
        return type.length * _filled_bytes(type.item)
    if isinstance(type, Struct):
        return sum(_filled_bytes(part) for _, part in members(type))
    return type.dtype.itemsize


class _Keeper:
    def __init__(self, context: Context, body: ir.Block) -> None:
        self.context = context
        self.written = {getattr(memory, "family", None) for memory in Effects.of(body).writes}

    def _runs(self, loop: ir.For | ir.Nest) -> bool:
        """Whether the loop is sure to have a turn. Only then are its subscripts surely safe."""
        if isinstance(loop, ir.Nest):
            return self.context.facts.ask_all([build.op("gt", a.count, 0) for a in loop.axes])
        step = build.value_of(loop.step)
        if step is None:
            return False
        return self.context.facts.ask(build.op("lt" if step > 0 else "gt", loop.start, loop.stop))

    def around_loop(self, node: Any) -> Any:
        if not isinstance(node, ir.For | ir.Nest):
            return node
        before, loop = self._hoist(node)
        after: list[ir.Stmt] = []
        if isinstance(loop, ir.For) and not inner_nests(loop.body) and not escapes(loop):
            for touches in self._single_elements(loop.body):
                index = outside(touches[0].index[0], (loop,), self.context.mutable)
                stores = loop.body[: certain_length(loop.body)]
                certain = any(touch is stmt for touch in touches for stmt in stores)
                if index and certain and not any(t.path for t in touches) and self._runs(loop):
                    load, (new,), store = self._promote((loop,), touches[0], index)
                    assert isinstance(new, ir.For)
                    before, loop, after = [*before, *load], new, [*after, store]
        return (*before, loop, *after)

    def _hoist(self, loop: ir.For | ir.Nest) -> tuple[list[ir.Stmt], ir.For | ir.Nest]:
        """Moves out the loads and the slow operations that give the same value in every turn."""
        inside = set(walk.bound(loop)) | self.context.mutable
        before: list[ir.Stmt] = []
        named: dict[ir.Expr, ir.Var] = {}

        def is_invariant(expr: ir.Expr) -> bool:
            return is_arithmetic(expr) and inside.isdisjoint(walk.find(expr, ir.Var))

        def take(node: Any) -> Any:
            if isinstance(node, ir.Load) and _is_plain(node) and _family(node) not in self.written:
                name, invariant = f"{node.buffer.name}_value", is_invariant(node.index[0])
            else:
                name, invariant = "common", is_slow(node) and is_invariant(node)
            if not invariant:
                return node
            if node not in named:
                named[node] = ir.Var(node.type, name)
                before.append(ir.Let(named[node], node, span=stmt.span))
            return named[node]

        rest: list[ir.Stmt] = []
        length = certain_length(loop.body)
        for stmt in loop.body[:length]:
            stmt = map_certain(stmt, take)
            if isinstance(stmt, ir.Let) and is_invariant(stmt.value):
                inside.discard(stmt.var)
                before.append(stmt)
            else:
                rest.append(stmt)
        if not named or not self._runs(loop):
            return [], loop
        return before, replace(loop, body=(*rest, *loop.body[length:]))

    def _single_elements(self, block: ir.Block) -> Iterator[list[Access]]:
        """For each array that `block` writes and of which it touches one element, the accesses."""
        families: dict[object, list[Access]] = {}
        for access in accesses(block):
            families.setdefault(_family(access), []).append(access)
        for touches in families.values():
            places = {(touch.buffer, self.context.poly(touch.index[0])) for touch in touches}
            if len(places) == 1 and all(map(_is_plain, touches)):
                if any(isinstance(touch, ir.Store) for touch in touches):
                    yield touches

    def within(self, body: ir.Block) -> ir.Block:
        """Makes one load and one store of an iteration's several accesses to its own element."""
        for touches in self._single_elements(body):
            memory = touches[0].buffer
            stores = [touch for touch in touches if isinstance(touch, ir.Store)]
            size = memory.type.dtype.itemsize
            if any(touch.path for touch in touches):
                parts = {t.path: (t if isinstance(t, ir.Load) else t.value).type for t in touches}
                used = sum(type.dtype.itemsize for type in parts.values())
                # What looks like padding may be another view's data, so it must not be written.
                whole = _filled_bytes(memory.type) == size and size <= _LARGEST_STRUCT
                pays = whole and size % 8 == 0 and 2 * used >= size
                pays = pays and self.context.target.schedule == "gpu"
            else:
                pays = len(stores) > 1
            users = [k for k, stmt in enumerate(body) if memory in walk.names(stmt)]
            stretch = body[users[0] : users[-1] + 1]
            # If every iteration stores to its element, then no two iterations share an element.
            if not pays or not any(store is stmt for store in stores for stmt in stretch):
                continue
            first = next(a for a in accesses(stretch) if a.buffer is memory)
            index = outside(first.index[0], stretch, self.context.mutable)
            if index and not any(escapes(s) or is_failure_test(s) for s in stretch):
                load, middle, store = self._promote(stretch, first, index)
                body = (*body[: users[0]], *load, *middle, store, *body[users[-1] + 1 :])
        return body

    def _promote(
        self, block: ir.Block, first: Access, index: ir.Expr
    ) -> tuple[ir.Block, ir.Block, ir.Stmt]:
        """The load before `block`, the block with a variable for the element, and the store."""
        memory = first.buffer
        var = ir.Var(memory.type, f"{memory.name}_value")
        self.context.mutable.add(var)

        def change(node: Any) -> Any:
            if isinstance(node, ir.Load) and node.buffer is memory:
                return ir.Member(node.type, var, node.path) if node.path else var
            if isinstance(node, ir.Store) and node.buffer is memory:
                return ir.Assign(var, node.value, node.path, span=node.span)
            return node

        new = walk.rewrite(block, change)
        start = new[0]
        replaced = isinstance(start, ir.Assign) and start.var is var and not start.path
        load = ir.Assign(var, low.load(memory, index), span=first.span)
        unread = replaced and var not in walk.names(getattr(start, "value", None))
        store = replace(low.store(memory, index, var), span=first.span)
        return (ir.Declare(var), *(() if unread else (load,))), new, store
