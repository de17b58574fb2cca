"""Verifies a site after each pass of lowering, by the looser rules that `low` states."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...dsl import ir
from ...dsl.ir import verify, walk
from ...dsl.types import BOOL, I32, I64, Type
from .. import low
from ..plan import Site


def verify_site(done: str, site: Site, body: ir.Block, params: Iterable[ir.Var]) -> None:
    """Verifies the `body` that the pass named `done` has made of a site, if verifying is on.

    `params` are the variables that lowering has added to the site's own.
    """
    if verify.is_wanted():
        hosted = (m for m in walk.free(body) if isinstance(m, low.Memory) and m.origin)
        kernel = ir.Kernel(site.name, (*site.buffers, *hosted, *site.scalars, *params), body)
        # Once arrays are flat, a write may go through a pointer or come from another thread. So the
        # verifier can no longer tell whether a pass moved a read ahead of its write.
        before = body if walk.holds(body, low.Memory) else site.body
        verify.verify_pass(done, before, kernel, _Scheduled if done == "schedule" else _Lowered)


class _Lowered(verify.Verifier):
    _has_vectors = True

    def kernel(self, kernel: ir.Kernel) -> None:
        types = {type(expr.type) for expr in walk.find(kernel.body, ir.Expr)}
        self._has_vectors = low.Vector in types
        super().kernel(kernel)

    def bind(self, name: ir.Var | ir.Buffer) -> None:
        self.need(name not in self.scope, "{} is bound inside its own scope", name.name)
        self.scope[name] = len(self.nests)
        self.declared.discard(name)

    def indices(self, exprs: Sequence[ir.Expr], count: int, depth: int = 1) -> None:
        types = [I32 if expr.type is I32 else I64 for expr in exprs]
        self.need(len(exprs) == count, "{} subscripts where {} belong", len(exprs), count)
        self.typed(exprs, types, depth)

    def is_guard(self, expr: ir.Expr) -> bool:
        return True

    def is_axis(self, var: ir.Var) -> bool:
        return var.type in (I32, I64)

    def expr(self, expr: ir.Expr, depth: int = 1) -> None:
        # `depth` is not passed on, because schedules nest expressions deeper than the checker may.
        # An operation on vectors has its own typing, so only its operands are verified.
        if type(expr) is ir.Var:
            self.read(expr)
        elif isinstance(expr, low.Report):
            self.indices(expr.index, len(expr.index))
        elif self._has_vectors and any(
            isinstance(e.type, low.Vector) for e in (expr, *self._operands(expr))
        ):
            for operand in self._operands(expr):
                self.expr(operand)
            if isinstance(expr, ir.Var):
                self.read(expr)
        elif isinstance(expr, low.Shuffle):
            self.typed([expr.value], [expr.type])
            self.indices([expr.distance], 1)
        elif not isinstance(expr, (low.Builtin, low.Failed, low.FromHost)):
            super().expr(expr)

    @staticmethod
    def _operands(expr: ir.Expr) -> list[ir.Expr]:
        return [child for child in walk.children(expr) if isinstance(child, ir.Expr)]

    def place(self, node: ir.Load | ir.Store | ir.Scatter | ir.Atomic, depth: int = 1) -> Type:
        type = super().place(node, depth)
        value = node if isinstance(node, ir.Load) else node.value
        return value.type if isinstance(value.type, low.Vector) else type

    def statement(self, stmt: ir.Stmt) -> None:
        self.at = stmt
        match stmt:
            case low.SetFailed():
                self.typed([stmt.value], [BOOL])
            case low.Evaluate():
                self.expr(stmt.value)
            case low.Exit():
                self.assigned = None
            case low.Move():
                self.read(stmt.buffer)
                self.read(stmt.source)
                self.indices([stmt.at, stmt.source_at], 2)
            case low.Point():
                self.read(stmt.source)
                self.indices([stmt.at], 1)
                self.assign(stmt.buffer)
            case low.Barrier() | low.Pragma():
                pass
            case _:
                super().statement(stmt)


class _Scheduled(_Lowered):
    """Does not check that a variable is assigned before it is read.

    The schedule of groups turns jumps into flags, so the verifier would see paths that cannot be
    taken.
    """

    def read(self, name: ir.Var | ir.Buffer) -> None:
        self.need(name in self.scope, "{} is not in scope", name.name)
