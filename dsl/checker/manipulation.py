"""Built-in functions that make arrays or rearrange them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .. import ir
from ..ir import build
from ..ir.poly import Poly
from ..types import F32, I64, UNTYPED, Scalar
from . import arrays, extents, indexing, ordering, places, promotion, scalars
from .context import Context
from .loose import is_loose
from .precision import TYPES, DType, element_dtype, fixed_dtype, fixed_shape, stored
from .values import Array, Index, Value, describe, known


def flag(cx: Context, value: Value, what: str) -> bool:
    if not isinstance(known(value), bool | int):
        raise cx.error(f"{what} must be True or False, known at compile time")
    return bool(known(value))


def axis_of(cx: Context, axis: Value, rank: int) -> int:
    number = promotion.constant_integer(cx, axis, "an axis")
    if not -rank <= number < rank:
        raise cx.refuse(f"axis {number} is out of bounds for an array with {rank} axes")
    return number % rank


def axes_of(cx: Context, axis: Value, rank: int) -> tuple[int, ...]:
    """The axes that an integer, a tuple or None (for all) names."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(axis_of(cx, k, rank) for k in (axis if isinstance(axis, tuple) else (axis,)))
    if len(set(axes)) < len(axes):
        raise cx.refuse("an axis is named twice")
    return axes


def _sizes(cx: Context, shape: Value) -> tuple[Value, ...]:
    if arrays.is_array(shape) and (array := arrays.as_array(cx, shape)).fixed and array.rank == 1:
        return tuple(arrays.element(cx, array, (build.index(k),)) for k in range(*array.sizes))
    return shape if isinstance(shape, tuple) else (shape,)


def _shape(cx: Context, shape: Value) -> Index:
    result, negative = [], "a size cannot be negative, but this is "
    for value in _sizes(cx, shape):
        size = extents.poly(cx, promotion.integer(cx, value, "a size"))
        result.append(extents.bind(cx, size))
        if size.constant is not None and size.constant < 0:
            raise cx.refuse(f"{negative}{size.constant}")
        if size.constant is None and result[-1] not in cx.known.sizes:
            cx.check(build.op("ge", result[-1], 0), negative, result[-1])
    extents.check_rank(cx, len(result))
    return tuple(result)


def _or_default(cx: Context, dtype: Value) -> DType:
    if dtype is not None:
        return promotion.as_type(cx, dtype)
    return UNTYPED if cx.world.real is F32 else cx.world.real


def _layout(cx: Context, shape: Value, dtype: Value) -> tuple[Index, DType]:
    dtype = _or_default(cx, dtype)
    return _shape(cx, shape) + tuple(map(build.index, fixed_shape(dtype))), element_dtype(dtype)


def _element_rank(dtype: Value) -> int:
    return len(fixed_shape(dtype)) if isinstance(dtype, TYPES) else 0


def empty(cx: Context, shape: Value, dtype: Value = None) -> Array:
    array = arrays.allocate(cx, *_layout(cx, shape, dtype), cx.frame.naming)
    return replace(array, name="", element_rank=_element_rank(dtype))


def full(cx: Context, shape: Value, fill_value: Value, dtype: Value = None) -> Array:
    value = arrays.as_array(cx, fill_value)
    if dtype is None and not (value.loose and value.loose.kind is float):
        dtype = value.dtype
    sizes, element = _layout(cx, shape, dtype)
    extents.require_fit(cx, value.shape, sizes)
    result = arrays.converted(cx, arrays.stretched(cx, value, sizes), element)
    result = replace(result, element_rank=_element_rank(dtype))
    return replace(result, fixed=False, spilled=False) if sizes else _stored(cx, result)


def _stored(cx: Context, array: Array) -> Array:
    return replace(arrays.materialise(cx, array, cx.frame.naming), name="")


def filled(number: int, cx: Context, shape: Value, dtype: Value = None) -> Array:
    dtype = _or_default(cx, dtype)
    element = stored(element_dtype(dtype))
    is_number = isinstance(element, Scalar) and element.kind != "bool"
    return full(cx, shape, number if is_number else build.filled(element, number), dtype)


def like(cx: Context, x: Value, dtype: Value) -> dict[str, Value]:
    array = arrays.as_array(cx, x)
    if dtype is not None:
        return {"shape": array.shape, "dtype": dtype}
    leading = array.rank - array.element_rank
    if not (inner := arrays.constant_shape(array.shape[leading:])) or 0 in inner:
        return {"shape": array.shape, "dtype": array.dtype}
    return {"shape": array.shape[:leading], "dtype": fixed_dtype(array.dtype, inner)}


def _detached(cx: Context, array: Array) -> Array:
    """The same elements as a lazy array, so that a name gets a copy and not a view."""
    if array.root is None:
        return array
    item = partial(arrays.element, cx, array)
    detached = Array(array.shape, array.dtype, item, fixed=array.fixed, spilled=array.spilled)
    return replace(detached, element_rank=array.element_rank)


