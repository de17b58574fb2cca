"""Helpers for the library's Python functions: checking arrays and dtypes, and handling `out=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..runtime import creation
from ..runtime.arrays import exchange, transfer
from ..runtime.core import views
from ..runtime.core.array import Array
from ..runtime.dtypes import widened
from ._load import load

AnyArray = Array | np.ndarray[Any, Any]
Axes = int | Sequence[int] | None
DType = np.dtype[Any]
Shape = tuple[int, ...]
Operator = Literal["add", "multiply", "min", "max", "bitwise_and", "bitwise_or", "bitwise_xor"]
OPERATORS = get_args(Operator)

REAL, NUMBERS = "biuf", "biufc"
_KINDS = {
    "biu": "bools or integers",
    "iu": "integers",
    REAL: "bools, integers or real floats",
    NUMBERS: "numbers",
    "iufc": "numbers other than bools",
    "fc": "floats",
}


def entries(precision: str = "single") -> Any:
    """The module of _entries.gk, whose kernels the library's Python functions share."""
    return load("_entries", precision=precision)


def array(x: Any) -> AnyArray:
    """Wraps any library's array without moving it. Anything else becomes a NumPy array."""
    found = exchange.adopt(x)
    return np.asarray(x) if found is None else found


def require(dtype: Any, kinds: str, what: str) -> DType:
    """The dtype in native byte order. TypeError unless its NumPy kind letter is in `kinds`."""
    found: DType = np.dtype(dtype)
    if found.kind not in kinds:
        raise TypeError(f"{what} needs {_KINDS[kinds]}, not {found}")
    return found.newbyteorder("=")


def loaded(x: AnyArray, dtype: Any, kinds: str, what: str) -> DType:
    """The type that the elements of `x` are converted to: `dtype`, or else their own."""
    own = require(x.dtype, NUMBERS, what)
    wanted = require(own if dtype is None else dtype, kinds, what)
    if own.kind == "c" and wanted.kind not in "bc":
        raise TypeError(f"{what} cannot convert {own} to {wanted}: it would drop imaginary parts")
    return wanted


def floating(dtype: DType) -> DType:
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def operator(op: Operator, x: AnyArray, dtype: Any, what: str) -> tuple[int, DType]:
    """The operator's index in `OPERATORS`, which the kernels take, and the dtype it works in."""
    if op not in OPERATORS:
        raise ValueError(f"{what} has no operator {op!r}; it takes {', '.join(OPERATORS)}")
    kinds = {"add": "iufc", "multiply": "iufc", "min": REAL, "max": REAL}.get(op, "biu")
    if dtype is None and op in ("add", "multiply"):
        dtype = widened(x.dtype)
    return OPERATORS.index(op), loaded(x, dtype, kinds, f"{what} with {op}")


def reduced(shape: Shape, axis: Axes, keepdims: bool) -> tuple[Shape | None, Shape]:
    """A reduction's axes and result shape. The axes are sorted, so equal calls share a kernel."""
    every = range(len(shape))
    axes = tuple(every if axis is None else sorted(normalize_axis_tuple(axis, len(shape))))
    result = tuple(1 if k in axes else shape[k] for k in every if keepdims or k not in axes)
    return None if axis is None else axes, result


def regrouped(x: Array, shape: Shape) -> Array:
    """Reshapes `x`: as a view if its strides allow, and otherwise as a copy.

    An axis of length one always gets stride 0. Its stride is never used, but a different one could
    make the runtime compile another variant of a kernel.
    """
    strides = _regrouped(x.shape, x.strides, shape, x.dtype.itemsize)
    return regrouped(transfer.compact(x), shape) if strides is None else x.restrided(shape, strides)


@lru_cache(maxsize=1024)
def _regrouped(shape: Shape, strides: Shape, to: Shape, itemsize: int) -> Shape | None:
    steps = views.reshaped(shape, strides, to, itemsize)
    return steps and tuple(step if n > 1 else 0 for n, step in zip(to, steps, strict=True))


def destination(out: Any, shape: Shape, dtype: DType) -> AnyArray:
    found = None if isinstance(out, np.generic) else exchange.adopt(out)
    if found is None:
        raise TypeError(
            f"out must be an array, not {type(out).__name__}; one element of `a` is `a[k, ...]`"
        )
    if found.shape != shape:
        raise ValueError(f"out has shape {found.shape}, but the result has shape {shape}")
    if not np.can_cast(dtype, found.dtype, "same_kind"):
        raise TypeError(f"out holds {found.dtype}, which cannot store a result of {dtype}")
    transfer.require_writable(found, "out")
    return found


def store(to: AnyArray, result: Any) -> None:
    is_download = isinstance(result, Array) and not isinstance(to, Array)
    to[...] = transfer.to_numpy(result) if is_download else result


def deliver(make: Callable[[], Any], out: Any, shape: Shape, dtype: DType) -> Any:
    """Returns the array that `make` gives. With `out`, copies it there and returns `out`."""
    if out is None:
        return make()
    store(destination(out, shape, dtype), make())
    return out


def fill(
    run: Callable[..., None],
    inputs: Sequence[AnyArray],
    outs: Sequence[Any],
    shape: Shape,
    dtype: DType,
) -> tuple[Any, ...]:
    """Calls `run` with an array to write for each of `outs`, and returns the results.

    An `out` is written directly, unless it overlaps an input: then `run` gets a temporary, which is
    copied to `out` afterwards. For an `out` of None, `run` gets a new array.
    """
    given = [None if out is None else destination(out, shape, dtype) for out in outs]
    device = next((a.device for a in (*inputs, *given) if isinstance(a, Array)), None)

    def room(to: AnyArray | None) -> AnyArray:
        if to is not None and not any(transfer.overlap(to, x) for x in inputs):
            return to
        if device is None:
            return np.empty(shape, dtype)
        result = creation.empty(shape, dtype, device=device)
        result.is_scalar = not shape
        return result

    targets = [room(to) for to in given]
    run(*targets)
    for to, target in zip(given, targets, strict=True):
        if to is not None and to is not target:
            store(to, target)
    return tuple(
        out if out is not None else target[()] if device is None else target
        for out, target in zip(outs, targets, strict=True)
    )
