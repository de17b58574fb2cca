"""The nodes that exist only while a kernel is being differentiated, and their removal."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .. import ir
from ..errors import CompileError, Diagnostic
from ..ir import build, scoping, walk
from ..span import Span

Name = ir.Var | ir.Buffer


@ir.node
class Ruled(ir.Expr):
    """Has the value of `value`, and the derivative of `like`. With no `like` it has none."""

    value: ir.Expr
    like: ir.Expr | None = None


@ir.node
class OwnAdd(ir.Scatter):
    """`a[k] = a[k] + e`, for an element that no other iteration uses."""


@ir.node
class Pull(ir.Scatter):
    """The reverse of a load: an addition to the element's adjoint."""


@ir.node
class Add(ir.Stmt):
    """`v[k] = v[k] + e`, for a scalar in a struct or a fixed array."""

    var: ir.Var
    value: ir.Expr
    path: ir.Path = ()
    guard: ir.Expr | None = None


@ir.node
class Bind(ir.Stmt):
    """Points the declared `buffer` by whichever of `views` has the number `which`.

    It follows its `Declare`, and is that name's only binding. The names that one block binds with
    one `label` share no element.
    """

    buffer: ir.Buffer
    which: ir.Expr
    numbers: tuple[int, ...]
    views: tuple[ir.View, ...]
    label: ir.Label | None = None


def stopped(value: ir.Expr) -> ir.Expr:
    return Ruled(value.type, value)


def refusal(span: Span | None, message: str, help: str | None = None) -> CompileError:
    assert span is not None
    return CompileError([Diagnostic(span, f"cannot differentiate this: {message}", help)])


def without_rules(block: ir.Block) -> ir.Block:
    """For code that has been differentiated, so that nothing keeps a model's value alive."""
    if not walk.holds(block, Ruled):
        return block
    return walk.rewrite(block, lambda node: node.value if isinstance(node, Ruled) else node)


def plain(block: ir.Block) -> ir.Block:
    """`block` in the ordinary IR, with a label of its own for each loop and scope."""

    def change(node: Any) -> Any:
        match node:
            case OwnAdd():
                return build.plain_update(node)
            case Pull():
                parts = node.buffer, node.index, node.value, node.op, node.path, node.guard
                return ir.Scatter(*parts, span=node.span)
            case Add():
                old = ir.Member(node.value.type, node.var, node.path, node.guard)
                new = build.op("add", old, node.value)
                return ir.Assign(node.var, new, node.path, node.guard, span=node.span)
            case ir.For() | ir.Loop() | ir.Scope() if node.label:
                old_label, label = node.label, ir.Label(node.label.name)

                def relabel(jump: Any) -> Any:
                    own = isinstance(jump, ir.Break | ir.Continue) and jump.label is old_label
                    return replace(jump, label=label) if own else jump

                return replace(node, label=label, body=walk.rewrite(node.body, relabel))
        return node

    return _with_views(walk.rewrite(block, change))


def _with_views(block: ir.Block) -> ir.Block:
    if not walk.holds(block, Bind):
        return block
    labels: dict[ir.Label, ir.Label] = {}
    out: list[ir.Stmt] = []
    for stmt in block:
        if not isinstance(stmt, Bind):
            inner = {key: _with_views(part) for key, part in scoping.blocks_of(stmt).items()}
            out.append(scoping.with_blocks(stmt, inner))
            continue
        label = stmt.label and labels.setdefault(stmt.label, ir.Label("apart"))
        *others, last = (replace(view, label=label) for view in stmt.views)
        choice: ir.Stmt = last
        for number, view in zip(stmt.numbers, others, strict=False):
            choice = ir.If(build.op("eq", stmt.which, number), (view,), (choice,), span=stmt.span)
        out.append(choice)
    return tuple(out)
