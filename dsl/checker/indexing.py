"""Subscripts: integers, slices, `None`, `...` and arrays of integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import ir
from ..ir import build
from ..ir.poly import Poly
from ..span import Span
from ..types import BOOL, is_integer
from . import arrays, extents, handles, promotion
from .context import Context
from .values import Array, Index, Value


@dataclass(frozen=True)
class _Stride:
    """A sliced axis: its element k is the source's `start + step * k`."""

    start: ir.Expr
    step: ir.Expr
    count: ir.Expr


def _bound(cx: Context, value: Value, extent: ir.Expr, name: str) -> int | Poly | None:
    """A slice's bound. A literal stays an int, to be clipped as in NumPy. Any other is checked."""
    if value is None:
        return None
    if type(value) is int:
        return min(max(value, -(2**62)), 2**62)
    bound = extents.poly(cx, promotion.integer(cx, value, "a slice bound"))
    if cx.options.checks:
        expr, conditions = extents.bind(cx, bound, "bound"), []
        if not extents.is_size(cx, bound):
            conditions.append(build.op("ge", expr, 0))
        if not extents.is_size(cx, extents.poly(cx, extent) - bound):
            conditions.append(build.op("le", expr, extent))
        message = ("the slice bound ", expr, f" is out of bounds for {name}, of size ", extent)
        cx.check(build.all_of(conditions), *message, kind="bounds")
    return bound


def _slice(cx: Context, item: slice, extent: ir.Expr, name: str) -> _Stride:
    step = Poly.number(1)
    if item.step is not None:
        step = extents.poly(cx, promotion.integer(cx, item.step, "a slice's step"))
    if step == 0:
        raise cx.error("a slice's step cannot be zero")
    if step.constant is None:
        expr = extents.bind(cx, step, "step")
        cx.check(build.op("gt", expr, 0), "a computed slice step must be positive, but is ", expr)
    if item.start is None and item.stop is None and step == 1:
        return _Stride(extents.ZERO, extents.ONE, extent)
    n = extents.poly(cx, extent)
    start, stop = (_bound(cx, bound, extent, name) for bound in (item.start, item.stop))

    # Each bound is clipped at one end only. Past the other end, the count comes out as zero anyway.
    def low(bound: int | Poly) -> Poly:
        if isinstance(bound, Poly):
            return bound
        return extents.clamp(cx, n + bound) if bound < 0 else Poly.number(bound)

    def high(bound: int | Poly) -> Poly:
        if isinstance(bound, Poly):
            return bound
        return n + bound if bound < 0 else extents.apply(cx, "min", n, Poly.number(bound))

    def after(bound: int | Poly) -> int | Poly:
        return n if isinstance(bound, int) and bound == -1 else bound + 1

    if step.constant is None or step.constant > 0:
        first = low(0 if start is None else start)
        count = extents.count(cx, (n if stop is None else high(stop)) - first, step)
    else:
        top = n if start is None else high(after(start))
        top = extents.apply(cx, "min", n, top) if isinstance(start, Poly) else top
        first = top - 1
        count = extents.count(cx, top - low(0 if stop is None else after(stop)), -step)
    return _Stride(
        extents.bind(cx, first, "start"), extents.bind(cx, step), extents.bind(cx, count)
    )


def _is_inside(cx: Context, index: ir.Expr, extent: ir.Expr) -> bool:
    """Whether a constant, or a value under a constant mask, is surely inside its axis."""
    index = cx.known.definitions.get(index, index) if isinstance(index, ir.Var) else index
    most = index.args[1] if isinstance(index, ir.Op) and index.name == "and" else index
    known = isinstance(most, ir.Const) and isinstance(extent, ir.Const)
    return known and 0 <= build.value_of(most) < build.value_of(extent)


def _guard(cx: Context, array: Array, checked: dict[int, ir.Expr], site: Span) -> ir.Expr | None:
    """The condition that the `checked` subscripts are in bounds, or None if it is not needed."""
    inside = (_is_inside(cx, k, array.shape[axis]) for axis, k in checked.items())
    if not cx.options.checks or all(inside):
        return None
    name, commas = array.title, (", ",) * (len(checked) - 1)
    if len(checked) == array.rank:
        start, end = ("index (", ")") if commas else ("index ", "")
        middle = f"{end} is out of bounds for {name}, which has shape ("
        pieces = (start, *commas, middle, *commas, ")" if commas else ",)")
    else:
        axes = f"{'axes' if commas else 'axis'} {', '.join(map(str, checked))}"
        middle = f" is out of bounds for {axes} of {name}, of size "
        pieces = ("index ", *commas, middle, *commas, "")
    shape = tuple(array.shape[axis] for axis in checked)
    return ir.InBounds(BOOL, tuple(checked.values()), shape, ir.Failure("bounds", pieces, site))


def _position(cx: Context, value: Value, extent: ir.Expr, keep: bool) -> ir.Expr:
    index = promotion.integer(cx, value, "an index")
    if type(value) is not int:
        return cx.let(index, "index") if keep else cx.reusable(index, "index")
    if isinstance(extent, ir.Const) and not -extent.value <= value < extent.value:
        raise cx.error(f"the index {value} is out of bounds for an axis of size {extent.value}")
    return build.op("sub", extent, -value) if value < 0 else index


