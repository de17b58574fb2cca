"""Gives each rebound name of a small array its own copy, so that the array can live in registers.

    y = y0[i]
    while t < end:
        y = y + h * f(y)

`y` is a pointer, first into `y0` and then into storage that the loop makes, so every use of it goes
through memory. But nothing is ever written through `y`, and no array changes after `y` has come to
name it. Then a copy is as good as a pointer: `y` becomes an array of its own, and rebinding it
copies the elements. C compilers remove such copies between registers.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import WRITES, families
from ..common.footprint import inner_nests
from ..common.simplify import simplify
from ..lowering.context import Context


def copy_small_views(context: Context, body: ir.Block) -> ir.Block:
    nests = inner_nests(body)
    if len(nests) != 1 or not walk.holds(nests[0], ir.View):
        return body
    (nest,) = nests
    shapes: dict[ir.Buffer, tuple[int, ...]] = {}
    for family in set(families(nest).values()):
        shapes |= _copyable(context, nest, family)
    if not shapes:
        return body

    def change(node: Any) -> Any:
        if (
            isinstance(node, ir.Declare)
            and isinstance(node.name, ir.Buffer)
            and node.name in shapes
        ):
            return ir.Alloc(node.name, tuple(map(build.index, shapes[node.name])), span=node.span)
        if isinstance(node, ir.View) and node.buffer in shapes:
            return () if node.fresh else _copy(node, shapes[node.buffer])
        return node

    own = set(walk.bound(nest))
    gone = {
        name
        for view in walk.find(nest, ir.View)
        if view.buffer in shapes
        for name in (view.buffer, view.source)
    } & own
    pairs = frozenset(pair for pair in context.site.overlapping if not pair & gone)
    context.site = replace(context.site, overlapping=pairs)
    return simplify(walk.rewrite(body, change))


def _copyable(
    context: Context, nest: ir.Nest, family: frozenset[ir.Buffer]
) -> dict[ir.Buffer, tuple[int, ...]]:
    """The shape of each name in a family of views, if all of them can be copies; else nothing."""
    views = [view for view in walk.find(nest, ir.View) if view.buffer in family]
    own = set(walk.bound(nest))
    shapes: dict[ir.Buffer, tuple[int, ...]] = {}
    for view in views:
        shape = tuple(map(build.value_of, view.shape))
        if None in shape or math.prod(shape) > context.choices.small_size:
            return {}
        if view.buffer not in own or shapes.setdefault(view.buffer, shape) != shape:
            return {}
    handles = {view.buffer for view in views if not view.fresh}
    outer = family - own
    outer |= {b for pair in context.site.overlapping if pair & outer for b in pair} - own
    writes = [write for write in walk.find(nest, WRITES) if write.buffer in family | outer]
    if any(write.buffer in handles for write in writes):
        return {}
    if not all(_is_filled_first(nest, buffer) for buffer in (family & own) - handles):
        return {}
    # An array of the launch may change only when the iteration is done with these names. That may
    # be in the same assignment, as in `y0[i] = y`, whose right side is read first in any case.
    last = max(k for k, stmt in enumerate(nest.body) if not handles.isdisjoint(walk.names(stmt)))
    final = nest.body[last]
    assigns = (
        isinstance(final, ir.Nest)
        and not final.explicit
        and len(list(walk.find(final, WRITES))) == 1
    )
    early = walk.find(nest.body[: last + (not assigns)], WRITES)
    return {} if any(write.buffer in outer for write in early) else shapes


def _is_filled_first(nest: ir.Nest, buffer: ir.Buffer) -> bool:
    """Whether one of the iteration's own arrays is never written once a name is bound to it."""

    def events(tree: object) -> list[bool]:
        """In order, True for a write and False for a binding."""
        return [
            not isinstance(node, ir.View)
            for node in walk.find(tree, (ir.View, *WRITES))
            if (node.source if isinstance(node, ir.View) else node.buffer) is buffer
        ]

    loops = walk.find(nest.body, (ir.For, ir.Loop, ir.Nest))
    repeats = any(
        len(set(events(loop))) > 1 for loop in loops if buffer not in set(walk.bound(loop))
    )
    return events(nest) == sorted(events(nest), reverse=True) and not repeats


def _copy(view: ir.View, shape: tuple[int, ...]) -> ir.Block:
    """The source may be the view itself, so all is read before anything is written."""
    reads: list[ir.Stmt] = []
    writes: list[ir.Stmt] = []
    for place in product(*map(range, shape)):
        index = list(view.origin)
        for k, steps in zip(place, view.steps, strict=True):
            index = [
                build.op("add", at, build.op("mul", step, k))
                for at, step in zip(index, steps, strict=True)
            ]
        value = ir.Var(view.buffer.type, view.source.name)
        reads.append(ir.Let(value, ir.Load(value.type, view.source, tuple(index)), span=view.span))
        writes.append(ir.Store(view.buffer, tuple(map(build.index, place)), value, span=view.span))
    return (*reads, *writes)
