"""The two services that the runtime's lower layers need from its upper ones.

An upper layer sets its variable here when it is imported, so no import has to run upwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .array import Array
    from .queue import Runner


class LazyWork:
    """Operations that have been called but not yet started. This base class never has any."""

    def store(self, array: Array) -> None:
        """Starts the work that computes a pending array, which gives the array memory."""

    def start_before(self, reads: Sequence[Array], writes: Sequence[Array]) -> bool:
        """Starts what must come before other work that reads and writes these arrays.

        Returns whether any work may have been started, here or by another thread.
        """
        return False

    def start(self, *, everything: bool = False, runner: Runner | None = None) -> None:
        """Starts the deferred assignment, and the arrays that no other pending array reads.

        With `everything`, it starts the other arrays too. With `runner`, only that runner's work.
        """

    def make_room(self) -> bool:
        """Starts pending work, so that it releases its inputs. Returns whether there was any."""
        return False


lazy = LazyWork()  # lazy/pending.py replaces it

# Gives a kernel of calls/builtin.gk by name. calls/kernel.py sets it. Copying between strided
# arrays takes a kernel call, and a kernel call may have to copy its arguments.
builtin_kernel: Callable[[str], Callable[..., object]]
