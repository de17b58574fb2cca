"""The class of the elementwise functions: `out=`, `where=`, `dtype=`, `reduce`, `at` and so on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ._arguments import (
    NUMBERS,
    PLAIN,
    array,
    arrays,
    axes_of,
    axis_of,
    cast,
    deliver,
    first_array,
    flat,
    integers,
    require_cast,
    value,
    writable,
)

# On bools, these functions are bitwise operations.
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "fmax", "logical_or"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin", "logical_and"), "bitwise_and"),
    **dict.fromkeys(("logical_xor", "not_equal"), "bitwise_xor"),
}
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_SCANS = {"add": "add", "multiply": "multiply", "minimum": "min", "maximum": "max"}
# Those that may combine their operands in any grouping, beside the ones above.
_ASSOCIATIVE = ("fmax", "fmin", "gcd", "lcm", "hypot", "logaddexp", "logaddexp2")


def _is_mask(where: Any) -> bool:
    return where is not True


def mask_of(where: Any, beside: Array) -> Array:
    mask = array(where, beside)
    if mask.dtype.kind != "b":
        raise TypeError(f"where must hold bools, not {mask.dtype}")
    return mask


class ufunc:
    """An elementwise function of `gk.array_api`, with the arguments and methods of NumPy's."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._function, self._theirs = function, getattr(numpy, name)
        self.__name__, self.__doc__ = name, function.__doc__
        self.__module__ = __package__  # where pickle finds it
        self.nin: int = self._theirs.nin
        self.nout: int = self._theirs.nout
        self.identity = self._theirs.identity

    def __repr__(self) -> str:
        return f"<gk.np.ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *given: Any, **options: Any) -> Any:
        # The common calls skip all conversions, because Python's overhead dominates small arrays.
        if not options and len(given) == self.nin:
            first, last = type(given[0]), type(given[-1])
            if (first is Array and last in PLAIN) or (last is Array and first in PLAIN):
                return self._function(*given)
            if first in PLAIN and last in PLAIN:
                # There is no array: `sqrt(2)` is a number, as `math.sqrt(2)` is.
                return self._theirs(*given)
        inputs, outs = given[: self.nin], given[self.nin :]
        if len(inputs) < self.nin or len(outs) > self.nout:
            raise TypeError(
                f"{self.__name__} takes {self.nin} to {self.nin + self.nout} positional "
                f"arguments, not {len(given)}"
            )
        if outs and "out" in options:
            raise TypeError(f"{self.__name__} was given out both by position and by name")
        if unknown := options.keys() - {"out", "where", "dtype", "casting"}:
            raise TypeError(f"gk.np.{self.__name__} does not take the keyword {min(unknown)!r}")
        out = options.pop("out", outs)
        outs = out if isinstance(out, tuple) else (out,)
        if len(outs) > self.nout:
            raise ValueError(f"{self.__name__} has {self.nout} results, but out has {len(outs)}")
        return self._call(inputs, outs + (None,) * (self.nout - len(outs)), **options)

    def _call(
        self,
        inputs: tuple[Any, ...],
        outs: tuple[Any, ...],
        where: Any = True,
        dtype: Any = None,
        casting: Any = "same_kind",
    ) -> Any:
        beside = first_array((*inputs, *outs, where))
        if all(isinstance(x, NUMBERS) for x in inputs):
            if all(out is None for out in outs) and not _is_mask(where):
                return self._theirs(*inputs, dtype=dtype, casting=casting)
            common = numpy.result_type(*inputs)
            inputs = (array(common.type(inputs[0]), beside), *inputs[1:])
        operands = [x if isinstance(x, NUMBERS) else array(x, beside) for x in inputs]
        if dtype is not None or casting != "same_kind":
            operands = self._converted(operands, dtype, casting)
        found = self._function(*operands)
        if self.nout == 1:
            return self._store(found, outs[0], where, casting)
        pairs = zip(found, outs, strict=True)
        return tuple(self._store(result, out, where, casting) for result, out in pairs)

    def _converted(self, operands: list[Any], dtype: Any, casting: Any) -> list[Any]:
        """The operands in the dtypes that give a result of `dtype`."""
        types = [type(x) if type(x) in (int, float, complex) else _dtype(x) for x in operands]
        wanted = None if dtype is None else numpy.dtype(dtype)
        loop = self._theirs.resolve_dtypes(
            (*types, *[None] * self.nout),
            signature=(*[None] * self.nin, *[wanted] * self.nout),
            casting=casting,
        )
        pairs = zip(operands, loop, strict=False)
        return [cast(x, to) if type(x) is Array else to.type(x) for x, to in pairs]

    def _store(self, result: Array, out: Any, where: Any, casting: str) -> Array:
        if out is None:
            # NumPy leaves the elements outside a mask unset, so they may as well be computed.
            masked = _is_mask(where)
            return xp.where(mask_of(where, result), result, result) if masked else result
        to = writable(out, "out")
        require_cast(result.dtype, to.dtype, casting, self.__name__)
        result = cast(result, to.dtype)
        if _is_mask(where):
            result = xp.where(mask_of(where, to), result, to)
        if result.shape != to.shape and xp.broadcast_shapes(result.shape, to.shape) != to.shape:
            raise ValueError(f"out has shape {to.shape}, but the result has {result.shape}")
        to[...] = result
        return to

    def _require_binary(self, method: str) -> None:
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"{method} needs a function of two operands, not {self.__name__}")

    def outer(self, A: Any, B: Any, /, **options: Any) -> Any:
        """The function of each element of `A` with each of `B`."""
        self._require_binary("outer")
        a, b = arrays(A, B)
        return self(a[(..., *[None] * b.ndim)], b, **options)

    def _working(self, a: Any, dtype: Any, out: Any, method: str) -> tuple[Array, Any, str]:
        """The array, the dtype to combine its elements in, and the name of the operation."""
        self._require_binary(method)
        x, name = array(a, first_array([out])), self.__name__
        if dtype is None and name.startswith("logical"):
            dtype = xp.bool
        elif dtype is None:
            dtype = x.dtype if out is None else xp.result_type(x, writable(out, "out"))
            if name in ("add", "multiply") and dtype.kind in "biu":
                dtype = xp.uint64 if dtype.kind == "u" else xp.int64
            elif name not in _SCANS:
                dtype = self._theirs.resolve_dtypes((None, dtype, None), reduction=True)[0]
        dtype = numpy.dtype(dtype)
        return x, dtype, _ON_BOOLS.get(name, name) if dtype.kind == "b" else name

    def reduce(
        self,
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        """The elements combined along an axis, a tuple of axes, or with None all of them."""
        x, dtype, name = self._working(array, dtype, out, "reduce")
        axis = None if not x.ndim and axis in (0, -1) else axis
        if initial is not None:
            initial = xp.asarray(initial, dtype=dtype, device=x.device)
        if _is_mask(where):
            x = xp.where(
                xp.broadcast_to(mask_of(where, x), x.shape),
                cast(x, dtype),
                self._neutral(x, dtype, initial),
            )
        if initial is not None and not x.size:
            shape = xp.any(x, axis=axis, keepdims=keepdims).shape
            return deliver(value(xp.full(shape, initial)), out, "unsafe")
        if name in ("add", "multiply"):
            total = xp.sum if name == "add" else xp.prod
            # `sum` widens integers as it reads them, with no conversion of its own.
            result = total(x, axis=axis, dtype=dtype, keepdims=keepdims)
        elif name in ("minimum", "maximum"):
            extreme = xp.min if name == "minimum" else xp.max
            result = extreme(cast(x, dtype), axis=axis, keepdims=keepdims)
        elif name in _BITWISE:
            identity = None if self.identity is None else self._neutral(x, dtype, None).item()
            result = extras.reduce(name, cast(x, dtype), axis, keepdims, identity)
        elif initial is None or name in _ASSOCIATIVE:
            result = self._fold(cast(x, dtype), axis, keepdims, None)
        else:
            return deliver(self._fold(cast(x, dtype), axis, keepdims, initial), out, "unsafe")
        return deliver(result if initial is None else self(initial, result), out, "unsafe")

    def _neutral(self, x: Array, dtype: Any, initial: Array | None) -> Any:
        """What stands in for an element that a mask leaves out."""
        if self.identity is not None:
            return numpy.asarray(self.identity).astype(dtype)[()]
        if initial is None or self.__name__ not in ("minimum", "maximum", "fmin", "fmax"):
            raise ValueError(
                f"{self.__name__} has no identity; `where` needs an extreme, with `initial`"
            )
        return initial

    def _fold(self, x: Array, axis: Any, keepdims: bool, initial: Array | None) -> Array:
        """A reduction that is made of elementwise calls."""
        axes, regroups = axes_of(axis, x.ndim), self.__name__ in _ASSOCIATIVE
        if len(axes) > 1 and not regroups:
            raise ValueError(f"the order of {self.__name__} matters, so it reduces only one axis")
        shape = tuple(
            1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes
        )
        rows = extras.as_rows(xp.moveaxis(x, axes, tuple(range(len(axes)))), len(axes))
        if not len(rows):
            if self.identity is None:
                raise ValueError(f"{self.__name__} of no elements has no value")
            return value(xp.full(shape, self.identity, dtype=x.dtype, device=x.device))
        while regroups and len(rows) > 1:
            half = len(rows) // 2
            rows = xp.concat([self(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
        start = [] if initial is None else [initial]
        if regroups and self.identity is not None:  # so that `gcd.reduce([-2])` is 2
            start = [xp.asarray(self.identity, dtype=x.dtype, device=x.device)]
        return value(xp.reshape(functools.reduce(self, [*start, *rows]), shape, copy=True))

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Array:
        """Each element combined with all that come before it along an axis."""
        x, dtype, name = self._working(array, dtype, out, "accumulate")
        k, x = axis_of(axis, x.ndim), cast(x, dtype)
        if name in _SCANS or name in _BITWISE:
            return deliver(extras.accumulate(_SCANS.get(name, name), x, k), out, "unsafe")
        result = xp.asarray(x, copy=True)
        lines = xp.moveaxis(result, k, 0)
        if name in _ASSOCIATIVE:  # each pass doubles the length that an element covers
            for gap in (1 << power for power in range(max(len(lines) - 1, 0).bit_length())):
                lines[gap:] = self(lines[:-gap], lines[gap:])
        else:
            for j in range(1, len(lines)):
                lines[j] = self(lines[j - 1], lines[j])
        return deliver(result, out, "unsafe")

    def reduceat(
        self, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> Array:
        """Reduces from each index up to the next. The indices must not fall, and it waits."""
        x, dtype, _ = self._working(array, dtype, out, "reduceat")
        k, starts = axis_of(axis, x.ndim), cast(integers(indices, x, "indices"), xp.int64)
        x = xp.moveaxis(cast(x, dtype), k, 0)
        if starts.ndim != 1 or xp.any(starts[1:] < starts[:-1]):
            raise ValueError("gk.np's reduceat needs a vector of indices that do not fall")
        if xp.any((starts < 0) | (starts >= len(x))):
            raise IndexError(f"an index of reduceat is out of bounds for a length of {len(x)}")
        result = x[starts]
        if starts.size:
            places = xp.arange(len(x), device=x.device)
            owners = xp.searchsorted(starts, places, side="right") - 1
            others = places[(owners >= 0) & (starts[owners] != places)]
            self.at(result, owners[others], x[others])
        return deliver(xp.moveaxis(result, 0, k), out, "unsafe")

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """`a[indices] = f(a[indices], b)`, in which a repeated index counts every time."""
        x, name = writable(a, "the first argument of at"), self.__name__
        name = _ON_BOOLS.get(name, name) if x.dtype.kind == "b" else name
        name = (
            {"fmin": "minimum", "fmax": "maximum"}.get(name, name) if x.dtype.kind in "iu" else name
        )
        if name not in extras.COMBINERS or (
            x.dtype.kind == "c" and name not in ("add", "subtract")
        ):
            raise TypeError(f"gk.np lacks {self.__name__}.at for {x.dtype}")
        if b is None:
            raise ValueError(f"{self.__name__}.at needs a second operand")
        values = b if isinstance(b, NUMBERS) else array(b, x)
        given = xp.result_type(x, values)
        working = self._theirs.resolve_dtypes((given, given, None))[-1]
        require_cast(working, x.dtype, "same_kind", f"{self.__name__}.at")
        positions, axes = _positions(x, indices)
        rows = extras.as_rows(x.stored(), axes)
        values = xp.asarray(values, dtype=x.dtype, device=x.device)
        spread = xp.broadcast_to(values, positions.shape + x.shape[axes:])
        extras.combine_at(name, rows, flat(positions), extras.as_rows(spread, positions.ndim))
        if rows.stored().block is not x.block:
            x[...] = xp.reshape(rows, x.shape)


def _dtype(x: Any) -> Any:
    return xp.bool if type(x) is bool else x.dtype


def _positions(x: Array, key: Any) -> tuple[Array, int]:
    """Where an index points, as row-major positions in the first few axes; and how many axes."""
    items = key if isinstance(key, tuple) else (key,)
    on_device = all(type(item) is Array and item.dtype.kind in "iu" for item in items)
    if on_device and len(items) == 1 and x.ndim:
        return items[0], 1
    if on_device and 0 < len(items) <= x.ndim:
        positions: Any = 0
        for n, item in zip(x.shape, items, strict=False):
            # Indexing a ramp checks the bounds, and counts negative indices from the end.
            positions = positions * n + xp.take(xp.arange(n, device=x.device), item)
        return positions, len(items)
    return xp.reshape(xp.arange(x.size, device=x.device), x.shape)[key], x.ndim
