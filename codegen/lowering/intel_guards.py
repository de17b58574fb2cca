"""Stops three wrong optimisations of Intel's CPU compiler, which no option turns off."""

from __future__ import annotations

from dataclasses import replace

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import F32, F64, I32, has_floats, is_integer
from .. import low


def hide_divisors(body: ir.Block) -> ir.Block:
    """Adds to each integer divisor a zero that the compiler cannot see through.

    Where a test shows that a divisor is small, the compiler divides in fewer bits, and then moves
    the division ahead of the test. A large divisor whose low bits are all zero then kills the
    process. Adding a zero is better than making the divisor volatile, because the sum can still be
    hoisted out of a loop, and still vectorises.
    """

    def change(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.Op) and node.name in ("floordiv", "mod"):
            dividend, divisor = node.args
            if is_integer(divisor.type) and not isinstance(divisor, ir.Const):
                zero = low.Builtin(divisor.type, "offset")
                return replace(node, args=(dividend, build.op("add", divisor, zero, exact=True)))
        return node

    return walk.rewrite(body, change)


def hide_angles(body: ir.Block) -> ir.Block:
    """Multiplies the operand of each `sin` and `cos` by a one that the compiler cannot see through.

    The compiler joins `sin(x)` and `cos(x)` into one call, and crashes if `x` is itself one of such
    a pair, as in the derivative of `sin(sin(y))`. With the product between them, both still join.
    """

    def change(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.Op) and node.name in ("sin", "cos") and node.type in (F32, F64):
            one = build.cast(build.op("add", low.Builtin(I32, "offset"), 1, exact=True), node.type)
            return replace(node, args=(build.op("mul", node.args[0], one),))
        return node

    return walk.rewrite(body, change)


def has_both_angles(body: ir.Block) -> bool:
    return {"sin", "cos"} <= {op.name for op in walk.find(walk.with_functions(body), ir.Op)}


def pin_order(body: ir.Block) -> ir.Block:
    """Stops loops that accumulate a float from being vectorised, which would reorder them."""

    def change(node: ir.Node) -> ir.Node | ir.Block:
        if isinstance(node, (ir.For, ir.Loop)) and _carries_floats(node):
            return (low.Pragma("clang loop vectorize(disable)"), node)
        return node

    return walk.rewrite(body, change)


def _carries_floats(loop: ir.For | ir.Loop) -> bool:
    """Whether one turn may read a float that an earlier turn wrote."""
    inside = set(walk.bound(loop.body))
    moving = {loop.var} if isinstance(loop, ir.For) else set()
    for let in walk.find(loop.body, ir.Let):
        if not moving.isdisjoint(walk.find(let.value, ir.Var)):
            moving.add(let.var)
    for node in walk.find(loop.body, (ir.Assign, ir.Store, ir.Scatter)):
        if isinstance(node, ir.Assign) and node.var not in inside:
            stays = True
        elif isinstance(node, ir.Store | ir.Scatter) and node.buffer not in inside:
            stays = moving.isdisjoint(walk.find(node.index, ir.Var))
        else:
            continue
        if stays and has_floats(node.value.type):
            return True
    return False
