"""What the enclosing `with` blocks say of where work goes. Each thread has its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...dsl.errors import Error

if TYPE_CHECKING:
    from ..arrays.profiling import Profile
    from ..arrays.recording import Recorder
    from .backend import Backend
    from .queue import Queue, Runner


@dataclass(frozen=True)
class Scope:
    outer: Scope | None = None
    backend: Backend | None = None  # that of the innermost stream or recording
    queues: Mapping[Backend, Queue] = field(default_factory=dict)
    recorder: Recorder | None = None
    profiles: tuple[Profile, ...] = ()


current: ContextVar[Scope | None] = ContextVar("gk.scope", default=None)


def enter(**changes: Any) -> None:
    outer = current.get()
    current.set(dataclasses.replace(outer or Scope(), outer=outer, **changes))


def leave() -> None:
    active = current.get()
    current.set(active.outer if active else None)


@contextmanager
def diverted(lane: Any) -> Iterator[None]:
    """Sends work to a queue or a recorder, whatever streams and recording enclose this."""
    from .queue import Queue

    if isinstance(lane, Queue):
        enter(queues={lane.backend: lane}, recorder=None)
    else:
        enter(recorder=lane)
    try:
        yield
    finally:
        leave()


def recording() -> bool:
    active = current.get()
    return active is not None and active.recorder is not None


def unobserved() -> bool:
    """Whether launches go straight to a queue."""
    active = current.get()
    return active is None or not (active.recorder or active.profiles)


def not_recording(action: str) -> None:
    if recording():
        raise Error(f"{action} is not possible inside gk.record, where nothing runs")


def plain(backend: Backend) -> Queue:
    """The queue of the device's innermost stream."""
    active = current.get()
    return backend.queue if active is None else active.queues.get(backend, backend.queue)


def queue(backend: Backend, action: str) -> Queue:
    """The queue for `action`, which cannot be recorded."""
    not_recording(action)
    return plain(backend)


def runner(backend: Backend) -> Runner:
    """What takes this device's launches."""
    active = current.get()
    if active is None:
        return backend.queue
    if active.recorder is not None:
        if active.recorder.backend is not backend:
            recording = active.recorder.backend.spec
            raise Error(f"this work is for {backend.spec}, but gk.record is recording {recording}")
        return active.recorder
    if active.profiles:
        from ..arrays.profiling import Timer

        return Timer(plain(backend), active.profiles)
    return plain(backend)
