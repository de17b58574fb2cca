"""The base of the IR's classes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, dataclass_transform


class Node:
    """Anything that `walk` descends into. Nodes never change, and are equal if their fields are."""

    __slots__ = ("_under",)  # `walk` caches a statement's descendants here
    _compared: ClassVar[Callable[[Any], object]]

    def __eq__(self, other: object) -> bool:
        kind = type(self)
        return self is other or (
            kind is type(other) and kind._compared(self) == kind._compared(other)
        )

    def __hash__(self) -> int:
        return hash(type(self)._compared(self))

    def __repr__(self) -> str:
        shown = (f.name for f in dataclasses.fields(self) if f.repr)  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(repr(getattr(self, name)) for name in shown)})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def node[T](kind: type[T]) -> type[T]:
    """Makes a node class a dataclass. Only the type checker treats it as frozen.

    Frozen dataclasses take five times as long to define, which would slow every import of gk.
    """
    kind.__doc__ = kind.__doc__ or kind.__name__  # else `dataclass` generates one, which is slow
    made: Any = dataclasses.dataclass(slots=True, eq=False, repr=False)(kind)
    compared = (field.name for field in dataclasses.fields(made) if field.compare)
    made._compared = attrgetter("__class__.__name__", *compared)
    return made  # type: ignore[no-any-return]
