"""The compiler's values as bytes: pickles to store them, and a spelling to make keys of them."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
import struct
from collections.abc import Callable, Sequence
from functools import cache as once
from operator import attrgetter
from typing import Any

import numpy as np

from ...dsl import types

_SCALAR_NAMES = {v: name for name, v in vars(types).items() if isinstance(v, types.Scalar)}
_OURS = __name__.partition(".")[0] + "."


@once
def _fields(kind: Any) -> tuple[dataclasses.Field[Any], ...] | None:
    """The fields of one of gk's dataclasses. Any other class has None."""
    is_ours = kind.__module__.startswith(_OURS) and dataclasses.is_dataclass(kind)
    return dataclasses.fields(kind) if is_ours else None


def spell(value: Any) -> str:
    """A text that no value with another meaning has, and that is the same in every process.

    A pickle is not, since it shows which parts are one object. This raises TypeError for a class
    that it does not know, also for a subclass of a known one, which could act differently.
    """
    kind: Any = type(value)
    if value is None or kind in (bool, str, bytes):
        return repr(value)
    if kind is int:
        return hex(value)
    if kind in (float, complex):  # by its bits, because one NaN differs from another
        return f"{kind.__name__}({struct.pack('dd', value.real, value.imag).hex()})"
    if kind in (tuple, list, dict):
        items = value.items() if kind is dict else value
        return f"{kind.__name__}({','.join(map(spell, items))})"
    if kind is types.Scalar:
        return _SCALAR_NAMES[value]
    if (fields := _fields(kind)) is not None:
        return f"{kind.__name__}({spell([getattr(value, field.name) for field in fields])})"
    if kind is type and (value in (bool, int, float, complex) or value in np.sctypeDict.values()):
        return repr(value)
    if isinstance(value, np.dtype) and not value.hasobject:
        return f"dtype({value.str},{value!r})"
    if kind is np.ndarray or kind in np.sctypeDict.values():
        data = hashlib.sha256(value.tobytes()).hexdigest()
        return f"{kind.__name__}({spell(value.dtype)},{value.shape},{data})"
    raise TypeError(f"a {kind.__name__} cannot be part of a key")


def _construct(kind: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return kind(*args, **named)


def _array(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    """The only arrays in results are parameters' defaults, which are read-only."""
    return np.ndarray(shape, dtype, data)


class _Reducers(dict[type, Callable[[Any], Any]]):
    """Pickles a dataclass as a call of its constructor.

    That is several times as quick as the usual way, and leaves out what was cached on the object.
    """

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        fields = _fields(kind)
        if not fields:
            raise KeyError(kind)
        names = [field.name for field in fields if not field.kw_only]
        keywords = [field.name for field in fields if field.kw_only]
        args: Callable[[Any], tuple[Any, ...]] = (
            attrgetter(*names)  # it gives a tuple only for two names or more
            if len(names) > 1
            else lambda value: tuple(getattr(value, name) for name in names)
        )

        def with_keywords(value: Any) -> Any:
            return _construct, (kind, args(value), {key: getattr(value, key) for key in keywords})

        self[kind] = with_keywords if keywords else lambda value: (kind, args(value))
        return self[kind]


_REDUCERS = _Reducers()
_REDUCERS[types.Scalar] = _SCALAR_NAMES.__getitem__
_REDUCERS[np.ndarray] = lambda array: (_array, (array.tobytes(), array.dtype, array.shape))


class _Pickler(pickle.Pickler):
    dispatch_table = _REDUCERS


def dumps(value: object, shared: Sequence[object] = ()) -> bytes:
    """Each object in `shared` is stored as its position there, for `loads` to put its own back."""
    file = io.BytesIO()
    pickler = _SharingPickler(file, shared) if shared else _Pickler(file, 5)
    pickler.dump(value)
    return file.getvalue()


class _SharingPickler(_Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file, 5)
        self._positions = {id(item): position for position, item in enumerate(shared)}

    def persistent_id(self, obj: object) -> int | None:
        return self._positions.get(id(obj))


class _Unpickler(pickle.Unpickler):
    shared: Sequence[object]

    def persistent_load(self, pid: int) -> object:
        return self.shared[pid]


def loads(data: bytes, shared: Sequence[object] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.shared = shared
    return unpickler.load()
