"""`gk.Array`: a strided view of device memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import DType
from ..values import as_shape
from . import hooks, views
from .layout import Layout, Shape, at_address, intern, row_major
from .methods import Methods
from .operators import numpy_namespace

if TYPE_CHECKING:
    from .backend import Device
    from .memory import Block
    from .queue import Mark

_new = object.__new__


class Array(Methods):
    """An array on a device. Make one with `gk.asarray`, `empty`, `zeros`, `full` or `from_dlpack`.

    Slices are views, single elements are values, `np.asarray` downloads, and operators are those of
    `gk.array_api`.
    """

    __slots__ = (
        "__weakref__",
        "address",
        "block",
        "high",
        "is_scalar",
        "layout",
        "lease",
        "low",
        "node",
        "origin",
        "read_mark",
        "write_mark",
    )
    # These attributes are for gk's own layers. docs/runtime.md lists them, and `dir` does not.
    layout: Layout
    is_scalar: bool  # it is 0-d, and stands where NumPy would give a scalar
    origin: Array  # only for an element that is a struct: the view that it was read from
    node: Any  # the lazy `Node` while the value is pending; the fields below are then unset
    block: Block
    lease: object  # keeps the block out of the pool while any view is alive
    address: int  # of the first element
    low: int  # the elements lie in the addresses from `low` up to `high`
    high: int
    read_mark: Mark | None  # the mark under which the block last listed a read of this view
    write_mark: Mark | None

    def __init__(self) -> None:
        raise TypeError("make a gk.Array with gk.asarray, gk.empty, gk.zeros or gk.full")

    @staticmethod
    def over(layout: Layout, block: Block, address: int, lease: object) -> Array:
        """An array over existing memory, whose first element is at `address`."""
        self = _new(Array)
        self.layout, self.block, self.lease = layout, block, lease
        self.address, self.is_scalar = address, False
        if layout.nbytes:
            self.low, self.high = address + layout.low, address + layout.high
        else:
            self.low = self.high = 0
        self.read_mark = self.write_mark = self.node = None
        return self

    def stored(self) -> Array:
        """The array itself, once any pending work for it has started and it has memory."""
        if self.node is not None:
            hooks.lazy.store(self)
        return self

    def restrided(
        self, shape: Shape, strides: Shape, offset: int = 0, dtype: DType | None = None
    ) -> Array:
        """A view that starts `offset` bytes after this one. It does not check its bounds."""
        old = self.layout
        if self.node is not None:
            same = shape == old.shape and strides == old.strides and not offset and dtype is None
            if same and not self.is_scalar:
                return self  # it stays pending, so its users can still fuse with it
            old = self.stored().layout
        view = _new(Array)  # `over`, written out to save its call
        view.address = address = self.address + offset
        dtype = old.dtype if dtype is None else dtype
        view.layout = new = intern(old.backend, dtype, shape, strides, address % 16, old.writable)
        view.block, view.lease, view.is_scalar = self.block, self.lease, False
        if new.nbytes:
            view.low, view.high = address + new.low, address + new.high
        else:
            view.low = view.high = 0
        view.read_mark = view.write_mark = view.node = None
        return view

    def host_view(self) -> np.ndarray[Any, Any]:
        """The same memory as a NumPy array, if the block is `on_host`."""
        layout = self.layout
        return at_address(
            self.address, layout.dtype, layout.shape, layout.strides, self, layout.writable
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        # Pending operations hold this object, and a view of a whole array may be that array itself.
        raise AttributeError("the shape of a gk.Array cannot be set; write `a = a.reshape(shape)`")

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self.layout.strides

    @property
    def device(self) -> Device:
        return self.layout.backend.device

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.restrided(self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the array has shape {self.shape}")
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self.restrided(shape, strides)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The elements in another shape: a view if the strides allow, and otherwise a copy."""
        to = views.resolve(self.shape, as_shape(shape[0] if len(shape) == 1 else shape))
        strides = views.reshaped(self.shape, self.strides, to, self.dtype.itemsize)
        if strides is not None and order == "C" and not (copy or self.is_scalar):
            return self.restrided(to, strides)
        result: Array = numpy_namespace().reshape(self, to, order, copy=copy)
        return result

    def field_view(self, name: str) -> Array:
        """A view of one field of every record."""
        layout = self.layout
        fields = layout.dtype.fields
        if not fields or name not in fields:
            raise KeyError(f"the dtype {layout.dtype} has no field {name!r}")
        field, offset = fields[name][:2]
        strides = layout.strides + row_major(field.shape, field.base.itemsize)
        return self.restrided(layout.shape + field.shape, strides, offset, field.base)

    @property
    def is_element(self) -> bool:
        """Whether it came from `a[k]`, and so is a read-only value. See elements.py."""
        return self.is_scalar and not self.layout.writable

    def __hash__(self) -> int:
        """A scalar hashes as its value does, which waits."""
        if not self.is_scalar or self.dtype.names:
            raise TypeError("unhashable type: 'gk.Array'; only single numbers, such as a[k], hash")
        value = self.item()
        return hash(value) if value == value else id(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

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
        return str(self._on_host())

    def __repr__(self) -> str:
        # Without the values: debuggers and tracebacks call this, and it must not wait or raise.
        return f"<gk.Array {self.dtype} {self.shape} on {self.device}>"

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _INTERNAL]


# gk's own layers share these attributes, but users should not see them.
_INTERNAL = {
    *Array.__slots__,
    *("field_view", "host_view", "is_element", "over", "restrided", "stored"),
}
