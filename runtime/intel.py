"""Turns off two faulty passes in release 2026.2 of Intel's CPU runtime.

One moves scalar integers into vector registers. With AVX-512 it loads -1 with the wrong
instruction, so `min(~x)` gives a wrong answer or ends the process. The other recognises a complex
product, and the terms that have a constant zero are then dropped, with their NaNs and signs.

No build option or attribute stops them. A variable does, which the runtime reads once, as it makes
its first context. Other releases exit on reading that they are to turn off a pass that they lack.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_VARIABLE = "CL_CONFIG_LLVM_OPTIONS"
_OPTIONS = ("-disable-x86-scalar-to-vector", "-inst-combine-complex=false")
TOO_LATE = (
    "can give a wrong integer min or max, or a wrong complex product, since Intel's runtime 2026.2 "
    "was started before gk could turn off faulty passes in it. Call gk.devices() before making a "
    f'PyOpenCL context, or set {_VARIABLE}="{" ".join(_OPTIONS)}"'
)


def is_faulty(device: Any) -> bool:
    return "Intel" in device.platform.vendor and device.driver_version.startswith("2026.22.")


@contextlib.contextmanager
def without_the_passes() -> Iterator[None]:
    usual = os.environ.get(_VARIABLE)
    given = usual or ""
    missing = [option for option in _OPTIONS if option.partition("=")[0] not in given]
    os.environ[_VARIABLE] = " ".join([given, *missing]).strip()
    try:
        yield
    finally:
        if usual is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = usual
