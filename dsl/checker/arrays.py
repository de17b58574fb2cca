"""Whole-array expressions, and the loops that finally compute them.

An operation on arrays emits no loop. `a + b` gives a lazy `Array`, whose `item(index)` adds the
items of `a` and `b`, and a slice or a transpose only changes the subscripts. A loop is emitted when
the result is stored or reduced. So `y[:] = 2 * a + b` is one loop with no temporary array.

A fixed array has a constant shape and is a value, as a struct is. `pack` turns one into a single IR
expression. A table is a fixed array whose elements are all literals.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ir
from ..ir import build
from ..types import I64, Fixed, Scalar, Type, with_width
from . import extents, places, promotion, scalars
from .blocks import Nest
from .context import Context
from .loose import Loose, Number, Weak, is_literal, is_loose, is_pending, kind_of, placeholder
from .precision import DType, computed, element_dtype, fixed, fixed_shape, stored
from .records import Storage
from .values import Array, Index, Place, Value, describe

UNROLLED = 64  # a fixed array with more elements gets a loop
_LONGEST_CHAIN = 200
_MOST_FIXED_BYTES = 1 << 24


def constant_shape(shape: Index) -> tuple[int, ...] | None:
    sizes = tuple(map(build.value_of, shape))
    return None if None in sizes else sizes


def is_array(value: Value) -> bool:
    """Whether operations on the value go element by element."""
    return isinstance(value, Array) or (
        isinstance(value, ir.Expr) and isinstance(value.type, Fixed)
    )


def element(cx: Context, array: Array, index: Index) -> Value:
    return places.read(cx, array.item(index))


# Making arrays


def over(buffer: ir.Buffer, shape: Index, dtype: DType, name: str) -> Array:
    """An array that is the whole of a buffer."""

    def item(index: Index) -> Place:
        return Place(buffer, dtype, buffer.name, index)

    return Array(shape, dtype, item, name, buffer, whole=True)


def allocate(cx: Context, shape: Index, dtype: DType, name: str = "") -> Array:
    extents.check_rank(cx, len(shape))
    buffer = ir.Buffer(name or "temporary", stored(dtype), len(shape))
    cx.emit(ir.Alloc(buffer, shape))
    cx.storage[buffer] = Storage(shape, cx.block, cx.nest, allocated=True)
    return over(buffer, shape, dtype, name)


def table(cx: Context, values: Any, name: str = "") -> Array:
    """A fixed array of literals, from a NumPy array of objects."""
    kind = promotion.widest(values.flat)
    if kind is not int:
        with np.errstate(invalid="ignore"):  # comparing a NaN raises that flag
            values = np.frompyfunc(lambda v: v if abs(v.real) > 2**1023 else kind(v), 1, 1)(values)
    constants: dict[Type, ir.Const] = {}

    def whole(type: Scalar) -> ir.Const:
        def nested(part: Any) -> Any:
            if isinstance(part, list):
                return tuple(map(nested, part))
            return build.value_of(promotion.convert(cx, part, type))

        if type not in constants:
            constants[type] = ir.Const(fixed(type, values.shape), nested(values.tolist()), name)
        return constants[type]

    def item(index: Index) -> Value:
        position = constant_shape(index)
        if position is None:
            return Weak(kind, lambda type: ir.Member(type, whole(type), index))
        inside = all(0 <= k < n for k, n in zip(position, values.shape, strict=True))
        number: Number = values[position] if inside else kind()  # if not, a guard has failed
        return number

    shape = tuple(map(build.index, values.shape))
    loose = placeholder(kind, pending=False)
    return Array(
        shape, promotion.default(cx, kind), item, name, fixed=True, loose=loose, table=values
    )


def from_items(cx: Context, items: Sequence[Value]) -> Value:
    """The fixed array `[a, b, c]`."""
    if not items:
        raise cx.error(
            "a fixed array needs at least one element", "use `zeros(0)` for an empty array"
        )
    rows = [from_items(cx, item) if isinstance(item, tuple) else item for item in items]
    shapes = [as_array(cx, row).shape if is_array(row) else () for row in rows]
    inner = constant_shape(shapes[0])
    if inner is None or 0 in inner or any(shape != shapes[0] for shape in shapes):
        raise cx.error("the items of a fixed array must all have the same constant shape")
    extents.check_rank(cx, len(inner) + 1)
    if all(is_literal(row) or (isinstance(row, Array) and row.table is not None) for row in rows):
        literals: list[object] = [row.table if isinstance(row, Array) else row for row in rows]
        return table(cx, np.array(literals, dtype=object))
    samples = [row.loose if isinstance(row, Array) else row for row in rows]
    if all(map(is_loose, samples)) and any(map(is_pending, samples)):
        sample = placeholder(promotion.widest(samples))
        shape = build.index(len(rows)), *shapes[0]
        return lazy(cx, shape, sample, lambda _: sample, is_fixed=True)
    type = fixed(promotion.common(cx, rows), inner)
    return build.make(Fixed(type, len(rows)), [promotion.convert(cx, row, type) for row in rows])


def lazy(
    cx: Context,
    shape: Index,
    sample: Loose | ir.Expr,
    item: Callable[[Index], Value],
    is_fixed: bool = False,
) -> Array:
    """A lazy array whose elements are like `sample`."""
    extents.check_rank(cx, len(shape))
    if not is_loose(sample):
        return Array(shape, sample.type, item, fixed=is_fixed)
    loose = placeholder(kind_of(sample), is_pending(sample))
    return Array(shape, promotion.default(cx, loose.kind), item, fixed=is_fixed, loose=loose)


def as_array(cx: Context, value: Value) -> Array:
    """Any number, struct or array as an array. A scalar has no axes."""
    if isinstance(value, tuple):
        value = from_items(cx, value)
    if isinstance(value, Array):
        return value
    if isinstance(value, ir.Expr) and isinstance(value.type, Fixed):
        name = getattr(value, "name", "")
        value = Place(cx.let(value), value.type, name, read_only=places.NOT_VARIABLE)
    if isinstance(value, Place):
        if fixed_shape(value.dtype):
            return places.items(cx, value)
        value = places.load(cx, value)
    if not (isinstance(value, ir.Expr) or is_loose(value)):
        raise cx.error(f"expected an array, but this is {describe(value)}")
    single = cx.let(value) if isinstance(value, ir.Expr) else value
    return lazy(cx, (), single, lambda _: single, is_fixed=True)


def rearranged(cx: Context, array: Array, shape: Index, source: Callable[[Index], Index]) -> Array:
    """A view whose element `index` is the array's element `source(index)`."""
    return derived(cx, array, shape, lambda at: array.item(tuple(map(cx.shallow, source(at)))))


