"""Nested lists and tuples that hold device arrays, as in `asarray([[x, y], [0, z]])`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .core.array import Array
from .core.layout import Shape

_DEEPEST = 64  # NumPy's limit on axes; it also stops a list that holds itself

# An index into the whole, and the device array or the host's value that belongs there.
Part = tuple[Shape, Any]


def first_array(obj: Any, depth: int = 0) -> Array | None:
    """The first `gk.Array` inside nested lists and tuples, if there is one."""
    if not isinstance(obj, list | tuple):
        return None
    if depth > _DEEPEST:
        raise ValueError(f"an array cannot be made of sequences nested over {_DEEPEST} deep")
    # Looking at the classes first keeps a long list of numbers quick.
    if any(issubclass(kind, Array | list | tuple) for kind in set(map(type, obj))):
        for item in obj:
            found = item if isinstance(item, Array) else first_array(item, depth + 1)
            if found is not None:
                return found
    return None


def parts(obj: Any, index: Shape = ()) -> Iterator[Part]:
    """Each device array, and each largest piece that holds none."""
    if first_array(obj) is None:
        yield index, obj
    else:
        for k, item in enumerate(obj):
            yield from parts(item, (*index, k))


def shape_of(obj: Any) -> Shape:
    if first_array(obj) is None:
        return obj.shape if isinstance(obj, Array) else np.shape(obj)
    first, *others = dict.fromkeys(map(shape_of, obj))
    if others:
        raise ValueError(
            f"the items of a sequence must have one shape, not {first} and {others[0]}"
        )
    return len(obj), *first
