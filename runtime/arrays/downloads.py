"""Finding the downloads that nobody asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ...dsl.errors import Error
from ..core.array import Array

_forbidden = ContextVar("gk.no_transfers", default=False)


@contextmanager
def no_transfers() -> Iterator[None]:
    """Makes it an error to turn a `gk.Array` into a NumPy array implicitly, in this thread.

    `gk.to_numpy`, `gk.copy`, printing, and reading one number as in `float(x)` still work.
    """
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def allow_implicit(array: Array) -> None:
    if _forbidden.get():
        raise Error(
            f"inside gk.no_transfers(), {array!r} was to be downloaded implicitly: NumPy or a "
            "library built on it was given the array. Use gk.np or gk.array_api for that call, or "
            "download the array with gk.to_numpy"
        )
