"""Refuses floats that are built from the bits of varied floats.

Integers have no derivative, so `bitcast(bitcast(x, i32) & mask, f32)` would quietly get zero. This
pass follows the bits of floats through integer arithmetic, in a kernel in normal form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ... import ir
from ...ir import walk
from ...types import BOOL
from .. import activity
from ..nodes import Name, Ruled, refusal
from ..writer import is_float

_SETTERS = (ir.Let, ir.Assign, ir.Fold)


def has_bitcast(tree: object) -> bool:
    return any(op.name == "bitcast" for op in walk.find(walk.with_functions(tree), ir.Op))


def _origins(expr: ir.Expr) -> Iterator[tuple[Name, bool]]:
    """The names whose bits `expr` may hold. With each is whether the bits are of its floats."""
    match expr:
        case Ruled():
            return
        case _ if expr.type is BOOL or is_float(expr.type):
            return
        case ir.Var():
            yield expr, False
        case ir.Load():
            yield expr.buffer, False
        case ir.Member():
            yield from _origins(expr.value)
        case ir.Op() | ir.Call() | ir.Select() | ir.Make():
            reads_bits = isinstance(expr, ir.Op) and expr.name == "bitcast"
            reads_bits |= isinstance(expr, ir.Call) and has_bitcast(expr.function.body)
            for child in walk.children(expr):
                assert isinstance(child, ir.Expr)
                yield from _origins(child)
                if reads_bits:
                    yield from ((name, True) for name in activity.sources(child))


def check(body: ir.Block, inputs: list[Name], outputs: list[Name]) -> None:
    made = [
        (let, let.value.args[0])
        for let in walk.find(body, ir.Let)
        if isinstance(let.value, ir.Op) and let.value.name == "bitcast" and is_float(let.var.type)
    ]
    if not made:
        return
    varied = activity.varied(body, inputs)
    takers: defaultdict[Name, list[Name]] = defaultdict(list)
    starts: list[Name] = []
    for view in walk.find(body, ir.View):
        takers[view.source].append(view.buffer)
        takers[view.buffer].append(view.source)
    for stmt in walk.find(body, (*_SETTERS, ir.Store, ir.Scatter, ir.Atomic, ir.Update)):
        target = stmt.var if isinstance(stmt, _SETTERS) else stmt.buffer
        if isinstance(stmt, ir.Atomic | ir.Update):
            takers[stmt.buffer].append(stmt.var)
        for name, of_floats in _origins(stmt.value):
            if not of_floats:
                takers[name].append(target)
            elif name in varied:
                starts.append(target)
    holders = walk.reachable(starts, takers.__getitem__)
    for let, bits in made:
        if bits in holders and activity.active(body, [let.var], outputs):
            message = "it makes a float from the bits of another"
            help = "put it in a def with a `@derivative`, or pass it to `stop_gradient`"
            raise refusal(let.span, message, help)