def derived(cx: Context, array: Array, shape: Index, item: Callable[[Index], Value]) -> Array:
    """An array whose items are picked from those of `array`. It is a view if `array` is one."""
    extents.check_rank(cx, len(shape))
    sizes = constant_shape(shape)
    can_be_fixed = sizes is not None and 0 not in sizes
    stays_fixed = array.fixed and can_be_fixed
    copies = array.copies or (array.fixed and not stays_fixed)
    array = array if can_be_fixed else replace(array, spilled=False)
    array = replace(array, element_rank=0) if array.element_rank else array
    return replace(
        array, shape=shape, item=item, whole=False, table=None, fixed=stays_fixed, copies=copies
    )


def fields(cx: Context, array: Array, name: str) -> Array:
    """One field of every element. A field that is a fixed array adds axes."""
    dtype = places.field_type(cx, array.dtype, name)

    def item(index: Index) -> Value:
        owner = array.item(index[: array.rank])
        if not isinstance(owner, Place):
            owner = Place(promotion.convert(cx, owner, array.type), array.dtype, "")
        place = places.field(cx, owner, name)
        place = replace(place, dtype=element_dtype(dtype), path=place.path + index[array.rank :])
        return place if array.root is not None else places.load(cx, place)

    shape = (*array.shape, *map(build.index, fixed_shape(dtype)))
    result = derived(cx, array, shape, item)
    title = array.name and f"{array.name}.{name}"
    return replace(result, dtype=element_dtype(dtype), name=title, loose=None)


def stretched(cx: Context, array: Array, shape: Index) -> Array:
    """The array broadcast to a shape that it is known to fit."""
    if array.shape == shape:
        return array
    return rearranged(cx, array, shape, lambda index: extents.spread(cx, index, shape, array.shape))


def converted(cx: Context, array: Array, dtype: DType) -> Array:
    """A lazy array whose elements are converted to `dtype`, as storing them would."""

    def item(index: Index) -> Value:
        value = promotion.convert(cx, element(cx, array, index), stored(dtype))
        return promotion.convert(cx, value, computed(dtype))

    with cx.gather():
        promotion.convert(cx, array.loose or ir.Var(array.type, "sample"), stored(dtype))
    depth = array.depth + 1
    result = Array(array.shape, dtype, item, fixed=array.fixed, spilled=array.spilled, depth=depth)
    return replace(result, element_rank=array.element_rank)


