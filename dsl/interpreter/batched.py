"""Batched values: the values of one variable or expression in a set of tasks.

A batched value is an array with a row for each task, or a single row that all tasks share. A row
has the memory layout of its type. A value is never changed once it has been returned.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.ops import Values
from ..types import Fixed, Type, member_type, members, scalar_count

# An `ir.Path` whose subscripts have been evaluated.
Keys = Sequence[str | Values]


def field(array: Values, name: str) -> Values:
    """A view of a field of structs or complex numbers."""
    part: Values = getattr(array, name) if array.dtype.kind == "c" else array[name]
    return part


def locate(
    array: Values, leading: Sequence[Values], keys: Keys
) -> tuple[Values, tuple[Values, ...]]:
    """A view of `array` and an index into it, which pick the part at `keys` of some elements.

    `leading` has the subscripts of those elements.
    """
    index = list(leading)
    for key in keys:
        if isinstance(key, str):
            array = field(array, key)
        else:
            index.append(key)
    return array, tuple(index)


def part(value: Values, rows: Values | None, keys: Keys) -> Values:
    """A copy of the part at `keys` of these rows, or of all rows if `rows` is None."""
    if rows is None or len(value) == 1:
        rows = np.arange(len(value))
    array, index = locate(value, [rows], keys)
    found: Values = array[index]
    return found


def take(value: Values, rows: Values | None) -> Values:
    return value if rows is None or len(value) == 1 else value[rows]


def widen(value: Values, count: int) -> Values:
    """The value with a row for each of `count` tasks."""
    return value if len(value) == count else np.repeat(value, count, axis=0)


def make(type: Type, items: Sequence[Values]) -> Values:
    whole = np.zeros(max(map(len, items), default=1), type.dtype)
    for (key, _), item in zip(members(type), items, strict=True):
        if isinstance(key, str):
            field(whole, key)[...] = item
        else:
            whole[:, key] = item
    return whole


def constant(type: Type, value: object) -> Values:
    if not isinstance(value, tuple):
        return np.array([value], type.dtype)
    if isinstance(type, Fixed) and not members(type.item):
        return np.array([value], type.item.dtype)
    return make(type, [constant(t, v) for (_, t), v in zip(members(type), value, strict=True)])


def scalar_range(type: Type, keys: Keys) -> tuple[Values, int]:
    """Where the part at `keys` starts among a value's real scalars, and how many it holds."""
    start = np.zeros(1, np.int64)
    for key in keys:
        if isinstance(key, str):
            fields = members(type)
            before = fields[: [name for name, _ in fields].index(key)]
            start = start + sum(scalar_count(member) for _, member in before)
        type = member_type(type, key)
        if not isinstance(key, str):
            start = start + key * scalar_count(type)
    return start, scalar_count(type)


def scalar_name(type: Type, number: int) -> str:
    """The path to one of a value's real scalars, as a user writes it."""
    for key, member in members(type):
        if number < scalar_count(member):
            return (f".{key}" if isinstance(key, str) else f"[{key}]") + scalar_name(member, number)
        number -= scalar_count(member)
    return ""


def first_outside(index: Sequence[Values], shape: Sequence[Values]) -> int | None:
    """The first task, if any, whose subscripts are not within the shape."""
    first = None
    for subscript, extent in zip(index, shape, strict=True):
        if len(subscript) == 1 == len(extent) and 0 <= subscript.item() < extent.item():
            continue
        # Seen as unsigned, a negative subscript is larger than any extent.
        unsigned = subscript.view(np.uint64)
        if len(extent) == 1 and unsigned.item(unsigned.argmax()) < extent.item():
            continue
        outside = unsigned >= np.maximum(extent, 0).view(np.uint64)
        task = int(outside.argmax())
        if outside[task] and (first is None or task < first):
            first = task
    return first


def at_task(values: Sequence[Values], task: int) -> list[int]:
    return [int(value[task if len(value) > 1 else 0]) for value in values]
