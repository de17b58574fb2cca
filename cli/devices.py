"""List the devices, and say why any is missing."""

from __future__ import annotations

import argparse
import textwrap
import warnings

from ..runtime.device import backend_for, device, survey

_LACKS = {"f64": "no f64", "atomics64": "no 64-bit atomics", "subnormals": "flushes f32 subnormals"}


def configure(parser: argparse.ArgumentParser) -> None:
    """This command takes no options."""


def run(args: argparse.Namespace) -> int:
    findings = survey()
    for found in findings:
        if found.device:
            total = found.device.memory_info().total
            facts = ["GPU" if found.device.is_gpu else "CPU"]
            facts += [f"{total / 2**30:.1f} GiB"] if total else []
            target = backend_for(found.device).target
            facts += [text for field, text in _LACKS.items() if not getattr(target, field)]
            print(f"{found.spec:10} {found.name} ({', '.join(facts)})")
        else:
            print(f"{found.spec:10} {f'{found.name}: broken' if found.name else 'missing'}")
            print(textwrap.indent(found.problem or "", " " * 11))
    with warnings.catch_warnings(action="ignore"):  # a warning would repeat the problems above
        print(f"\nThe default is {device()}.")
    return 0
