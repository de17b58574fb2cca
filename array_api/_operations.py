"""How an elementwise function checks its operands and records itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from ..runtime.core.array import Array
from ..runtime.core.backend import Backend
from ..runtime.core.layout import Shape
from ..runtime.dtypes import DType, type_of
from ..runtime.lazy.nodes import Form, converted, form
from ..runtime.lazy.pending import backlog, pending_layout
from . import _common, _dtypes
from ._dtypes import BITS

_MOST_CALLS = 1024
_record = backlog.record

Converter = Callable[[Any], Any]


@lru_cache(maxsize=1024)
def _broadcast(what: str, *shapes: Shape) -> Shape:
    return _common.broadcast(shapes, what)


@dataclass(frozen=True)
class Operation:
    """An elementwise function. Calling it records the gk expression `text` as a lazy array.

    In a text, `{0}` and `{1}` are the operands, already converted to the working dtype, and `{T}`
    is that dtype. For example, `add` is `({0} + {1})`. The other fields are:

    - `kinds`: the NumPy kind letters that the working dtype may have.
    - `gives`: the result's dtype. It is "same", "bool", or "real" for a complex number's parts.
    - `on_integers` replaces `text` for integers and bools, and `on_bools` replaces it for bools.
    - `ufunc`: the working dtype is the one that NumPy's ufunc of this name picks. If this is
      False, it is the dtype that the operands promote to.
    - `conditions`: how many leading operands are converted to bool instead.
    """

    name: str
    text: str
    kinds: str
    gives: str = "same"
    on_integers: str | None = None
    on_bools: str | None = None
    ufunc: bool = True
    conditions: int = 0
    # Lets a repeated call skip the checks. The key is its arrays' kinds and its scalars' classes.
    calls: dict[Any, tuple[Form, Converter]] = field(default_factory=dict)

    def _wanted(self, operands: Sequence[Any], backend: Backend) -> list[DType]:
        """The dtype that each operand is converted to."""
        values = operands[self.conditions :]
        if self.conditions or not self.ufunc:
            wanted = [_dtypes.common(*values, backend=backend)] * len(values)
        else:
            try:
                wanted = _dtypes.loop(getattr(np, self.name), values, backend)
            except TypeError:
                wanted = [_dtypes.common(*values)]
                if wanted[0].kind == "f" and all(_dtypes.common(x).kind in BITS for x in values):
                    given = " and ".join(str(x.dtype) for x in values)
                    advice = f"no integer dtype holds both {given}; convert one with astype"
                    raise TypeError(f"{self.name}: {advice}") from None
                _dtypes.require(wanted[0], self.kinds, self.name)
                raise
        for dtype in wanted:
            _dtypes.supported(backend, _dtypes.require(dtype, self.kinds, self.name))
        return [_dtypes.bool_] * self.conditions + wanted

    def _text(self, wanted: Sequence[DType]) -> str:
        kind = wanted[-1].kind
        if kind == "b" and self.on_bools:
            return self.on_bools
        return self.on_integers if kind in BITS and self.on_integers else self.text

    def __call__(self, *given: Any) -> Array:
        key = tuple([x.layout.kind if type(x) is Array else type(x) for x in given])
        if known := self.calls.get(key):
            formed, convert = known
            layouts = [x.layout for x in given if type(x) is Array]
            shape = _broadcast(self.name, *[layout.shape for layout in layouts])
            if 0 not in shape:
                layout = pending_layout(layouts[0].backend, formed.dtype, shape)
                return _record(
                    formed, [x if type(x) is Array else convert(x) for x in given], layout
                )
        backend, operands = _common.operands(given, self.name)
        arrays = [_common.array(x, self.name, _dtypes.ANY) for x in operands if type(x) is Array]
        wanted = self._wanted(operands, backend)
        working, pairs = wanted[-1], list(zip(operands, wanted, strict=True))
        types = tuple(x.dtype if type(x) is Array else to for x, to in pairs)
        parts = (converted(f"{{{k}}}", types[k], to) for k, to in enumerate(wanted))
        dtype = {"same": working, "bool": _dtypes.bool_, "real": _dtypes.part(working)}[self.gives]
        lengths = _common.broadcast([x.shape for x in arrays], self.name)
        values = [x if type(x) is Array else _dtypes.converter(to)(x) for x, to in pairs]
        if 0 in lengths:
            return _common.fresh(backend, dtype, lengths)
        text = self._text(wanted).format(*parts, T=type_of(working))
        formed, layout = form(text, types, dtype), pending_layout(backend, dtype, lengths)
        scalars = {to for x, to in pairs if type(x) is not Array} or {working}
        if len(scalars) == 1 and not any(isinstance(x, np.ndarray) for x in given):
            if len(self.calls) >= _MOST_CALLS:
                self.calls.clear()
            self.calls[key] = formed, _dtypes.converter(*scalars)
        return _record(formed, values, layout)


@dataclass(frozen=True)
class _Comparison(Operation):
    """Two integers compare exactly, whatever their dtypes."""

    holds: Callable[[int, int], bool] = operator.eq

    def _wanted(self, operands: Sequence[Any], backend: Backend) -> list[DType]:
        wanted = super()._wanted(operands, backend)
        _dtypes.require_exact(backend, wanted[0], operands)
        return wanted

    def _text(self, wanted: Sequence[DType]) -> str:
        if wanted[0] == wanted[1]:
            return self.text
        # int64 with uint64. A negative number is the lesser, and any other fits uint64.
        signed, order = ("{0}", (-1, 0)) if wanted[0].kind == "i" else ("{1}", (0, -1))
        unsigned = self.text.replace(signed, f"u64({signed})")
        return f"where({signed} < 0, {self.holds(*order)}, {unsigned})"


# All true and all false, for integers and bools. They read their operand, where a constant would
# not, so that a failed check in the kernel that made it still reaches whoever reads the result.
_ALWAYS = Operation("equal", "({0} == {0})", BITS, gives="bool", ufunc=False)
_NEVER = Operation("not_equal", "({0} != {0})", BITS, gives="bool", ufunc=False)


def _named(function: Any, name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = doc, __package__


def unary(name: str, doc: str, kinds: str, text: str = "", **more: Any) -> Callable[[Array], Array]:
    """`text` is a call of the language's function of the same name, unless it is given."""
    operation = Operation(name, text or f"{name}({{0}})", kinds, **more)
    calls = operation.calls

    def function(x: Array, /) -> Array:
        if type(x) is Array and (a := x.layout).nbytes and (known := calls.get((a.kind,))):
            formed = known[0]
            return _record(formed, (x,), pending_layout(a.backend, formed.dtype, a.shape))
        return operation(x)

    _named(function, name, doc)
    return function


