"""Algorithms written in gk, with thin Python that allocates and calls."""

from importlib import import_module as _import_module
from pkgutil import iter_modules as _iter_modules
from types import ModuleType as _ModuleType


def __dir__() -> list[str]:
    names = (found.name for found in _iter_modules(__path__))
    return [name for name in names if not name.startswith("_") and name != "internal"]


def __getattr__(name: str) -> _ModuleType:
    # Each module is imported when it is first used.
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f".{name}", __name__)
