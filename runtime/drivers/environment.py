"""Environment variables that drivers read as they start. gk sets them only for that moment."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_temporary: list[tempfile.TemporaryDirectory[str]] = []  # each is removed at exit


@contextlib.contextmanager
def setting(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables inside a `with` block, and then restores what they were."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def writable_cache(variable: str, usual: Path) -> dict[str, str]:
    """A setting that moves a driver's own cache to a temporary folder, if `usual` is unwritable."""
    if variable in os.environ:
        return {}
    with contextlib.suppress(OSError):
        if usual.is_absolute():
            usual.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(usual, os.W_OK):
                return {}
    with contextlib.suppress(OSError):
        _temporary.append(tempfile.TemporaryDirectory(prefix="gk-", ignore_cleanup_errors=True))
        return {variable: _temporary[-1].name}
    return {}
