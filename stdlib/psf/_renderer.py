"""The renderer: batches, the choice of method, and the memory that they may take."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from ...runtime import creation
from ...runtime.arrays import transfer
from ...runtime.arrays.streams import Event, Stream
from ...runtime.core import scope
from ...runtime.core.array import Array
from ...runtime.core.backend import Device
from ...runtime.device import backend_for
from .. import _call
from .._load import load
from .._progress import progress
from ._events import Events, Uploader, host_threads
from ._tables import Table, whole

_DTYPES = {"double": np.float64, "single": np.float32}
_METHODS = ("auto", "tiled", "atomic")
_BATCH = 1 << 21
_LONGEST_SIDE = 1 << 24  # past this, float32 cannot tell neighbouring pixels apart
_MOST_REFERENCES = 1 << 30
# `auto` adds smaller batches atomically. benchmarks/psf.py measures where the methods cross.
_TILED_FROM_GPU, _TILED_FROM_CPU = 65536, 512


@cache
def _streams(device: Device) -> tuple[Stream, Stream]:
    """A stream for kernels and one for uploads.

    All renderers on a device share them. A device keeps each stream alive until it next waits, so
    new ones for each renderer would pile up.
    """
    return Stream(device), Stream(device)


@dataclass(frozen=True)
class Stats:
    """A renderer's work so far: its `events`, `batches` by method, and `seconds` by stage."""

    events: int
    batches: dict[str, int]
    seconds: dict[str, float]


