"""`gk.Array`: a strided view of device memory."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import DType
from ..values import as_shape
from . import views
from .layout import Layout, Shape, at_address, intern, row_major
from .operators import Operators, namespace

if TYPE_CHECKING:
    from ..device import Device
    from ..lazy.nodes import Node
    from .memory import Block
    from .queue import Mark

_new = object.__new__


@cache
def _elements() -> Any:
    """Imported late, because it imports the lazy graph, which imports this."""
    from ..arrays import elements

    return elements


def _picks(key: Any) -> bool:
    """Whether an index holds a mask or an array of integers. A 0-d one counts as an integer."""
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is int or type(item) is slice:
            continue
        if isinstance(item, list | tuple | range | bool | np.bool_):
            return True
        if isinstance(item, Array | np.ndarray) and (item.ndim or item.dtype.kind not in "iu"):
            return True
    return False


class Array(Operators):
    """An array on a device. Make one with `gk.asarray`, `empty`, `zeros`, `full` or `from_dlpack`.

    Slices are views, single elements are values, `np.asarray` downloads, and operators are those of
    `gk.array_api`.
    """

    __slots__ = (
        "__weakref__",
        "_address",
        "_block",
        "_high",
        "_layout",
        "_lease",
        "_low",
        "_node",
        "_origin",
        "_read",
        "_scalar",
        "_written",
    )
    _layout: Layout
    _scalar: bool  # it is 0-d, and stands where NumPy would give a scalar
    _origin: Array  # of a struct element only: the view that it was read from
    _node: Node | None  # while its value is pending; it then has none of what follows
    _block: Block
    _lease: object  # keeps the block out of the pool
    _address: int  # of the first element
    _low: int  # with `_high`, the addresses that the elements span
    _high: int
    _read: Mark | None  # under which the block last listed a read of this view
    _written: Mark | None

    def __init__(self) -> None:
        raise TypeError("make a gk.Array with gk.asarray, gk.empty, gk.zeros or gk.full")

    @staticmethod
    def _over(layout: Layout, block: Block, address: int, lease: object) -> Array:
        self = _new(Array)
        self._layout, self._block, self._lease = layout, block, lease
        self._address, self._scalar = address, False
        if layout.nbytes:
            self._low, self._high = address + layout.low, address + layout.high
        else:
            self._low = self._high = 0
        self._read = self._written = self._node = None
        return self

    def _stored(self) -> Array:
        """The array, with memory behind it."""
        if self._node is not None:
            from ..lazy.pending import graph

            graph.stored(self)
        return self

    def _view(
        self, shape: Shape, strides: Shape, offset: int = 0, dtype: DType | None = None
    ) -> Array:
        old = self._layout
        if self._node is not None:
            same = shape == old.shape and strides == old.strides and not offset and dtype is None
            if same and not self._scalar:
                return self  # it stays pending, so its users can still fuse with it
            old = self._stored()._layout
        address = self._address + offset
        dtype = old.dtype if dtype is None else dtype
        layout = intern(old.backend, dtype, shape, strides, address % 16, old.writable)
        return Array._over(layout, self._block, address, self._lease)

    def _on_host(self) -> np.ndarray[Any, Any]:
        """The same memory as a NumPy array, if the block is `on_host`."""
        layout = self._layout
        return at_address(
            self._address, layout.dtype, layout.shape, layout.strides, self, layout.writable
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._layout.strides

    @property
    def device(self) -> Device:
        return self._layout.backend.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self._view(self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the array has shape {self.shape}")
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self._view(shape, strides)

    def to_device(self, device: Device | str, /, *, stream: Any = None) -> Array:
        """The array on `device`: itself if it is there, else a copy, made on `stream` if given."""
        from ..arrays.streams import Stream
        from ..creation import asarray

        if stream is not None and not isinstance(stream, Stream):
            raise TypeError(f"stream must be a gk.Stream, not {type(stream).__name__}")
        with stream or contextlib.nullcontext():
            return asarray(self, device=device)

    def reshape(self, *shape: Any) -> Array:
        """A view in another shape. It is a ValueError if that would take a copy."""
        to = views.resolve(self.shape, as_shape(shape[0] if len(shape) == 1 else shape))
        strides = views.reshaped(self.shape, self.strides, to, self.dtype.itemsize)
        if strides is None:
            raise ValueError(
                f"no view of shape {to} has these elements; copy with gk.asarray(a, copy=True)"
            )
        return self._view(to, strides)

    def _field(self, name: str) -> Array:
        layout = self._layout
        fields = layout.dtype.fields
        if not fields or name not in fields:
            raise KeyError(f"the dtype {layout.dtype} has no field {name!r}")
        field, offset = fields[name][:2]
        strides = layout.strides + row_major(field.shape, field.base.itemsize)
        return self._view(layout.shape + field.shape, strides, offset, field.base)

    @property
    def _is_element(self) -> bool:
        return self._scalar and not self._layout.writable

    def __getitem__(self, key: Any, /) -> Array:
        if isinstance(key, str):
            view = self._field(key)
            return _elements().value_of(view) if self._is_element and not view.shape else view
        if _picks(key):
            picked: Array = namespace()._select(self, key)
            return picked
        layout = self._layout
        shape, strides, offset = views.index(layout.shape, layout.strides, key)
        if shape or key is ... or (isinstance(key, tuple) and any(item is ... for item in key)):
            return self._view(shape, strides, offset)
        return self if self._scalar else _elements().value_of(self._view((), (), offset))

    def __setitem__(self, key: Any, value: Any, /) -> None:
        from ..creation import assign

        if isinstance(key, str):
            if self._is_element and self.dtype.names:
                _elements().set_field(self, key, value)
            else:
                assign(self._field(key), value)
        elif _picks(key):
            namespace()._place(self, key, value)
        else:
            assign(self._view(*views.index(self.shape, self.strides, key)), value)

    def _is_rebound(self) -> bool:
        """Whether `x += y` means `x = x + y`, as for NumPy's scalars.

        A replay cannot rebind a name, so a scalar from before a recording is updated in place.
        """
        return self._scalar and not _elements().predates_recording(self)

    def __hash__(self) -> int:
        """A scalar hashes as its value does, which waits."""
        if not self._scalar or self.dtype.names:
            raise TypeError("unhashable type: 'gk.Array'; only single numbers, such as a[k], hash")
        value = self.item()
        return hash(value) if value == value else id(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        from ..arrays.transfer import to_numpy

        if copy is False:
            raise ValueError("a gk.Array becomes a NumPy array by a copy; np.from_dlpack shares")
        result = _elements().download(self) if self._is_element else to_numpy(self)
        return result if dtype is None else result.astype(dtype, copy=False)

    def item(self) -> Any:
        """Waits, and gives the only element as a Python value."""
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not one value")
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only a 0-d array of integers is an index")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else format(str(self), spec)

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __repr__(self) -> str:
        # Without the values: debuggers and tracebacks call this, and it must not wait or raise.
        return f"<gk.Array {self.dtype} {self.shape} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from ..creation import pickled

        return pickled(self)

    def __copy__(self) -> Array:
        from ..creation import asarray

        return asarray(self, copy=True)

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def _exported(self) -> Array:
        """Some libraries refuse read-only memory, so they may write to an element's own copy."""
        exported: Array = _elements().writable(self) if self._is_element else self._stored()
        return exported

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        from ..arrays.exchange import export_dlpack

        return export_dlpack(self._exported(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from ..arrays.exchange import dlpack_device

        return dlpack_device(self._stored())

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        from ..arrays.exchange import export_cuda_interface

        return export_cuda_interface(self._exported() if self._is_element else self)
