"""Tries a driver before gk trusts it. Some run a kernel, report no error, and give garbage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path
from typing import Any

import numpy as np

from ...codegen.plan import Plan, Pointer, Variant
from ...codegen.target import Target
from ...dsl.errors import DeviceError
from ...dsl.signature import ArrayArg, Math, Options
from ..cache import sites
from ..cache.keys import Key
from ..cache.programs import CachedProgram
from ..core.array import Array
from ..core.backend import host_bytes
from ..core.queue import Host
from ..dtypes import DType, type_of
from ..launch.launcher import CompilingBackend

SIZE = 16384  # elements of f32
# Pairs of operands. Only the first has a subnormal, which a device may flush.
_EDGES = [(1e-40, 1), (1, np.nan), (1, np.inf), (1, -1)]
_ANOTHER = "update the driver, or use another device, such as that of `pip install 'gk[cpu]'`"
Build = Callable[[str, Math], Any]


@once
def _plan(name: str, dtype: DType) -> tuple[Plan, Key]:
    source = Path(__file__).with_name("selftest.gk" if name == "self_test" else "probes.gk")
    program = CachedProgram.load(source, Options())
    return sites.plan(*program.specialise(name, (ArrayArg(type_of(dtype), 1),)))


def _variant(name: str, dtype: DType, target: Target) -> Variant:
    """A test kernel's source. That may come from the disk cache, but the test always runs."""
    plan, key = _plan(name, dtype)

    def make() -> Variant:
        from ...codegen.dump.typical import Typical
        from ...codegen.lower import lower

        ((site, sample),) = Typical(plan).launches
        return lower(site, target, "ieee", sample)

    return key.then("typical", target).recall(make)[0]


def _after(
    name: str, data: Host, backend: CompilingBackend, array: Array, build: Build
) -> tuple[Host, bool]:
    """Uploads `data` to `array`, runs a kernel on it, and downloads the result.

    Also returns whether the host's memory held that result before the download.
    """
    variant = _variant(name, data.dtype, backend.target)
    (entry,) = variant.entries
    # Every size is a constant, so the only other argument is OpenCL's offset.
    arguments = [array if isinstance(a, Pointer) else bytes(8) for a in entry.arguments]
    x, y, z = (getattr(count, "value", 0) for count in entry.grid)
    program, queue = build(variant.source, "ieee"), backend.queue
    result: Host = np.empty_like(data)
    pending = [
        queue.write(array.block, 0, data),
        backend.freeze(program, entry, (x, y, z), arguments)(queue),
    ]
    seen = b""
    if array.block.on_host:  # before the read, which may bring the host's memory up to date
        queue.drain()
        seen = host_bytes(array.block.address, data.nbytes).tobytes()
    pending.append(queue.read(result, array.block, 0))
    queue.drain()
    pending.clear()
    return result, seen == result.tobytes()


def intel_faults_absent(backend: CompilingBackend, array: Array, build: Build) -> list[bool]:
    """For each fault that intel.py lists, whether its test kernel gives the right answer."""

    def after(name: str, data: Host) -> Host:
        return _after(name, data, backend, array, build)[0]

    counts = np.arange(512, 512 + SIZE, dtype=np.int32).reshape(-1, 16, 64)
    least = after("complements", counts)[:, 0, 0]
    infinite = np.full(SIZE // 2, complex(np.inf, 1), np.complex64)
    product = after("product", infinite)[0]
    # Long enough for a loop of the widest vectors, with some left over for narrower ones.
    left = after("difference", np.full(2 * SIZE, 2047, np.int16))[0]
    return [np.array_equal(least, ~counts[:, 7, 3]), bool(np.isnan(product)), int(left) == 4095]


def require_fixed_reductions(backend: CompilingBackend, array: Array) -> None:
    """Raises if reductions into fixed arrays go wrong, as they do in some of Mesa's drivers."""
    odd = np.arange(1, 2 * SIZE, 2, dtype=np.uint32)
    rows = odd[:30].reshape(10, 3)
    result, _ = _after("columns", odd, backend, array, backend.build)
    if not np.array_equal(result[:6], [*rows.sum(0), *rows.prod(0, np.uint32)]):
        raise DeviceError(f"a reduction into a fixed array gave wrong results; {_ANOTHER}")


@dataclass(frozen=True)
class Outcome:
    """What a device that passed was seen to do."""

    keeps_subnormals: bool
    works_in_place: bool  # on an array in the host's memory, and not on a copy of it


def run(backend: CompilingBackend, array: Array, remedy: str) -> Outcome:
    """Tests f32 arithmetic in `array`. A device that is not IEEE 754's raises DeviceError."""
    data = np.exp(np.sin(np.arange(float(SIZE))) * 20).astype(np.float32).reshape(-1, 4)
    data[: len(_EDGES), :2] = _EDGES
    a, b = data[:, 0], data[:, 1]
    with np.errstate(all="ignore"):
        wanted = np.stack([a * b + a - a, b * 0 + 0, a / b, np.sqrt(a)], axis=1)
    result, in_place = _after("self_test", data, backend, array, backend.build)
    same_bits = result.view(np.uint32) == wanted.view(np.uint32)
    right = same_bits | (np.isnan(result) & np.isnan(wanted))
    sums, zeros, quotients, roots = right[1:].all(axis=0)
    if not right[len(_EDGES) :, 0].all():
        raise DeviceError(f"a test kernel gave wrong results; {remedy}")
    if not (sums and zeros):
        raise DeviceError(
            "its compiler ignores NaN, infinity or the sign of zero, as in `x * 0.0` and "
            f"`x + 0.0`, and so gives wrong results; {_ANOTHER}"
        )
    if not (quotients and roots):
        raise DeviceError(f"it does not round f32 division and sqrt correctly; {_ANOTHER}")
    return Outcome(bool(right[0].all()), in_place)
