"""What belongs to the host: files, printing, floating-point warnings, and Python's iteration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy
from numpy import get_printoptions, index_exp, ndindex, printoptions, s_, set_printoptions

from .. import array_api as xp
from ..runtime import elements
from ..runtime.arrays import transfer
from ..runtime.core.array import Array
from ._arguments import array, one_of

# fmt: off
__all__ = [
    "array2string", "errstate", "genfromtxt", "get_printoptions", "index_exp", "load", "loadtxt",
    "may_share_memory", "ndenumerate", "ndindex", "printoptions", "s_", "save", "savetxt", "savez",
    "savez_compressed", "set_printoptions", "seterr", "shares_memory",
]
# fmt: on


def _downloaded(x: Any) -> Any:
    return elements.to_numpy(x) if type(x) is Array else x


def save(file: Any, arr: Any) -> None:
    """Downloads an array, and writes it to a `.npy` file."""
    numpy.save(file, _downloaded(arr), allow_pickle=False)


def savez(file: Any, *args: Any, **kwds: Any) -> None:
    """Downloads arrays, and writes them to a `.npz` file."""
    named = {name: _downloaded(x) for name, x in kwds.items()}
    numpy.savez(file, *map(_downloaded, args), allow_pickle=False, **named)


def savez_compressed(file: Any, *args: Any, **kwds: Any) -> None:
    """`savez`, with compression."""
    named = {name: _downloaded(x) for name, x in kwds.items()}
    numpy.savez_compressed(file, *map(_downloaded, args), allow_pickle=False, **named)


def savetxt(fname: Any, X: Any, *args: Any, **kwargs: Any) -> None:
    """Downloads an array, and writes it as text. The other arguments are NumPy's."""
    numpy.savetxt(fname, _downloaded(X), *args, **kwargs)


class _Archive(dict[str, Array]):
    """The arrays of a `.npz` file, by name. The file is already closed."""

    @property
    def files(self) -> list[str]:
        return list(self)

    def close(self) -> None:
        pass

    def __enter__(self) -> _Archive:
        return self

    def __exit__(self, *details: object) -> None:
        pass


def load(file: Any) -> Any:
    """The array of a `.npy` file, or all those of a `.npz` file. It never unpickles."""
    found = numpy.load(file, allow_pickle=False)
    if isinstance(found, numpy.ndarray):
        return xp.asarray(found)
    with found:
        return _Archive({name: xp.asarray(found[name]) for name in found.files})


def loadtxt(fname: Any, *args: Any, **kwargs: Any) -> Array:
    """Reads a table of numbers onto the device. The other arguments are NumPy's."""
    return xp.asarray(numpy.loadtxt(fname, *args, **kwargs))


def genfromtxt(fname: Any, *args: Any, **kwargs: Any) -> Array:
    """As `loadtxt`, for a table in which values may be missing."""
    if kwargs.get("usemask"):
        raise TypeError("gk has no masked arrays, so genfromtxt does not take usemask")
    return xp.asarray(numpy.genfromtxt(fname, *args, **kwargs))


def array2string(a: Any, *args: Any, **kwargs: Any) -> str:
    """Downloads an array, and formats it. The other arguments are NumPy's."""
    return numpy.array2string(_downloaded(a), *args, **kwargs)


def _quiet(actions: dict[str, Any]) -> dict[str, Any]:
    for name, action in actions.items():
        # A device reports no overflow or division by zero, so gk could not raise an error for one.
        one_of(action, ("ignore", "warn", None), name)
    return actions


def errstate(**kwargs: Any) -> Any:
    """NumPy's, for numbers on the host. Operations on arrays never warn."""
    return numpy.errstate(**_quiet(kwargs))


def seterr(**kwargs: Any) -> Any:
    """As `errstate`, until it is called again."""
    return numpy.seterr(**_quiet(kwargs))


def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each index, and the element there."""
    x = array(arr)
    return ((index, x[index]) for index in numpy.ndindex(x.shape))


def shares_memory(a: Any, b: Any, /) -> bool:
    """Whether two gk.Arrays have a byte in common."""
    if type(a) is not Array or type(b) is not Array:
        raise TypeError("gk.np's shares_memory takes two gk.Arrays")
    # A scalar is a value, even while it is still read from its array.
    if a.is_scalar or b.is_scalar or a.device is not b.device:
        return False
    return transfer.overlap(a.stored(), b.stored())


may_share_memory = shares_memory
