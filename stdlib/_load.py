"""Loading the library's `.gk` files, once each."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ..runtime import LIBRARY, module


def load(name: str, **options: Any) -> module.Module:
    """Loads `std.NAME` with the options of `gk.load`.

    All callers get the same module, so none may set its uniforms.
    """
    constants = options.pop("constants", None) or {}
    return _load(name, tuple(sorted(constants.items())), **options)


@lru_cache(maxsize=128)
def _load(name: str, constants: tuple[tuple[str, Any], ...], **options: Any) -> module.Module:
    return module.load(LIBRARY / f"{name}.gk", constants=dict(constants), **options)
