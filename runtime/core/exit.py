"""Making a process fail once it has begun to exit, when Python has already chosen its status."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable


def _is_worker() -> bool:
    """Whether `multiprocessing` started this process. A forked worker ends with `os._exit`."""
    module = sys.modules.get("multiprocessing")
    return module is not None and module.parent_process() is not None


def also_in_worker(handler: Callable[[], None]) -> None:
    """Runs `handler` when a worker of `multiprocessing` ends, which may skip `atexit`."""
    if _is_worker():
        from multiprocessing.util import Finalize

        Finalize(None, handler, exitpriority=-sys.maxsize)  # the lowest priority runs last


def fail() -> None:
    """Makes the exit status 1.

    Where it can, it has the C library call `_exit(1)` after Python has shut down, so that the
    remaining `atexit` handlers run and open files are flushed.
    """
    if not _is_worker():
        with contextlib.suppress(OSError, TypeError, AttributeError):  # Windows has no such call
            libc = ctypes.CDLL(None)
            # Handlers run last to first, so C's own streams are flushed before the exit.
            calls = ((libc["_exit"], ctypes.c_void_p(1)), (libc["fflush"], None))
            if not any(
                libc["__cxa_atexit"](function, argument, None) for function, argument in calls
            ):
                return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(1)
