"""Turns off faulty passes in the 2026 releases of Intel's CPU runtime.

No build option stops them. A variable does, which the runtime reads once, as it makes its first
context. A release exits on reading that it is to turn off a pass that it lacks.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_VARIABLE = "CL_CONFIG_LLVM_OPTIONS"
# Each option, and how the driver's version starts where it is needed. 2026.22 is release 2026.2.
_OPTIONS = {
    # With AVX-512 it loads -1 with the wrong instruction, so `min(~x)` is wrong or crashes.
    "-disable-x86-scalar-to-vector": ("2026.22.",),
    # A complex product loses the terms that have a constant zero, with their NaNs and signs.
    "-inst-combine-complex=false": ("2026.22.",),
    # A loop that subtracts from an 8- or 16-bit integer gets the wrong total.
    "-vplan-enable-reduction-optimization=false": ("2026.21.", "2026.22."),
}


def options_for(device: Any) -> list[str]:
    version = device.driver_version if "Intel" in device.platform.vendor else ""
    return [option for option, faulty in _OPTIONS.items() if version.startswith(faulty)]


def too_late(options: list[str]) -> str:
    return (
        "can give a wrong integer min or max, sum or complex product, since Intel's runtime was "
        "started before gk could turn off faulty passes in it. Call gk.devices() before making a "
        f'PyOpenCL context, or set {_VARIABLE}="{" ".join(options)}"'
    )


@contextlib.contextmanager
def given(options: list[str]) -> Iterator[None]:
    usual = os.environ.get(_VARIABLE)
    missing = [option for option in options if option.partition("=")[0] not in (usual or "")]
    os.environ[_VARIABLE] = " ".join([usual or "", *missing]).strip()
    try:
        yield
    finally:
        if usual is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = usual