def tabulated(cx: Context, array: Array) -> Array:
    """A fixed array of literals as a table; any other array as it is."""
    if not (array.fixed and array.loose and array.rank) or array.table is not None:
        return array
    sizes = array.sizes
    values = np.empty(sizes, object)
    with cx.gather():
        for position in np.ndindex(sizes):
            values[position] = array.item(tuple(map(build.index, position)))
            if not is_literal(values[position]):
                return array
    return table(cx, values)


def elementwise(cx: Context, run: Callable[..., Value], *args: Value) -> Value:
    """Applies `run`, which takes single values, to each element of the broadcast arguments."""
    if not any(map(is_array, args)):
        return run(*args)
    inputs = [as_array(cx, arg) for arg in args]
    shape: Index = ()
    for array in inputs:
        shape = extents.broadcast(cx, shape, array.shape)
    if not shape:
        return run(*(element(cx, array, ()) for array in inputs))
    is_fixed = all(array.fixed or not array.rank for array in inputs)
    spilled = not is_fixed and all(array.acts_fixed or not array.rank for array in inputs)
    inputs = [as_array(cx, element(cx, a, ())) if not a.rank else a for a in inputs]
    inputs = [compute(cx, a) if a.depth > _LONGEST_CHAIN else a for a in inputs]

    def item(index: Index) -> Value:
        sources = ((a, extents.spread(cx, index, shape, a.shape)) for a in inputs)
        return run(*[element(cx, array, at) for array, at in sources])

    if all(a.table is not None or (not a.rank and is_literal(a.item(()))) for a in inputs):
        with cx.gather():
            first = item((extents.ZERO,) * len(shape))
        if is_literal(first):
            return tabulated(cx, lazy(cx, shape, first, item, is_fixed=True))
    with cx.gather():
        samples = (a.loose or ir.Var(a.type, "sample") if a.rank else a.item(()) for a in inputs)
        sample = run(*samples)
        if is_array(sample):
            sample = promotion.typed(cx, sample)
    if not (isinstance(sample, ir.Expr) or is_loose(sample)):
        raise cx.error(f"to work on arrays this must give one value, but gives {describe(sample)}")
    depth = 1 + max(array.depth for array in inputs)
    element_rank = max(array.element_rank for array in inputs)
    if is_loose(sample):
        return replace(lazy(cx, shape, sample, item, is_fixed), depth=depth, spilled=spilled)

    def typed_item(index: Index) -> Value:
        value = promotion.convert(cx, item(index[: len(shape)]), sample.type)
        for subscript in index[len(shape) :]:
            value = build.member(value, subscript)
        return value

    full = (*shape, *map(build.index, fixed_shape(sample.type)))
    dtype = element_dtype(sample.type)
    result = Array(full, dtype, typed_item, fixed=is_fixed, spilled=spilled, depth=depth)
    return replace(result, element_rank=element_rank) if element_rank else result


def guarded(cx: Context, array: Array, index: Index, guard: ir.Expr | None) -> Value:
    """An item whose subscripts are inside the array only if `guard` holds."""
    if guard is None:
        return array.item(index)
    if array.root is not None:
        place = array.place(index)
        both = guard if place.guard is None else build.all_of([place.guard, guard])
        return replace(place, guard=both)
    zero = array.loose.kind() if array.loose else build.filled(array.type, 0)
    inside = scalars.branch(cx, lambda: element(cx, array, index))
    return scalars.choose(cx, guard, inside, scalars.branch(cx, lambda: zero))


# Loops


@contextmanager
def nest(
    cx: Context, shape: Index, reductions: tuple[ir.Reduction, ...] = (), cooperate: bool = False
) -> Iterator[Index]:
    """Emits a nest over a shape, and yields its indices.

    A nest inside another is serial, unless the outer one is a group. With `cooperate`, it is
    parallel inside any outermost nest, as the inner loop of a reduction along an axis is.
    """
    outer = cx.nest
    serial = outer is not None and not (outer.is_group or (cooperate and outer.outer is None))
    cx.nest = Nest(outer, serial)
    try:
        with cx.gather(control=True) as block:
            names = ("ijkl"[k] if len(shape) <= 4 else f"i{k}" for k in range(len(shape)))
            index = tuple(cx.variable(I64, name) for name in names)
            yield index
    finally:
        cx.nest = outer
    axes = tuple(map(ir.Axis, index, shape))
    cx.emit(ir.Nest(axes, tuple(block.stmts), reductions, serial))


