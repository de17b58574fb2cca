"""Turns off faulty optimiser passes in the 2026 releases of Intel's CPU runtime.

No build option turns them off. An environment variable does, which the runtime reads once, as it
makes its first context. A release exits if it is told to turn off a pass that it lacks, so each
option is given only to the releases that are known to need it.
"""

from __future__ import annotations

import os
import re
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
_FIRST_FAULTY = (2026, 21)


def _version(device: Any) -> str:
    return str(device.driver_version) if "Intel" in device.platform.vendor else ""


def options_for(device: Any) -> list[str]:
    return [option for option, faulty in _OPTIONS.items() if _version(device).startswith(faulty)]


def is_suspect(device: Any) -> bool:
    """Whether the release may have the faults. Later releases get no options, but are tested."""
    return tuple(map(int, re.findall(r"\d+", _version(device)))) >= _FIRST_FAULTY


def advice(device: Any, absent: list[bool]) -> str:
    """Why a device shows faults, and what to do. `absent` has a flag for each of `_OPTIONS`."""
    given = options_for(device)
    needed = [o for o, right in zip(_OPTIONS, absent, strict=True) if o in given or not right]
    setting = f'{_VARIABLE}="{" ".join(needed)}"'
    if needed != given:
        return f"this release of Intel's runtime has faulty passes. Set {setting}"
    return (
        "Intel's runtime was started before gk could turn off faulty passes in it. "
        f"Call gk.devices() before making a PyOpenCL context, or set {setting}"
    )


def variables_for(device: Any) -> dict[str, str]:
    """The environment in which to make the device's context. The user's own options prevail."""
    users = os.environ.get(_VARIABLE, "")
    missing = [option for option in options_for(device) if option.partition("=")[0] not in users]
    return {_VARIABLE: " ".join([users, *missing]).strip()} if missing else {}
