"""Values in lanes.

A value is an array with a row for each lane, or one row for all. A row has the layout of its type.
No value is changed once it has been handed out.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.ops import Values
from ..types import Fixed, Type, member_type, members

# A path whose subscripts have been evaluated.
Steps = Sequence[str | Values]


def field(array: Values, name: str) -> Values:
    """A view of a field of structs or complex numbers."""
    part: Values = getattr(array, name) if array.dtype.kind == "c" else array[name]
    return part


def locate(
    array: Values, leading: Sequence[Values], steps: Steps
) -> tuple[Values, tuple[Values, ...]]:
    """A view of `array` and an index into it, for the part at `steps` of the elements `leading`."""
    index = list(leading)
    for step in steps:
        if isinstance(step, str):
            array = field(array, step)
        else:
            index.append(step)
    return array, tuple(index)


def part(value: Values, rows: Values | None, steps: Steps) -> Values:
    """A copy of the part at `steps` of these rows, or of all."""
    if rows is None or len(value) == 1:
        rows = np.arange(len(value))
    array, index = locate(value, [rows], steps)
    found: Values = array[index]
    return found


def take(value: Values, rows: Values | None) -> Values:
    return value if rows is None or len(value) == 1 else value[rows]


def widen(value: Values, count: int) -> Values:
    """The value with a row for each of `count` lanes."""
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


def scalars(type: Type) -> int:
    """How many real scalars a value holds."""
    if isinstance(type, Fixed):
        return type.length * scalars(type.item)
    return sum(scalars(member) for _, member in members(type)) or 1


def scalar_range(type: Type, steps: Steps) -> tuple[Values, int]:
    """Where the part at `steps` starts among a value's real scalars, and how many it holds."""
    start = np.zeros(1, np.int64)
    for step in steps:
        if isinstance(step, str):
            fields = members(type)
            before = fields[: [name for name, _ in fields].index(step)]
            start = start + sum(scalars(member) for _, member in before)
        type = member_type(type, step)
        if not isinstance(step, str):
            start = start + step * scalars(type)
    return start, scalars(type)


def scalar_name(type: Type, number: int) -> str:
    """The path to one of a value's real scalars, as a user writes it."""
    for key, member in members(type):
        if number < scalars(member):
            return (f".{key}" if isinstance(key, str) else f"[{key}]") + scalar_name(member, number)
        number -= scalars(member)
    return ""


def first_outside(index: Sequence[Values], shape: Sequence[Values]) -> int | None:
    """The first lane, if any, whose subscripts are not within the shape."""
    first = None
    for subscript, extent in zip(index, shape, strict=True):
        # Seen as unsigned, a negative subscript is larger than any extent.
        outside = subscript.view(np.uint64) >= np.maximum(extent, 0).view(np.uint64)
        lane = int(outside.argmax())
        if outside[lane] and (first is None or lane < first):
            first = lane
    return first


def at_lane(values: Sequence[Values], lane: int) -> list[int]:
    return [int(value[lane if len(value) > 1 else 0]) for value in values]
