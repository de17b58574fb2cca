"""What the middle end asks of flat code: which parts always run, and which values are equal."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.poly import Poly
from ...dsl.types import is_integer
from .. import low
from ..common.footprint import escapes

_LARGEST_INLINED = 200  # nodes


class Lets:
    """The integers in scope as polynomials, for a pass that goes through code from the top.

    A schedule may bind one variable in several places, so each binding replaces the one before.
    """

    def __init__(self, body: ir.Block) -> None:
        self.mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}
        self._values: dict[ir.Var, ir.Expr] = {}  # those that no one has asked about yet
        self._known: dict[ir.Var, Poly] = {}

    def see(self, stmt: ir.Stmt) -> None:
        """Notes the variable that `stmt` itself binds."""
        if isinstance(stmt, ir.Let | ir.For | ir.Atomic):
            self._known.pop(stmt.var, None)
            self._values.pop(stmt.var, None)
        if isinstance(stmt, ir.Let) and is_integer(stmt.var.type):
            self._values[stmt.var] = stmt.value

    @contextmanager
    def inside(self, stmt: ir.Stmt) -> Iterator[None]:
        """For going into a statement after later ones have been seen."""
        outer = dict(self._values), dict(self._known)
        self.see(stmt)
        yield
        self._values, self._known = outer

    def poly(self, expr: ir.Expr) -> Poly:
        waiting = [var for var in walk.find(expr, ir.Var) if var in self._values]
        while waiting:
            if (value := self._values.get(waiting[-1])) is None:
                waiting.pop()
            elif inputs := [var for var in walk.find(value, ir.Var) if var in self._values]:
                waiting += inputs
            else:
                del self._values[var := waiting.pop()]
                poly = Poly.of(value, self._known, wrapping=False)
                if all(isinstance(atom, ir.Var | low.Builtin) for atom in poly.atoms):
                    if self.is_steady(poly.atoms):
                        self._known[var] = poly
        return Poly.of(expr, self._known, wrapping=False)

    def is_steady(self, tree: object) -> bool:
        """Whether `tree` has one value wherever it is in scope."""
        return is_arithmetic(tree) and self.mutable.isdisjoint(walk.find(tree, ir.Var))


def is_arithmetic(tree: object) -> bool:
    """Whether `tree` only computes: it reads no memory, calls nothing and cannot fail."""
    return not walk.holds(tree, ir.Load, ir.Call, ir.InBounds, low.Failed, low.Shuffle)


def is_failure_test(stmt: ir.Stmt) -> bool:
    """Whether this is the test by which a long loop ends once its thread has failed."""
    return isinstance(stmt, ir.If) and stmt.condition == low.FAILED


def test_of(node: object) -> ir.Expr | None:
    """The test, if `node` is a check."""
    if isinstance(node, ir.Select) and node.then == build.TRUE:
        return node.condition if type(node.otherwise) is low.Report else None
    return None


def conjuncts(test: ir.Expr) -> Iterator[ir.Expr]:
    """The operands of a chain of `and`s."""
    if isinstance(test, ir.Select) and test.otherwise == build.FALSE:
        yield from conjuncts(test.condition)
        yield from conjuncts(test.then)
    else:
        yield test


def is_collective(tree: object) -> bool:
    """Whether all the threads of a group must run `tree` together."""
    return walk.holds(tree, low.Barrier, low.Shuffle, low.SetFailed)


def unchecked(node: Any) -> Any:
    """`node` with no reports. Its guards stay, so it has the same value."""

    def change(part: Any) -> Any:
        return test_of(part) or part

    return walk.rewrite(
        walk.rewrite(node, change), lambda n: build.FALSE if type(n) is low.Report else n
    )


def certain_length(block: ir.Block) -> int:
    """How many of a block's first statements start whenever it does, unless a check has failed."""
    exits = (k for k, stmt in enumerate(block, 1) if escapes(stmt) and not is_failure_test(stmt))
    return next(exits, len(block))


def map_certain(node: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change`, children first, to each expression that is evaluated whenever `node` is.

    That leaves out the statements inside it, the arms of a choice, and whatever has a guard.
    """

    def visit(part: ir.Node) -> Any:
        return part if isinstance(part, ir.Stmt) else change(map_certain(part, change))

    first = node.condition if isinstance(node, ir.Select) else getattr(node, "guard", None)
    if first is None:
        return walk.map_children(node, visit)
    new = visit(first)
    return node if new is first else _with_first(node, new)


def _with_first(node: Any, new: ir.Expr) -> Any:
    if isinstance(node, ir.Select):
        return build.select(new, node.then, node.otherwise)
    return replace(node, guard=None if new == build.TRUE else new)


def certain(stmt: ir.Stmt) -> Iterator[ir.Expr]:
    """The expressions that are evaluated whenever `stmt` is."""
    found: list[Any] = []

    def note(node: ir.Node) -> ir.Node:
        found.append(node)
        return node

    map_certain(stmt, note)
    return (node for node in found if isinstance(node, ir.Expr))


def outside(
    expr: ir.Expr, block: ir.Block, mutable: Container[ir.Var], keep: Container[ir.Var] = ()
) -> ir.Expr | None:
    """`expr`, which stands in `block`, in terms of what is in scope before the block.

    The variables in `keep` may remain. None if it depends on memory or on anything else inside.
    """
    lets: dict[ir.Var, ir.Expr | None] = {}
    for let in walk.find(block, ir.Let):
        lets[let.var] = None if let.var in lets else let.value
    inside = set(walk.bound(block))
    while is_arithmetic(expr) and walk.size(expr) <= _LARGEST_INLINED:
        names = [var for var in walk.find(expr, ir.Var) if var not in keep]
        if any(var in mutable or (var in inside and not lets.get(var)) for var in names):
            break
        if inside.isdisjoint(names):
            return expr
        expr = walk.substitute(expr, {var: lets[var] for var in names if var in inside})
    return None
