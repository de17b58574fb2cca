"""Turns off a faulty pass in release 2026.2 of Intel's CPU runtime.

The pass moves scalar integers into vector registers. With AVX-512 it loads -1 with the wrong
instruction, so `min(~x)` gives a wrong answer or ends the process. No build option or attribute
stops it. A variable does, which the runtime reads once, as it makes its first context. Other
releases exit on reading that they are to turn off a pass that they lack.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_VARIABLE, _OPTION = "CL_CONFIG_LLVM_OPTIONS", "-disable-x86-scalar-to-vector"
TOO_LATE = (
    "can give a wrong integer min or max, since Intel's runtime 2026.2 was started before gk could "
    f"turn off a faulty pass in it. Call gk.devices() before making a PyOpenCL context, or set "
    f"{_VARIABLE}={_OPTION}"
)


def is_faulty(device: Any) -> bool:
    return "Intel" in device.platform.vendor and device.driver_version.startswith("2026.22.")


@contextlib.contextmanager
def without_the_pass() -> Iterator[None]:
    usual = os.environ.get(_VARIABLE)
    if _OPTION not in (usual or ""):
        os.environ[_VARIABLE] = f"{usual or ''} {_OPTION}".strip()
    try:
        yield
    finally:
        if usual is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = usual
