"""Which of a kernel's scalars live on the host, and which on the device.

A scalar is the device's if it depends on an array's elements or on a reduction. The host computes
the others, and needs them for sizes and to steer launches.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.scoping import header
from ..common.footprint import escapes, has_long_loop, is_relied_on, prints


def _outside_nests(block: ir.Block) -> Iterable[ir.Stmt]:
    for stmt in block:
        yield stmt
        if isinstance(stmt, ir.If):
            yield from _outside_nests(stmt.then + stmt.otherwise)
        elif isinstance(stmt, ir.For | ir.Loop | ir.Scope):
            yield from _outside_nests(stmt.body)


class Placement:
    def __init__(self, body: ir.Block, on_device: Iterable[ir.Var]) -> None:
        self.device: set[ir.Var] = set(on_device)
        self._steering = self._find_steering(body)
        while True:
            before = len(self.device)
            self._visit(body, None)
            if len(self.device) == before:
                break

    def reads_device(self, tree: object) -> bool:
        """A helper that prints counts too, so that all lines come out in the stream's order."""
        return prints(tree) or any(
            isinstance(node, ir.Load) or (isinstance(node, ir.Var) and node in self.device)
            for node in walk.walk(tree)
        )

    @staticmethod
    def is_steered(stmt: ir.Stmt) -> bool:
        """Whether the host must take part in running the statement."""
        return walk.holds(stmt, ir.Nest, ir.Alloc, ir.View) or escapes(stmt) or is_relied_on(stmt)

    def is_serial(self, stmt: ir.Stmt, predicated: bool) -> bool:
        """Whether a statement that is not steered runs on the device, in one thread."""
        if self.reads_device(stmt) or walk.holds(stmt, ir.Store, ir.Scatter, ir.Atomic):
            return True
        # The host runs a predicated branch whether or not the device takes it.
        if predicated and (build.can_fail(stmt) or has_long_loop(stmt)):
            return True
        # Python is no place for a long loop, unless its result would have to be waited for.
        results = [n.var for n in walk.walk(stmt) if isinstance(n, ir.Let | ir.Assign)]
        return has_long_loop(stmt) and self._steering.isdisjoint(results)

    def is_predicated(self, stmt: ir.If) -> bool:
        """Whether the launches of both branches start, and each tests the condition itself."""
        if not self.reads_device(stmt.condition) or escapes(stmt):
            return False
        for inner in _outside_nests(stmt.then + stmt.otherwise):
            own = header(inner)
            waits = not isinstance(inner, ir.Nest) and self.is_steered(inner)
            # The host would meet the failure even if the device does not take the branch.
            if waits and build.can_fail(walk.children(own)) and not self.reads_device(own):
                return False
            if isinstance(inner, ir.If) and not escapes(inner):
                continue
            if isinstance(inner, ir.View) or (
                isinstance(inner, ir.Loop) and self.is_steered(inner)
            ):
                return False
            if waits and self.reads_device(own):
                return False
        return True

    def _visit(self, block: ir.Block, local: set[ir.Var | ir.Buffer] | None) -> None:
        """`local` has the names bound under the innermost predicate, if there is one."""
        for stmt in block:
            if isinstance(stmt, ir.Nest):
                self.device.update(reduction.var for reduction in stmt.reductions)
            elif not self.is_steered(stmt):
                sets = {
                    n.var
                    for n in walk.walk(stmt)
                    if isinstance(n, ir.Let | ir.Assign | ir.Atomic | ir.For)
                }
                outside = local is not None and not sets <= local
                if outside or self.is_serial(stmt, local is not None):
                    self.device |= sets
            elif isinstance(stmt, ir.If):
                inner = set(walk.bound(stmt)) if self.is_predicated(stmt) else local
                self._visit(stmt.then + stmt.otherwise, inner)
            elif isinstance(stmt, ir.For | ir.Loop | ir.Scope):
                self._visit(stmt.body, local)

    def _find_steering(self, body: ir.Block) -> set[ir.Var | ir.Buffer]:
        """The variables behind sizes, and behind the control flow around launches."""
        stmts = list(_outside_nests(body))
        found: set[ir.Var | ir.Buffer] = set()
        for stmt in stmts:
            if self.is_steered(stmt):
                found.update(walk.names(header(stmt)))
        plain = [stmt for stmt in stmts if not self.is_steered(stmt)]
        while True:
            before = len(found)
            for stmt in reversed(plain):
                sets = (n.var for n in walk.walk(stmt) if isinstance(n, ir.Let | ir.Assign))
                if not found.isdisjoint(sets):
                    found.update(walk.names(stmt))
            if len(found) == before:
                return found
