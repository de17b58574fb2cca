"""Reductions into a fixed array that lives in memory.

    counts = [0.0] * 100
    for i in parallel(n):
        counts[k[i]] += x[i]

A fixed array is normally a variable, and then `updates.py` makes this a reduction. Some uses force
it into memory, where an update is at first a store or a scatter. That is right if each iteration
has elements of its own. If not, a store would race and a float scatter would depend on timing.

So `finish` tests each loop, and marks it "collides". The next pass gathers that loop's updates in a
tally: a reduction whose total is a fixed array, which is applied to the array after the loop. If
the loop also uses the array in another way, it is marked "mixed", and goes back to plain updates.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from .. import ir
from ..analysis.races import touches_own_element
from ..ir import build, effects, walk
from ..span import Span
from ..types import I64, Fixed, Type, has_floats, member_type
from . import arrays, extents, places, reductions
from .blocks import Nest
from .context import Context
from .hints import Hint
from .precision import computed, fixed
from .records import Accumulator
from .refusals import Refusal
from .values import Array, Def, Index, Operator, Place, Value

type Update = Callable[[Context, Place, Operator, Value], None]  # as `updates.update`


def _loop(cx: Context, target: Place | Array) -> tuple[Nest, Hint] | None:
    """The outermost parallel loop inside the target's scope, and the hint for the pair of them."""
    local = cx.storage[target.root].local if isinstance(target.root, ir.Buffer) else None
    nest = cx.nest
    while local and nest and nest.outer is not local.nest:
        nest = nest.outer
    if local is None or nest is None or nest.hint is None or nest.serial:
        return None
    return nest, nest.hint.owner["tally", nest.hint, local.hint]


def may_need(cx: Context, target: Place | Array) -> bool:
    """Whether the target is in a fixed array in memory, from outside a parallel loop."""
    return _loop(cx, target) is not None


def note(cx: Context, target: Place | Array, op: Operator) -> None:
    """Records an update that will need a tally if iterations turn out to collide."""
    if found := _loop(cx, target):
        assert isinstance(target.root, ir.Buffer)
        local = cx.storage[target.root].local
        assert local is not None
        sums = op in ("add", "sub") and has_floats(computed(target.dtype))
        if isinstance(op, Def) or op == "mul" or (sums and "stored" not in local.hint):
            cx.totals[found[0]].updated[target.root] = found[1]


def is_kept(cx: Context, target: Place | Array) -> bool:
    """Whether updates of the target go to a tally."""
    found = _loop(cx, target)
    return found is not None and "collides" in found[1] and "mixed" not in found[1]


def two_operators(cx: Context, name: str, first: Span, second: Span) -> Refusal:
    message = f"`{name}` is reduced with two different operators in one parallel loop"
    return cx.error(message, f"the other is on line {first.line}", second)


def _each_of(reducer: ir.Reducer, length: int) -> ir.Reducer:
    """A reducer for arrays of `length` items, which applies `reducer` to each item."""
    type = Fixed(reducer.type, length)
    identity = ir.Const(type, (reducer.identity.value,) * length)
    if isinstance(reducer.op, str):
        return ir.Reducer(reducer.op, identity)
    a, b, out = (ir.Var(type, name) for name in ("a", "b", "out"))
    k = ir.Var(I64, "k")
    item = ir.Assign(out, build.combine(reducer, build.member(a, k), build.member(b, k)), (k,))
    each = ir.For(k, extents.ZERO, build.index(length), extents.ONE, (item,))
    body = (ir.Declare(out), ir.Assign(out, a), each, ir.Return(out))
    function = ir.Function(f"{reducer.op.name}_each", (a, b), type, body)
    return replace(reducer, op=function, identity=identity)


def _new(cx: Context, place: Place, op: Operator, type: Type) -> Accumulator:
    assert isinstance(place.root, ir.Buffer)
    shape = [build.value_of(size) for size in cx.storage[place.root].shape]
    part = place.root.type
    for key in place.path:
        shape += [part.length] if isinstance(part, Fixed) else []
        part = member_type(part, key)
    reducer = reduce(_each_of, reversed(shape), reductions.reducer(cx, op, type))
    var = ir.Var(fixed(type, tuple(shape)), f"{place.root.name}_all")
    return Accumulator(place, op, ir.Reduction(var, reducer), cx.span, tuple(shape))


def _listed(cx: Context, tally: Accumulator, paths: list[ir.Path]) -> ir.Reduction:
    """The present loop's reduction for this tally's place and operator, made if it is new."""
    nest, place = cx.nest, tally.place
    assert nest is not None and isinstance(place.root, ir.Buffer)
    for other in cx.totals[nest].tallies.values():
        clash = other.place.root is place.root and other.op != tally.op
        if clash and any(effects.overlap(a, b) for a in other.paths for b in paths):
            # Not raised, as the rest of the loop may show that it is no reduction.
            cx.errors.append(two_operators(cx, place.root.name, other.span, tally.span))
    key = place.root, tally.op, *(k if isinstance(k, str) else None for k in place.path)
    if key not in cx.totals[nest].tallies:
        reduction = replace(tally.reduction, var=replace(tally.reduction.var))
        cx.totals[nest].tallies[key] = replace(tally, reduction=reduction, paths=[])
    cx.totals[nest].tallies[key].paths += paths
    return cx.totals[nest].tallies[key].reduction


def add(cx: Context, place: Place, op: Operator, operand: ir.Expr) -> None:
    if op == "add" and getattr(operand.type, "kind", "") == "complex":
        # As two float sums, it updates one element. A complex sum would combine whole tallies.
        operand = cx.let(operand)
        for part in ("real", "imag"):
            add(cx, places.field(cx, place, part), op, build.member(operand, part))
        return
    path = (*place.index, *place.path)
    subscripts = tuple(key for key in path if not isinstance(key, str))
    reduction = _listed(cx, _new(cx, place, op, operand.type), [path])
    if isinstance(reduction.reducer.op, str):
        return cx.emit(ir.Fold(reduction.var, operand, subscripts, place.guard))
    one = cx.declare(reduction.var.type, "one")
    cx.emit(ir.Assign(one, reduction.reducer.identity))
    cx.emit(ir.Assign(one, operand, subscripts, place.guard))
    cx.emit(ir.Fold(reduction.var, one))


def _join(cx: Context, tally: Accumulator, update: Update, index: Index) -> None:
    place, subscripts = tally.place, iter(index)
    at = tuple(next(subscripts) for _ in place.index)
    path = tuple(key if isinstance(key, str) else next(subscripts) for key in place.path)
    total: ir.Expr = tally.reduction.var
    total = reduce(build.member, index, total)
    update(cx, replace(place, index=at, path=path, guard=None), tally.op, total)


def finish(cx: Context, nest: Nest, result: ir.Nest, update: Update) -> None:
    """After a parallel loop, learns which arrays need tallies, and applies the loop's own.

    The tally of an inner loop is added to that of the loop around it.
    """
    for buffer, hint in cx.totals[nest].updated.items():
        if "collides" in hint:
            if buffer in walk.names(result):
                hint.mark("mixed")
        elif not touches_own_element(ir.Kernel("", tuple(walk.free(result)), (result,)), buffer):
            hint.mark("collides")
    for tally in cx.totals[nest].tallies.values():
        cx.known.homes[tally.reduction.var] = cx.block
        if _loop(cx, tally.place):
            cx.emit(ir.Fold(_listed(cx, tally, tally.paths).var, tally.reduction.var))
        else:
            arrays.in_order(cx, tally.shape, partial(_join, cx, tally, update))
