"""Tells one installation of gk from another, and from itself before an edit.

A version number would not do, because a developer changes the compiler without changing that. So
this looks at the files themselves. It takes their sizes and times, as reading them all would cost
more than a cached call does. One of those times, `st_ctime`, is set by every write and cannot be
set back.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from functools import cache as once

import numpy as np

from ...dsl import IMPORTED_AT
from .. import LIBRARY

_FOLDERS = ("dsl", "codegen", "runtime", "stdlib")
_SOURCES = (".py", ".gk", ".lark")
_SECOND = 10**9


def _sources(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith((".", "__pycache__")):  # editors keep hidden files beside others
            continue
        if entry.name.endswith(_SOURCES):
            yield entry
        elif entry.is_dir():
            yield from _sources(entry.path)


def _is_settled(status: os.stat_result) -> bool:
    """Whether the file last changed well before gk was imported.

    If not, this process may be running an earlier text of it. Also, a file system's clock moves in
    steps, so a second edit within one step would leave the file's times as they are.
    """
    changed = status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns
    step = _SECOND // 10 if changed % _SECOND else 2 * _SECOND
    return changed < IMPORTED_AT - step


def _libraries() -> list[object]:
    """What the compiler runs on. It folds constants with NumPy, whose last bits vary by CPU."""
    config = np.show_config(mode="dicts")
    found: list[object] = [sys.version, np.__version__, config.get("SIMD Extensions")]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # only glibc answers
        found.append(os.confstr("CS_GNU_LIBC_VERSION"))
    lark = importlib.util.find_spec("lark")  # importing it to ask its version would be slow
    if lark and lark.origin:
        found.append(_marks(lark.origin, os.stat(lark.origin)))
    return found


def _marks(path: str, status: os.stat_result) -> tuple[object, ...]:
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@once
def identity() -> str | None:
    """A text that differs after any change to the compiler. None if it has changed too lately."""
    try:
        sources = (entry for name in _FOLDERS for entry in _sources(str(LIBRARY.parent / name)))
        files = {entry.path: entry.stat() for entry in sources}
        if not all(map(_is_settled, files.values())):
            return None
        return repr([_libraries(), *map(_marks, files, files.values())])
    except OSError:
        return None
