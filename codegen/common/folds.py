"""Turns `Fold` statements into updates of accumulators.

In a nest, `fold(total, x[i])` says that `x[i]` contributes to the reduction `total`, but not where
partial results are kept. A schedule picks an `Accumulator` for each reduction, and `fold_into`
rewrites the fold as `acc = acc + x[i]`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import I64, Fixed, Struct, Type
from .. import low
from .footprint import inner_nests


@dataclass(frozen=True)
class Accumulator:
    """Where a partial result is kept: a variable, or element `at` of an array."""

    place: ir.Var | ir.Buffer
    at: low.Index = 0

    def get(self) -> ir.Expr:
        return self.place if isinstance(self.place, ir.Var) else low.load(self.place, self.at)

    def set(self, value: ir.Expr, path: ir.Path = ()) -> ir.Stmt:
        if isinstance(self.place, ir.Var):
            return ir.Assign(self.place, value, path)
        return replace(low.store(self.place, self.at, value), path=path)  # type: ignore[call-arg]


def variable(name: str, start: ir.Expr) -> tuple[Accumulator, ir.Block]:
    """A new variable, and the statements that declare it and set it to `start`."""
    var = ir.Var(start.type, name)
    return Accumulator(var), (ir.Declare(var), ir.Assign(var, start))


def accumulators(nest: ir.Nest) -> tuple[dict[ir.Reduction, Accumulator], list[ir.Stmt]]:
    """A variable for each reduction, and the statements that start them at their identities."""
    accs, start = {}, list[ir.Stmt]()
    for reduction in nest.reductions:
        accs[reduction], declare = variable(reduction.var.name, reduction.reducer.identity)
        start += declare
    return accs, start


def combine(reducer: ir.Reducer, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """`a` and `b` joined by the reducer. A built-in operator joins fixed arrays item by item."""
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
    """Joins a power-of-two number of values pairwise, as in `(a + b) + (c + d)`."""
    while len(values) > 1:
        values = [combine(reducer, a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def fold_into(nest: ir.Nest, accs: Mapping[ir.Reduction, Accumulator]) -> ir.Block:
    """The nest's body, rewritten to join each iteration's contribution to the accumulators.

    Where order matters and an iteration may fold several times, its contributions are first joined
    in a variable of their own. The reduction's order is defined for one value from each iteration.
    """
    first: list[ir.Stmt] = []
    last: list[ir.Stmt] = []
    targets: dict[ir.Var, tuple[ir.Reducer, Accumulator]] = {}
    looped = {
        fold.var
        for loop in walk.walk(nest.body)
        if isinstance(loop, ir.For | ir.Loop)
        for fold in walk.find(loop, ir.Fold)
    }
    for reduction, acc in accs.items():
        reducer = reduction.reducer
        count = sum(fold.var is reduction.var for fold in walk.find(nest.body, ir.Fold))
        if not reducer.exact and (count > 1 or reduction.var in looped):
            part, start = variable(f"{reduction.var.name}_part", reducer.identity)
            first += start
            last.append(acc.set(combine(reducer, acc.get(), part.get())))
            acc = part
        targets[reduction.var] = reducer, acc

    def change(node: ir.Node) -> ir.Node | ir.Block:
        if not isinstance(node, ir.Fold) or node.var not in targets:
            return node
        reducer, acc = targets[node.var]
        old = acc.get()
        for key in node.path:
            old = build.member(old, key)
        update = replace(acc.set(combine(reducer, old, node.value), node.path), span=node.span)
        return low.when(node.guard or build.TRUE, (update,))

    return (*first, *walk.rewrite(nest.body, change), *last)


def in_order(nest: ir.Nest, loops: Callable[[ir.Block], ir.Block]) -> ir.Block:
    """Runs a nest from left to right, and binds its results. `loops` wraps the body in loops."""
    accs, start = accumulators(nest)
    results = [ir.Let(reduction.var, acc.get()) for reduction, acc in accs.items()]
    return (*start, *loops(fold_into(nest, accs)), *results)


def plain_loops(axes: Sequence[ir.Axis], body: ir.Block) -> ir.Block:
    for axis in reversed(axes):
        body = low.loop(axis.var, 0, axis.count, body)
    return body


def boxed(type: Type) -> tuple[Type, ir.Path]:
    """The element type of a buffer that holds values of `type`, and the path to the value.

    A buffer's element cannot be a fixed array, so a struct wraps it.
    """
    return (
        (Struct("Box", (("value", type),)), ("value",)) if isinstance(type, Fixed) else (type, ())
    )


def store_contributions(nest: ir.Nest) -> ir.Block:
    """Splits a nest in two: one stores what each iteration contributes, and one reduces that.

    The order of the reduction is unchanged. The first nest has no reductions left, so a schedule
    may spread its iterations in any way.
    """
    shape = tuple(axis.count for axis in nest.axes)
    axes = walk.fresh(nest.axes)
    accs: dict[ir.Reduction, Accumulator] = {}
    allocs: list[ir.Stmt] = []
    start: list[ir.Stmt] = []
    stores: list[ir.Stmt] = []
    folds: list[ir.Stmt] = []
    for reduction in nest.reductions:
        name, type = f"{reduction.var.name}_parts", reduction.var.type
        element, path = boxed(type)
        buffer = ir.Buffer(name, element, len(shape))
        accs[reduction], declare = variable(name, reduction.reducer.identity)
        allocs.append(ir.Alloc(buffer, shape, span=nest.span))
        start += declare
        here = tuple(axis.var for axis in nest.axes)
        stores.append(ir.Store(buffer, here, accs[reduction].get(), path))
        there = tuple(axis.var for axis in axes)
        folds.append(ir.Fold(reduction.var, ir.Load(type, buffer, there, path)))
    work = replace(nest, body=(*start, *fold_into(nest, accs), *stores), reductions=())
    return (*allocs, work, ir.Nest(axes, tuple(folds), nest.reductions, span=nest.span))


def is_group(nest: ir.Nest) -> bool:
    """Whether the nest has parallel loops inside, so that a GPU gives each iteration a group."""
    return bool(inner_nests(nest.body))
