"""Checking a call's events, and bringing them to the device a batch at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ...runtime import creation
from ...runtime.arrays import transfer
from ...runtime.arrays.streams import Event, Stream
from ...runtime.core.array import Array
from ...runtime.core.backend import Device
from .. import _call
from .._call import AnyArray
from .._load import load
from ._tables import Host

Map = Callable[..., Iterator[Any]]

_PIECE = 1 << 17  # events that a host thread takes at a time
_DEVICE_PIECE = 2**31 - 1  # rows to check at a time, since some devices have only 32-bit atomics
_MOST_THREADS = 8


@contextlib.contextmanager
def host_threads(events: int) -> Iterator[Map]:
    """A `map` for work on host arrays. One core cannot read events as fast as a GPU adds them."""
    threads = min(events // _PIECE, os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        yield map
    else:
        with ThreadPoolExecutor(threads) as pool:
            yield pool.map


class Events:
    """The arguments of one call. Each column has a row for each event, or one row for all."""

    def __init__(self, channels: int, device: Device, **given: Any) -> None:
        self.columns: dict[str, AnyArray] = {}
        lengths: dict[str, int] = {}
        for name, value in given.items():
            if np.ma.is_masked(value):
                index = np.argwhere(np.atleast_1d(value.mask))[0, 0]
                raise ValueError(f"event {index} has a masked {name}; nothing was added")
            column = _call.array(value)
            _call.require(column.dtype, _call.REAL, name)
            if isinstance(column, Array) and column.device is not device:
                raise ValueError(f"{name} is on {column.device}, but the renderer is on {device}")
            width = channels if name == "color" else 1
            if column.shape == () or (name == "color" and column.shape == (width,)):
                self.columns[name] = column.reshape(1, column.size)
                continue
            rows = name == "color" and column.shape[1:] == (width,)
            if not (rows or (width == 1 and column.ndim == 1)):
                wanted = f"(n, {width})" if name == "color" else "(n,)"
                raise ValueError(f"{name} must have shape {wanted}, not {column.shape}")
            lengths[name] = len(column)
            self.columns[name] = column if rows else column[:, None]
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"the arrays must have one length, but {listed}")
        self.count = next(iter(lengths.values()), 1)

    def check(self, device: Device, each: Map) -> None:
        """Raises ValueError for the first event that is not finite or has a negative radius."""
        if not self.count:
            return
        on_device = {n: c for n, c in self.columns.items() if isinstance(c, Array)}
        found: list[tuple[int, str]] = []
        if on_device:
            pieces = [(n, s) for n, c in on_device.items() for s in range(0, len(c), _DEVICE_PIECE)]
            firsts = creation.asarray(np.full(len(pieces), _DEVICE_PIECE, np.int32), device=device)
            for k, (name, start) in enumerate(pieces):
                rows = on_device[name]
                if len(rows) > _DEVICE_PIECE:
                    rows = rows[start : start + _DEVICE_PIECE]
                load("psf")._find_bad(rows, name != "radius", firsts[k : k + 1])
            for (name, start), first in zip(pieces, firsts.tolist(), strict=True):
                found.append((start + first if first < _DEVICE_PIECE else self.count, name))
        for name, values in self.columns.items():
            if isinstance(values, np.ndarray):
                search = partial(self._find_bad, values, name != "radius")
                found.append((min(each(search, range(0, len(values), _PIECE))), name))
        index, name = min(found, key=lambda pair: pair[0])
        if index < self.count:
            value = np.asarray(self.columns[name][index]).squeeze()
            rule = "finite and not negative" if name == "radius" else "finite"
            raise ValueError(
                f"event {index} has {name} {value}, which must be {rule}; nothing was added"
            )

    def _find_bad(self, values: Host, signed: bool, start: int) -> int:
        piece = values[start : start + _PIECE]
        good = np.isfinite(piece) if signed else np.isfinite(piece) & (piece >= 0)
        return self.count if good.all() else start + int(good.all(axis=1).argmin())


class Uploader:
    """Keeps a page-locked buffer and a device buffer for each column, and grows them as needed."""

    def __init__(self, stream: Stream, dtype: np.dtype[Any]) -> None:
        self._stream, self._dtype = stream, dtype
        self._buffers: dict[str, tuple[Host, Array]] = {}
        self._sent: dict[str, Event | None] = {}

    def batch(self, events: Events, start: int, stop: int, each: Map) -> dict[str, Array]:
        """These events' columns on the device. They last until the next batch."""
        columns = {}
        for name, column in events.columns.items():
            rows = column if len(column) == 1 else column[start:stop]
            if isinstance(rows, Array):
                there = creation.asarray(rows, self._dtype)
            else:
                there = self._send(name, rows, each)
            columns[name] = transfer.stretched(there, (stop - start, there.shape[1]))
        return columns

    def _send(self, name: str, rows: Host, each: Map) -> Array:
        if sent := self._sent.get(name):
            sent.synchronize()
        with self._stream as stream:
            if name not in self._buffers or self._buffers[name][0].size < rows.size:
                self._buffers.pop(name, None)
                self._buffers[name] = (
                    creation.pinned_empty(rows.size, self._dtype, device=stream.device),
                    creation.empty(rows.size, self._dtype, device=stream.device),
                )
            host, device = self._buffers[name]
            pinned = host[: rows.size].reshape(rows.shape)
            there = device[: rows.size].reshape(rows.shape)

            def fill(start: int) -> None:
                # A position that overflows single precision is off the image either way.
                with np.errstate(over="ignore", under="ignore"):
                    pinned[start : start + _PIECE] = rows[start : start + _PIECE]

            list(each(fill, range(0, len(rows), _PIECE)))
            self._sent[name] = creation.copy(there, pinned, wait=False)
        return there
