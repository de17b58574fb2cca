"""Visiting and rewriting IR without naming every kind of node."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from operator import attrgetter, is_
from typing import Any, TypeVar, cast

from . import ir

Tree = TypeVar("Tree", bound="ir.Node | tuple[Any, ...] | None")
N = TypeVar("N", bound=ir.Node)

_LEAVES = (ir.Var, ir.Const, ir.Buffer)
_NOT_NODES = {"type", "span", "label", "failure", "function", "reducer", "op", "exact"}


@cache
def _slots(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, _LEAVES):
        return ()
    return tuple(f.name for f in dataclasses.fields(kind) if f.name not in _NOT_NODES)


class _Parts(dict[type, Any]):
    """For each class: None if it holds no node, else a function to its parts, last first."""

    def __missing__(self, kind: type) -> Any:
        if issubclass(kind, ir.Node):
            slots = _slots(cast(Any, kind))[::-1]
            if len(slots) > 1:
                self[kind] = attrgetter(*slots)
            else:
                self[kind] = lambda node: [getattr(node, name) for name in slots] if slots else ()
        else:
            self[kind] = reversed if issubclass(kind, tuple | list) else None
        return self[kind]


_PARTS = _Parts()


def walk(tree: object) -> Iterator[ir.Node]:
    """Every node under `tree`, parents first. It does not enter the functions that are called."""
    stack: list[Any] = [tree]
    while stack:
        item = stack.pop()
        if parts := _PARTS[type(item)]:
            if parts is not reversed:
                yield item
            stack += parts(item)


def children(node: ir.Node) -> list[ir.Node]:
    found: list[ir.Node] = []

    def note(child: ir.Node) -> ir.Node:
        found.append(child)
        return child

    map_children(node, note)
    return found


def find(tree: object, kind: type[N] | tuple[type[N], ...]) -> Iterator[N]:
    return (node for node in walk(tree) if isinstance(node, kind))


def holds(tree: object, *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in walk(tree))


def size(tree: object) -> int:
    return sum(1 for _ in walk(tree))


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, ir.Node):
        return change(value)
    if not isinstance(value, tuple):
        return value
    items: list[Any] = []
    for item in value:
        new = _each(item, change)
        if isinstance(item, ir.Stmt) and isinstance(new, tuple | list):
            items += new
        else:
            items.append(new)
    same = len(items) == len(value) and all(map(is_, items, value))
    return value if same else tuple(items)


def map_children(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """`tree` with `change` applied to each child. A statement may become a sequence of them."""
    if not isinstance(tree, ir.Node):
        return cast(Tree, _each(tree, change))
    changed = {}
    for name in _slots(cast(Any, type(tree))):
        old = getattr(tree, name)
        new = _each(old, change)
        if new is not old:
            changed[name] = new
    return cast(Tree, dataclasses.replace(cast(Any, tree), **changed)) if changed else tree


def rewrite(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """Applies `change` to every node, children first."""

    def visit(node: ir.Node) -> Any:
        return change(map_children(node, visit))

    return cast(Tree, _each(tree, visit))


def substitute(tree: Tree, values: Mapping[Any, Any]) -> Tree:
    """Replaces variables and buffers."""
    if not values:
        return tree
    return rewrite(tree, lambda n: values.get(n, n) if isinstance(n, ir.Var | ir.Buffer) else n)


def bound(tree: object) -> Iterator[ir.Var | ir.Buffer]:
    """The variables and buffers that statements under `tree` bring into scope."""
    for node in walk(tree):
        if isinstance(node, ir.Let | ir.For | ir.Axis | ir.Atomic | ir.Reduction):
            yield node.var
        elif isinstance(node, ir.Declare):
            yield node.name
        elif isinstance(node, ir.Alloc):
            yield node.buffer


def names(tree: object) -> dict[ir.Var | ir.Buffer, None]:
    """The variables and buffers that `tree` mentions, in order of first mention."""
    return {n: None for n in walk(tree) if isinstance(n, ir.Var | ir.Buffer)}


def free(tree: object) -> list[ir.Var | ir.Buffer]:
    """The variables and buffers that `tree` takes from outside, in order of first mention."""
    inside = set(bound(tree))
    return [name for name in names(tree) if name not in inside]


def fresh(tree: Tree, values: Mapping[Any, Any] | None = None) -> Tree:
    """A copy that binds new variables, so that it can stand beside the original."""
    renamed = {name: dataclasses.replace(name) for name in bound(tree)}
    return substitute(tree, {**renamed, **(values or {})})


def functions(tree: object) -> list[ir.Function]:
    """Every function that `tree` reaches, each after those it calls."""
    found: dict[ir.Function, None] = {}

    def enter(tree: object) -> None:
        for node in walk(tree):
            called: object = None
            if isinstance(node, ir.Call):
                called = node.function
            elif isinstance(node, ir.Reduction):
                called = node.reducer.op
            if isinstance(called, ir.Function) and called not in found:
                enter(called.body)
                found[called] = None

    enter(tree)
    return list(found)
