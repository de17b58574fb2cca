"""Finds the variables and arrays that need a derivative.

A name is *varied* if it depends on an input that is differentiated, *useful* if an output depends
on it, and *active* if it is both. Only floats carry dependence: it stops at a comparison, a
subscript or a conversion to an integer. The order of statements is ignored, which can only make
more names active.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from .. import ir
from ..ir import walk
from ..types import has_floats
from .nodes import Add, Name, Ruled

_FLAT = ("floor", "ceil", "trunc", "round")
_SETTERS = (ir.Let, ir.Assign, ir.Fold, Add)
_WRITERS = (ir.Store, ir.Scatter, ir.Atomic, ir.Update)


def sources(expr: ir.Expr) -> Iterator[Name]:
    """The names whose derivatives the derivative of `expr` depends on."""
    stack: list[ir.Expr] = [expr]
    while stack:
        match node := stack.pop():
            case Ruled(like=like):
                stack += [like] if like else []
            case ir.Const():
                pass
            case _ if not has_floats(node.type):
                pass
            case ir.Var():
                yield node
            case ir.Load():
                yield node.buffer
            case ir.Member():
                stack.append(node.value)
            case ir.Select():
                stack += node.then, node.otherwise
            case ir.Make():
                stack += node.items
            case ir.Op() | ir.Call() if getattr(node, "name", "") not in _FLAT:
                stack += node.args


def _flows(tree: object) -> Iterator[tuple[Name, Name]]:
    """Each pair of a name, and a name that takes a value from it."""
    for stmt in walk.find(tree, (*_SETTERS, *_WRITERS, ir.View)):
        if isinstance(stmt, ir.View):
            yield from ((stmt.source, stmt.buffer), (stmt.buffer, stmt.source))
            continue
        target = stmt.var if isinstance(stmt, _SETTERS) else stmt.buffer
        yield from ((source, target) for source in sources(stmt.value))
        if isinstance(stmt, ir.Atomic | ir.Update) and has_floats(stmt.var.type):
            yield stmt.buffer, stmt.var


def _reached(starts: Iterable[Name], pairs: Iterable[tuple[Name, Name]]) -> set[Name]:
    following: defaultdict[Name, list[Name]] = defaultdict(list)
    for first, second in pairs:
        following[first].append(second)
    return set(walk.reachable(starts, following.__getitem__))


def varied(tree: object, inputs: Iterable[Name]) -> set[Name]:
    return _reached(inputs, _flows(tree))


def active(tree: object, inputs: Iterable[Name], outputs: Iterable[Name]) -> set[Name]:
    pairs = list(_flows(tree))
    return _reached(inputs, pairs) & _reached(outputs, ((b, a) for a, b in pairs))
