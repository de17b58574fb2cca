"""Checking a call's arguments against a kernel's parameters. Nothing here touches a device."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dsl.signature import Argument, ArrayArg, ConstArg, DefRef, KernelInfo, Parameter, ValueArg
from ..dsl.types import F32, F64, I64, SCALARS, Fixed, Scalar, Struct, Type, is_integer
from . import dtypes, exchange, transfer, values
from .array import Array
from .backend import Backend
from .compiled import Compiled
from .structs import StructValue

MISSING: Any = object()
_NUMBERS = (bool, int, float, complex)
_PLAIN = (*_NUMBERS, np.generic, StructValue, Mapping, list, tuple)
# The classes of values whose class decides their type.
TYPED = (*_NUMBERS, np.number, np.bool_, StructValue, Array)


class Definition:
    """One of a module's defs."""

    __name__: str
    _compiled: Compiled


def arrange(info: KernelInfo, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One argument for each parameter, by Python's rules."""
    params = info.params
    if len(args) > len(params):
        raise TypeError(f"{info.name}() takes {len(params)} arguments, but {len(args)} were given")
    result = [*args, *[MISSING] * (len(params) - len(args))]
    unused = dict(named)
    for k, param in enumerate(params):
        if param.name in unused:
            if result[k] is not MISSING:
                raise TypeError(f"{info.name}() was given {param.name!r} twice")
            result[k] = unused.pop(param.name)
        elif result[k] is MISSING and param.has_default:
            result[k] = param.default
    if unused:
        raise TypeError(f"{info.name}() has no parameter {next(iter(unused))!r}")
    if absent := [p.name for p, arg in zip(params, result, strict=True) if arg is MISSING]:
        raise TypeError(f"{info.name}() needs {', '.join(map(repr, absent))}")
    return result


def constant(compiled: Compiled, value: Any, what: str) -> Any:
    """A `const` argument as the compiler takes it."""
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        value = value.item()
    if isinstance(value, Definition):
        # It goes by name. The same source will do, since a def and its kernel may pickle apart.
        ours, theirs = compiled.program, value._compiled.program
        if (ours.text, ours.files) != (theirs.text, theirs.files):
            raise TypeError(
                f"{what} takes a def of its own module, {ours.name}, but {value.__name__!r} is "
                f"from another, {theirs.name}"
            )
        return DefRef(value.__name__)
    if value is None or isinstance(value, (*_NUMBERS, DefRef, Scalar, Struct)):
        return value
    if isinstance(value, tuple | list):
        return tuple(constant(compiled, item, what) for item in value)
    if isinstance(value, str) and value in SCALARS:
        return SCALARS[value]
    if isinstance(value, type) and issubclass(value, StructValue):
        return value._gk_type
    if isinstance(value, np.dtype) or (
        isinstance(value, type) and issubclass(value, (*_NUMBERS, np.generic))
    ):
        return dtypes.type_of(np.dtype(value))
    raise TypeError(
        f"{what} is const, so it takes a number, None, a tuple, a dtype or one of the module's "
        f"defs, but it is {type(value).__name__}"
    )


def describe(info: KernelInfo, param: Parameter) -> str:
    return f"{info.name}(): {param.name!r}"


def adopt(info: KernelInfo, args: Sequence[Any], *, pending: bool = False) -> list[Any]:
    """The arguments, with each array as a NumPy array or a `gk.Array`, stored unless `pending`."""
    items = list(args)
    for k, (param, arg) in enumerate(zip(info.params, args, strict=True)):
        if param.kind == "const" or (param.kind == "value" and isinstance(arg, _PLAIN)):
            continue
        if pending and isinstance(arg, Array):
            continue
        try:
            if (item := exchange.adopt(arg)) is not None:
                dtypes.type_of(item.dtype)
                items[k] = item
            elif param.kind == "array":
                raise TypeError(f"{type(arg).__name__} is not an array")
        except TypeError as error:
            raise TypeError(
                f"{describe(info, param)} must be {param.annotation}: {error}"
            ) from None
    return items


@dataclass
class Bound:
    """`items` has a `gk.Array`, a NumPy array or a plain value for each parameter."""

    items: list[Any]
    arguments: tuple[Argument, ...]
    on_device: frozenset[int]  # positions among the parameters that are not const
    backend: Backend | None  # where its device arrays are


class _Binder:
    def __init__(self, compiled: Compiled, info: KernelInfo) -> None:
        self._compiled, self._info = compiled, info
        self._generics: dict[str, Type] = {}

    def _array(self, param: Parameter, item: Any) -> ArrayArg:
        type = dtypes.type_of(item.dtype)
        if param.type is None:
            type = self._compiled.struct_for(type, param.annotation)
            if param.generic:
                self._generics.setdefault(param.generic, type)
        elif dtypes.same_values(type, param.type):
            type = param.type
        else:
            raise TypeError(
                f"{describe(self._info, param)} must be an array of {_both(param.type)}, "
                f"but it holds {_both(type)}"
            )
        if param.mutable:
            transfer.require_writable(item, describe(self._info, param))
        return ArrayArg(type, item.ndim)

    def value(self, param: Parameter, item: Any) -> ValueArg:
        what = describe(self._info, param)
        if isinstance(item, Array):
            type = dtypes.type_of(item.dtype)
            if item.ndim:
                raise TypeError(
                    f"{what} must be {param.annotation}, but it is an array of shape {item.shape}"
                )
            if param.type is not None and not _passes(type, param.type):
                raise TypeError(f"{what} must be {_both(param.type)}, but it is {_both(type)}")
        if param.type is not None:
            return ValueArg(param.type)
        if isinstance(item, StructValue):
            return ValueArg(item._gk_type)
        if isinstance(item, Array | np.generic | np.ndarray) and not item.ndim:
            return ValueArg(self._compiled.struct_for(dtypes.type_of(item.dtype), param.annotation))
        for kind in _NUMBERS:
            if isinstance(item, kind):
                return ValueArg(kind)
        if isinstance(item, Mapping):
            return ValueArg(self._struct_of_dict(param, item))
        raise TypeError(f"{what} must be {param.annotation}, but it is {item.__class__.__name__}")

    def _struct_of_dict(self, param: Parameter, item: Mapping[str, Any]) -> Type:
        """A dict has no type, so a generic struct's comes from the arrays, else from its values."""
        if param.generic in self._generics:
            return self._generics[param.generic]
        program = self._compiled.program
        real = F32 if program.options.precision != "double" else F64
        name, *words = re.findall(r"\w+", param.annotation)
        known = {**SCALARS, "int": I64, "real": real, **self._generics}
        if name in program.structs and words and all(word in known for word in words):
            return program.struct_type(name, tuple(known[word] for word in words))

        def type_of(value: Any) -> Type:
            if fields := values.fields_of(value):
                return Struct("record", tuple((key, type_of(part)) for key, part in fields.items()))
            if (isinstance(value, list | tuple) or np.ndim(value)) and len(value):
                return Fixed(type_of(value[0]), len(value))
            return real if value.__class__ is float else dtypes.type_of(np.asarray(value).dtype)

        return self._compiled.struct_for(type_of(item), param.annotation)

    def bind(self, items: list[Any]) -> Bound:
        params = self._info.params
        backend = backend_of(self._info, items)
        arrays = {k: self._array(p, items[k]) for k, p in enumerate(params) if p.kind == "array"}
        arguments: list[Argument] = [
            arrays[k]
            if k in arrays
            else ConstArg(constant(self._compiled, items[k], describe(self._info, p)))
            if p.kind == "const"
            else self.value(p, items[k])
            for k, p in enumerate(params)
        ]
        stored = [k for k, item in enumerate(items) if k in arrays or isinstance(item, Array)]
        same: dict[int, int] = {}
        for a, b in ((a, b) for b in stored for a in stored if a < b):
            if (params[a].mutable or params[b].mutable) and transfer.overlap(items[a], items[b]):
                if not (a in arrays and b in arrays and _same_view(items[a], items[b])):
                    written, other = (a, b) if params[a].mutable else (b, a)
                    raise ValueError(
                        f"{describe(self._info, params[written])} is written, but it overlaps "
                        f"{params[other].name!r}; pass a copy of one of them"
                    )
                # With a written view among three, all three are one.
                first = min(same.get(a, a), same.get(b, b))
                same.update(
                    {k: first for k in (a, b, same.get(a, a), same.get(b, b)) if k != first}
                )
        for k, first in same.items():
            arguments[k] = ArrayArg(arrays[k].type, arrays[k].rank, first)
        runtime = [k for k, param in enumerate(params) if param.kind != "const"]
        on_device = frozenset(n for n, k in enumerate(runtime) if k in stored and k not in arrays)
        return Bound(items, tuple(arguments), on_device, backend)


def backend_of(info: KernelInfo, items: list[Any]) -> Backend | None:
    first: tuple[Parameter, Array] | None = None
    for param, item in zip(info.params, items, strict=True):
        if isinstance(item, Array):
            first = first or (param, item)
            if item._layout.backend is not first[1]._layout.backend:
                raise ValueError(
                    f"{describe(info, first[0])} is on {first[1].device}, but "
                    f"{param.name!r} is on another device, {item.device}; "
                    "move one with gk.asarray(a, device=...)"
                )
    return first and first[1]._layout.backend


def value_argument(compiled: Compiled, info: KernelInfo, param: Parameter, item: Any) -> ValueArg:
    return _Binder(compiled, info).value(param, item)


def _passes(type: Type, to: Type) -> bool:
    """Whether a scalar on the device, whose value cannot be checked, is sure to suit."""
    if is_integer(type) and is_integer(to):
        return bool(np.can_cast(type.dtype, to.dtype))
    return dtypes.converts(type, to)


def _both(type: Type) -> str:
    return f"{type} ({type.dtype})" if isinstance(type, Scalar) else dtypes.describe(type)


def _same_view(a: Any, b: Any) -> bool:
    if (transfer.address(a), a.dtype, a.shape) != (transfer.address(b), b.dtype, b.shape):
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def bind(compiled: Compiled, info: KernelInfo, items: list[Any]) -> Bound:
    """`items` come from `adopt`."""
    return _Binder(compiled, info).bind(items)
