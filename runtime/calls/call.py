"""Staging a call's arrays on the device, and handing back its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dsl import ir
from ...dsl.signature import ArrayArg, KernelInfo
from ...dsl.types import Struct, Type
from .. import dtypes, structs
from ..arrays import transfer
from ..core import scope
from ..core.array import Array
from ..core.backend import Backend
from ..core.faults import Causes
from ..core.queue import Arrays, Host, Runner
from ..launch.explain import unbacked
from .binding import Bound, is_array, positions


class Staging:
    """Gives the kernel arrays that it can use: on its device, aligned, and of the right dtype.

    Any other array is copied, and `write_back` copies it back if the kernel wrote it. With `dry`,
    no data moves.
    """

    def __init__(
        self, info: KernelInfo, bound: Bound, backend: Backend, *, dry: bool = False
    ) -> None:
        self._info, self._bound, self._backend, self._dry = info, bound, backend, dry
        self._staged: dict[int, Array] = {}
        self._copies: list[tuple[Array | Host, Array]] = []
        self.reads: list[Array] = []
        self.writes: list[Array] = []
        self.in_place = True  # every array is a gk.Array that is used as it is
        self._waits = bound.backend is None or any(
            param.mutable and isinstance(item, np.ndarray)
            for param, item in zip(info.params, bound.items, strict=True)
        )

    def _place(self, item: Array | Host, type: Type, written: bool) -> tuple[Array, bool]:
        """The array to use, and whether it is a copy."""
        backend, dtype = self._backend, type.dtype
        if isinstance(item, Array):
            if item.dtype == dtype and item.layout.aligned:
                return item, False
            if self._dry:
                return unbacked(backend, dtype, item.shape), True
            return transfer.compact(item, dtype), True
        # Sharing the host's memory makes the call wait, so a small array is uploaded unless the
        # call waits anyway. Nor is a written array shared if the gaps between its fields may hold
        # data, because storing a struct overwrites the gaps.
        worthwhile = self._waits or item.nbytes > transfer.SMALL
        gaps = written and dtypes.may_hide_data(item)
        if worthwhile and not gaps and item.dtype == dtype:
            if (shared := transfer.share(backend, item)) is not None:
                return shared, False
        if self._dry:
            return unbacked(backend, dtype, item.shape), True
        return transfer.from_numpy(backend, item, dtype, spread=True), True

    def stage(self, kernel: ir.Kernel, inputs: Sequence[Any]) -> list[Any]:
        """The host program's `inputs`, with each array replaced by one that the kernel can use."""
        staged, items = list(inputs), self._bound.items
        for n, (k, param) in enumerate(zip(positions(self._info), kernel.params, strict=True)):
            if is_array(self._info.params[k], items[k]):
                staged[n] = self._array(k, param.type)
        return staged

    def _array(self, position: int, type: Type) -> Array:
        arguments, item = self._bound.arguments, self._bound.items[position]
        argument = arguments[position]
        if isinstance(argument, ArrayArg) and argument.same_as is not None:
            return self._staged[argument.same_as]
        if isinstance(item, np.ndarray) and not self._dry:
            scope.not_recording("using a host array")
        written = any(
            param.mutable and position in (k, getattr(arguments[k], "same_as", None))
            for k, param in enumerate(self._info.params)
        )
        array, copied = self._place(item, type, written)
        self._staged[position] = array
        (self.writes if written else self.reads).append(array)
        self.in_place &= array is item
        if written and copied:
            self._copies.append((item, array))
        return array

    def write_back(self) -> None:
        for original, copy in self._copies:
            if isinstance(original, Array):
                transfer.move(original, copy)
            else:
                transfer.download(original, copy)


def shared(info: KernelInfo, backend: Backend, items: Sequence[Any]) -> list[Any] | None:
    """The arguments with each array viewed in place, if all of those hold numbers.

    No argument may be on a device. It is None if an array would need staging.
    """
    views = []
    for param, item in zip(info.params, items, strict=True):
        if param.kind == "array":
            if item.dtype.names or (item := transfer.share(backend, item)) is None:
                return None
        views.append(item)
    return views


def by_access(info: KernelInfo, items: Sequence[Any]) -> tuple[Arrays, Arrays]:
    """The arrays that a call only reads, and those that it writes."""
    reads: list[Array] = []
    writes: list[Array] = []
    for param, item in zip(info.params, items, strict=True):
        if isinstance(item, Array):
            (writes if param.mutable else reads).append(item)
    return reads, writes


def device_results(
    kernel: ir.Kernel,
    runner: Runner,
    reads: Arrays,
    results: Sequence[Any],
    causes: Causes,
) -> Any:
    """What the caller gets: a `gk.Array` for each of the host program's results."""
    queue, arrays = runner.queue, []
    taken = set(map(id, reads))
    for result in results:
        if not isinstance(result, Array):
            result = runner.constant(result)
            if scope.recording():
                result = transfer.compact(result)  # so that each replay writes it afresh
        elif id(result) in taken:
            # A copy, so that changing the result cannot change an argument.
            result = transfer.compact(result)
        elif result.write_mark is not queue.mark:
            queue.note((), (result,))
        result.is_scalar = not result.layout.shape
        if causes:
            result.block.causes = causes
        taken.add(id(result))
        arrays.append(result)
    return _packaged(kernel, arrays)


def host_results(kernel: ir.Kernel, results: Sequence[Any], defaults: structs.Declared) -> Any:
    """What the caller gets when no argument was on a device: NumPy values and structs."""
    values = []
    for declared, result in zip(kernel.results, results, strict=True):
        host = transfer.to_numpy(result) if isinstance(result, Array) else result
        if isinstance(declared, ir.Buffer) and declared.rank:
            values.append(host)
        elif isinstance(declared.type, Struct):
            values.append(
                structs.present(declared.type, memoryview(bytearray(host.tobytes())), defaults)
            )
        else:
            values.append(host[()])
    return _packaged(kernel, values)


def _packaged(kernel: ir.Kernel, results: Sequence[Any]) -> Any:
    return tuple(results) if kernel.returns_tuple else results[0] if results else None
