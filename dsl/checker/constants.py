"""Evaluating constants, and converting them to and from Python objects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import ir, syntax
from ..ir import build
from ..passes import flexible
from ..signature import DefRef
from ..types import SCALARS, Fixed, Struct, Type, with_width
from . import arrays, folding, promotion, variables
from .context import Context
from .frame import Frame
from .loose import is_literal
from .precision import TYPES, computed
from .refusals import Refusal
from .values import Array, Builtin, Def, Value, is_constant

_BY_DTYPE = {type.dtype: type for type in SCALARS.values()}


def evaluate(cx: Context, frame: Frame, node: syntax.Expr, type: Type | None = None) -> Value:
    """The value of an expression that must be known at compile time, in the frame's module."""
    cx = Context(cx.world, Frame(frame.module, dict(frame.statics)), node.span)
    cx.frame.names.base = cx.block
    value = cx.until_stable(cx.frame.hints, lambda: _held(cx, cx.checker.evaluate(cx, node), type))
    return _folded(cx, value)


def typed(cx: Context, frame: Frame, node: syntax.Expr, type: Type) -> ir.Const:
    """As `evaluate`, for a constant whose type is given."""
    return folding.folded(cx, evaluate(cx, frame, node, type))


def _folded(cx: Context, value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(_folded(cx, item) for item in value)
    return value if is_constant(value) else folding.folded(cx, value)


def _held(cx: Context, value: Value, type: Type | None) -> Value:
    """A constant's value in the form that is kept: an array becomes a table or a single value."""
    if isinstance(value, Array):
        value = arrays.tabulated(cx, value)
        sizes = arrays.constant_shape(value.shape)
        if value.table is None and sizes and all(sizes):
            value = arrays.pack(cx, value)
    return variables.freeze(cx, promotion.convert(cx, value, type) if type else value)


def named(cx: Context, value: Value, name: str) -> Value:
    """Gives a table or a struct its constant's name, which the generated code then uses."""
    if isinstance(value, Array):
        return arrays.table(cx, value.table, name)
    if isinstance(value, ir.Const) and isinstance(value.type, Fixed | Struct):
        return replace(value, name=name)
    return value


def from_python(cx: Context, value: object) -> Value:
    """Converts a `const` argument, or a value given in `constants=`."""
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
        # A guest's `constants=` names the guest's own defs.
        program = "".join(cx.frame.module.prefix.rpartition(":")[:2])
        name = value.name.rpartition(":")[2].rpartition(".")[2]
        try:
            return cx.checker.lookup(
                cx.world.modules[program + value.name.removesuffix(name)], name
            )
        except KeyError:
            raise ValueError(f"this module has no function `{value.name}`") from None
    for kind in (bool, int, float, complex, str):
        if isinstance(value, kind):
            plain: Callable[[Any], Value] = kind
            return plain(value)  # not a subclass, such as an enum's
    if value is None or isinstance(value, (ir.Const, *TYPES)):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be a compile-time constant")


def override(cx: Context, node: syntax.Constant, value: object, type: Type | None) -> Value:
    """The value that `constants=` gives. It takes the type of the declared one, if that has any."""
    declared = evaluate(cx, cx.frame, node.value, type)
    type = declared.type if isinstance(declared, ir.Const) else None
    # `+` and `*` treat tuples and fixed arrays differently, so keep the kind that was declared.
    if isinstance(value, tuple | list) and isinstance(declared, tuple | Array):
        value = tuple(value) if isinstance(declared, tuple) else list(value)
    try:
        return _folded(cx, _held(cx, _shaped(cx, value, type), type))
    except Refusal as refusal:
        raise TypeError(f"the constant `{node.name}`: {refusal.diagnostics[0].message}") from None
    except TypeError as error:
        raise TypeError(f"the constant `{node.name}`: {error}") from None


def _shaped(cx: Context, value: object, type: Type | None) -> Value:
    """As `from_python`, but a dict or a NumPy record becomes a struct if `type` is one."""
    if isinstance(type, Struct) and isinstance(value, np.void | np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if not (isinstance(type, Struct) and isinstance(value, Mapping)):
        return from_python(cx, value)
    fields = dict(type.fields)
    return cx.checker.call(
        cx, type, [], {k: _shaped(cx, v, fields.get(k)) for k, v in value.items()}
    )


def _narrowed(value: ir.Expr) -> ir.Expr:
    """Makes an untyped float f32, which is what Python sees."""
    return flexible.convert(value, with_width(value.type))


def to_numpy(value: ir.Const) -> NDArray[Any]:
    """A parameter's default as an array. It is read-only, since every call shares it."""
    from ..interpreter.batched import constant

    array = constant(with_width(value.type), build.value_of(_narrowed(value)))[0, ...]
    array.flags.writeable = False
    return array


def to_python(cx: Context, value: Value) -> object:
    if isinstance(value, tuple):
        return tuple(to_python(cx, item) for item in value)
    if isinstance(value, Array | ir.Const):
        return _narrowed(promotion.typed(cx, value))
    if isinstance(value, Def | Builtin):
        # Built-in functions and the prelude's defs are found from any module.
        home = value.module if isinstance(value, Def) and not value.module.prelude else None
        return DefRef((home or cx.frame.module).prefix + value.name)
    if isinstance(value, TYPES):
        return with_width(computed(value))
    return value if is_literal(value) or isinstance(value, str) else None
