"""What the enclosing `with` blocks say of where work goes. Each thread has its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...dsl.errors import Error
from .queue import Queue, Runner
from .timer import Listener, Timer

if TYPE_CHECKING:
    from .backend import Backend


@dataclass(frozen=True)
class Scope:
    outer: Scope | None = None
    backend: Backend | None = None  # that of the innermost stream or recording
    queues: Mapping[Backend, Queue] = field(default_factory=dict)
    recorder: Runner | None = None
    profiles: tuple[Listener, ...] = ()


current: ContextVar[Scope | None] = ContextVar("gk.scope", default=None)


def enter(**changes: Any) -> None:
    outer = current.get()
    current.set(dataclasses.replace(outer or Scope(), outer=outer, **changes))


def leave() -> None:
    active = current.get()
    current.set(active.outer if active else None)


@contextmanager
def diverted(to: Runner) -> Iterator[None]:
    """Sends work to a queue or a recorder, whatever streams and recording enclose this."""
    if isinstance(to, Queue):
        enter(queues={to.backend: to}, recorder=None)
    else:
        enter(recorder=to)
    try:
        yield
    finally:
        leave()


def recording() -> bool:
    active = current.get()
    return active is not None and active.recorder is not None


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
    queue = active.queues.get(backend, backend.queue)
    return Timer(queue, active.profiles) if active.profiles else queue
