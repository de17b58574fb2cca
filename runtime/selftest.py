"""Tries a driver before gk trusts it. Some run a kernel, report no error, and give garbage."""

from __future__ import annotations

import warnings
from functools import cache as once
from pathlib import Path

import numpy as np

from ..codegen.plan import Plan, Pointer
from ..dsl.errors import DeviceError
from .array import Array
from .backend import CompilingBackend
from .queue import Host

SOURCE = Path(__file__).with_name("selftest.gk")
SIZE = 16384  # elements of f32


@once
def _plan() -> Plan:
    from ..codegen.planner import plan
    from ..dsl.signature import ArrayArg
    from ..dsl.types import F32
    from .module import load_builtin

    program = load_builtin(SOURCE).self_test._state.compiled.program
    return plan(program.specialise("self_test", (ArrayArg(F32, 1),)))


def run(backend: CompilingBackend, array: Array, remedy: str) -> Host:
    """Tests sums and rounding in `array`, and gives what it then holds."""
    from ..codegen.lower import lower
    from ..codegen.typical import Typical

    ((site, sample),) = Typical(_plan()).launches
    variant = lower(site, backend.target, "ieee", sample)
    (entry,) = variant.entries
    # Every size is a constant, so the only other argument is OpenCL's offset.
    arguments = [array if isinstance(a, Pointer) else bytes(8) for a in entry.arguments]
    x, y, z = (getattr(count, "value", 0) for count in entry.grid)
    program, queue = backend.build(variant.source, "ieee"), backend.queue
    data = np.exp(np.sin(np.arange(float(SIZE))) * 20).astype(np.float32).reshape(-1, 4)
    result: Host = np.empty_like(data)
    pending = [
        queue.write(array._block, 0, data),
        backend.freeze(program, entry, (x, y, z), arguments)(queue),
        queue.read(result, array._block, 0),
    ]
    queue.drain()
    pending.clear()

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
