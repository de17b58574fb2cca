"""Keeps Intel's CPU compiler from changing the order of a float sum.

Its loop vectoriser treats any float that a loop carries as a reduction that it may reorder, and
no option or floating-point pragma stops that. Only forbidding it to vectorise the loop does.
"""

from __future__ import annotations

from ..dsl import ir, walk
from ..dsl.types import has_floats
from . import low


def pin_order(body: ir.Block) -> ir.Block:
    def change(node: ir.Node) -> ir.Node | ir.Block:
        if isinstance(node, ir.For | ir.Loop) and _carries_floats(node):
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
    for node in walk.walk(loop.body):
        if isinstance(node, ir.Assign) and node.var not in inside:
            stays = True
        elif isinstance(node, ir.Store | ir.Scatter) and node.buffer not in inside:
            stays = moving.isdisjoint(walk.find(node.index, ir.Var))
        else:
            continue
        if stays and has_floats(node.value.type):
            return True
    return False
