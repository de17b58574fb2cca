"""Decides which of a kernel's scalars live on the host, and which on the device.

A scalar is the device's if it depends on an array's elements or on a reduction. The host computes
the others. It needs them for sizes and to steer launches, and it must wait for the device whenever
it needs one of the device's.

    h = dt / 2          # host
    s = sum(x)          # device: the result of a reduction
    scale = h / s       # device: it depends on `s`
    if s > 0:           # predicated
        x[:] = x * scale

Outside nests, each statement is one of three kinds:

- Steered: the host must take part, because the statement holds a nest, makes an array or a view,
  jumps out, or checks sizes.
- Serial: one thread of the device runs it, and whatever it sets is the device's.
- The host runs any other statement alone.

An `if` on device data need not make the host wait. If it is predicated, as above, the host launches
the work of both branches, and each launch tests the condition on the device and may return at once.
The body of a guarded loop (see guarded_loops.py) is treated like such a branch.

Moving one scalar to the device can move others, so the analysis repeats until nothing changes.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.scoping import header
from ..common.footprint import escapes, has_long_loop, is_relied_on, prints
from ..plan import final_checkpoint


def _outside_nests(block: ir.Block) -> Iterable[ir.Stmt]:
    for stmt in block:
        yield stmt
        if isinstance(stmt, ir.If):
            yield from _outside_nests(stmt.then + stmt.otherwise)
        elif isinstance(stmt, ir.For | ir.Loop | ir.Scope):
            yield from _outside_nests(stmt.body)


class Placement:
    """`device` is the set of the device's scalars. `on_device` lists those that arrive there."""

    def __init__(self, body: ir.Block, on_device: Iterable[ir.Var]) -> None:
        self.device: set[ir.Var] = set(on_device)
        self._steering = self._find_steering(body)
        while True:
            before = len(self.device)
            self._visit(body, None)
            if len(self.device) == before:
                break

    def reads_device(self, tree: object) -> bool:
        """Whether `tree` needs an array's element or a scalar of the device.

        Code that prints counts too, so that all printed lines come out in the stream's order.
        """
        return prints(tree) or any(
            isinstance(node, ir.Load) or (isinstance(node, ir.Var) and node in self.device)
            for node in walk.walk(tree)
        )

    @staticmethod
    def is_steered(stmt: ir.Stmt) -> bool:
        """Whether the host must take part in running the statement."""
        return walk.holds(stmt, ir.Nest, ir.Alloc, ir.View) or escapes(stmt) or is_relied_on(stmt)

    def is_serial(self, stmt: ir.Stmt, predicated: bool) -> bool:
        """Whether a statement that is not steered runs on the device, in one thread.

        `predicated` says that the statement is in a branch of a predicated `if`.
        """
        if self.reads_device(stmt) or walk.holds(stmt, ir.Store, ir.Scatter, ir.Atomic):
            return True
        # The host runs a predicated branch whether or not the device takes it. So there the host
        # must not run anything that could fail or might never end.
        if predicated and (build.can_fail(stmt) or has_long_loop(stmt)):
            return True
        # A long loop is slow in Python. It stays on the host only if the host needs its result, and
        # so would have to wait for the device.
        results = [n.var for n in walk.walk(stmt) if isinstance(n, ir.Let | ir.Assign)]
        return has_long_loop(stmt) and self._steering.isdisjoint(results)

    def is_predicated(self, stmt: ir.If) -> bool:
        """Whether the host can launch both branches, and let each launch test the condition."""
        if not self.reads_device(stmt.condition) or escapes(stmt):
            return False
        return self.needs_no_wait(stmt.then + stmt.otherwise)

    def needs_no_wait(self, block: ir.Block, *, views: bool = False) -> bool:
        """Whether the host can launch all of `block` without knowing if the device will run it.

        With `views`, the block may point names at other arrays, but not under a predicated `if`.
        """
        for inner in _outside_nests(block):
            own = header(inner)
            waits = not isinstance(inner, ir.Nest) and self.is_steered(inner)
            # The host would raise this failure even if the device does not take the branch.
            if waits and build.can_fail(walk.children(own)) and not self.reads_device(own):
                return False
            if isinstance(inner, ir.If) and not escapes(inner):
                if self.reads_device(inner.condition) and walk.holds(inner, ir.View):
                    return False
                continue
            if isinstance(inner, ir.View) and not views:
                return False
            if isinstance(inner, ir.Loop) and self.is_steered(inner):
                return False
            if waits and self.reads_device(own):
                return False
        return True

    def _visit(self, block: ir.Block, local: set[ir.Var | ir.Buffer] | None) -> None:
        """Adds to `device` the variables that the device sets in `block`.

        Inside a predicated `if`, `local` holds the names that the innermost one binds. Any other
        variable that is set there must be the device's, since the host does not know which branch
        is taken.
        """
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
                self._visit(stmt.body, set(walk.bound(stmt)) if final_checkpoint(stmt) else local)

    def _find_steering(self, body: ir.Block) -> set[ir.Var | ir.Buffer]:
        """The variables on which sizes, or the control flow around launches, depend."""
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
