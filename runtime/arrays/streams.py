"""Streams and events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from ..core import faults, hooks, scope
from ..core.array import Array
from ..core.backend import Device
from ..core.queue import Queue
from ..device import backend_for


class Event:
    """A point in a stream's work. It comes from `Stream.record` or from `gk.copy(wait=False)`."""

    def __init__(self, queue: Queue, arrays: Sequence[Array] = ()) -> None:
        """Waiting for the event also raises failures of launches that `arrays` depend on."""
        queue.backend.foreign.take_turn(queue)
        self._causes = queue.causes_so_far() | faults.causes_of(arrays)
        self._mark = queue.close(timed=True)

    @property
    def done(self) -> bool:
        """Whether the work before it has ended, without waiting. If it failed, this raises."""
        mark = self._mark
        mark.queue.backend.check()
        ended = mark.done or mark.queue.backend.has_ended(mark.event)
        if ended and self._causes:
            mark.queue.wait_for(mark, self._causes)
        return ended

    def synchronize(self) -> None:
        """Waits for the work before it, and raises that work's first failure."""
        scope.not_recording("waiting for an event")
        self._mark.queue.wait_for(self._mark, self._causes)

    def seconds_since(self, earlier: Event) -> float:
        """Waits for both events, and gives the time between them on the device."""
        if not isinstance(earlier, Event):
            raise TypeError(f"earlier must be an event, not {type(earlier).__name__}")
        backend = self._mark.queue.backend
        if earlier._mark.queue.backend is not backend:
            raise ValueError("these events are on two devices, whose clocks do not agree")
        earlier.synchronize()
        self.synchronize()
        return 0.0 if earlier is self else backend.seconds(earlier._mark.event, self._mark.event)


class Stream:
    """Work that may overlap other streams'. Inside `with`, the device's work goes to it."""

    def __init__(self, device: Device | str | None = None) -> None:
        backend = backend_for(device)
        backend.check()
        with backend.lock:
            # Otherwise, the queues of dropped streams would pile up.
            for queue in list(backend.busy):
                queue.let_go()
            self._queue = backend.new_queue()

    @property
    def device(self) -> Device:
        return self._queue.backend.device

    def __enter__(self) -> Self:
        active, backend = scope.current.get(), self._queue.backend
        scope.enter(
            backend=backend, queues={**(active.queues if active else {}), backend: self._queue}
        )
        return self

    def __exit__(self, *error: object) -> None:
        scope.leave()

    def record(self) -> Event:
        """An event after the work so far."""
        scope.not_recording("recording an event")
        hooks.lazy.start(runner=self._queue)
        return Event(self._queue)

    def wait(self, event: Event) -> None:
        """Makes later work wait for `event`. The host waits only for an event of another device."""
        if not isinstance(event, Event):
            raise TypeError(f"a stream waits for an event, not for {type(event).__name__}")
        scope.not_recording("waiting for an event")
        mark = event._mark
        mark.queue.backend.check()
        if mark.queue.backend is self._queue.backend:
            self._queue.follow(mark)
        else:
            mark.queue.backend.await_event(mark.event)

    def synchronize(self) -> None:
        """Waits for the work so far, and raises its first failure."""
        scope.not_recording("waiting for a stream")
        hooks.lazy.start(runner=self._queue)
        self._queue.synchronize()

    def __repr__(self) -> str:
        return f"<gk.Stream on {self.device}>"
