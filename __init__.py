"""Write a kernel once; run it on CUDA, OpenCL GPUs and CPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from .dsl.errors import (
        BoundsError,
        CompileError,
        DeviceError,
        Error,
        KernelAssertionError,
        OutOfMemoryError,
        SanitizerError,
    )
    from .runtime.array import Array
    from .runtime.creation import asarray, copy, empty, from_dlpack, full, pinned_empty, zeros
    from .runtime.device import Device, device, devices
    from .runtime.graph import Graph, record
    from .runtime.kernel import Kernel
    from .runtime.lazy.graph import eval
    from .runtime.module import Module, compile, load
    from .runtime.profiling import profile
    from .runtime.regions import Domain
    from .runtime.streams import Event, Stream
else:
    # Each name is imported when it is first used, so that `import gk` costs nothing.
    _HOMES = {
        "dsl.errors": "BoundsError CompileError DeviceError Error KernelAssertionError "
        "OutOfMemoryError SanitizerError",
        "runtime.array": "Array",
        "runtime.creation": "asarray copy empty from_dlpack full pinned_empty zeros",
        "runtime.device": "Device device devices",
        "runtime.graph": "Graph record",
        "runtime.kernel": "Kernel",
        "runtime.lazy.graph": "eval",
        "runtime.module": "Module compile load",
        "runtime.profiling": "profile",
        "runtime.regions": "Domain",
        "runtime.streams": "Event Stream",
    }

    def __getattr__(name: str) -> object:
        if name in ("array_api", "stdlib"):
            return _import_module(f".{name}", __name__)
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(_import_module(f".{home}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


def load_ipython_extension(shell: object) -> None:
    """IPython calls this for `%load_ext gk`."""
    _import_module(".cli.magic", __name__).install(shell)


__all__ = [
    "Array",
    "BoundsError",
    "CompileError",
    "Device",
    "DeviceError",
    "Domain",
    "Error",
    "Event",
    "Graph",
    "Kernel",
    "KernelAssertionError",
    "Module",
    "OutOfMemoryError",
    "SanitizerError",
    "Stream",
    "asarray",
    "compile",
    "copy",
    "device",
    "devices",
    "empty",
    "eval",
    "from_dlpack",
    "full",
    "load",
    "pinned_empty",
    "profile",
    "record",
    "zeros",
]
