"""Gives a loop a 32-bit path for subscripts that it converts from floats, on a GPU.

`int(x)` may be any i64, so the arithmetic on it needs 64 bits and may wrap, and little can be
proved about it. But a subscript is nearly always small:

    k = int(x)                  short = i32(x)
    s += a[k] + a[k + 1]   ->   if 0 <= short < 2**30:
                                    k = short; s += a[k] + a[k + 1]     # `prove` narrows this
                                else:
                                    k = int(x); s += a[k] + a[k + 1]

Outside a sequential loop, the branch would cost a map its wide loads and stores.
"""

from __future__ import annotations

from dataclasses import replace

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.types import I32, I64, Scalar
from ..common.footprint import has_long_loop, inner_nests
from ..common.simplify import map_blocks
from ..lowering.context import Context
from .values import is_arithmetic

_SMALL = 2**30
_MOST_CONVERSIONS = 3  # in one turn, since each makes another copy of the code after it


def narrow_conversions(context: Context, body: ir.Block) -> ir.Block:
    if not (context.narrow and context.tuned and context.choices.narrows_conversions):
        return body

    def visit(stmt: ir.Stmt) -> ir.Stmt:
        if not has_long_loop(stmt):
            return stmt
        if not isinstance(stmt, ir.For | ir.Loop) or has_long_loop(stmt.body):
            return map_blocks(stmt, lambda block: tuple(map(visit, block)))
        if walk.size(stmt) > context.choices.light_nodes // 2:
            return stmt
        new = _with_short_paths(stmt.body, _MOST_CONVERSIONS)
        if new is stmt.body:
            return stmt
        context.offer(narrows_conversions=False)
        # The C compiler would no longer unroll a loop with these branches of its own accord.
        if isinstance(stmt, ir.For) and not isinstance(stmt.stop, ir.Const):
            short = walk.size(stmt) <= context.choices.unrolled_lane_nodes
            return replace(stmt, body=new, unroll=stmt.unroll or short)
        return replace(stmt, body=new)

    nests = inner_nests(body)
    return tuple(visit(stmt) if nests and stmt is nests[0] else stmt for stmt in body)


def _converted(stmt: ir.Stmt) -> ir.Expr | None:
    """The float `x`, if the statement is `k = int(x)`."""
    match stmt:
        case ir.Let(value=ir.Op(name="cast", args=(x,))) if stmt.var.type is I64:
            return x if isinstance(x.type, Scalar) and x.type.kind == "float" else None
    return None


def _with_short_paths(block: ir.Block, most: int) -> ir.Block:
    for place, stmt in enumerate(block if most else ()):
        if (x := _converted(stmt)) is None:
            continue
        assert isinstance(stmt, ir.Let)
        rest = block[place + 1 :]
        if walk.holds(rest, ir.Nest, ir.Alloc, ir.View) or not _is_subscript(stmt.var, rest):
            continue
        named, short = ir.Var(x.type, "position"), ir.Var(I32, f"{stmt.var.name}_short")
        least = -_SMALL if _may_be_negative(stmt.var, rest) else 0
        small = build.all_of([build.op("ge", short, least), build.op("lt", short, _SMALL)])
        fast = (replace(stmt, value=build.cast(short, I64)), *_with_short_paths(rest, most - 1))
        slow = walk.fresh((replace(stmt, value=build.cast(named, I64)), *rest))
        return (
            *block[:place],
            ir.Let(named, x, span=stmt.span),
            ir.Let(short, build.cast(named, I32), span=stmt.span),
            ir.If(small, fast, slow, span=stmt.span),
        )
    return block


def _is_subscript(var: ir.Var, block: ir.Block) -> bool:
    names = walk.names([access.index for access in accesses(block)])
    for let in reversed(list(walk.find(block, ir.Let))):
        if let.var in names and is_arithmetic(let.value):
            names = names | walk.names(let.value)
    return var in names


def _may_be_negative(var: ir.Var, block: ir.Block) -> bool:
    """Whether the code seems to expect that. If it does not, a negative value is an error."""
    if not any(var is index for access in accesses(block) for index in access.index):
        return True
    tests = (op for op in walk.find(block, ir.Op) if op.name in ("lt", "le", "gt", "ge"))
    return any(
        var in walk.names(op) and any(isinstance(arg, ir.Const) for arg in op.args) for op in tests
    )
