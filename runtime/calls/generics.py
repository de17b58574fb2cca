"""The struct type of a dict or a NumPy record that is passed for a generic parameter."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ...dsl.signature import ConstArg, KernelInfo, Parameter
from ...dsl.types import F32, F64, Fixed, Scalar, Struct, Type, contained
from .. import dtypes, values
from ..cache.programs import CachedProgram
from ..core.array import Array
from ..structs import StructValue, declared_type

if TYPE_CHECKING:
    from ...dsl.annotations import Path

Consts = tuple[tuple[str, ConstArg], ...]  # a call's `const` arguments, by name


def _parts(value: Any, path: Path) -> Iterator[Any]:
    """The parts of a value or a type that lie at `path`. There are none if it has no such path."""
    if not isinstance(value, Scalar | Struct | Fixed | Mapping | list | tuple):
        if isinstance(value, StructValue):
            value = declared_type(value)
        elif isinstance(value, np.ndarray | np.generic):
            value = dtypes.type_of(np.dtype((value.dtype, value.shape)))
    if not path:
        yield value
        return
    inner: Sequence[Any] = ()
    fields = dict(value.fields) if isinstance(value, Struct) else value
    if path[0] is None and isinstance(value, Fixed | list | tuple):
        inner = [value.item] if isinstance(value, Fixed) else value
    elif isinstance(fields, Mapping) and path[0] in fields:
        inner = [fields[path[0]]]
    for part in inner:
        yield from _parts(part, path[1:])


class StructTypes:
    """Finds a program's struct types. `name` is always that of a kernel or a def."""

    def __init__(self, program: CachedProgram) -> None:
        self._program = program
        self._real = F64 if program.options.precision == "double" else F32
        self._paths = cache(self._find_paths)
        self._annotated = cache(self._find_annotated)
        self._holding = cache(self._find_holding)
        self.of_record = cache(self._of_record)

    def _find_paths(self, name: str, param: str) -> list[tuple[str, Path]]:
        return self._program.type_paths(name, param)

    def _find_annotated(
        self, name: str, param: str, types: tuple[tuple[str, Type], ...], consts: Consts
    ) -> Type:
        known = {**dict(types), **{key: arg.value for key, arg in consts}}
        return self._program.annotated_type(name, param, known)

    def _candidates(self, record: Struct) -> Iterator[Struct]:
        parts = [t for t in contained(record) if isinstance(t, Scalar | Struct) and t != record]
        for name, info in self._program.structs.items():
            if info.type is not None:
                yield info.type
                continue
            choices = [self._holding(part) for part in dict.fromkeys(parts)]
            for type_args in itertools.product(choices, repeat=len(info.type_params)):
                try:
                    yield self._program.struct_type(name, type_args)
                except TypeError:
                    continue

    def _find_holding(self, type: Type) -> Type:
        """For a record, the program's first struct with the same values. Else `type` itself."""
        if not (isinstance(type, Struct) and type == dtypes.type_of(type.dtype)):
            return type
        return next((s for s in self._candidates(type) if dtypes.same_values(s, type)), type)

    def _of_record(self, name: str, param: str, record: Struct, consts: Consts) -> Type:
        """The annotation's struct if it holds the record's values, else any other that does."""
        paths = self._paths(name, param)
        types = {key: self._holding(part) for key, path in paths for part in _parts(record, path)}
        try:
            declared = self._annotated(name, param, tuple(types.items()), consts)
        except TypeError:
            return self._holding(record)
        return declared if dtypes.same_values(declared, record) else self._holding(record)

    def of_dict(
        self, name: str, info: KernelInfo, param: Parameter, items: Sequence[Any], consts: Consts
    ) -> Type:
        """The struct for a dict. A dict has no type, so all the arguments decide the type
        parameters.
        """
        # Arrays and structs decide first, then NumPy's scalars, and Python's numbers last.
        firm: dict[str, Type] = {}
        others: dict[str, list[Any]] = {key: [] for key, _ in self._paths(name, param.name)}
        for other, item in zip(info.params, items, strict=True):
            if other.kind == "const" or other.type is not None:
                continue
            is_array = isinstance(item, Array | np.ndarray)
            sample = dtypes.type_of(item.dtype) if is_array else item
            for key, path in self._paths(name, other.name):
                for part in _parts(sample, path) if key in others else ():
                    is_firm = (is_array and item.ndim) or (path and not isinstance(item, Mapping))
                    if isinstance(part, Scalar | Struct | Fixed) and is_firm:
                        firm.setdefault(key, self._holding(part))
                    others[key].append(part)
        types = tuple((key, firm.get(key) or self._common(parts)) for key, parts in others.items())
        return self._annotated(name, param.name, types, consts)

    def _common(self, parts: list[Any]) -> Type:
        """The type that all these values and types convert to."""
        typed = [part.dtype for part in parts if isinstance(part, Scalar)]
        numbers = [part for part in parts if isinstance(part, values.NUMBERS)]
        if typed:
            return dtypes.type_of(np.result_type(*typed, *numbers))
        if numbers:
            dtype = np.result_type(*map(type, numbers))
            return self._real if dtype.kind == "f" else dtypes.type_of(dtype)
        # With nothing to go by, converting the dict will name the field that is wrong or missing.
        parts = [
            part for part in parts if isinstance(part, Struct | Fixed | Mapping | list | tuple)
        ]
        declared = [part for part in parts if isinstance(part, Struct | Fixed)]
        return self._holding(self._natural((declared or parts)[0])) if parts else self._real

    def _natural(self, value: Any) -> Type:
        if isinstance(value, Struct | Fixed):
            return value
        if fields := values.fields_of(value):
            return Struct("record", tuple((k, self._natural(part)) for k, part in fields.items()))
        if (isinstance(value, list | tuple) or np.ndim(value)) and len(value):
            return Fixed(self._natural(value[0]), len(value))
        return self._real if type(value) is float else dtypes.type_of(np.asarray(value).dtype)
