"""Rewrites statements on structs, complex numbers and fixed arrays as statements on their scalars.

`a[k] = a[k] + z` on complex numbers becomes one store for `.real` and one for `.imag`. Then
`atomics` can see which old scalars each new scalar depends on.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from .. import ir
from ..ir import build, walk
from ..types import Type, members, scalar_count

_MOST_LEAVES = 256
_LARGEST = 4096  # nodes in an expression with its helpers written out


def _is_split(type: Type) -> bool:
    return bool(members(type)) and scalar_count(type) <= _MOST_LEAVES


def _member(value: ir.Expr, key: str | ir.Expr) -> ir.Expr:
    """Like `build.member`, but it may drop items that can fail, as each has its own `Let`."""
    known = key if isinstance(key, str) else build.value_of(key)
    keys = [name for name, _ in members(value.type)]
    if isinstance(value, ir.Make) and known in keys:
        return value.items[keys.index(known)]
    return build.member(value, key)


def _apart(value: ir.Expr) -> ir.Expr:
    if not _is_split(value.type):
        return value
    return ir.Make(value.type, tuple(_apart(_member(value, key)) for key in build.keys(value.type)))


def _scalars(value: ir.Expr, path: ir.Path) -> Iterator[tuple[ir.Path, ir.Expr]]:
    if not members(value.type):
        yield path, value
    for key in build.keys(value.type):
        yield from _scalars(_member(value, key), (*path, key))


class Splitter:
    """Splits statements in turn. `parts` maps each variable that it split to its replacement."""

    def __init__(self) -> None:
        self.parts: dict[ir.Var, ir.Expr] = {}

    def _change(self, node: Any) -> Any:
        match node:
            case ir.Var():
                return self.parts.get(node, node)
            case ir.Load():
                return _apart(node)
            case ir.Member(guard=None):
                return reduce(_member, node.path, node.value)
            case ir.Call(function=ir.Function(body=(ir.Return(value=result),))):
                if any(_is_split(value.type) for value in (node, *node.args)):
                    given = dict(zip(node.function.params, node.args, strict=True))
                    value = walk.rewrite(walk.substitute(result, given), self._change)
                    small = walk.size(value) <= _LARGEST and _depth(value) <= ir.DEEPEST // 2
                    return value if small else node
        return node

    def _named(self, value: ir.Expr, stmt: ir.Stmt, out: list[ir.Stmt]) -> ir.Expr:
        if isinstance(value, ir.Make):
            return ir.Make(value.type, tuple(self._named(item, stmt, out) for item in value.items))
        if isinstance(value, ir.Const):
            return value
        out.append(ir.Let(var := ir.Var(value.type, "part"), value, span=stmt.span))
        return var

    def statement(self, stmt: ir.Stmt) -> list[ir.Stmt]:
        stmt = walk.rewrite(stmt, self._change)
        out: list[ir.Stmt] = []
        if isinstance(stmt, ir.Let) and isinstance(stmt.value, ir.Make):
            self.parts[stmt.var] = self._named(stmt.value, stmt, out)
        elif isinstance(stmt, ir.Store) and _is_split(stmt.value.type):
            scalars = _scalars(self._named(stmt.value, stmt, out), stmt.path)
            out += (replace(stmt, path=path, value=value) for path, value in scalars)
        else:
            out.append(stmt)
        return out


def _depth(node: ir.Node) -> int:
    return 1 + max(map(_depth, walk.children(node)), default=0)
