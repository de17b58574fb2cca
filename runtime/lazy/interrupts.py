"""Putting off Ctrl-C, for work that must run exactly once."""

from __future__ import annotations

import importlib
from collections.abc import Callable

# The public `signal` module wraps these in conversions to enums, which cost as much as a launch.
_signal = importlib.import_module("_signal")


def uninterrupted(work: Callable[[], None]) -> None:
    """Calls `work`, and only then raises a KeyboardInterrupt. A second Ctrl-C does not wait."""
    number, usual = _signal.SIGINT, _signal.default_int_handler
    pressed = False

    def note(*details: object) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    held = _signal.getsignal(number) is usual
    try:
        if held:
            try:
                _signal.signal(number, note)
            except ValueError:  # this is not the main thread, so no signal interrupts it
                held = False
        work()
    finally:
        if held:
            _signal.signal(number, usual)
        if pressed:
            raise KeyboardInterrupt
