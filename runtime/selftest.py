"""Tries a driver before gk trusts it. Some run a kernel, report no error, and give garbage."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache as once
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen.plan import Plan, Pointer
from ..dsl.errors import DeviceError
from ..dsl.signature import Math
from .array import Array
from .backend import CompilingBackend
from .dtypes import DType, type_of
from .queue import Host

SOURCE = Path(__file__).with_name("selftest.gk")
SIZE = 16384  # elements of f32
Build = Callable[[str, Math], Any]


@once
def _plan(name: str, dtype: DType) -> Plan:
    from ..codegen.planner import plan
    from ..dsl.signature import ArrayArg
    from .module import load_builtin

    program = getattr(load_builtin(SOURCE), name)._state.compiled.program
    return plan(program.specialise(name, (ArrayArg(type_of(dtype), 1),)))


def _after(name: str, data: Host, backend: CompilingBackend, array: Array, build: Build) -> Host:
    """What a kernel makes of `data`, in the memory of `array`."""
    from ..codegen.lower import lower
    from ..codegen.typical import Typical

    ((site, sample),) = Typical(_plan(name, data.dtype)).launches
    variant = lower(site, backend.target, "ieee", sample)
    (entry,) = variant.entries
    # Every size is a constant, so the only other argument is OpenCL's offset.
    arguments = [array if isinstance(a, Pointer) else bytes(8) for a in entry.arguments]
    x, y, z = (getattr(count, "value", 0) for count in entry.grid)
    program, queue = build(variant.source, "ieee"), backend.queue
    result: Host = np.empty_like(data)
    pending = [
        queue.write(array._block, 0, data),
        backend.freeze(program, entry, (x, y, z), arguments)(queue),
        queue.read(result, array._block, 0),
    ]
    queue.drain()
    pending.clear()
    return result


def intel_faults_absent(backend: CompilingBackend, array: Array, build: Build) -> list[bool]:
    """One answer for each fault that `intel` lists."""
    counts = np.arange(512, 512 + SIZE, dtype=np.int32).reshape(-1, 16, 64)
    least = _after("complements", counts, backend, array, build)[:, 0, 0]
    infinite = np.full(SIZE // 2, complex(np.inf, 1), np.complex64)
    product = _after("product", infinite, backend, array, build)[0]
    left = _after("difference", np.full(2 * SIZE, 64, np.int16), backend, array, build)[0]
    return [np.array_equal(least, ~counts[:, 7, 3]), bool(np.isnan(product)), int(left) == -4096]


def run(backend: CompilingBackend, array: Array, remedy: str) -> Host:
    """Tests sums and rounding in `array`, and gives what it then holds."""
    data = np.exp(np.sin(np.arange(float(SIZE))) * 20).astype(np.float32).reshape(-1, 4)
    result = _after("self_test", data, backend, array, backend.build)
    a, b = data[:, 0], data[:, 1]
    if not np.array_equal(result[:, 0], a + b):
        raise DeviceError(f"a test kernel gave wrong results; {remedy}")
    if not np.array_equal(result[:, 2:], np.stack([a / b, np.sqrt(a)], axis=1)):
        warnings.warn(
            f"{backend.spec} ({backend.name}) does not round f32 division and sqrt correctly, "
            "so their last bits may differ from other devices'",
            RuntimeWarning,
            stacklevel=2,
        )
    return result
