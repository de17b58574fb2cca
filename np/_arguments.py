"""Turning NumPy's loose arguments into what `gk.array_api` takes, and storing results in `out=`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ..runtime.core.backend import Device
from ..runtime.core.layout import Shape

NUMBERS = (float, int, complex, numpy.number, numpy.bool_)
# The commonest classes of operand that `gk.array_api` takes as they are.
PLAIN = frozenset((Array, float, int, bool, complex, numpy.float64, numpy.float32, numpy.int64))


def array(x: Any, beside: Array | None = None) -> Array:
    """`x` as a gk.Array. Host data goes to the device of `beside`, or else to the default one."""
    if type(x) is Array:
        return x
    return xp.asarray(x, device=None if beside is None else beside.device)


def first_array(given: Iterable[Any]) -> Array | None:
    for x in given:
        if type(x) is Array:
            return x
    return None


def device_of(*given: Any) -> Device | None:
    found = first_array(given)
    return None if found is None else found.device


def arrays(*given: Any) -> list[Array]:
    """Each as a gk.Array. Host data joins the gk.Arrays among them on their device."""
    beside = first_array(given)
    return [x if type(x) is Array else array(x, beside) for x in given]


def operands(*given: Any) -> list[Any]:
    """As `arrays`, but numbers stay numbers if there is an array whose dtype they can adapt to."""
    if all(isinstance(x, NUMBERS) for x in given):
        return arrays(*given)
    beside = first_array(given)
    return [x if isinstance(x, NUMBERS) else array(x, beside) for x in given]


def cast(x: Array, dtype: Any) -> Array:
    """`x` in a dtype, with no copy if it has that dtype or if that is None."""
    return x if dtype is None or dtype is x.dtype else xp.astype(x, dtype, copy=False)


def floats(x: Array) -> Array:
    """Integers and bools become the default float."""
    return x if x.dtype.kind in "fc" else cast(x, extras.floating(x))


def doubles(x: Array) -> Array:
    """`x` in at least the default float's precision."""
    default = xp.__array_namespace_info__().default_dtypes(device=x.device)["real floating"]
    return cast(x, numpy.promote_types(floats(x).dtype, default))


def integers(x: Any, beside: Array | None, what: str) -> Array:
    """Positions or counts as an array of integers. Bools count as 0 and 1."""
    found = array(x, beside)
    if found.dtype.kind == "b" or (isinstance(x, list | tuple) and not found.size):
        return cast(found, xp.int64)
    if found.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {found.dtype}")
    return found


def value(x: Array) -> Array:
    """A 0-d result as a scalar, as NumPy gives it: `+=` then makes a new one."""
    return x if x.shape or x.is_scalar else x[()]


def lengths(shape: Any) -> Shape:
    """A shape, given as one integer or as a sequence of them."""
    if isinstance(shape, Array | numpy.ndarray):
        shape = shape.tolist()
    return tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))


def axis_of(axis: Any, rank: int) -> int:
    return normalize_axis_index(operator.index(axis), rank)


def axes_of(axis: Any, rank: int) -> Shape:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def flat(x: Array) -> Array:
    return x if x.ndim == 1 else xp.reshape(x, (-1,))


def flat_unless(x: Array, axis: Any) -> tuple[Array, int]:
    """The array and its axis, for a function to which `axis=None` means all the elements."""
    return (flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))


def one_of(choice: Any, choices: Iterable[Any], what: str) -> None:
    if choice not in choices:
        known = ", ".join(map(repr, choices))
        raise ValueError(f"{what} is {choice!r}, but gk.np takes only {known}")


def writable(x: Any, what: str) -> Array:
    if type(x) is not Array:
        raise TypeError(f"{what} is written, so it must be a gk.Array, not {type(x).__name__}")
    return x


def require_cast(source: Any, to: Any, casting: Any, what: str) -> None:
    if source != to and not numpy.can_cast(source, to, casting):
        raise TypeError(f"{what} cannot cast {source} to {numpy.dtype(to)} by the rule {casting!r}")


def deliver(result: Array, out: Any, casting: str = "same_kind") -> Array:
    """Returns `result`; or if there is an `out`, stores it there and returns that."""
    if out is None:
        return result
    to = writable(out[0] if isinstance(out, tuple) and len(out) == 1 else out, "out")
    if to.shape != result.shape:
        raise ValueError(f"out has shape {to.shape}, but the result has {result.shape}")
    require_cast(result.dtype, to.dtype, casting, "out")
    to[...] = cast(result, to.dtype)
    return to


def lacking(module: str, theirs: Callable[[], Any], name: str) -> NoReturn:
    """Raises the error for a name that one of gk.np's modules does not have."""
    if name.startswith("_") or name not in dir(theirs()):
        raise AttributeError(f"{module} has no attribute {name!r}")
    raise AttributeError(
        f"{module} lacks NumPy's {name!r}. To use NumPy's own on the host, download its arguments "
        "with gk.to_numpy"
    )