def binary(
    name: str, doc: str, kinds: str, symbol: str = "", **more: Any
) -> Callable[[Any, Any], Array]:
    """The language's operator `symbol`, or else its function of the same name."""
    text = f"({{0}} {symbol} {{1}})" if symbol else f"{name}({{0}}, {{1}})"
    return _binary(Operation(name, text, kinds, **more), doc)


def comparison(
    name: str, kinds: str, symbol: str, holds: Callable[[int, int], bool]
) -> Callable[[Any, Any], Array]:
    """`holds` is the same test on Python's integers."""
    doc = f"`x1 {symbol} x2`."
    operation = _Comparison(name, f"({{0}} {symbol} {{1}})", kinds, gives="bool", holds=holds)
    in_range = _binary(operation, doc)

    def function(x1: Any, x2: Any, /) -> Array:
        try:
            return in_range(x1, x2)
        except OverflowError:
            x, order = (x1, (0, x2)) if type(x1) is Array else (x2, (x1, 0))
            if x.dtype.kind not in BITS:
                raise
        # A Python integer past the dtype's range is on the same side of every element as of 0.
        return (_ALWAYS if holds(*order) else _NEVER)(x)

    _named(function, name, doc)
    return function


def _binary(operation: Operation, doc: str) -> Callable[[Any, Any], Array]:
    calls = operation.calls

    def function(x1: Any, x2: Any, /) -> Array:
        # The common cases are written out, because Python's overhead dominates on small arrays.
        if type(x1) is not Array:
            if type(x2) is not Array or not (known := calls.get((type(x1), x2.layout.kind))):
                return operation(x1, x2)
            a, operands = x2.layout, (known[1](x1), x2)
        elif type(x2) is Array:
            a, b, operands = x1.layout, x2.layout, (x1, x2)
            if not a.shape:
                known, a = calls.get((a.kind, b.kind)), b
            else:
                known = calls.get((a.kind, b.kind)) if a.shape == b.shape or not b.shape else None
            if not known:
                return operation(x1, x2)
        elif known := calls.get((x1.layout.kind, type(x2))):
            a, operands = x1.layout, (x1, known[1](x2))
        else:
            return operation(x1, x2)
        if not a.nbytes:
            return operation(x1, x2)
        formed = known[0]
        return _record(formed, operands, pending_layout(a.backend, formed.dtype, a.shape))

    _named(function, operation.name, doc)
    return function
