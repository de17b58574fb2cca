"""Reading and writing one element, field or variable."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from .. import ir
from ..ir import build, walk
from ..types import Scalar, Struct, members
from . import promotion
from .context import Context
from .precision import DType, Soft, computed, element_dtype, fixed_dtype, fixed_shape, stored
from .refusals import suggestion
from .values import Array, Local, Place, Value

NOT_VARIABLE = "it is not a variable"


def part(value: ir.Expr, place: Place) -> ir.Expr:
    """The part of `value` that the place's path leads to."""
    if place.guard is None:
        return reduce(build.member, place.path, value)
    return ir.Member(stored(place.dtype), value, place.path, place.guard)


def note_read(cx: Context, local: Local) -> None:
    """Records a read in each loop between here and the variable: none of them may reduce it."""
    nest = cx.nest
    while nest is not None and nest is not local.nest:
        cx.totals[nest].reads.setdefault(local, cx.span)
        nest = nest.outer


def load(cx: Context, place: Place) -> Value:
    root = place.root
    if isinstance(root, Local):
        note_read(cx, root)
        if root.pending:
            return items(cx, place) if fixed_shape(place.dtype) else root.pending
        value = part(promotion.typed(cx, root.value), place)
    elif isinstance(root, ir.Buffer):
        value = ir.Load(stored(place.dtype), root, place.index, place.path, place.guard, cx.site)
    else:
        value = part(root, place)
    return promotion.convert(cx, value, computed(place.dtype))


def read(cx: Context, value: Value) -> Value:
    """Loads a place. Any other value has been read already."""
    return cx.shallow(load(cx, value) if isinstance(value, Place) else value)


def require_writable(cx: Context, target: Place | Array) -> None:
    if isinstance(target, Place) and isinstance(target.root, Local) and not target.path:
        return  # any name may be bound anew
    if target.read_only or not isinstance(target.root, ir.Buffer | Local):
        name = f"`{target.name}`" if target.name else "this"
        raise cx.error(f"cannot write to {name}: {target.read_only or NOT_VARIABLE}")


def protected(array: Array, why: str) -> Array:
    """The same array, which cannot be written."""
    if array.root is None or array.read_only:
        return array
    return replace(array, read_only=why, item=lambda at: replace(array.place(at), read_only=why))


def store(cx: Context, place: Place, value: Value) -> None:
    """Stores to a place in a buffer. `variables.store` takes any place."""
    assert isinstance(place.root, ir.Buffer)
    value = promotion.convert(cx, value, stored(place.dtype))
    cx.emit(ir.Store(place.root, place.index, value, place.path, place.guard))


def items(cx: Context, place: Place) -> Array:
    """Turns a place that holds a fixed array into an array whose items are places."""
    if isinstance(place.root, ir.Expr):
        place = replace(place, root=cx.let(place.root))
    dtype = element_dtype(place.dtype)
    return Array(
        tuple(map(build.index, fixed_shape(place.dtype))),
        dtype,
        lambda index: replace(place, dtype=dtype, path=place.path + index),
        place.name,
        place.root,
        place.read_only,
        fixed=True,
        whole=True,
        loose=place.root.pending if isinstance(place.root, Local) else None,
    )


def field_type(cx: Context, owner: DType, name: str) -> DType:
    type = stored(owner)
    fields = {str(field): member for field, member in members(type)}
    if name not in fields:
        what = "attribute" if isinstance(type, Scalar) else "field"
        raise cx.error(f"{owner} has no {what} `{name}`", suggestion(name, fields))
    declared = cx.world.structs.get(type) if isinstance(type, Struct) else None
    return Soft(fields[name]) if declared and name in declared.soft else fields[name]


def field(cx: Context, place: Place, name: str) -> Place:
    dtype = field_type(cx, place.dtype, name)
    return replace(place, dtype=dtype, path=(*place.path, name), name=f"{place.name}.{name}")


def within(cx: Context, place: Place, path: ir.Path) -> Place:
    for key in path:
        if isinstance(key, str):
            place = field(cx, place, key)
        else:
            dtype = fixed_dtype(element_dtype(place.dtype), fixed_shape(place.dtype)[1:])
            place = replace(place, dtype=dtype, path=(*place.path, key))
    return place


def pinned(cx: Context, place: Place) -> Place:
    """The same place with its subscripts computed now, so that later assignments cannot move it."""
    changing = {
        var: cx.let(var, var.name)
        for var in walk.names((place.index, place.path, place.guard))
        if isinstance(var, ir.Var) and var not in cx.known.homes
    }
    index, path, guard = walk.substitute((place.index, place.path, place.guard), changing)
    return replace(place, index=index, path=path, guard=guard)
