"""Single elements, which are values as in NumPy: `a[k]` does not change when `a` does.

`a[k]` is a pending, read-only copy of the view `a[k, ...]`. The copy is made only if `a` is about
to change, or if the element needs memory of its own. Until then, whatever uses it reads `a`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import creation
from .arrays import downloads, transfer
from .arrays.recording import Recorder
from .core import scope
from .core.array import Array
from .core.layout import dense
from .core.queue import Host
from .lazy.pending import backlog

value_at = backlog.element  # `a[k]`, from `a` and the element's offset in bytes


def _download[T](array: Array, read: Callable[[Array], T]) -> T:
    """`read(array)`, which gives its value on the host. A pending element is read where it lies."""
    node = array.node
    for view in node.inputs[:1] if node is not None and not node.layout.writable else ():
        value = read(view)
        # If it is still pending, nothing has written the view: a write starts the copy first.
        if array.node is node:
            return value
    return read(array)


def item(array: Array) -> Any:
    return _download(array, transfer.read_item)


def to_numpy(x: Array, /) -> Host:
    """Waits, and gives a copy of the array on the host. It works inside `gk.no_transfers()` too."""
    if not isinstance(x, Array):
        raise TypeError(f"gk.to_numpy takes a gk.Array, not {type(x).__name__}")
    return _download(x, transfer.to_numpy)


def implicitly_to_numpy(array: Array) -> Host:
    downloads.allow_implicit(array)
    return to_numpy(array)


def writable(element: Array) -> Array:
    """A writable view of the element's own copy."""
    old = element.stored().layout
    layout = dense(old.backend, old.dtype, ())
    return Array.over(layout, element.block, element.address, element.lease)


def set_field(element: Array, name: str, value: Any) -> None:
    """`a[k][name] = value`, which writes to `a` as it does in NumPy."""
    field = element.origin.field_view(name)
    creation.assign(field, value)
    creation.assign(writable(element).field_view(name), field)


def predates_recording(scalar: Array) -> bool:
    """Whether launches are being recorded, and the scalar was made before that began."""
    active = scope.current.get()
    if active is None or not isinstance(active.recorder, Recorder) or scalar.node is not None:
        return False
    return scalar.block not in active.recorder.made
