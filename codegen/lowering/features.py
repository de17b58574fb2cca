"""Refuses what a device cannot run, and names the line that asks for it.

`require` runs before a kernel starts, and `fit` while a site is lowered. Most uses of f64 are
judged only in `fit`, because a proof may have narrowed them to f32, or the host may be able to
compute them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...dsl import ir
from ...dsl.errors import DeviceError, excerpt
from ...dsl.ir import build, walk
from ...dsl.ir.effects import Access
from ...dsl.ir.scoping import header
from ...dsl.signature import Math
from ...dsl.span import Span
from ...dsl.types import F64, Scalar, contained, has_floats, is_integer
from .. import low
from ..common.footprint import host_can_evaluate, with_callees
from ..common.simplify import clean
from ..target import Target
from .context import Context

_MOST_NODES = 96  # in an expression for the host, once the site's lets are substituted
_NO_F64 = (
    "this line needs f64, which the device does not have",
    'use precision="single" and f32; where an integer `k` meets a float, write `f32(k)`',
)
_NO_ATOMICS = (
    "this line needs 64-bit atomics, which the device does not have",
    "give the array a 32-bit type",
)


def require(kernel: ir.Kernel, target: Target) -> None:
    """Refuses what no later pass could remove, before the kernel has changed any array."""

    def is_from_arrays(node: ir.Node) -> bool:
        if not _has_f64(node):
            return False
        if isinstance(node, Access) and node.buffer in kernel.params:
            return True
        loads = walk.find(node, ir.Load)
        return any(has_floats(load.type) and load.buffer in kernel.params for load in loads)

    if not target.f64:
        _refuse(kernel.body, is_from_arrays, _NO_F64)
    if not target.atomics64:
        _refuse(kernel.body, lambda n: isinstance(n, ir.Atomic) and _is_wide(n), _NO_ATOMICS)


def fit(context: Context, body: ir.Block, math: Math) -> ir.Block:
    """The site's code, rewritten to do without what the device lacks. Raises if it cannot be."""
    target = context.target
    if math == "reproducible" and not target.subnormals:
        raise DeviceError(
            'math="reproducible" needs a device that keeps f32 subnormals, and this one flushes '
            'them to zero; use another device, or math="ieee"'
        )
    if not target.f64:
        body = clean(_f64_on_host(context, body))
        _refuse(body, _has_f64, _NO_F64)
    if not target.atomics64:
        _refuse(body, _needs_atomics64, _NO_ATOMICS)
    return body


def _has_f64(node: ir.Node) -> bool:
    """Whether a node needs f64. To touch one field of a struct, C must declare all its fields."""
    if isinstance(node, Access):
        return F64 in contained(node.buffer.type)
    return isinstance(node, ir.Expr) and F64 in contained(node.type)


def _is_wide(update: ir.Atomic | ir.Scatter) -> bool:
    return isinstance(update.value.type, Scalar) and update.value.type.bits == 64


def _needs_atomics64(node: ir.Node) -> bool:
    if isinstance(node, ir.Scatter) and node.op in low.BY_HALVES and is_integer(node.value.type):
        return False
    return isinstance(node, ir.Atomic | ir.Scatter) and _is_wide(node)


def _refuse(body: ir.Block, needs: Callable[[ir.Node], bool], why: tuple[str, str]) -> None:
    """Raises an error at the first line with a node for which `needs` holds, if there is one.

    A declaration or a nest is blamed only if no other statement can be, since its line says less.
    """
    stmts = walk.find(with_callees(body), ir.Stmt)
    found = [stmt for stmt in stmts if any(map(needs, walk.walk(header(stmt))))]
    if not found:
        return
    uses = [stmt for stmt in found if not isinstance(stmt, ir.Declare | ir.Nest)]
    span: Span | None = next((s.span for s in (*uses, *found, *body) if s.span), None)
    problem, remedy = why
    lines = [f"{span}: {problem}", *excerpt(span)] if span else [problem]
    raise DeviceError("\n".join([*lines, f"   help: {remedy}"]))


def _f64_on_host(context: Context, body: ir.Block) -> ir.Block:
    """Has the host compute values such as `f32(dt / 2)`, which need f64 only on the way."""
    known: dict[ir.Var, ir.Expr] = {}  # the site's lets that the host can evaluate
    inputs = {*context.site.scalars, *context.facts.params}

    def is_host(expr: ir.Expr) -> bool:
        return (
            host_can_evaluate(expr, inputs, ir.Make, ir.Call)
            and not any(member.guard for member in walk.find(expr, ir.Member))
            and not build.can_fail(expr)
        )

    def on_host(expr: ir.Expr) -> ir.Expr:
        return context.facts.on_host(walk.substitute(expr, known))

    def visit(node: Any) -> Any:
        if isinstance(node, ir.Let) and is_host(node.value):
            if walk.size(value := on_host(node.value)) <= _MOST_NODES:
                known[node.var] = value
                inputs.add(node.var)
        if isinstance(node, ir.Expr) and not _has_f64(node) and is_host(node):
            wide = any(map(_has_f64, walk.walk(with_callees(node))))
            return low.FromHost(node.type, "narrowed", on_host(node)) if wide else node
        return walk.map_children(node, visit)

    return walk.map_children(body, visit)
