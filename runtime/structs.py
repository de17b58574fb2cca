"""Python classes for a module's structs."""

from __future__ import annotations

import copyreg
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..dsl import ir
from ..dsl.types import Fixed, Struct, Type, contained
from . import values

# Gives the default fields that a struct was declared with.
Declared = Callable[[Struct], Mapping[str, ir.Const] | None]

_classes: weakref.WeakValueDictionary[object, type[StructValue]] = weakref.WeakValueDictionary()


def defaults_from(declared: Declared) -> values.Defaults:
    def defaults(type: Struct) -> dict[str, Any]:
        return {
            name: values.to_numpy(constant.type, values.from_constant(constant))
            for name, constant in (declared(type) or {}).items()
        }

    return defaults


class _StructClass(type):
    _gk_type: Struct

    # `dtype` is on the metaclass, so that a field may be called `dtype`.
    @property
    def dtype(cls) -> np.dtype[Any]:
        return cls._gk_type.dtype


class StructValue(metaclass=_StructClass):
    """An instance of a struct. Fields that are structs or fixed arrays are views into it."""

    # Private names have a prefix, so that a field may be called `_data` or `_type`.
    __slots__ = ("_gk_data", "_gk_record")
    _gk_type: ClassVar[Struct]
    _gk_table: ClassVar[dict[Struct, dict[str, ir.Const]]]  # the defaults, of inner structs too
    _gk_data: memoryview
    _gk_record: values.Host

    def __init__(self, /, *args: Any, **named: Any) -> None:
        type = self._gk_type
        if len(args) > len(type.fields):
            raise TypeError(f"{type} has {len(type.fields)} fields, but {len(args)} were given")
        given = {name: value for (name, _), value in zip(type.fields, args, strict=False)}
        if twice := given.keys() & named.keys():
            raise TypeError(f"{type} was given the field {min(twice)!r} twice")
        data = values.convert(type, given | named, type.name, defaults_from(self._gk_table.get))
        self._gk_attach(memoryview(bytearray(data)))

    def _gk_attach(self, data: memoryview) -> None:
        object.__setattr__(self, "_gk_data", data)
        object.__setattr__(self, "_gk_record", np.frombuffer(data, self._gk_type.dtype).reshape(()))

    def _gk_field(self, name: str) -> tuple[Type, memoryview]:
        for field, type in self._gk_type.fields:
            if field == name:
                offset = self._gk_type.offset(name)
                return type, self._gk_data[offset : offset + type.dtype.itemsize]
        raise AttributeError(f"{self._gk_type} has no field {name!r}")

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and name not in dict(self._gk_type.fields):
            return self._gk_type.dtype
        return present(*self._gk_field(name), self._gk_table.get)

    def __setattr__(self, name: str, value: Any) -> None:
        type, data = self._gk_field(name)
        converted = values.convert(
            type, value, f"{self._gk_type}.{name}", defaults_from(self._gk_table.get)
        )
        data[:] = values.to_numpy(type, converted).tobytes()

    def __dir__(self) -> list[str]:
        return [name for name, _ in self._gk_type.fields]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> values.Host:
        return np.array(self._gk_record, dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StructValue) or other._gk_type != self._gk_type:
            return NotImplemented
        return bool(self._gk_record == other._gk_record)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!s}" for name, _ in self._gk_type.fields)
        return f"{self._gk_type}({fields})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._gk_type, bytes(self._gk_data), self._gk_table)


def declared_type(value: StructValue | type[StructValue]) -> Struct:
    return value._gk_type


def struct_class(type: Struct, declared: Declared, doc: str | None = None) -> type[StructValue]:
    table = {t: dict(declared(t) or {}) for t in contained(type) if isinstance(t, Struct)}
    key = (type, *(tuple(fields.items()) for fields in table.values()))
    found = _classes.get(key)
    if found is None:
        defaults = defaults_from(declared)(type)
        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=defaults[name][()] if name in defaults else inspect.Parameter.empty,
                annotation=str(field),
            )
            for name, field in type.fields
        ]
        members = {"__slots__": (), "__module__": "gk", "_gk_type": type, "_gk_table": table}
        members["__signature__"] = inspect.Signature(parameters, __validate_parameters__=False)
        made: Any = _StructClass(type.name, (StructValue,), members)
        found = _classes.setdefault(key, made)
    if doc is not None:
        found.__doc__ = doc
    return found


def present(type: Type, data: memoryview, declared: Declared) -> Any:
    """A NumPy scalar, or a NumPy array or an instance that is a view of `data`."""
    if isinstance(type, Struct):
        instance = object.__new__(struct_class(type, declared))
        instance._gk_attach(data)
        return instance
    array = np.frombuffer(data, type.dtype.base)
    return array.reshape(type.shape) if isinstance(type, Fixed) else array[0]


def _restore(type: Struct, data: bytes, table: dict[Struct, dict[str, ir.Const]]) -> Any:
    return present(type, memoryview(bytearray(data)), table.get)


def _restore_class(type: Struct, table: dict[Struct, dict[str, ir.Const]]) -> type[StructValue]:
    return struct_class(type, table.get)


def _reduce_class(cls: Any) -> Any:
    return cls.__name__ if cls is StructValue else (_restore_class, (cls._gk_type, cls._gk_table))


copyreg.pickle(_StructClass, _reduce_class)
