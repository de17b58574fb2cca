"""Turning `Fold` statements into updates of accumulators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.passes import sums
from ...dsl.types import I32, I64, Fixed, Struct, Type
from .. import low
from .facts import Facts
from .footprint import inner_nests


@dataclass(frozen=True)
class Slot:
    """A place that accumulates: a variable, or an element of an array."""

    place: ir.Var | ir.Buffer
    at: low.Index = 0

    def get(self) -> ir.Expr:
        return self.place if isinstance(self.place, ir.Var) else low.load(self.place, self.at)

    def set(self, value: ir.Expr, path: ir.Path = ()) -> ir.Stmt:
        if isinstance(self.place, ir.Var):
            return ir.Assign(self.place, value, path)
        return replace(low.store(self.place, self.at, value), path=path)  # type: ignore[call-arg]


def variable(name: str, start: ir.Expr) -> tuple[Slot, ir.Block]:
    var = ir.Var(start.type, name)
    return Slot(var), (ir.Declare(var), ir.Assign(var, start))


def accumulators(nest: ir.Nest) -> tuple[dict[ir.Reduction, Slot], list[ir.Stmt]]:
    """A variable for each reduction, and the statements that start them at their identities."""
    slots, start = {}, list[ir.Stmt]()
    for reduction in nest.reductions:
        slots[reduction], declare = variable(reduction.var.name, reduction.reducer.identity)
        start += declare
    return slots, start


def combine(reducer: ir.Reducer, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if isinstance(a.type, Fixed) and isinstance(reducer.op, str):
        return ir.Call(a.type, _elementwise(reducer.op, a.type), (a, b))
    return build.combine(reducer, a, b)


@lru_cache(maxsize=64)
def _elementwise(op: str, type: Fixed) -> ir.Function:
    a, b, out = (ir.Var(type, name) for name in ("a", "b", "out"))
    k = ir.Var(I64, "k")
    reducer = ir.Reducer(op, build.identity(op, type.item))
    item = combine(reducer, build.member(a, k), build.member(b, k))
    each = low.loop(k, 0, type.length, (ir.Assign(out, item, (k,)),), unroll=type.length <= 16)
    return ir.Function(f"{op}_each", (a, b), type, (ir.Declare(out), *each, ir.Return(out)))


def tree(reducer: ir.Reducer, values: Sequence[ir.Expr]) -> ir.Expr:
    """The balanced tree of neighbours over a power-of-two number of values."""
    while len(values) > 1:
        values = [combine(reducer, a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def fold_into(nest: ir.Nest, slots: Mapping[ir.Reduction, Slot]) -> ir.Block:
    """The nest's body, with each iteration's contribution joined to the reductions' slots."""
    first: list[ir.Stmt] = []
    last: list[ir.Stmt] = []
    targets: dict[ir.Var, tuple[ir.Reducer, Slot]] = {}
    looped = {
        fold.var
        for loop in walk.walk(nest.body)
        if isinstance(loop, ir.For | ir.Loop)
        for fold in walk.find(loop, ir.Fold)
    }
    for reduction, slot in slots.items():
        reducer = reduction.reducer
        count = sum(fold.var is reduction.var for fold in walk.find(nest.body, ir.Fold))
        if not reducer.exact and (count > 1 or reduction.var in looped):
            part, start = variable(f"{reduction.var.name}_part", reducer.identity)
            first += start
            last.append(slot.set(combine(reducer, slot.get(), part.get())))
            slot = part
        targets[reduction.var] = reducer, slot

    def change(node: ir.Node) -> ir.Node | ir.Block:
        if not isinstance(node, ir.Fold) or node.var not in targets:
            return node
        reducer, slot = targets[node.var]
        old = slot.get()
        for step in node.path:
            old = build.member(old, step)
        update = replace(slot.set(combine(reducer, old, node.value), node.path), span=node.span)
        return low.when(node.guard or build.TRUE, (update,))

    return (*first, *walk.rewrite(nest.body, change), *last)


def in_order(nest: ir.Nest, loops: Callable[[ir.Block], ir.Block]) -> ir.Block:
    """Runs a nest left to right, with `loops` around its body, and binds its results."""
    slots, start = accumulators(nest)
    results = [ir.Let(reduction.var, slot.get()) for reduction, slot in slots.items()]
    return (*start, *loops(fold_into(nest, slots)), *results)


def plain_loops(axes: Sequence[ir.Axis], body: ir.Block) -> ir.Block:
    for axis in reversed(axes):
        body = low.loop(axis.var, 0, axis.count, body)
    return body


def run_serial_nests(body: ir.Block, facts: Facts) -> ir.Block:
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
        return in_order(node, lambda inner: plain_loops(node.axes, inner))

    return walk.rewrite(body, change)


def _in_blocks(nest: ir.Nest) -> ir.Block:
    """Runs a serial nest whose float sums are compensated, as `dsl.sums` explains."""
    slots, start = accumulators(nest)
    results: list[ir.Stmt] = []
    carry: list[ir.Stmt] = []
    for reduction, slot in slots.items():
        value = slot.get()
        if sums.is_compensated(reduction.reducer):
            total, declare = variable(f"{reduction.var.name}_blocks", reduction.reducer.identity)
            assert isinstance(total.place, ir.Var) and isinstance(slot.place, ir.Var)
            start += declare
            carry += sums.carry(total.place, slot.place)
            value = build.op("add", total.get(), value)
        results.append(ir.Let(reduction.var, value))
    body = fold_into(nest, slots)
    if len(nest.axes) > 1:
        taken, declare = variable("taken", low.to(0, I32))
        ends = (*carry, taken.set(low.to(0, I32)))
        body += (taken.set(low.add(taken.get(), 1)),)
        body += low.when(low.compare("eq", taken.get(), sums.BLOCK), ends)
        return (*start, *declare, *plain_loops(nest.axes, body), *results)
    # A carry starts each block. The last block is empty if the one before it is full.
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


def boxed(type: Type) -> tuple[Type, ir.Path]:
    """An element type for a buffer that holds values of `type`, and the way to the value."""
    return (
        (Struct("Box", (("value", type),)), ("value",)) if isinstance(type, Fixed) else (type, ())
    )


def store_contributions(nest: ir.Nest) -> ir.Block:
    """Splits a nest in two: one stores what each iteration contributes, and one reduces that.

    The order is unchanged, and the first nest is free to spread its iterations in any way.
    """
    shape = tuple(axis.count for axis in nest.axes)
    axes = walk.fresh(nest.axes)
    slots: dict[ir.Reduction, Slot] = {}
    allocs: list[ir.Stmt] = []
    start: list[ir.Stmt] = []
    stores: list[ir.Stmt] = []
    folds: list[ir.Stmt] = []
    for reduction in nest.reductions:
        name, type = f"{reduction.var.name}_parts", reduction.var.type
        element, path = boxed(type)
        buffer = ir.Buffer(name, element, len(shape))
        slots[reduction], declare = variable(name, reduction.reducer.identity)
        allocs.append(ir.Alloc(buffer, shape, span=nest.span))
        start += declare
        here = tuple(axis.var for axis in nest.axes)
        stores.append(ir.Store(buffer, here, slots[reduction].get(), path))
        there = tuple(axis.var for axis in axes)
        folds.append(ir.Fold(reduction.var, ir.Load(type, buffer, there, path)))
    work = replace(nest, body=(*start, *fold_into(nest, slots), *stores), reductions=())
    return (*allocs, work, ir.Nest(axes, tuple(folds), nest.reductions, span=nest.span))


def is_group(nest: ir.Nest) -> bool:
    return bool(inner_nests(nest.body))
