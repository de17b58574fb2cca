"""Makes a site of a block of device work: finds its inputs, and gives the host what it can do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import written
from ...dsl.ir.ops import OPERATIONS
from ...dsl.types import BOOL, F64, is_integer
from ..common import singles
from ..common.footprint import Pairs, host_can_evaluate
from ..common.simplify import prune
from ..plan import Launch, Site

_LARGEST_OFFERED = 24  # nodes, in an f64 value that the host computes for `singles.offered`


class SiteMaker:
    """Makes the sites of one kernel, and names them `name`, `name_2` and so on."""

    def __init__(self, name: str, overlapping: Pairs) -> None:
        self.name, self.overlapping = name, overlapping
        self.sites: list[Site] = []

    def launch(self, body: ir.Block) -> ir.Block:
        """The host's statements that start `body`."""
        lets, body = _hoist(prune(body))
        inputs = walk.free(body)
        buffers = tuple(name for name in inputs if isinstance(name, ir.Buffer))
        scalars = tuple(name for name in inputs if isinstance(name, ir.Var))
        mentioned = walk.names(body).keys()
        overlapping = frozenset(pair for pair in self.overlapping if pair <= mentioned)
        name = self.name if not self.sites else f"{self.name}_{len(self.sites) + 1}"
        site = Site(
            name, body, buffers, frozenset(written(body) & {*buffers}), scalars, overlapping
        )
        self.sites.append(site)
        span = next((stmt.span for stmt in walk.find(body, ir.Stmt) if stmt.span), None)
        return (*lets, Launch(site, buffers + scalars, span=span))


def _hoist(body: ir.Block) -> tuple[list[ir.Stmt], ir.Block]:
    """Moves work from a site to the host. Returns the host's lets, and what is left of the site.

    The host takes each integer that it can compute, because lowering can ask questions only about
    the host's values. It also takes divisions and roots of its own floats, which every thread would
    otherwise repeat.
    """
    host: set[ir.Node] = {name for name in walk.free(body) if isinstance(name, ir.Var)}
    lets: list[ir.Stmt] = []
    named: dict[ir.Expr, ir.Var] = {}

    def is_host(expr: ir.Expr) -> bool:
        return isinstance(expr, ir.Dim) or host_can_evaluate(expr, host)

    def name_on_host(expr: ir.Expr) -> ir.Var:
        if expr not in named:
            named[expr] = ir.Var(expr.type, _name(expr))
            host.add(named[expr])
            lets.append(ir.Let(named[expr], walk.substitute(expr, renamed)))
        return named[expr]

    def offer(operand: ir.Expr) -> ir.Expr:
        value = walk.substitute(operand, floats)
        if isinstance(value, ir.Const) or singles.is_conversion(value) or not is_exact(value):
            return operand
        return singles.offered(value, lambda e: e if isinstance(e, ir.Var) else name_on_host(e))

    def is_exact(expr: ir.Expr) -> bool:
        """Whether the host can compute `expr`, and gets the same bits as any device would."""
        return is_host(expr) and not _is_vendors(expr) and not build.can_fail(expr)

    def visit(node: Any) -> Any:
        if isinstance(node, ir.Let) and node.var.type is F64:
            value = walk.substitute(node.value, floats)
            if walk.size(value) <= _LARGEST_OFFERED and is_exact(value):
                floats[node.var] = value
        if isinstance(node, ir.Op) and (wide := singles.candidate(node)) and not is_host(node):
            new = replace(wide, args=tuple(map(offer, wide.args)))
            node = new if wide is node else replace(node, args=(new,))
        if _is_slow_float(node) and is_host(node) and not build.can_fail(node):
            return name_on_host(node)
        if isinstance(node, ir.Dim | ir.Member | ir.Op) and is_integer(node.type):
            # A guard can follow arithmetic on integers. It cannot see into a size, a field or a
            # conversion from a float, so each of those needs a variable.
            opaque = not isinstance(node, ir.Op) or not (
                is_integer(node.args[0].type) or node.args[0].type is BOOL
            )
            keys = [k for m in walk.find(node, ir.Member) for k in m.path] if opaque else []
            fixed = all(isinstance(key, str | ir.Const) for key in keys)
            if opaque and fixed and is_host(node) and not build.can_fail(node):
                return name_on_host(node)
        node = walk.map_children(node, visit)
        if isinstance(node, ir.Let) and is_integer(node.var.type) and is_host(node.value):
            if not walk.holds(node.value, ir.Member):
                # The host gets a new variable, because another site may still bind the old one.
                var = renamed[node.var] = ir.Var(node.var.type, node.var.name)
                host.add(var)
                lets.append(ir.Let(var, node.value))
                return ()
        return renamed.get(node, node) if isinstance(node, ir.Var) else node

    renamed: dict[ir.Var, ir.Var] = {}
    floats: dict[ir.Var, ir.Expr] = {}  # the f64 lets that the host could work out
    return lets, walk.map_children(body, visit)


def _is_slow_float(node: ir.Node) -> bool:
    """Whether this is a division or a root with the same result on the host and on any device.

    Each takes a thread tens of instructions.
    """
    return isinstance(node, ir.Op) and node.name in ("div", "sqrt") and not _is_vendors(node)


def _is_vendors(expr: ir.Expr) -> bool:
    """Whether `expr` has an operation, such as `exp`, whose last bits depend on the vendor."""
    rows = (OPERATIONS.get(op.name) for op in walk.find(expr, ir.Op))
    return any(row and row.vendor for row in rows)


def _name(expr: ir.Expr) -> str:
    if isinstance(expr, ir.Dim):
        return f"{expr.buffer.name}_size{expr.axis}"
    if isinstance(expr, ir.Member) and isinstance(expr.value, ir.Var):
        return "_".join([expr.value.name, *(s for s in expr.path if isinstance(s, str))])
    return "value"
