"""Arrays in the interpreter: their storage, each buffer's window on it, and accesses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import OutOfMemoryError
from ..ir import ops
from ..ir.ops import Values
from ..types import BOOL, Scalar, Type, scalar_count
from . import batched

_JUNK = 0xCD
_SCATTERS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _add_binned(array: Values, index: tuple[Values, ...], value: Values) -> None:
    """Scatters binned words: finds each element's highest bin, then adds the words of that bin."""
    old, bins = array[index], value & ops.BIN_MASK
    array[index] = old & ops.BIN_MASK
    np.maximum.at(array, index, bins)
    highest = array[index]
    array[index] = np.where(old & ops.BIN_MASK == highest, old, highest)
    np.add.at(array, index, np.where(bins == highest, value - bins, 0))


class Storage:
    """An argument or an allocation. Addresses number its elements in row-major order."""

    def __init__(self, type: Type, array: Values) -> None:
        self.type = type
        self.array = array.reshape(-1) if array.flags.c_contiguous else array
        self.written: Values | None = None  # the sanitizer's flag for each real scalar

    @staticmethod
    def allocate(type: Type, count: int) -> Storage:
        """Storage that holds junk, so that a missing write shows."""
        size = count * type.dtype.itemsize
        try:
            junk = np.full(size, 1 if type is BOOL else _JUNK, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"the host cannot allocate {size} bytes") from None
        return Storage(type, np.ndarray(count, type.dtype, junk))

    def locate(self, address: Values, keys: batched.Keys) -> tuple[Values, tuple[Values, ...]]:
        flat = self.array.ndim == 1
        index = (address,) if flat else np.unravel_index(address, self.array.shape)
        return batched.locate(self.array, index, keys)


class Window:
    """What a buffer points at in each task.

    It is stored as `table`, a batched value like any other. Each row has the `id` of the storage,
    the first element's address, the extents, and the strides.
    """

    def __init__(self, table: Values) -> None:
        self.table = table
        rank = table.shape[1] // 2 - 1
        self.storage, self.start, *columns = table.T
        self.shape: list[Values] = columns[:rank]
        self.strides: list[Values] = columns[rank:]

    @staticmethod
    def of(
        storage: Values, start: Values, shape: Sequence[Values], strides: Sequence[Values]
    ) -> Window:
        columns = storage, start, *shape, *strides
        table = np.empty((len(columns), max(map(len, columns))), np.int64)
        for k, column in enumerate(columns):
            table[k] = column
        return Window(table.T)

    @staticmethod
    def row_major(storage: Storage, start: Values, shape: Sequence[Values]) -> Window:
        strides = [np.ones(1, np.int64)]
        for extent in reversed(shape):
            strides.insert(0, strides[0] * extent)
        return Window.of(np.array([id(storage)], np.int64), start, shape, strides[1:])

    def address(self, index: Sequence[Values]) -> Values:
        return self.distance(index, self.start)

    def distance(self, index: Sequence[Values], start: Values) -> Values:
        for subscript, stride in zip(index, self.strides, strict=True):
            is_one = len(stride) == 1 == stride.item()
            start = start + (subscript if is_one else subscript * stride)
        return start

    def view(
        self, shape: Sequence[Values], origin: Sequence[Values], steps: Sequence[Sequence[Values]]
    ) -> Window:
        strides = [self.distance(step, np.zeros(1, np.int64)) for step in steps]
        return Window.of(self.storage, self.address(origin), shape, strides)

    def parts(self, storages: Sequence[Storage]) -> Iterator[tuple[Storage, Values | None]]:
        """Each storage in use, with the rows of the tasks that point into it (None for all)."""
        if len(storages) == 1:
            yield storages[0], None
            return
        for storage in storages:
            rows = np.flatnonzero(self.storage == id(storage))
            if len(rows):
                yield storage, None if len(rows) == len(self.storage) else rows

    def contents(self, storages: Sequence[Storage]) -> Values:
        """The whole array behind the window, when there is only one task."""
        [(storage, _)] = self.parts(storages)
        shape = batched.at_task(self.shape, 0)
        size = storage.array.itemsize
        if storage.array.ndim > 1 or not storage.array.flags.c_contiguous or 0 in shape:
            index = [axis.reshape(-1) for axis in np.indices(shape)]
            return Place(storage, self.address(index), ()).load().reshape(shape)
        strides = [size * stride for stride in batched.at_task(self.strides, 0)]
        start = size * int(self.start[0])
        seen = np.ndarray(shape, storage.array.dtype, storage.array, start, strides)
        return np.asarray(seen, order="C")


@dataclass(slots=True)
class Place:
    """The elements that some tasks access in one storage. For a write, each task has an address."""

    storage: Storage
    address: Values
    keys: batched.Keys

    def load(self) -> Values:
        array, index = self.storage.locate(self.address, self.keys)
        found: Values = array[index]
        return found if found.dtype.isnative else found.astype(found.dtype.newbyteorder("="))

    def store(self, value: Values) -> None:
        array, index = self.storage.locate(self.address, self.keys)
        array[index] = value

    def pick(self, rows: Values) -> Place:
        keys = [key if isinstance(key, str) else batched.take(key, rows) for key in self.keys]
        return Place(self.storage, self.address[rows], keys)

    def turns(self) -> list[Values]:
        """Splits the tasks into groups with no scalar in common, and returns each group's rows.

        The first group has the first task to reach each scalar, the second group the second, and so
        on.
        """
        type = self.storage.type
        scalars = self.address * scalar_count(type) + batched.scalar_range(type, self.keys)[0]
        rows = np.argsort(scalars, kind="stable")
        turn = np.empty_like(rows)
        turn[rows] = np.arange(len(rows)) - np.searchsorted(scalars[rows], scalars[rows])
        return np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1])

    def scatter(self, op: str, value: Values) -> None:
        array, index = self.storage.locate(self.address, self.keys)
        index = tuple(np.broadcast_arrays(*index))
        value = batched.widen(value, len(self.address))
        if op == "add_binned":
            return _add_binned(array, index, value)
        signed_zeros = op in ("min", "max") and value.dtype.kind == "f"
        rivals = (array[index], value) if signed_zeros else ()
        _SCATTERS[op].at(array, index, value)
        # NumPy may pick either of -0 and +0, so put the right one in place.
        for rival in rivals:
            wins = (array[index] == 0) & (rival == 0) & (np.signbit(rival) == (op == "min"))
            array[tuple(subscript[wins] for subscript in index)] = rival[wins]

    def atomic(self, op: str, type: Scalar, value: Values, expected: Values) -> Values:
        """Updates for one task at a time, and returns the old value that each task found."""
        array, index = self.storage.locate(self.address, self.keys)
        count = len(self.address)
        value, expected = batched.widen(value, count), batched.widen(expected, count)
        found = np.empty(count, type.dtype)
        for task, where in enumerate(zip(*np.broadcast_arrays(*index), strict=True)):
            found[task] = array[where]
            old, new = found[task : task + 1], value[task : task + 1]
            if op in ops.OPERATIONS:
                array[where] = ops.apply(op, type, [old, new])[0]
            elif op == "exchange" or (op == "cas" and old.tobytes() == expected[task].tobytes()):
                array[where] = new[0]
        return found
