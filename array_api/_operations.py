"""How an elementwise function checks its operands and records itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..runtime.array import Array
from ..runtime.dtypes import DType
from ..runtime.layout import Layout
from ..runtime.lazy.graph import graph, pending_layout
from ..runtime.lazy.nodes import Form, converted, form
from . import _common, _dtypes
from ._dtypes import BITS, FLOATING

_MOST_CALLS = 1024
_record = graph.record

Converter = Callable[[Any], Any]


@dataclass(frozen=True)
class Operation:
    """The gk expression `text`, on operands promoted to one of the `kinds`.

    Where those are all floating, integers and bools become the default float. `on_integers` stands
    in for `text` on those. `gives` is "same", "bool", or "real" for the type of a complex number's
    parts. The first `conditions` operands are made bools, and take no part in promotion.
    """

    name: str
    text: str
    kinds: str
    gives: str = "same"
    on_integers: str | None = None
    conditions: int = 0
    # By the layouts of a call's arrays and the classes of its numbers.
    calls: dict[Any, tuple[Form, Layout, Converter]] = field(default_factory=dict)

    def _working(self, operands: Sequence[Any], backend: Any) -> DType:
        if len(operands) == self.conditions:
            return _dtypes.bool_
        values = operands[self.conditions :]
        if not any(isinstance(x, Array) for x in values):
            values = [*values, _dtypes.bool_]
        dtype = _dtypes.common(*values, backend=backend)
        if set(self.kinds) <= set(FLOATING):
            dtype = _dtypes.floating(dtype, backend)
        return _dtypes.supported(backend, _dtypes.require(dtype, self.kinds, self.name))

    def __call__(self, *given: Any) -> Array:
        key = tuple([x._layout if type(x) is Array else type(x) for x in given])
        known = self.calls.get(key)
        if known is not None:
            step, layout, convert = known
            return _record(step, [x if type(x) is Array else convert(x) for x in given], layout)
        backend, operands = _common.operands(given, self.name)
        arrays = [_common.array(x, self.name, _dtypes.ANY) for x in operands if type(x) is Array]
        working = self._working(operands, backend)
        wanted = [_dtypes.bool_ if k < self.conditions else working for k in range(len(operands))]
        pairs = list(zip(operands, wanted, strict=True))
        types = tuple(x.dtype if type(x) is Array else to for x, to in pairs)
        parts = (converted(f"{{{k}}}", types[k], to) for k, to in enumerate(wanted))
        text = self.on_integers if self.on_integers and working.kind in BITS else self.text
        dtype = {"same": working, "bool": _dtypes.bool_, "real": _dtypes.part(working)}[self.gives]
        lengths = _common.broadcast([x.shape for x in arrays], self.name)
        values = [x if type(x) is Array else _dtypes.converter(to)(x) for x, to in pairs]
        if 0 in lengths:
            return _common.fresh(backend, dtype, lengths)
        step, layout = (
            form(text.format(*parts), types, dtype),
            pending_layout(backend, dtype, lengths),
        )
        if not any(isinstance(x, np.ndarray) for x in given):
            if all(type(x) is Array or to == working for x, to in pairs):
                if len(self.calls) >= _MOST_CALLS:
                    self.calls.clear()
                self.calls[key] = step, layout, _dtypes.converter(working)
        return _record(step, values, layout)


def _named(function: Any, name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = doc, __package__


def unary(name: str, doc: str, kinds: str, text: str = "", **more: Any) -> Callable[[Array], Array]:
    """`text` is a call of the language's function of the same name, unless it is given."""
    operation = Operation(name, text or f"{name}({{0}})", kinds, **more)
    calls = operation.calls

    def function(x: Array, /) -> Array:
        known = calls.get((x._layout,)) if type(x) is Array else None
        return operation(x) if known is None else _record(known[0], (x,), known[1])

    _named(function, name, doc)
    return function


def binary(
    name: str, doc: str, kinds: str, symbol: str = "", **more: Any
) -> Callable[[Any, Any], Array]:
    """The language's operator `symbol`, or else its function of the same name."""
    text = f"({{0}} {symbol} {{1}})" if symbol else f"{name}({{0}}, {{1}})"
    operation = Operation(name, text, kinds, **more)
    calls = operation.calls

    def function(x1: Any, x2: Any, /) -> Array:
        # The usual calls, spelt out because each step counts on small arrays.
        if type(x1) is not Array:
            if type(x2) is Array and (known := calls.get((type(x1), x2._layout))):
                return _record(known[0], (known[2](x1), x2), known[1])
        elif type(x2) is Array:
            if known := calls.get((x1._layout, x2._layout)):
                return _record(known[0], (x1, x2), known[1])
        elif known := calls.get((x1._layout, type(x2))):
            return _record(known[0], (x1, known[2](x2)), known[1])
        return operation(x1, x2)

    _named(function, name, doc)
    return function