def in_order(cx: Context, sizes: tuple[int, ...], body: Callable[[Index], None]) -> None:
    """Runs `body` on each index of a constant shape, row-major: unrolled, or in plain loops."""
    if math.prod(sizes) <= UNROLLED:
        for position in itertools.product(*map(range, sizes)):
            body(tuple(map(build.index, position)))
        return
    first = (build.index(sizes[0]),)
    one_by_one(cx, first, lambda k: in_order(cx, sizes[1:], lambda rest: body(k + rest)))


def one_by_one(cx: Context, shape: Index, body: Callable[[Index], None]) -> None:
    """As `in_order`, for a shape that is known only at run time."""
    if not shape:
        return body(())
    with cx.gather(control=True) as block:
        var = cx.variable(I64, "k")
        one_by_one(cx, shape[1:], lambda rest: body((var, *rest)))
    cx.emit(ir.For(var, extents.ZERO, shape[0], extents.ONE, tuple(block.stmts)))


def for_each(cx: Context, shape: Index, body: Callable[[Index], None]) -> None:
    if not shape:
        return body(())
    with nest(cx, shape) as index:
        body(index)


def compute(cx: Context, value: Value, name: str = "") -> Array:
    """A new array with the same elements: a value if the array is fixed, else in memory."""
    array = as_array(cx, value)
    return as_array(cx, pack(cx, array)) if array.fixed else materialise(cx, array, name)


def fill(cx: Context, out: Array, array: Array) -> None:
    """Copies an array into a new one of the same shape in memory."""
    for_each(cx, out.shape, lambda at: places.store(cx, out.place(at), element(cx, array, at)))


def materialise(cx: Context, array: Array, name: str = "", dtype: DType | None = None) -> Array:
    result = allocate(cx, array.shape, dtype or array.dtype, name)
    fill(cx, result, array)
    return replace(result, spilled=array.spilled, element_rank=array.element_rank)


def check_fixed_size(cx: Context, sizes: tuple[int, ...], element: DType) -> None:
    if math.prod(sizes) * with_width(stored(element)).dtype.itemsize > _MOST_FIXED_BYTES:
        help = "in a kernel, use `zeros` or `empty`"
        raise cx.error("this is past the limit of 16 MB for a fixed array", help)


def pack(cx: Context, array: Array, to: Type | None = None) -> ir.Expr:
    """An array of constant shape as one value, whose elements have the type `to`."""
    sizes, part = array.sizes, to or array.type
    one_place = array.whole and array.fixed and array.rank
    if one_place and not array.loose and stored(array.dtype) == part:
        first = array.place((extents.ZERO,) * array.rank)
        whole = replace(first, dtype=fixed(part, sizes), path=first.path[: -array.rank])
        return promotion.typed(cx, places.load(cx, whole))
    # In mixed precision, a `real` counts as it is stored.
    check_fixed_size(cx, sizes, cx.world.real if part is promotion.real(cx) else part)

    def part_at(index: Index) -> ir.Expr:
        return promotion.convert(cx, element(cx, array, index), part)

    def nested(index: Index) -> ir.Expr:
        if len(index) == len(sizes):
            return part_at(index)
        items = [nested((*index, build.index(k))) for k in range(sizes[len(index)])]
        return cx.shallow(build.make(fixed(part, sizes[len(index) :]), items))

    if math.prod(sizes) <= UNROLLED or array.table is not None:
        value = nested(())
        return replace(value, name=array.name) if isinstance(value, ir.Const) else value
    with cx.gather():
        any_item = part_at(tuple(ir.Var(I64, "any") for _ in sizes))
    if isinstance(any_item, ir.Const):
        value = any_item
        for size in reversed(sizes):
            value = ir.Const(Fixed(value.type, size), (value.value,) * size)
        return value
    result = cx.declare(fixed(part, sizes), "items")
    cx.emit(ir.Assign(result, build.filled(result.type, 0)))
    in_order(cx, sizes, lambda index: cx.emit(ir.Assign(result, part_at(index), index)))
    return cx.let(result, "items")


def to_fixed(cx: Context, value: Value, to: Fixed) -> ir.Expr:
    array, shape = as_array(cx, value), tuple(map(build.index, to.shape))
    extents.require_fit(cx, array.shape, shape)
    return pack(cx, stretched(cx, array, shape), to.element)