def _index_array(cx: Context, value: Value, target: Array | None) -> Array:
    array = arrays.as_array(cx, value)
    if not is_integer(array.type):
        help = "use `where`, since a mask has no fixed size" if array.type is BOOL else None
        raise cx.error(f"an array index must hold integers, but this holds {array.type}", help)
    if target and (array.root is None or handles.may_overlap(cx, array.root, target.root)):
        return array if array.table is not None else arrays.compute(cx, array)
    return array


def _expand(cx: Context, array: Array, items: list[tuple[Value, Span]]) -> list[tuple[Value, Span]]:
    """Puts a whole slice after `...`, or at the end, for each axis that has no subscript."""
    dots = [k for k, (item, _) in enumerate(items) if item is ...]
    used = sum(item is not None and item is not ... for item, _ in items)
    if len(dots) > 1:
        raise cx.error("a subscript can hold only one `...`")
    if used > array.rank:
        axes = f"{array.rank} {'axis' if array.rank == 1 else 'axes'}"
        raise cx.error(f"too many indices: {array.title} has {axes}, but this gives {used}")
    at = dots[0] + 1 if dots else len(items)
    return [*items[:at], *[(slice(None), cx.span)] * (array.rank - used), *items[at:]]


def subscript(
    cx: Context,
    array: Array,
    values: Sequence[Value],
    spans: Sequence[Span] | None = None,
    store: bool = False,
) -> Value:
    """`array[values]`: a place or a value if every axis gets an integer, else an array."""
    items = _expand(cx, array, list(zip(values, spans or [cx.span] * len(values), strict=True)))
    site, name = cx.site, array.title

    def picks(item: Value) -> bool:
        listed = isinstance(item, tuple) or arrays.is_array(item)
        return listed and not (isinstance(item, Array) and item.rank == 0)

    def is_basic(item: Value) -> bool:
        return item is None or item is ... or isinstance(item, slice)

    single = not any(is_basic(item) or picks(item) for item, _ in items)
    shape: list[ir.Expr] = []
    strides: dict[int, tuple[int, _Stride]] = {}  # by source axis, with the result's axis
    positions: dict[int, ir.Expr] = {}
    pickers: dict[int, Array] = {}
    places: list[int] = []  # the positions of the items that are integers or arrays
    lead = axis = 0
    for k, (item, span) in enumerate(items):
        with cx.at(span):
            if item is None:
                shape.append(extents.ONE)
            elif isinstance(item, slice):
                strides[axis] = len(shape), _slice(cx, item, array.shape[axis], name)
                shape.append(strides[axis][1].count)
            elif item is not ...:
                if picks(item):
                    pickers[axis] = _index_array(cx, item, array if store else None)
                else:
                    positions[axis] = _position(cx, item, array.shape[axis], keep=not single)
                lead = lead if places else len(shape)
                places.append(k)
        axis += item is not None and item is not ...
    if single:
        return arrays.guarded(cx, array, (*positions.values(),), _guard(cx, array, positions, site))

    # As in NumPy, the picked axes stay in place if their subscripts are neighbours, else go first.
    picked: Index = ()
    for picker in pickers.values():
        picked = extents.broadcast(cx, picked, picker.shape)
    if places and places[-1] - places[0] >= len(places):
        lead = 0

    def pick(axis: int, at: Index) -> ir.Expr:
        picker = pickers[axis]
        value = arrays.element(cx, picker, extents.spread(cx, at, picked, picker.shape))
        index = cx.let(promotion.integer(cx, value, "an index"), "index")
        if picker.table is None or picker.table.min() >= 0:
            return index
        wrapped = build.op("add", index, array.shape[axis])
        return cx.let(build.select(build.op("lt", index, 0), wrapped, index), "index")

    def item_at(index: Index) -> Value:
        at, rest = index[lead : lead + len(picked)], index[:lead] + index[lead + len(picked) :]
        checked = dict(sorted({**positions, **{axis: pick(axis, at) for axis in pickers}}.items()))
        source = dict(checked)
        for axis, (result_axis, stride) in strides.items():
            source[axis] = cx.shallow(_along(stride, rest[result_axis]))
        full = tuple(source[axis] for axis in range(array.rank))
        return arrays.guarded(cx, array, full, _guard(cx, array, checked, site))

    full_shape = (*shape[:lead], *picked, *shape[lead:])
    result = arrays.derived(cx, array, full_shape, item_at)
    if array.element_rank:
        leading = array.rank - array.element_rank
        inner = range(leading, array.rank)
        if not pickers and all(axis in positions for axis in range(leading)):
            return _as_value(result)
        if all(axis in strides for axis in inner) and items[-1][0] is not None:
            result = replace(result, element_rank=array.element_rank)
    if pickers:
        is_fixed = result.fixed and all(picker.fixed for picker in pickers.values())
        acts_fixed = result.acts_fixed and all(picker.acts_fixed for picker in pickers.values())
        return replace(result, gather=True, fixed=is_fixed, spilled=acts_fixed and not is_fixed)
    return arrays.tabulated(cx, result) if array.table is not None else result


def _as_value(element: Array) -> Array:
    """Makes one element of an array such as `vec3[n]` act as a value, which a new name copies."""
    sizes = arrays.constant_shape(element.shape)
    if not sizes or 0 in sizes:
        return replace(element, copies=True)
    if math.prod(sizes) <= arrays.UNROLLED:
        return replace(element, fixed=True, copies=False)
    return replace(element, spilled=True, copies=True)


def _along(stride: _Stride, k: ir.Expr) -> ir.Expr:
    if stride.step == build.index(-1):
        return build.op("sub", stride.start, k)
    return build.op("add", build.op("mul", stride.step, k), stride.start)
