"""An open device, and what happens to open devices at a fork and at exit.

Each driver implements `Backend`. Users hold its `Device`.
"""

from __future__ import annotations

import atexit
import copy
import ctypes
import gc
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...codegen.target import Target
from ...dsl.errors import DeviceError
from . import exit, hooks, scope
from .array import Array
from .foreign import ForeignStreams
from .layout import at_address
from .locks import Lock
from .memory import ALIGNMENT, Block, Pool
from .queue import Host, Mark, Queue, Runner, Step

Grid = tuple[int, int, int]

_backends: weakref.WeakSet[Backend] = weakref.WeakSet()
_drivers_started = False
_forked = False


@dataclass(frozen=True)
class Candidate:
    """A device that a driver lists. `open` runs its self-test, and raises DeviceError."""

    spec: str
    name: str
    is_gpu: bool
    open: Callable[[], Backend]


class Backend(ABC):
    """One open device. `lock` guards its pool and the order of its queues."""

    kind: str
    spec: str
    name: str
    is_gpu = False
    target: Target
    shares_host = False  # kernels can work on the host's memory in place
    has_graphs = False  # a `bundle` starts all its steps with one call of the driver
    has_graph_loops = False  # it has `repeat`
    allocation_limit: int | None = None
    idle_limit = 1 << 30  # bytes that the pool may hold unused
    survives_fork = False  # no driver does, but the interpreter has none
    closed = False  # after a fork or at exit, when the driver must not be called again

    def start(self) -> None:
        """Sets up the pool and the default queue. A driver calls it once it can make queues."""
        self.lock = Lock()
        self.device = Device(self)
        self.pool = Pool(self)
        self.queues: weakref.WeakSet[Queue] = weakref.WeakSet()
        # Queues with work to check or memory to hold; this keeps them alive.
        self.busy: set[Queue] = set()
        self.queue = self.new_queue()
        self.foreign = ForeignStreams(self)
        _backends.add(self)
        # Handlers run last to first, and this one must run before the driver's own.
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
        exit.also_in_worker(_report_failures)

    def twin(self, target: Target) -> Self:
        """A backend on the same hardware, with another target and its own pool and queues."""
        other = copy.copy(self)
        vars(other).pop("side_queue", None)
        other.target = target
        other.start()
        return other

    def check(self) -> None:
        """Raises if this is a forked child, in which the driver cannot be used."""
        if self.closed and _forked:
            raise _fork_error()

    @cached_property
    def side_queue(self) -> Queue:
        """A queue for gk's own work that must not wait behind the user's."""
        return self.new_queue()

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @abstractmethod
    def has_ended(self, event: Any) -> bool: ...

    @abstractmethod
    def await_event(self, event: Any) -> None: ...

    @abstractmethod
    def seconds(self, earlier: Any, later: Any) -> float:
        """The device's time between two timed events that have ended."""

    @abstractmethod
    def memory(self) -> tuple[int | None, int | None]:
        """Free and total bytes."""

    @abstractmethod
    def allocate(self, size: int) -> Block | None:
        """A new block from the driver, or None if the device has no room for it."""

    def release(self, block: Block) -> None:
        block.handle = block.owner = None

    def share(self, address: int, size: int, owner: object) -> Block:
        """A block over the host's memory. Only for a device with `shares_host`."""
        return Block(None, address, size, on_host=True, owner=owner)

    def allocate_on_host(self, size: int) -> Block | None:
        try:
            storage = np.empty(size + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            return None
        return self.share(-(-storage.ctypes.data // ALIGNMENT) * ALIGNMENT, size, storage)

    def pinned(self, size: int) -> Host:
        """Host memory that the device can transfer at full speed."""
        return np.empty(size, np.uint8)

    def bundle(self, steps: Sequence[Step]) -> Step:
        """One step that runs all these in order, as quickly as the driver can."""
        return in_turn(steps)

    def repeat(
        self, runner: Runner, steps: Sequence[Step], running: Array, patience: float | None
    ) -> Step:
        """A step in which the device runs these launches again and again, with no wait.

        It stops when the bool in `running` is false, when the runner's fault cell holds a failure,
        or after `patience` seconds. The step does not keep `running` alive.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class MemoryInfo:
    """Bytes. `used` is held by gk's arrays and `pooled` is kept for reuse; unknown is None."""

    free: int | None
    total: int | None
    used: int
    pooled: int


class Device:
    """Somewhere to run kernels. Get one from `gk.device` or `gk.devices`; `str` gives its spec."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._twins: dict[Target, Device] = {}

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def backend(self) -> str:
        """`"cuda"`, `"opencl"` or `"reference"`."""
        return self._backend.kind

    @property
    def is_gpu(self) -> bool:
        return self._backend.is_gpu

    def memory_info(self) -> MemoryInfo:
        self._backend.check()
        pool = self._backend.pool
        idle = pool.idle_bytes
        return MemoryInfo(*self._backend.memory(), pool.reserved - idle, idle)

    def empty_pool(self) -> None:
        """Gives the memory that no array is using back to the driver, for other libraries to use.

        It first waits for any work that still uses that memory.
        """
        scope.not_recording("emptying the pool")
        self._backend.check()
        self._backend.pool.reclaim()

    def synchronize(self) -> None:
        """Waits for all of the device's streams, and raises the first failure among them."""
        scope.queue(self._backend, "waiting for a device")
        hooks.lazy.start()
        with self._backend.lock:
            queues = list(self._backend.queues)
        for queue in queues:
            queue.drain()
        for queue in queues:
            if queue.watched:
                queue.synchronize()

    def _with_target(self, **fields: Any) -> Device:
        """A separate device on the same hardware, whose `Target` has these fields. For tests."""
        target = replace(self._backend.target, **fields)
        if target == self._backend.target:
            return self
        with self._backend.lock:
            if target not in self._twins:
                self._twins[target] = self._backend.twin(target).device
            return self._twins[target]

    def __str__(self) -> str:
        return self._backend.spec

    def __repr__(self) -> str:
        return f"<gk.Device {self} ({self.name})>"

    def __deepcopy__(self, memo: object) -> Device:
        return self


def backend_of(device: Device) -> Backend:
    return device._backend


def in_turn(steps: Sequence[Step]) -> Step:
    def run(queue: Queue) -> None:
        for step in steps:
            step(queue)

    return run


def host_bytes(address: int, size: int, owner: object = None) -> Host:
    return at_address(address, np.dtype(np.uint8), (size,), (1,), owner)


def _fork_error() -> DeviceError:
    return DeviceError(
        "this process was forked after a device was opened, and drivers do not survive a fork; "
        "start workers with multiprocessing.get_context('spawn'), or fork before using a device"
    )


def starting_driver() -> None:
    """Call this before asking a driver anything. It raises in a child forked after a driver
    started.
    """
    global _drivers_started
    if _forked:
        raise _fork_error()
    _drivers_started = True


def _before_fork() -> None:
    """Waits for the work of CPU devices.

    At exit, Intel's runtime waits for its busy threads. A forked child has no such threads, and so
    would wait for ever.
    """
    for backend in list(_backends):
        for queue in [] if backend.closed or backend.is_gpu else list(backend.queues):
            queue.finish()


def _after_fork() -> None:
    global _forked
    _forked = _drivers_started
    for backend in _backends:
        backend.lock = Lock()
        for queue in backend.queues:
            queue.watched.clear()  # the parent reports these
        if not backend.survives_fork:
            backend.closed = True
            for queue in backend.queues:
                # No array has this mark, so every launch takes the path that checks.
                queue.mark = Mark(queue, queue.mark.number + 1)


def _abandon_handles() -> None:
    """Keeps a forked child from releasing its parent's objects. That crashes NVIDIA's OpenCL, and
    CUDA refuses it.
    """
    gc.unfreeze()  # a server may call `gc.freeze` before it forks, which hides objects
    near = gc.get_referents(*gc.get_objects())
    # The collector does not track a tuple or a dict that holds only untracked objects, such as
    # PyOpenCL's, so look inside those too.
    for held in (*near, *gc.get_referents(*(each for each in near if not gc.is_tracked(each)))):
        if type(held).__module__ in ("pyopencl._cl", "cupy.cuda.function"):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


def _unseen_failures() -> list[Exception]:
    """Waits for all work, and collects the failures that have not been raised in any thread."""
    errors: list[Exception] = []
    for backend in list(_backends):
        for queue in [] if backend.closed else list(backend.queues):
            try:
                queue.drain()
                for record in list(queue.watched):
                    record.read()
                    errors += [record.error] if record.error else []
            except Exception as error:
                errors.append(error)
            queue.watched.clear()
    return errors


def _report_failures() -> None:
    errors = _unseen_failures()
    for error in errors:
        kind = type(error).__name__
        print(f"gk: a kernel failed, and nothing waited for it\n{kind}: {error}", file=sys.stderr)
    if errors:
        exit.fail()


def _at_exit() -> None:
    if _forked:
        _abandon_handles()
    _report_failures()
    for backend in list(_backends):
        backend.closed = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
