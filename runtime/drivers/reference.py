"""The reference device: host memory, and work that is done by the time it is queued."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from ...codegen.target import GENERIC_OPENCL
from ..core.backend import Backend, Candidate, host_bytes
from ..core.memory import Block
from ..core.queue import Host, Queue


def _bytes(block: Block, offset: int, size: int) -> Host:
    return host_bytes(block.address + offset, size)


class _Queue(Queue):
    def finish(self) -> None:
        pass

    def record_event(self, timed: bool) -> float:
        return time.perf_counter()

    def wait_event(self, event: Any) -> None:
        pass

    def write(self, block: Block, offset: int, host: Host) -> None:
        _bytes(block, offset, host.nbytes)[:] = host.reshape(-1).view(np.uint8)

    def read(self, host: Host, block: Block, offset: int) -> None:
        host.reshape(-1).view(np.uint8)[:] = _bytes(block, offset, host.nbytes)

    def move(self, to: Block, to_offset: int, source: Block, offset: int, size: int) -> None:
        _bytes(to, to_offset, size)[:] = _bytes(source, offset, size)

    def clear(self, block: Block, offset: int, size: int) -> None:
        _bytes(block, offset, size)[:] = 0


class Reference(Backend):
    kind = spec = "reference"
    name = "reference interpreter"
    target = GENERIC_OPENCL  # what `explain` and `dump` describe
    shares_host = survives_fork = True

    def __init__(self) -> None:
        self.start()

    def new_queue(self) -> Queue:
        return _Queue(self)

    def has_ended(self, event: Any) -> bool:
        return True

    def await_event(self, event: Any) -> None:
        pass

    def seconds(self, earlier: float, later: float) -> float:
        return later - earlier

    def memory(self) -> tuple[None, None]:
        return None, None

    def allocate(self, size: int) -> Block | None:
        return self.allocate_on_host(size)


def candidates() -> list[Candidate]:
    return [Candidate(Reference.spec, Reference.name, False, Reference)]
