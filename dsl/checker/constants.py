"""Values known when compiling, and their passage to and from Python."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import ir, syntax
from ..ir import scoping
from ..passes import flexible, widths
from ..signature import DefRef
from ..types import SCALARS, Fixed, Struct, Type, members, with_width
from . import arrays, calls, expressions, promotion, reproducible, variables
from .context import Context, Refusal
from .values import NUMBERS, TYPES, Array, Builtin, Def, Value, computed, is_constant, is_literal

_BY_DTYPE = {type.dtype: type for type in SCALARS.values()}
_MOST_STEPS = 100_000  # a few seconds' worth


def evaluate(cx: Context, node: syntax.Expr, type: Type | None) -> Value:
    cx.frame.base = cx.block
    value = cx.until_stable(cx.frame.hints, lambda: _held(cx, expressions.evaluate(cx, node), type))
    return folded(cx, value)


def _held(cx: Context, value: Value, type: Type | None) -> Value:
    if isinstance(value, Array):
        value = arrays.tabulated(cx, value)
        sizes = arrays.constant_shape(value.shape)
        if value.table is None and sizes and all(sizes):
            value = arrays.pack(cx, value)
    return variables.freeze(cx, promotion.convert(cx, value, type) if type else value)


def folded(cx: Context, value: Value) -> Value:
    """What does not fold by itself, such as a helper with a loop, is run by the interpreter."""
    if isinstance(value, tuple):
        return tuple(folded(cx, item) for item in value)
    if is_constant(value):
        return value
    if cx.uniforms or not isinstance(value, ir.Expr):
        raise cx.error("this must be known at compile time")
    from ..interpreter import interpret

    kernel = ir.Kernel("constant", (), scoping.tidy(tuple(cx.block.stmts), (value,)), (value,))
    kernel = reproducible.expanded(cx, widths.resolve(kernel, cx.widths, wide_results=True))
    try:
        (result,) = interpret(kernel, [], {}, (), most_steps=_MOST_STEPS)
    except TimeoutError:
        message = f"computing this constant is past the limit of {_MOST_STEPS:,} steps"
        raise cx.error(message, "compute it in Python, and pass it in `constants=`") from None
    except (IndexError, AssertionError, ValueError, MemoryError) as error:
        raise cx.error(f"computing this constant failed: {str(error).splitlines()[0]}") from None
    return ir.Const(value.type, _members(value.type, result))


def _members(type: Type, value: Any) -> Any:
    if isinstance(type, Fixed | Struct):
        return tuple(_members(part, value[key]) for key, part in members(type))
    number = np.asarray(value).item()
    return (number.real, number.imag) if type.kind == "complex" else number


def named(cx: Context, value: Value, name: str) -> Value:
    if isinstance(value, Array):
        return arrays.table(cx, value.table, name)
    if isinstance(value, ir.Const) and isinstance(value.type, Fixed | Struct):
        return replace(value, name=name)
    return value


def from_python(cx: Context, value: object) -> Value:
    """A `const` argument, or the new value of a constant."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufc":
        value = value.tolist()
    if isinstance(value, np.dtype) and value in _BY_DTYPE:
        return _BY_DTYPE[value]
    if isinstance(value, type) and issubclass(value, np.generic) and np.dtype(value) in _BY_DTYPE:
        return _BY_DTYPE[np.dtype(value)]
    if isinstance(value, tuple):
        return tuple(from_python(cx, item) for item in value)
    if isinstance(value, list):
        return arrays.from_items(cx, [from_python(cx, item) for item in value])
    if isinstance(value, DefRef):
        try:
            return cx.frame.module.lookup(value.name)
        except KeyError:
            raise ValueError(f"this module has no function `{value.name}`") from None
    kind: Any = next((k for k in (*NUMBERS, str) if isinstance(value, k)), None)
    if kind:
        return kind(value)  # not a subclass, such as an enum's
    if value is None or isinstance(value, (ir.Const, *TYPES)):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be a compile-time constant")


def override(cx: Context, node: syntax.Constant, value: object, type: Type | None) -> Value:
    """The value that `constants=` gives. It takes the type of the declared one, if that has any."""
    declared = cx.frame.module.constant(node.value, type)
    type = declared.type if isinstance(declared, ir.Const) else None
    # A tuple and a table differ under `+` and `*`, so the declaration says which this is.
    if isinstance(value, tuple | list) and isinstance(declared, tuple | Array):
        value = tuple(value) if isinstance(declared, tuple) else list(value)
    try:
        return folded(cx, _held(cx, _shaped(cx, value, type), type))
    except Refusal as refusal:
        raise TypeError(f"the constant `{node.name}`: {refusal.diagnostics[0].message}") from None
    except TypeError as error:
        raise TypeError(f"the constant `{node.name}`: {error}") from None


def _shaped(cx: Context, value: object, type: Type | None) -> Value:
    if isinstance(type, Struct) and isinstance(value, np.void | np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if not (isinstance(type, Struct) and isinstance(value, Mapping)):
        return from_python(cx, value)
    fields = dict(type.fields)
    return calls.call(cx, type, [], {k: _shaped(cx, v, fields.get(k)) for k, v in value.items()})


def _narrowed(value: Value) -> Value:
    """Python sees an untyped float as `real`."""
    return flexible.convert(value, with_width(value.type)) if isinstance(value, ir.Const) else value


def to_numpy(value: ir.Const) -> NDArray[Any]:
    """An array that cannot be written, since every call shares it."""
    from ..interpreter.values import constant

    value = _narrowed(value)
    array = constant(value.type, value.value)[0, ...]
    array.flags.writeable = False
    return array


def to_python(cx: Context, value: Value) -> object:
    if isinstance(value, tuple):
        return tuple(to_python(cx, item) for item in value)
    if isinstance(value, Array):
        return _narrowed(promotion.typed(cx, value))
    if isinstance(value, Def | Builtin):
        return DefRef(value.name)
    if isinstance(value, TYPES):
        return with_width(computed(value))
    return _narrowed(value) if is_literal(value) or isinstance(value, ir.Const | str) else None
