"""Makes failures explicit: a failed check reports, and ends the loops that might never end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import BOOL, I32
from .. import low


def lower_checks(body: ir.Block) -> ir.Block:
    """For a site in which something can fail, and for the functions that it calls.

    A loop with a 32-bit index goes on after a failure. It ends as soon as it would have anyway,
    and without an exit it unrolls and vectorises.
    """

    def change(node: Any) -> Any:
        match node:
            case ir.Nest() if walk.holds(node.body, ir.Check):
                label = ir.Label("next")
                return replace(node, body=(ir.Scope(label, _report(node.body, label)),))
            case ir.Loop() | ir.For() if not _is_brief(node):
                label = node.label or ir.Label()
                stop = ir.If(low.FAILED, (ir.Break(label),))
                return replace(node, label=label, body=(stop, *node.body))
        return node

    body = _report(walk.rewrite(body, change), None)
    # A function that returns from within `while True` can now reach its end.
    last = next(walk.find(body, ir.Return), None)
    if last and walk.holds(body, low.Failed) and not _returns(body):
        body += (ir.Return(build.filled(last.value.type, 0)),)
    return body


def _returns(block: ir.Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ir.If):
        return _returns(last.then) and _returns(last.otherwise)
    return isinstance(last, ir.Return)


def _is_brief(loop: ir.For | ir.Loop) -> bool:
    match loop:
        case ir.For(start=ir.Const(), stop=ir.Const(value=stop)) if abs(stop) < 2**31:
            return True
    return isinstance(loop, ir.For) and loop.var.type is I32


def _report(block: ir.Block, end: ir.Label | None) -> ir.Block:
    def change(node: Any) -> Any:
        if not isinstance(node, ir.Check):
            return node
        failed: ir.Block = (low.Evaluate(low.Report(BOOL, node.values, (), node.failure)),)
        if node.failure.kind != "assert":
            failed += (ir.Break(end) if end else low.Exit(),)
        return ir.If(build.op("not", node.condition), failed, span=node.span)

    return walk.rewrite(block, change)
