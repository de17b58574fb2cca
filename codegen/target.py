"""What the compiler may know of a device: its limits and its capabilities, but not its maker."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Target:
    """A device, as a driver describes it.

    Tests lower the limits and turn off the capabilities, so that small inputs on one device reach
    the code that is there for huge inputs or for other devices.
    """

    dialect: Literal["cuda", "opencl"]  # the language of the source: a key of `c.dialects.DIALECTS`
    schedule: Literal["gpu", "cpu"] = "gpu"
    # The GPUs that `Choices.usual` is tuned for. It affects speed, and never a result.
    tuning: Literal["generic", "nvidia"] = "generic"
    units: int = 64  # multiprocessors or cores
    # A launch with fewer iterations than this is bound by latency. All such launches of a site
    # share one plain variant, which saves compiling.
    tuned_from: int = 2**14

    # Limits
    group_limit: int = 256  # threads in a group
    grid_limit: tuple[int, int, int] = (2**31 - 1, 65535, 65535)  # groups in a launch
    shared_limit: int = 32768  # bytes of shared memory in a group
    extra_shared: int = 0  # further bytes of shared memory that a launch may ask for
    argument_limit: int = 1024  # bytes of an entry point's arguments
    constant_limit: int | None = None  # bytes of tables in the source; the rest are an argument
    # The driver's own fill must end before this byte of a buffer. Past it, a kernel clears.
    clear_limit: int | None = None
    index_limit: int = 2**30  # counts and spans below this use 32-bit indices
    print_limit: int | None = None  # values in one call of `printf`

    # Capabilities. A kernel that needs one of these three is refused on a device without it.
    f64: bool = True
    atomics64: bool = True  # add, exchange and compare-and-swap on 64-bit integers
    subnormals: bool = True  # f32 subnormals are kept, and not flushed to zero

    # Instructions. Without one, slower code gives the same result. Most are printed as inline PTX.
    shuffles: bool = False  # the 32 threads of a warp can read each other's registers
    matches: bool = False  # they can find out which of them hold the same value
    atomic_add_f32: bool = False
    atomic_add_f64: bool = False
    extended_atomics64: bool = False  # min, max, and, or and xor on 64-bit integers
    converts_f16: bool = False
    saturates_casts: bool = False  # a float becomes the nearest integer in range
    nan_min_max: bool = False  # a minimum and a maximum of f32 that keep NaN

    # What the driver's own compiler does
    branches_at_barriers: bool = False  # it can be trusted with a jump or a branch around a barrier
    # It takes `abs` of an integer never to be negative, and drops such a test. But the lowest
    # integer is its own `abs`. CUDA 13.0's assembler does this.
    trusts_abs: bool = False
    vectorises_items: bool = False  # it vectorises across work-items, rather than along loops
    vector_math_agrees: bool = False  # `log` and the like have the same bits on vectors as alone
    rewrites_unsafely: bool = False  # it makes the changes that `lowering.intel_guards` prevents


def with_ptx(target: Target, version: int) -> Target:
    """Adds what an NVIDIA GPU has, under CUDA or OpenCL. `version` 90 is compute capability 9.0."""
    return replace(
        target,
        tuning="nvidia",
        print_limit=32,
        shuffles=True,
        matches=version >= 70,
        atomic_add_f32=True,
        atomic_add_f64=version >= 60,
        extended_atomics64=True,
        converts_f16=True,
        saturates_casts=True,
        nan_min_max=version >= 80,
        branches_at_barriers=True,
        trusts_abs=True,
    )


# What `gk dump` assumes.
GENERIC_CUDA = with_ptx(
    Target("cuda", group_limit=1024, shared_limit=49152, argument_limit=4096), 80
)
GENERIC_OPENCL = Target("opencl")
