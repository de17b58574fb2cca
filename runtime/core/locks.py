"""A reentrant lock that Ctrl-C cannot leave held.

Python 3.14 looks for signals after `with` has called an `__enter__` written in C, but before the
block is protected. A KeyboardInterrupt there skips `__exit__`, and other threads then wait for the
lock for ever. It does not look after an `__enter__` written in Python. `__exit__` must stay in C,
because Python also looks for signals as each Python function starts.

Python 3.14 has a second gap. If a loop's body ends in an `if`, the jump back to the top looks for
signals outside the protection of the enclosing `with` or `try`. So such a loop must not stand
directly inside `with lock:`. Use a generator or a function there; a test finds any that do.
"""

from __future__ import annotations

import _thread
import contextlib


class Lock(_thread.RLock):  # type: ignore[misc]
    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Undoes an `acquire` that may have been interrupted while it waited for another thread."""
        with contextlib.suppress(RuntimeError):  # this thread does not hold the lock
            self.release()
