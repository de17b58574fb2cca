"""Turns the nests that one thread runs, from left to right, into plain loops."""

from __future__ import annotations

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.passes import sums
from ...dsl.types import I32
from .. import low
from ..common import folds
from .facts import Facts


def to_loops(body: ir.Block, facts: Facts) -> ir.Block:
    """Rewrites each serial nest. A float sum that may have many terms is added in blocks."""

    def change(node: ir.Node) -> ir.Node | ir.Block:
        if not (isinstance(node, ir.Nest) and node.serial):
            return node
        if any(sums.is_compensated(reduction.reducer) for reduction in node.reductions):
            terms: ir.Expr = build.index(1)
            for axis in node.axes:  # with a cap, so that the product cannot wrap
                count = low.compare("min", axis.count, sums.BLOCK + 1)
                terms = low.compare("min", low.mul(terms, count), sums.BLOCK + 1)
            if not facts.at_most(terms, sums.BLOCK):
                return _in_blocks(node)
        return folds.in_order(node, lambda inner: folds.plain_loops(node.axes, inner))

    return walk.rewrite(body, change)


def _in_blocks(nest: ir.Nest) -> ir.Block:
    """Runs a serial nest whose float sums are compensated, as `dsl.passes.sums` explains."""
    accs, start = folds.accumulators(nest)
    results: list[ir.Stmt] = []
    carry: list[ir.Stmt] = []
    for reduction, acc in accs.items():
        value = acc.get()
        if sums.is_compensated(reduction.reducer):
            total, declare = folds.variable(
                f"{reduction.var.name}_blocks", reduction.reducer.identity
            )
            assert isinstance(total.place, ir.Var) and isinstance(acc.place, ir.Var)
            start += declare
            carry += sums.carry(total.place, acc.place)
            value = build.op("add", total.get(), value)
        results.append(ir.Let(reduction.var, value))
    body = folds.fold_into(nest, accs)
    if len(nest.axes) > 1:
        taken, declare = folds.variable("taken", low.to(0, I32))
        ends = (*carry, taken.set(low.to(0, I32)))
        body += (taken.set(low.add(taken.get(), 1)),)
        body += low.when(low.compare("eq", taken.get(), sums.BLOCK), ends)
        return (*start, *declare, *folds.plain_loops(nest.axes, body), *results)
    # Each block starts by moving the sum so far into the total. If the count is a multiple of the
    # block's size, an empty last block does that for the last full one.
    (axis,) = nest.axes
    count, block, first, length = (
        ir.Var(axis.var.type, name) for name in ("count", "block", "first", "length")
    )
    each = (
        *carry,
        ir.Let(first, low.mul(block, sums.BLOCK)),
        ir.Let(length, low.compare("min", low.sub(count, first), sums.BLOCK)),
        *low.loop(axis.var, first, low.add(first, length), body),
    )
    blocks = low.loop(block, 0, low.add(low.div(count, sums.BLOCK), 1), each)
    return (*start, ir.Let(count, axis.count), *blocks, *results)
