"""Keeping the result of each stage of the compiler, so that a new process can skip the stage.

A stage's key is made of two things: the stored bytes of the result that the stage starts from, and
its other inputs. The first stage starts from the installation of gk.

    installation -> outline of a file -> kernel's IR -> plan -> variant of a site
             text, options       argument types              target, choices

So a change to anything changes every key after it. And a result is only ever used with the very
result that it was made from, even if two processes wrote different but equally good ones.

Errors are never stored: the stage that raises one runs every time.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache as once
from typing import Any

from .. import cache
from . import installation, pickling


def _is_on() -> bool:
    """`GK_VERIFY` asks for the compiler's passes to be checked, so they must run."""
    verifying = os.environ.get("GK_VERIFY", "0") not in ("", "0")
    return not verifying and os.environ.get("GK_CACHE_IR") != "0"


@dataclass(frozen=True)
class Key:
    """A place in the disk cache. With no `name` it is always empty, as are the keys made of it."""

    name: str | None = None

    def then(self, *inputs: object) -> Key:
        """The key of what is made from this and `inputs`."""
        if self.name is None or not _is_on():
            return NO_KEY
        try:
            return self._after(pickling.spell(inputs).encode())
        except (TypeError, RecursionError):
            return NO_KEY

    def _after(self, data: bytes) -> Key:
        return Key(hashlib.sha256(f"{self.name}:".encode() + data).hexdigest())

    def load(self, shared: Sequence[object] = ()) -> tuple[Any, Key] | None:
        """The stored result, and the key that stands for it. `pickling.dumps` explains `shared`."""
        data = cache.load(self.name) if self.name else None
        if data is None:
            return None
        try:
            return pickling.loads(data, shared), self._after(data)
        except Exception:  # a bad pickle can raise anything
            return None

    def store(self, result: object, shared: Sequence[object] = ()) -> Key:
        """Stores the result, and returns the key that stands for it."""
        if self.name is None:
            return NO_KEY
        try:
            data = pickling.dumps(result, shared)
        except Exception:  # such as IR that nests too deeply to pickle; the call itself can go on
            return NO_KEY
        cache.store(self.name, data)
        return self._after(data)

    def recall[T](self, make: Callable[[], T]) -> tuple[T, Key]:
        """Like `load`, but a missing result is made and stored."""
        if found := self.load():
            return found
        result = make()
        return result, self.store(result)


NO_KEY = Key()


@once
def _installation() -> Key:
    identity = installation.identity()
    return Key(identity and cache.key([identity]))


def first(*inputs: object) -> Key:
    """The key of what this installation of gk makes from `inputs` alone."""
    return _installation().then(*inputs) if _is_on() else NO_KEY
