"""Checking a call's arguments against a kernel's parameters. Nothing here touches a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dsl.signature import Argument, ArrayArg, ConstArg, DefRef, KernelInfo, Parameter, ValueArg
from ...dsl.types import SCALARS, Scalar, Struct, Type, is_integer
from .. import dtypes
from ..arrays import direct, exchange, transfer
from ..core import pytorch
from ..core.array import Array
from ..core.backend import Backend
from ..structs import StructValue, declared_type
from ..values import NUMBERS
from .compiled import State

MISSING: Any = object()
_PLAIN = (*NUMBERS, np.generic, StructValue, Mapping, list, tuple)
# The classes of values whose class decides their type.
TYPED = (*NUMBERS, np.number, np.bool_, StructValue, Array)


@dataclass(unsafe_hash=True)
class Definition:
    """A def together with its module. `__name__` is the def's `DefRef.name` in that module."""

    _state: State
    __name__: str

    def __repr__(self) -> str:
        return f"<gk def {self.__name__} of {self._state.compiled.program.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_definition, (self._state.module, self.__name__)


def _unpickle_definition(module: Any, name: str) -> Definition:
    return Definition(module._Module__state, name)


def with_module(value: Any, state: State) -> Any:
    """A constant of a module, with each def in it tied to that module."""
    if isinstance(value, tuple):
        return tuple(with_module(item, state) for item in value)
    return Definition(state, value.name) if isinstance(value, DefRef) else value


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


def constant(value: Any, what: str, refer: Callable[[Definition, str], DefRef]) -> Any:
    """A `const` argument as the compiler takes it."""
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        value = value.item()
    if isinstance(value, Definition):
        return refer(value, what)
    if value is None or isinstance(value, (*NUMBERS, DefRef, Scalar, Struct)):
        return value
    if isinstance(value, tuple | list):
        return tuple(constant(item, what, refer) for item in value)
    if isinstance(value, str) and value in SCALARS:
        return SCALARS[value]
    if isinstance(value, type) and issubclass(value, StructValue):
        return declared_type(value)
    if isinstance(value, np.dtype) or (
        isinstance(value, type) and issubclass(value, (*NUMBERS, np.generic))
    ):
        return dtypes.type_of(np.dtype(value))
    raise TypeError(
        f"{what} is const, so it takes a number, None, a tuple, a dtype or a module's def, "
        f"but it is {type(value).__name__}"
    )


def positions(info: KernelInfo) -> list[int]:
    """The positions of the parameters that the compiled kernel takes: all but the `const` ones."""
    return [k for k, param in enumerate(info.params) if param.kind != "const"]


def is_array(param: Parameter, item: Any) -> bool:
    """Whether the argument is passed in device memory. A scalar is, if it is a 0-d `gk.Array`."""
    return param.kind == "array" or isinstance(item, Array)


def describe(info: KernelInfo, param: Parameter) -> str:
    return f"{info.name}(): {param.name!r}"


def adopt(info: KernelInfo, args: Sequence[Any], *, pending: bool = False) -> list[Any]:
    """The arguments, with every library's array viewed as a NumPy array or a `gk.Array`.

    Lazy arrays are started, unless `pending` says to leave them pending.
    """
    items = list(args)
    for k, (param, arg) in enumerate(zip(info.params, args, strict=True)):
        if param.kind == "const" or (param.kind == "value" and isinstance(arg, _PLAIN)):
            continue
        if pending and isinstance(arg, Array):
            continue
        if param.mutable and not isinstance(arg, (Array, np.ndarray)):
            pytorch.require_plain(arg, f"{describe(info, param)} is written")
        try:
            # A direct view serves one kernel call, but lazy work may keep its operands.
            if (item := exchange.adopt(arg if pending else direct.view(arg))) is not None:
                dtypes.type_of(item.dtype)
                items[k] = item
            elif param.kind == "array":
                raise TypeError(f"{type(arg).__name__} is not an array")
        except TypeError as error:
            raise TypeError(
                f"{describe(info, param)} must be {param.annotation}: {error}"
            ) from None
    return items


class Modules:
    """A call's own module, and the others whose defs it was given."""

    def __init__(self, own: State) -> None:
        self._own = own
        self.guests: dict[State, str] = {}  # each with the prefix of its names

    def refer(self, definition: Definition, what: str) -> DefRef:
        guest, compiled = definition._state, self._own.compiled
        if guest is self._own:
            return DefRef(definition.__name__)
        if guest not in self.guests:
            for option in ("precision", "math", "checks", "contract"):
                ours = getattr(compiled.program.options, option)
                theirs = getattr(guest.compiled.program.options, option)
                if ours != theirs:
                    raise TypeError(
                        f"{what} is {definition.__name__!r} of {guest.compiled.program.name}, "
                        f"which was loaded with {option}={theirs!r}, but {compiled.program.name} "
                        f"has {option}={ours!r}; load both with the same"
                    )
            self.guests[guest] = compiled.admit(guest.compiled, len(self.guests))
        return DefRef(self.guests[guest] + definition.__name__)

    def owner(self, key: str) -> tuple[State, str]:
        """The module that has one of the call's defs or uniforms, and its name or key there."""
        for guest, prefix in self.guests.items():
            if key.startswith(prefix):
                return guest, key.removeprefix(prefix)
        return self._own, key


