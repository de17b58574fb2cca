"""Errors and warnings, on standard error."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from ..dsl.errors import CompileError, Error

_COLOURS = [
    (r"^(\S.*?: )(error:)", "1;31"),
    (r"^(\S.*?: )(warning:)", "1;33"),
    (r"^( +\| +)(\^+)$", "1;31"),
    (r"^( +)(help:|note:)", "1;36"),
]


class CommandError(Error):
    """Something is wrong with the files or values that a command was given."""


@contextlib.contextmanager
def bad_arguments() -> Iterator[None]:
    """Turns TypeError and ValueError, which here mean a user's mistake, into CommandError."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from error


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def report(error: Exception) -> None:
    _write(str(error) if isinstance(error, CompileError) else f"gk: error: {describe(error)}")


def show_warning(message: Warning | str, *where: object, **more: object) -> None:
    """Replaces `warnings.showwarning`, which would quote an unhelpful line of gk's own source."""
    _write(f"gk: warning: {message}")


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _write(text: str) -> None:
    if wants_colour(sys.stderr):
        for pattern, code in _COLOURS:
            text = re.sub(pattern, f"\\1\x1b[{code}m\\2\x1b[0m", text, flags=re.MULTILINE)
    print(text, file=sys.stderr)
