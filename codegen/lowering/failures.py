"""Makes failures explicit: a failed check reports, and ends the loops that might never end.

A device cannot raise an exception. A thread that fails writes a record for the host, marks itself
as failed, and goes on, reading zero wherever a subscript is out of bounds. With such values a loop
might run for ever, so each long loop tests the mark at the start of each turn.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import BOOL, I32
from .. import low


def lower_checks(body: ir.Block) -> ir.Block:
    """Lowers the checks of a site that can fail, or of a function that such a site calls.

    A loop with a 32-bit index does not test the mark. It is sure to end, and the C compiler can
    unroll and vectorise a loop that has no early exit.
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
    # A function that returned only from inside `while True` can now reach its end.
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
    """Makes each `Check` report its failure.

    Later code may rely on any check but an `assert`. So the thread then jumps to `end`, or leaves
    the entry point if there is no such label.
    """

    def change(node: Any) -> Any:
        if not isinstance(node, ir.Check):
            return node
        failed: ir.Block = (low.Evaluate(low.Report(BOOL, node.values, (), node.failure)),)
        if node.failure.kind != "assert":
            failed += (ir.Break(end) if end else low.Exit(),)
        return ir.If(build.op("not", node.condition), failed, span=node.span)

    return walk.rewrite(block, change)
