"""Running sums, products and extremes along an axis."""

from __future__ import annotations

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from . import _call

__all__ = ["scan"]


def scan(
    op: _call.Operator,
    x: Any,
    /,
    axis: int = 0,
    *,
    exclusive: bool = False,
    initial: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Each element combined with all before it; or with `exclusive`, only those before it.

    `initial`, a number or a 0-d device array, is combined in before each line. Integers and bools
    add and multiply in 64 bits, unless `dtype` says otherwise.
    """
    x = _call.array(x)
    number, work = _call.operator(op, x, dtype, "scan")
    how = normalize_axis_index(axis, x.ndim), bool(exclusive)

    def make() -> Any:
        if initial is None:
            return _call.entries().scanned(number, x, work, *how)
        return _call.entries().scanned_from(number, x, work, initial, *how)

    return _call.deliver(make, out, x.shape, work)
