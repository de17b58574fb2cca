"""Visiting and rewriting IR without naming every kind of node.

Every pass is built on this file, so it is written for speed. `find` and `holds` are several times
as fast as a loop over `walk` that tests each node.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any, cast, overload

from .. import ir

type Walkable = ir.Node | tuple[Any, ...] | None

_LEAVES = (ir.Var, ir.Const, ir.Buffer)
_NAMES = (ir.Var, ir.Buffer)
_BINDERS = (ir.Let, ir.For, ir.Axis, ir.Atomic, ir.Update, ir.Reduction, ir.Declare, ir.Alloc)
_NOT_NODES = {"type", "span", "label", "failure", "function", "reducer"}
_PLAIN = ("str", "int", "bool")  # annotations


@cache
def _child_fields(kind: Any) -> tuple[str, ...]:
    """The names of the fields of a node class that can hold other nodes."""
    if issubclass(kind, _LEAVES):
        return ()
    fields = dataclasses.fields(kind)
    return tuple(f.name for f in fields if f.name not in _NOT_NODES and f.type not in _PLAIN)


class _Parts(dict[type, Any]):
    """Maps each class to a function that gives an instance's children, last first.

    The entry is None for a class that is neither a node nor a sequence, and an empty tuple for a
    node that has no children.
    """

    def __missing__(self, kind: type) -> Any:
        if not issubclass(kind, ir.Node):
            self[kind] = reversed if issubclass(kind, tuple | list) else None
        elif len(fields := _child_fields(cast(Any, kind))[::-1]) == 1:
            self[kind] = lambda node: (getattr(node, fields[0]),)
        else:
            self[kind] = fields and attrgetter(*fields)
        return self[kind]


_PARTS = _Parts()


def _flatten(stack: list[Any]) -> list[ir.Node]:
    found: list[ir.Node] = []
    while stack:
        item = stack.pop()
        parts = _PARTS[type(item)]
        if parts is reversed:
            stack += reversed(item)
        elif parts is not None:
            found.append(item)
            if parts and isinstance(item, ir.Stmt):
                found += _under(item)
            elif parts:
                stack += parts(item)
    return found


def _under(stmt: ir.Stmt) -> list[ir.Node]:
    """Every node under a statement. The list is cached on it, since every pass searches it."""
    under: list[ir.Node] | None = getattr(stmt, "_under", None)
    if under is None:
        parts = _PARTS[type(stmt)]
        under = _flatten([*parts(stmt)]) if parts else []
        object.__setattr__(stmt, "_under", under)
    return under


def walk(tree: object) -> Iterator[ir.Node]:
    """Every node under `tree`, parents first. It does not enter the functions that are called."""
    return iter(_flatten([tree]))


@cache
def _is_subclass(kinds: Any) -> Callable[[type], bool]:
    """A test for subclasses of `kinds`. It remembers its answers, so it beats `isinstance`."""

    class Answers(dict[type, bool]):
        def __missing__(self, kind: type) -> bool:
            return self.setdefault(kind, issubclass(kind, kinds))

    return Answers().__getitem__


def _only(nodes: list[ir.Node], kinds: Any) -> Iterator[Any]:
    return compress(nodes, map(_is_subclass(kinds), map(type, nodes)))


def children(node: ir.Node | tuple[Any, ...]) -> list[ir.Node]:
    found: list[ir.Node] = []

    def note(child: ir.Node) -> ir.Node:
        found.append(child)
        return child

    map_children(node, note)
    return found


@overload
def find[N: ir.Node](tree: object, kind: type[N]) -> Iterator[N]: ...
@overload
def find(tree: object, kind: tuple[type[ir.Node], ...]) -> Iterator[Any]: ...
def find(tree: object, kind: Any) -> Iterator[Any]:
    return _only(_flatten([tree]), kind)


def holds(tree: object, *kinds: type) -> bool:
    return any(map(_is_subclass(kinds), map(type, _flatten([tree]))))


def size(tree: object) -> int:
    return len(_flatten([tree]))


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, ir.Node):
        return change(value)
    if not value or not isinstance(value, tuple):
        return value
    items: list[Any] = []
    same = True
    for item in value:
        new = change(item) if isinstance(item, ir.Node) else _each(item, change)
        if new is item:
            items.append(new)
        elif isinstance(item, ir.Stmt) and isinstance(new, (tuple, list)):
            items += new
            same = same and len(new) == 1 and new[0] is item
        else:
            items.append(new)
            same = False
    return value if same else tuple(items)


@cache
def _fields(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def map_children[Tree: Walkable](tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """`tree` with `change` applied to each child. A statement may become a sequence of them."""
    if not isinstance(tree, ir.Node):
        return cast("Tree", _each(tree, change))
    kind: Any = type(tree)
    copy: Tree = tree
    for name in _child_fields(kind):
        old = getattr(tree, name)
        new = change(old) if isinstance(old, ir.Node) else old and _each(old, change)
        if new is not old:
            if copy is tree:  # three times as fast as `dataclasses.replace`
                copy = object.__new__(kind)
                for field in _fields(kind):
                    setattr(copy, field, getattr(tree, field))
            setattr(copy, name, new)
    return copy


def rewrite[Tree: Walkable](tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """Applies `change` to every node, children first."""

    def visit(node: ir.Node) -> Any:
        return change(map_children(node, visit) if _PARTS[type(node)] else node)  # noqa: F821

    try:
        return cast("Tree", _each(tree, visit))
    finally:
        del visit  # it refers to itself, and such cycles would keep the garbage collector busy


def substitute[Tree: Walkable](tree: Tree, values: Mapping[Any, Any]) -> Tree:
    """Replaces variables and buffers."""
    if not values:
        return tree
    keys = values.keys()

    def visit(node: ir.Node) -> Any:
        if isinstance(node, _NAMES):
            return values.get(node, node)
        if isinstance(node, ir.Stmt) and keys.isdisjoint(_only(_under(node), _NAMES)):
            return node
        return map_children(node, visit)  # noqa: F821

    try:
        return cast("Tree", _each(tree, visit))
    finally:
        del visit  # as in `rewrite`


def bound(tree: object) -> Iterator[ir.Var | ir.Buffer]:
    """The variables and buffers that statements under `tree` bring into scope."""
    for node in _only(_flatten([tree]), _BINDERS):
        if isinstance(node, ir.Declare):
            yield node.name
        else:
            yield node.buffer if isinstance(node, ir.Alloc) else node.var


def names(tree: object) -> dict[ir.Var | ir.Buffer, None]:
    """The variables and buffers that `tree` mentions, in order of first mention."""
    return dict.fromkeys(_only(_flatten([tree]), _NAMES))


def free(tree: object) -> list[ir.Var | ir.Buffer]:
    """The variables and buffers that `tree` takes from outside, in order of first mention."""
    inside = set(bound(tree))
    return [name for name in names(tree) if name not in inside]


def fresh[Tree: Walkable](tree: Tree, values: Mapping[Any, Any] | None = None) -> Tree:
    """A copy that binds new variables, so that one block can hold both it and the original.

    `values` has further names to replace, as for `substitute`.
    """
    renamed = {name: dataclasses.replace(name) for name in bound(tree)}
    return substitute(tree, {**renamed, **(values or {})})


def with_functions(tree: object) -> list[object]:
    """`tree`, and the body of every function that it reaches."""
    return [tree, *(function.body for function in functions(tree))]


def reachable[T](starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """`starts`, and all that can be reached from them through `following`, breadth first."""
    found: dict[T, None] = {}
    queue = list(starts)
    for item in queue:
        if item not in found:
            found[item] = None
            queue += following(item)
    return found


def functions(tree: object) -> list[ir.Function]:
    """Every function that `tree` reaches, callees before their callers."""
    return list(_add_functions(tree, {}))


def _add_functions(tree: object, found: dict[ir.Function, None]) -> dict[ir.Function, None]:
    for node in _only(_flatten([tree]), (ir.Call, ir.Reduction)):
        called = node.function if isinstance(node, ir.Call) else node.reducer.op
        if isinstance(called, ir.Function) and called not in found:
            _add_functions(called.body, found)[called] = None
    return found