class Renderer:
    """An image of `[height, width, channels]` on a device, to which events are added.

    Only `method="tiled"` gives the same bits on every run and device. Threads may share a renderer.
    """

    def __init__(
        self,
        width: int,
        height: int,
        table: Table,
        channels: int = 3,
        method: Literal["auto", "tiled", "atomic"] = "auto",
        precision: Literal["double", "single"] = "double",
        max_radius: int | None = None,
        memory_limit: int = 2**30,
        device: Device | str | None = None,
    ) -> None:
        if not isinstance(table, Table):
            raise TypeError(f"table must be a psf.Table, not {type(table).__name__}")
        if method not in _METHODS:
            raise ValueError(f"method must be 'auto', 'tiled' or 'atomic', not {method!r}")
        if precision not in _DTYPES:
            raise ValueError(f"precision must be 'double' or 'single', not {precision!r}")
        self._width = whole(width, "width", 1, _LONGEST_SIDE)
        self._height = whole(height, "height", 1, _LONGEST_SIDE)
        self._channels = whole(channels, "channels", 1, 4)
        max_radius = table.radius if max_radius is None else max_radius
        self._max_radius = whole(max_radius, "max_radius", 0, table.radius)
        self._method = method
        self._dtype: np.dtype[Any] = np.dtype(_DTYPES[precision])
        self._kernels: Any = load("psf")
        side = self._kernels._SIDE
        self._tiles = -(-self._width // side) * -(-self._height // side)
        self._key = np.min_scalar_type(self._tiles - 1)
        self._batch, self._most_references = self._budget(whole(memory_limit, "memory_limit", 1))

        device = backend_for(device).device
        self._stream, uploading = _streams(device)
        self._uploader = Uploader(uploading, self._dtype)
        self._optics = self._kernels._Optics(table.phases, table.radius, self._max_radius)
        with self._stream:
            shape = (self._height, self._width, self._channels)
            self._image = creation.zeros(shape, self._dtype)
            self._table = creation.asarray(np.pad(table.weights.ravel(), side))
            # The table's layout selects the way of summing that suits the device.
            if backend_for(device).target.schedule == "gpu":
                self._table = self._kernels._pairs(self._table, self._optics)
        step = table.weights[0].size
        self._upper_and_lower = self._table[:-step], self._table[step:]

        self._lock = threading.Lock()
        self._events = 0
        self._batches = {"tiled": 0, "atomic": 0}
        self._seconds = {"check": 0.0, "upload": 0.0, "bin": 0.0, "sum": 0.0}
        self._timings: deque[tuple[str, Event, Event]] = deque()

    def _budget(self, limit: int) -> tuple[int, int]:
        """How many events go in a batch, and how many references may be listed at a time.

        These numbers decide the order of the sums, so they must not depend on the device.
        """
        side, size = self._kernels._SIDE, self._dtype.itemsize
        # An event takes its uploaded columns, a packed copy in this batch and one in the previous
        # batch, which may still be held, and its count of references.
        per_event = (3 * self._channels + 10) * size + 12
        # A reference takes three copies for the sort, and its share of the sort's counts and of a
        # task's partial sums.
        partial = side * side * self._channels * size // self._kernels._TASK
        per_reference = 3 * (self._key.itemsize + 4) + partial + 2
        of_one = min((2 * self._max_radius // side + 2) ** 2, self._tiles)
        usable = limit * 8 // 9  # the pool rounds sizes up
        least = 2 * max(per_event, of_one * per_reference)
        if usable < least:
            raise ValueError(
                f"memory_limit is {limit} bytes, but one event needs {-(-least * 9 // 8)}"
            )
        batch = min(usable // 2 // per_event, _BATCH)
        return batch, min((usable - batch * per_event) // per_reference, _MOST_REFERENCES)

    def add(self, x: Any, y: Any, flux: Any, color: Any = None, radius: Any = None) -> None:
        """Adds events from host or device arrays, which may be reused as soon as this returns.

        A number, or one color, stands for every event. A value that is not finite, or a negative
        radius, raises ValueError, and then nothing is added.
        """
        scope.not_recording("adding events")
        began, device = time.perf_counter(), self._stream.device
        color = 1.0 if color is None else color
        radius = float(self._max_radius) if radius is None else radius
        events = Events(self._channels, device, x=x, y=y, flux=flux, color=color, radius=radius)
        with host_threads(events.count) as each:
            events.check(device, each)
            checking = time.perf_counter() - began
            with self._lock, self._stream, progress(events.count, self._batch, "event") as advance:
                self._seconds["check"] += checking
                for start in range(0, events.count, self._batch):
                    began, stop = time.perf_counter(), min(start + self._batch, events.count)
                    columns = self._uploader.batch(events, start, stop, each)
                    self._seconds["upload"] += time.perf_counter() - began
                    self._add_batch(columns)
                    advance(stop - start)

    def _add_batch(self, columns: dict[str, Array]) -> None:
        x, y, flux, radius = (columns[name][:, 0] for name in ("x", "y", "flux", "radius"))
        color = transfer.stretched(columns["color"], (len(x), self._channels))
        with self._timed("bin"):
            events = self._kernels._pack(x, y, flux, color, radius)
        tiled_from = _TILED_FROM_GPU if self._stream.device.is_gpu else _TILED_FROM_CPU
        if self._method == "atomic" or (self._method == "auto" and len(events) < tiled_from):
            with self._timed("sum"):
                self._kernels._add_atomic(self._image, events, self._table, self._optics)
            self._done("atomic", len(events))
            return
        with self._timed("bin"):
            ends = self._kernels._count(events, self._max_radius, self._width, self._height)
        self._add_tiled(events, ends, 0)

    def _add_tiled(self, events: Array, ends: Array, before: int) -> None:
        """Adds events by the tiled method, in halves if their references take too much memory.

        `ends` is the running total of the events' references, starting from `before`.
        """
        count, kernels = int(ends[-1]) - before, self._kernels
        if count > self._most_references:
            half = len(events) // 2
            middle = int(ends[half - 1])
            self._add_tiled(events[:half], ends[:half], before)
            self._add_tiled(events[half:], ends[half:], middle)
            return
        if count:
            with self._timed("bin"):
                sizes = self._max_radius, self._width, self._height
                bits = (self._tiles - 1).bit_length()
                bins = kernels._bin(events, ends, before, count, *sizes, self._key, bits)
            with self._timed("sum"):
                kernels._add_tiled(
                    self._image, events, *self._upper_and_lower, self._optics, *bins, self._channels
                )
        self._done("tiled", len(events))

    def _done(self, method: str, events: int) -> None:
        self._events += events
        self._batches[method] += 1
        self._collect(keep=16)

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = self._stream.record()
        yield
        self._timings.append((stage, start, self._stream.record()))

    def _collect(self, keep: int) -> None:
        """Adds up the times of all but the last `keep` stages. The wait keeps the queue short."""
        while len(self._timings) > keep:
            stage, start, end = self._timings.popleft()
            self._seconds[stage] += end.seconds_since(start)

    def image(self) -> Array:
        """A copy of the image so far, on the device. More events may follow."""
        with self._lock:
            return creation.asarray(self._image, copy=True)

    def load(self, image: Any) -> None:
        """Replaces the image so far with a host or device array of its shape."""
        source = _call.array(image)
        _call.require(source.dtype, _call.REAL, "the image")
        if source.shape != self._image.shape:
            raise ValueError(f"the image must have shape {self._image.shape}, not {source.shape}")
        if isinstance(source, Array):
            source = creation.asarray(source, device=self._image.device)
        with self._lock, self._stream:
            self._image[...] = source

    @property
    def stats(self) -> Stats:
        """The work so far. This waits for it."""
        with self._lock:
            self._collect(keep=0)
            return Stats(self._events, dict(self._batches), dict(self._seconds))

    def __repr__(self) -> str:
        return f"<psf.Renderer {self._dtype} {self._image.shape} on {self._image.device}>"
