"""Where work goes: the streams, recording and profiles of the enclosing `with` blocks.

Each thread has its own scope. Outside any block it is None, which is the quickest case.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...dsl.errors import Error
from .queue import Queue, Runner, Step

if TYPE_CHECKING:
    from .backend import Backend

# Tells a profile of a step's name, its device, and the driver's events before and after the step.
Listener = Callable[[str, "Backend", Any, Any], None]


@dataclass(frozen=True)
class Scope:
    outer: Scope | None = None
    backend: Backend | None = None  # that of the innermost stream or recording
    queues: Mapping[Backend, Queue] = field(default_factory=dict)
    recorder: Runner | None = None
    profiles: tuple[Listener, ...] = ()
    # What `runner` has answered in this scope, so that a launch need not call it again.
    runners: dict[Backend, Runner] = field(default_factory=dict, init=False)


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
    """The queue of the device's innermost stream, whether or not work is being recorded."""
    active = current.get()
    return backend.queue if active is None else active.queues.get(backend, backend.queue)


def queue(backend: Backend, action: str) -> Queue:
    """The queue for `action`, which cannot be recorded."""
    not_recording(action)
    return plain(backend)


class _Timer(Runner):
    """Stands in front of a queue inside `gk.profile`, and puts timed events around each step."""

    def __init__(self, queue: Queue, listeners: tuple[Listener, ...]) -> None:
        self.backend, self.queue, self._listeners = queue.backend, queue, listeners

    def submit(self, step: Step, name: str) -> None:
        start, end = self.queue.timed(step)
        for listener in self._listeners:
            listener(name, self.backend, start, end)


def runner(backend: Backend) -> Runner:
    """The runner for this device's launches: a recorder, a timer or the queue itself."""
    active = current.get()
    if active is None:
        return backend.queue
    if active.recorder is not None:
        if active.recorder.backend is not backend:
            recording = active.recorder.backend.spec
            raise Error(f"this work is for {backend.spec}, but gk.record is recording {recording}")
        return active.recorder
    queue = active.queues.get(backend, backend.queue)
    active.runners[backend] = _Timer(queue, active.profiles) if active.profiles else queue
    return active.runners[backend]
