"""Reductions of stretches of an array, such as the rows of a sparse matrix."""

from __future__ import annotations

from typing import Any

from . import _call

__all__ = ["segmented_reduce"]


def segmented_reduce(
    op: _call.Operator, x: Any, offsets: Any, /, *, dtype: Any = None, out: Any = None
) -> Any:
    """Reduces `x[offsets[s]:offsets[s + 1]]` for each `s`. An empty one gives the identity.

    Integers and bools add and multiply in 64 bits, unless `dtype` says otherwise.
    """
    x, offsets = _call.array(x), _call.array(offsets)
    number, work = _call.operator(op, x, dtype, "segmented_reduce")
    _call.require(offsets.dtype, "iu", "offsets")
    return _call.deliver(
        lambda: _call.entries().segments(number, x, work, offsets), out, (offsets.size - 1,), work
    )
