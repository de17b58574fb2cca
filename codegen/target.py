"""What the compiler may know of a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    """The limits are fields so that small tests can lower them and reach the large paths."""

    dialect: Literal["cuda", "opencl"]
    schedule: Literal["gpu", "cpu"] = "gpu"
    # NVIDIA's compute capability, such as 90, on CUDA or on their OpenCL; else 0. It brings warp
    # shuffles, float atomics and the like, through inline PTX.
    ptx: int = 0
    units: int = 64  # multiprocessors or cores
    group_limit: int = 256  # threads in a group
    grid_limit: tuple[int, int, int] = (2**31 - 1, 65535, 65535)  # groups in a launch
    shared_limit: int = 32768  # bytes in a group
    extra_shared: int = 0  # further bytes that a launch may ask for, as CUDA allows
    argument_limit: int = 1024  # bytes
    constant_limit: int | None = None  # bytes of tables in the source; the rest are an argument
    # The driver's own fill must end before this byte of a buffer. Past it, a kernel clears.
    clear_limit: int | None = None
    index_limit: int = 2**30  # counts and spans below this use 32-bit indices
    # Fewer iterations than this are bound by latency, and share one plain variant.
    tuned_from: int = 2**14
    f64: bool = True
    atomics64: bool = True
    subnormals: bool = True  # of f32 are kept, and not flushed to zero
    # The CPU compiler vectorises across work-items rather than along loops, as Intel's does.
    vectorises_items: bool = False


# What `gk dump` assumes.
GENERIC_CUDA = Target("cuda", ptx=80, group_limit=1024, shared_limit=49152, argument_limit=4096)
GENERIC_OPENCL = Target("opencl")