def copy(cx: Context, x: Value, /) -> Value:
    if not isinstance(x, Array):
        return x
    return _detached(cx, x) if x.rank else _stored(cx, x)


def arange(
    cx: Context, start: Value, stop: Value = None, step: Value = 1, *, dtype: Value = None
) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = (ordering.hold(cx, value) for value in (start, stop, step))
    if known(step) == 0:
        raise cx.refuse("the step of `arange` cannot be zero")
    moves = promotion.typed(cx, scalars.apply(cx, "ne", step, 0))
    cx.check(moves, "the step of `arange` cannot be zero")
    type = promotion.common(cx, [start, stop, step])
    if isinstance(type, Scalar) and type.is_integer:
        first, last, stride = (
            extents.poly(cx, promotion.convert(cx, v, I64)) for v in (start, stop, step)
        )
        count = extents.range_length(cx, first, last, stride)
    else:
        length = scalars.apply(cx, "div", scalars.apply(cx, "sub", stop, start), step)
        whole = promotion.cast(cx, scalars.apply(cx, "ceil", length), I64)
        count = extents.clamp(cx, extents.poly(cx, whole))
    dtype = type if dtype is None else promotion.as_type(cx, dtype)
    floats = isinstance(type, Scalar) and type.kind == "float"
    wide = promotion.meet(cx, ir.element_of(stored(dtype)), float) if floats else type

    def item(index: Index) -> Value:
        k = promotion.convert(cx, index[0], promotion.join(cx, wide, type) if floats else I64)
        return scalars.apply(cx, "add", start, scalars.apply(cx, "mul", k, step))

    values = Array((extents.bind(cx, count),), type, item)
    return arrays.converted(cx, values, dtype)


def length(cx: Context, x: Value, /) -> Value:
    if isinstance(x, tuple):
        return len(x)
    shape = arrays.as_array(cx, x).shape
    if not shape:
        raise cx.error(f"only an array with an axis has a length, but this is {describe(x)}")
    return shape[0]


def size(cx: Context, x: Value, /, axis: Value = None) -> Value:
    array = arrays.as_array(cx, x)
    return extents.product(cx, [array.shape[k] for k in axes_of(cx, axis, array.rank)])


def permute_dims(cx: Context, x: Value, /, axes: Value) -> Array:
    array = arrays.as_array(cx, x)
    order = axes_of(cx, _sizes(cx, axes), array.rank)
    if len(order) != array.rank:
        raise cx.refuse(f"`permute_dims` needs all {array.rank} axes, but this gives {len(order)}")
    shape = tuple(array.shape[k] for k in order)
    return arrays.rearranged(
        cx, array, shape, lambda at: tuple(at[order.index(k)] for k in range(len(at)))
    )