@dataclass
class Bound:
    """A call's checked arguments.

    `items` has a `gk.Array`, a NumPy array or a plain value for each parameter. `arguments` has
    their types, which select the specialisation.
    """

    items: list[Any]
    arguments: tuple[Argument, ...]
    # The scalars that are on the device, numbered among the parameters that are not const.
    on_device: frozenset[int]
    backend: Backend | None  # where the `gk.Array`s are; None if there are none
    modules: Modules

    @property
    def repeats_a_view(self) -> bool:
        return any(getattr(argument, "same_as", None) is not None for argument in self.arguments)


class Binder:
    """Checks one call of the kernel or def `name`. `items` come from `adopt`."""

    def __init__(self, state: State, name: str, info: KernelInfo, items: list[Any]) -> None:
        self._compiled, self._name, self._info, self._items = state.compiled, name, info, items
        self.modules = Modules(state)
        self.consts = {
            param.name: ConstArg(constant(item, describe(info, param), self.modules.refer))
            for param, item in zip(info.params, items, strict=True)
            if param.kind == "const"
        }

    def element(self, param: Parameter, dtype: dtypes.DType) -> Type:
        """The type of an array's elements or of a NumPy scalar, with a record as a struct."""
        type = dtypes.type_of(dtype)
        if not isinstance(type, Struct):
            return type
        consts = tuple(self.consts.items())
        return self._compiled.structs.of_record(self._name, param.name, type, consts)

    def _array(self, param: Parameter, item: Any) -> ArrayArg:
        type = dtypes.type_of(item.dtype)
        if param.type is None:
            type = self.element(param, item.dtype)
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
            return ValueArg(declared_type(item))
        if isinstance(item, Array | np.generic | np.ndarray) and not item.ndim:
            return ValueArg(self.element(param, item.dtype))
        for kind in NUMBERS:
            if isinstance(item, kind):
                return ValueArg(kind)
        if isinstance(item, Mapping):
            structs, consts = self._compiled.structs, tuple(self.consts.items())
            return ValueArg(structs.of_dict(self._name, self._info, param, self._items, consts))
        raise TypeError(f"{what} must be {param.annotation}, but it is {item.__class__.__name__}")

    def bind(self) -> Bound:
        params, items = self._info.params, self._items
        backend = backend_of(self._info, items)
        arrays = {k: self._array(p, items[k]) for k, p in enumerate(params) if p.kind == "array"}
        arguments: list[Argument] = [
            arrays[k]
            if k in arrays
            else self.consts[p.name]
            if p.kind == "const"
            else self.value(p, items[k])
            for k, p in enumerate(params)
        ]
        stored = [k for k, item in enumerate(items) if is_array(params[k], item)]
        same: dict[int, int] = {}
        for a, b in ((a, b) for b in stored for a in stored if a < b):
            if (params[a].mutable or params[b].mutable) and transfer.overlap(items[a], items[b]):
                if not (a in arrays and b in arrays and _same_view(items[a], items[b])):
                    written, other = (a, b) if params[a].mutable else (b, a)
                    raise ValueError(
                        f"{describe(self._info, params[written])} is written, but it overlaps "
                        f"{params[other].name!r}; pass a copy of one of them"
                    )
                # The same view was passed more than once. All its positions map to the first of
                # them.
                first = min(same.get(a, a), same.get(b, b))
                same.update(
                    {k: first for k in (a, b, same.get(a, a), same.get(b, b)) if k != first}
                )
        for k, first in same.items():
            arguments[k] = ArrayArg(arrays[k].type, arrays[k].rank, first)
        on_device = frozenset(
            n for n, k in enumerate(positions(self._info)) if k in stored and k not in arrays
        )
        return Bound(items, tuple(arguments), on_device, backend, self.modules)


def backend_of(info: KernelInfo, items: list[Any]) -> Backend | None:
    first: tuple[Parameter, Array] | None = None
    for param, item in zip(info.params, items, strict=True):
        if isinstance(item, Array):
            first = first or (param, item)
            if item.layout.backend is not first[1].layout.backend:
                raise ValueError(
                    f"{describe(info, first[0])} is on {first[1].device}, but "
                    f"{param.name!r} is on another device, {item.device}; "
                    "move one with gk.asarray(a, device=...)"
                )
    return first and first[1].layout.backend


def _passes(type: Type, to: Type) -> bool:
    """Whether every value of `type` fits `to`. The host cannot check a scalar on the device."""
    if is_integer(type) and is_integer(to):
        return bool(np.can_cast(type.dtype, to.dtype))
    return dtypes.converts(type, to)


def _both(type: Type) -> str:
    """A type for an error message. A scalar has both gk's name and NumPy's."""
    return f"{type} ({type.dtype})" if isinstance(type, Scalar) else dtypes.describe(type)


def _same_view(a: Any, b: Any) -> bool:
    if (transfer.address(a), a.dtype, a.shape) != (transfer.address(b), b.dtype, b.shape):
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))
