"""Makes constants of the small sizes that a launch passes, such as a filter's width.

    for a in range(r):              for a in range(7):
        s += u[i + a] * f[a]   ->       s += u[i + a] * f[a]       # the guard gains r == 7

A loop of constant length can be unrolled, and an array of constant size can live in registers.
Each value costs a variant, so after a few of them `Facts.meet` allows no more.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.ir.effects import accesses
from ...dsl.ir.poly import Poly
from ...dsl.types import I64, is_integer
from .. import low
from ..common.footprint import inner_nests
from ..common.simplify import simplify
from ..lowering.context import Context

_MOST_BRANCHES = 3  # each one that is decided may double the number of variants


def specialise(context: Context, body: ir.Block) -> ir.Block:
    nests = inner_nests(body)
    if not nests:
        return body
    new = _decide_branches(context, body)
    lengths = list(_lengths(context, inner_nests(new)[0]))
    if sizes := [scalar for length in lengths for scalar in _scalars(length)]:
        allowed = context.facts.meet(sizes, context.choices.small_size)
        context.common = _common(inner_nests(new)[0])
        if allowed and is_busy(context, nests[0]):
            new = walk.substitute(new, _pinned(context, lengths, set(allowed)))
    return body if new is body else simplify(new)


def is_busy(context: Context, nest: ir.Nest) -> bool:
    """Whether a nest has enough iterations to be worth compiling for its small sizes."""
    total = context.total(nest.axes, I64)
    least = context.target.tuned_from // context.choices.specialise_share
    return not context.facts.is_host(total) or context.facts.at_least(total, least)


def _decide_branches(context: Context, body: ir.Block) -> ir.Block:
    """Keeps one side of an `if` that the host can decide, if a side holds a parallel loop.

    Such a branch decides the form of the whole site, and so its schedule.
    """
    decided = 0

    def change(node: Any) -> Any:
        nonlocal decided
        if not isinstance(node, ir.If) or decided == _MOST_BRANCHES:
            return node
        if not context.facts.is_host(node.condition) or not inner_nests(node):
            return node
        decided += 1
        return node.then if context.facts.ask(node.condition) else node.otherwise

    return walk.rewrite(body, change)


def _lengths(context: Context, nest: ir.Nest) -> Iterator[Poly]:
    """The lengths of an iteration's loops and arrays that depend on the host's scalars alone."""
    known: dict[ir.Var, Poly] = {}
    for node in walk.walk(nest.body):
        lengths = []
        if isinstance(node, ir.Let) and is_integer(node.var.type):
            known[node.var] = Poly.of(node.value, known)
        elif isinstance(node, ir.For) and isinstance(node.step, ir.Const):
            gap = Poly.of(node.stop, known) - Poly.of(node.start, known)
            lengths.append(gap if node.step.value > 0 else -gap)
        elif isinstance(node, ir.Axis):
            lengths.append(Poly.of(node.count, known))
        elif isinstance(node, ir.Alloc):
            lengths += (Poly.of(extent, known) for extent in node.shape)
        for length in lengths:
            if length.atoms and all(map(context.facts.is_host, length.atoms)):
                yield length


def _common(nest: ir.Nest) -> set[ir.Buffer]:
    """The arrays whose subscripts depend on no parallel loop's index."""
    moving: set[ir.Node] = {axis.var for axis in walk.find(nest, ir.Axis)}
    for let in walk.find(nest, ir.Let):
        if not moving.isdisjoint(walk.names(let.value)):
            moving.add(let.var)
    touches = list(accesses(nest))
    own = {a.buffer for a in touches if not moving.isdisjoint(walk.names(a.index))}
    return {a.buffer for a in touches} - own


def _scalars(length: Poly) -> list[ir.Var]:
    return [var for var in walk.find(length.atoms, ir.Var) if is_integer(var.type)]


def _pinned(context: Context, lengths: list[Poly], allowed: set[ir.Var]) -> dict[ir.Var, ir.Expr]:
    """A constant for each scalar behind a short length."""
    facts, most = context.facts, context.choices.small_size
    values: dict[ir.Var, ir.Expr] = {}
    for length in dict.fromkeys(lengths):
        scalars = _scalars(length)
        if not allowed.issuperset(scalars):
            continue
        tests = [low.compare("ge", length.expr(), 1), low.compare("le", length.expr(), most)]
        # In `range(start, stop)`, the length may be short though the two ends are anything.
        tests += (facts.within(scalar, most) for scalar in scalars)
        if facts.ask_all(tests):
            values |= {scalar: facts.pin(scalar) for scalar in scalars}
    return values