def moveaxis(cx: Context, x: Value, source: Value, destination: Value) -> Array:
    array = arrays.as_array(cx, x)
    sources, targets = (axes_of(cx, _sizes(cx, axes), array.rank) for axes in (source, destination))
    if len(sources) != len(targets):
        raise cx.refuse("`moveaxis` needs as many destinations as sources")
    order = [k for k in range(array.rank) if k not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return permute_dims(cx, array, tuple(order))


def expand_dims(cx: Context, x: Value, /, axis: Value = 0) -> Value:
    array, axes = arrays.as_array(cx, x), _sizes(cx, axis)
    rank = array.rank + len(axes)
    new = axes_of(cx, axes, rank)
    return indexing.subscript(cx, array, [None if k in new else slice(None) for k in range(rank)])


def squeeze(cx: Context, x: Value, /, axis: Value) -> Array:
    array = arrays.as_array(cx, x)
    gone = axes_of(cx, _sizes(cx, axis), array.rank)
    ones = [build.op("eq", array.shape[k], 1) for k in gone]
    extents.require(cx, ones, "only an axis of size 1 can be squeezed out of shape {}", array.shape)
    kept = [k for k in range(array.rank) if k not in gone]

    def source(at: Index) -> Index:
        return tuple(extents.ZERO if k in gone else at[kept.index(k)] for k in range(array.rank))

    return arrays.rearranged(cx, array, tuple(array.shape[k] for k in kept), source)


def broadcast_to(cx: Context, x: Value, /, shape: Value) -> Array:
    array, sizes = arrays.as_array(cx, x), _shape(cx, shape)
    extents.require_fit(cx, array.shape, sizes)
    result = replace(arrays.stretched(cx, array, sizes), fixed=False, spilled=False, table=None)
    return places.protected(result, "it is broadcast")


def flip(cx: Context, x: Value, /, axis: Value = None) -> Array:
    array = arrays.as_array(cx, x)
    axes = axes_of(cx, axis, array.rank)
    last = {k: extents.bind(cx, extents.poly(cx, array.shape[k]) - 1, "last") for k in axes}

    def source(at: Index) -> Index:
        return tuple(build.op("sub", last[k], i) if k in last else i for k, i in enumerate(at))

    return arrays.rearranged(cx, array, array.shape, source)


def _unravel(cx: Context, flat: ir.Expr, shape: Index) -> Index:
    """The subscripts of a row-major position. An axis of size 1 costs nothing."""
    long = [k for k, extent in enumerate(shape) if extent != extents.ONE]
    if len(long) <= 1:
        return tuple(flat if k in long else extents.ZERO for k in range(len(shape)))
    flat = cx.let(flat, "flat")
    return tuple(
        build.op("unravel", flat, extents.product(cx, shape[k + 1 :]), shape[k])
        if k in long
        else extents.ZERO
        for k in range(len(shape))
    )


def merged(cx: Context, array: Array, parts: Sequence[Index]) -> Array:
    """A view in which each run of axes, whose sizes are one of `parts`, is merged into one axis."""

    def source(at: Index) -> Index:
        return tuple(k for i, part in zip(at, parts, strict=True) for k in _unravel(cx, i, part))

    return arrays.rearranged(cx, array, tuple(extents.product(cx, part) for part in parts), source)


def reshape(cx: Context, x: Value, /, shape: Value) -> Array:
    array, sizes = arrays.as_array(cx, x), _sizes(cx, shape)
    unknown = [k for k, size in enumerate(sizes) if is_loose(size) and size == -1]
    if len(unknown) > 1:
        raise cx.refuse("only one size of a new shape can be -1")
    new = _shape(cx, tuple(1 if k in unknown else size for k, size in enumerate(sizes)))
    total = extents.product(cx, array.shape)
    if unknown:
        rest = extents.poly(cx, extents.product(cx, new))
        quotient = extents.bind(cx, extents.apply(cx, "floordiv", extents.poly(cx, total), rest))
        new = (*new[: unknown[0]], quotient, *new[unknown[0] + 1 :])
    fits = [extents.same(cx, total, extents.product(cx, new))]
    if fits != [build.TRUE] and sum(size != extents.ONE for size in new) > 1:
        # A product that has wrapped can equal the total too. Dividing it again shows that.
        left = total
        for size in new:
            left = cx.shallow(build.op("floordiv", left, build.op("max", size, 1)))
        empty = build.any_of(build.op("eq", size, 0) for size in new)
        fits.append(build.any_of([empty, build.op("ge", left, 1)]))
    extents.require(cx, fits, "cannot reshape shape {} to {}", array.shape, new)

    # Axes that the two shapes share at either end keep their subscripts.
    old, most = array.shape, min(array.rank, len(new))
    head = next((k for k in range(most) if old[k] != new[k]), most)
    tail = next((k for k in range(most - head) if old[-1 - k] != new[-1 - k]), most - head)

    def source(at: Index) -> Index:
        flat = extents.row_major(cx, at[head : len(new) - tail], new[head : len(new) - tail])
        return at[:head] + _unravel(cx, flat, old[head : len(old) - tail]) + at[len(new) - tail :]

    return arrays.rearranged(cx, array, new, source)


def roll(cx: Context, x: Value, /, shift: Value, axis: Value = None) -> Array:
    array = arrays.as_array(cx, x)
    if axis is None:
        return reshape(cx, roll(cx, reshape(cx, array, -1), shift, 0), array.shape)
    axes, shifts = _sizes(cx, axis), _sizes(cx, shift)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    if len(shifts) != len(axes):
        raise cx.refuse("`roll` needs one shift, or one for each axis")
    totals: dict[int, Poly] = {}
    for k, amount in zip((axis_of(cx, k, array.rank) for k in axes), shifts, strict=True):
        totals[k] = extents.poly(cx, promotion.integer(cx, amount, "a shift")) + totals.get(k, 0)
    amounts = {}
    for k, total in totals.items():
        wrapped = extents.apply(cx, "mod", total, extents.poly(cx, array.shape[k]))
        amounts[k] = extents.bind(cx, wrapped, "shift")

    def back(i: ir.Expr, k: int) -> ir.Expr:
        moved = cx.reusable(build.op("sub", i, amounts[k]))
        return build.select(build.op("lt", moved, 0), build.op("add", moved, array.shape[k]), moved)

    def source(at: Index) -> Index:
        return tuple(back(i, k) if k in amounts else i for k, i in enumerate(at))

    return _detached(cx, arrays.rearranged(cx, array, array.shape, source))


def take(cx: Context, x: Value, indices: Value, /, axis: Value = None) -> Value:
    array = arrays.as_array(cx, x)
    if axis is None and array.rank != 1:
        raise cx.refuse("`take` needs an axis, unless the array has just one")
    k = axis_of(cx, 0 if axis is None else axis, array.rank)
    result = indexing.subscript(cx, array, [*[slice(None)] * k, indices])
    return _detached(cx, result) if isinstance(result, Array) else result
