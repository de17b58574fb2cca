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
    from .runtime.arrays.downloads import no_transfers
    from .runtime.arrays.profiling import profile
    from .runtime.arrays.recording import Graph, record
    from .runtime.arrays.streams import Event, Stream
    from .runtime.calls.kernel import Kernel
    from .runtime.core.array import Array
    from .runtime.core.backend import Device
    from .runtime.creation import asarray, copy, empty, from_dlpack, full, pinned_empty, zeros
    from .runtime.derivatives import grad, jvp, value_and_grad, vjp
    from .runtime.device import device, devices
    from .runtime.elements import to_numpy
    from .runtime.frameworks.torch_function import to_torch
    from .runtime.lazy.pending import eval
    from .runtime.module import Module, compile, load
    from .runtime.regions import Domain
else:
    # Each name is imported when it is first used, so that `import gk` costs nothing.
    _HOMES = {
        "dsl.errors": "BoundsError CompileError DeviceError Error KernelAssertionError "
        "OutOfMemoryError SanitizerError",
        "runtime.core.array": "Array",
        "runtime.core.backend": "Device",
        "runtime.creation": "asarray copy empty from_dlpack full pinned_empty zeros",
        "runtime.derivatives": "grad jvp value_and_grad vjp",
        "runtime.frameworks.torch_function": "to_torch",
        "runtime.device": "device devices",
        "runtime.elements": "to_numpy",
        "runtime.arrays.downloads": "no_transfers",
        "runtime.arrays.recording": "Graph record",
        "runtime.calls.kernel": "Kernel",
        "runtime.lazy.pending": "eval",
        "runtime.module": "Module compile load",
        "runtime.arrays.profiling": "profile",
        "runtime.regions": "Domain",
        "runtime.arrays.streams": "Event Stream",
    }

    def __getattr__(name: str) -> object:
        if name in ("array_api", "np", "stdlib"):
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
    "grad",
    "jvp",
    "load",
    "no_transfers",
    "pinned_empty",
    "profile",
    "record",
    "to_numpy",
    "to_torch",
    "value_and_grad",
    "vjp",
    "zeros",
]
