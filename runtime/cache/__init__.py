"""The disk cache: a checksummed file per entry, renamed into place.

It holds the drivers' binaries, tuned choices, and the results of gk's own compiler (see `keys.py`).
A key covers everything that decides its entry, so an entry is never stale. Anything wrong with an
entry or with the folder is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

LIMIT = 1 << 30  # bytes
_MAGIC = b"gk cache 1\n"
_SUFFIX = ".bin"
_PARTIAL = ".partial"
_ABANDONED = 3600  # seconds after which a partial file has no writer
# Listing the folder costs more than most compilations, so it is trimmed about this many times
# while `LIMIT` bytes are stored.
_TRIMS = 128


def location() -> Path | None:
    """Where the cache belongs, whether or not it is usable."""
    if chosen := os.environ.get("GK_CACHE_DIR"):
        return Path(chosen)
    if base := os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME"):
        return Path(base, "gk")
    try:
        return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "gk"
    except RuntimeError:
        return None


def _private(status: os.stat_result) -> bool:
    """Whether only this user can write the file. Loading a binary or a pickle runs its code."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def folder() -> Path | None:
    """The cache's folder, or None if it cannot be made or if others could write to it."""
    path = location()
    if path is None:
        return None
    with contextlib.suppress(OSError):  # the usual case, in one system call
        if stat.S_ISDIR((status := path.stat()).st_mode) and _private(status):
            return path
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _private(path.stat()) and os.name != "nt":
            path /= f"user-{os.geteuid()}"
            path.mkdir(mode=0o700, exist_ok=True)
        return path if _private(path.stat()) else None
    except OSError:
        return None


def key(parts: Sequence[str]) -> str:
    return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()


def _header(name: str, data: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(name.encode() + data).digest()


def load(name: str) -> bytes | None:
    home = folder()
    if home is None:
        return None
    path = os.path.join(home, name + _SUFFIX)
    try:
        with open(path, "rb") as file:
            if not _private(os.fstat(file.fileno())):
                return None
            header, data = file.read(len(_MAGIC) + 32), file.read()
    except OSError:
        return None
    if header != _header(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `trim` removes the least recently used entries first
    return data


def store(name: str, data: bytes) -> None:
    home = folder()
    if home is None:
        return
    with contextlib.suppress(OSError):
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=home)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_header(name, data) + data)
            os.replace(partial, os.path.join(home, name + _SUFFIX))
        except BaseException:
            _remove(Path(partial))
            raise
    if int(name[:12], 16) % (LIMIT // _TRIMS) < len(data):  # a name is as good as a random number
        trim()


class Entry:
    """The entry whose key is made of `parts`."""

    def __init__(self, *parts: str) -> None:
        self._name = key(parts)

    def load(self) -> bytes | None:
        return load(self._name)

    def store(self, data: bytes) -> None:
        store(self._name, data)


def _files(suffix: str) -> list[tuple[Path, os.stat_result]]:
    home, found = folder(), []
    for path in home.glob("*" + suffix) if home else ():
        # The user may have pointed the cache at a folder that holds other things.
        if suffix == _PARTIAL or len(path.stem) == 64:
            with contextlib.suppress(OSError):
                found.append((path, path.stat()))
    return found


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def entries() -> dict[Path, int]:
    """Each entry's size in bytes, the least recently used first."""
    found = sorted(_files(_SUFFIX), key=lambda entry: entry[1].st_mtime_ns)
    return {path: status.st_size for path, status in found}


def trim(limit: int | None = None) -> None:
    """Removes the oldest entries until the rest fit. A limit of 0 clears the cache."""
    sizes = entries()
    excess = sum(sizes.values()) - (LIMIT if limit is None else limit)
    for path, size in sizes.items():
        if excess > 0 or limit == 0:
            _remove(path)
            excess -= size
    for path, status in _files(_PARTIAL):
        if path.name.startswith("tmp") and time.time() - status.st_mtime > _ABANDONED:
            _remove(path)
