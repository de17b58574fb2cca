"""Finding devices, and choosing one."""

from __future__ import annotations

import copyreg
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from ..dsl.errors import DeviceError
from .core import scope
from .core.backend import Backend, Candidate, Device, backend_of, starting_driver
from .core.locks import Lock

_KINDS = ("cuda", "opencl", "reference")
_SPEC = re.compile(r"cuda(:\d+)?|opencl(:(\d+|gpu|cpu))?|reference")
_PREFERENCE = ("cuda", "opencl:gpu", "opencl")

_lock = Lock()
_listed: dict[str, list[Candidate] | str] = {}  # by kind; a string says why there are none
_opened: dict[str, Device | str] = {}  # by spec; a string says what is wrong
_chosen: dict[str, Device] = {}  # by what was asked for; "" is the best


@dataclass(frozen=True)
class Finding:
    """A device, or why a device or a whole driver is not usable and how to mend it."""

    spec: str
    name: str | None
    device: Device | None
    problem: str | None


def _candidates(kind: str) -> list[Candidate] | str:
    if kind not in _listed:
        try:
            _listed[kind] = importlib.import_module(f".drivers.{kind}", __package__).candidates()
        except DeviceError as error:
            _listed[kind] = str(error)
    return _listed[kind]


def _search(spec: str) -> Iterator[Finding]:
    """Opens the devices that `spec` covers, one at a time."""
    kind, _, which = spec.partition(":")
    candidates = _candidates(kind)
    if isinstance(candidates, str):
        yield Finding(kind, None, None, candidates)
        return
    for number, candidate in enumerate(candidates):
        if which not in ("", str(number), "gpu" if candidate.is_gpu else "cpu"):
            continue
        if candidate.spec not in _opened:
            try:
                _opened[candidate.spec] = candidate.open().device
            except DeviceError as error:
                _opened[candidate.spec] = str(error)
        found = _opened[candidate.spec]
        if isinstance(found, str):
            yield Finding(candidate.spec, candidate.name, None, found)
        else:
            yield Finding(candidate.spec, candidate.name, found, None)


def survey() -> list[Finding]:
    """Every device and every problem, best first."""
    with _lock:
        return [finding for kind in _KINDS for finding in _search(kind)]


def devices() -> list[Device]:
    """Every device that works, best first. The reference interpreter is last."""
    return [finding.device for finding in survey() if finding.device]


def check_spec(spec: object) -> None:
    if spec is None or isinstance(spec, Device):
        return
    if not isinstance(spec, str):
        raise TypeError(f"a device is a gk.Device or a string, not {type(spec).__name__}")
    if not _SPEC.fullmatch(spec):
        raise DeviceError(
            f"{spec!r} is not a device; use 'cuda', 'cuda:1', 'opencl', 'opencl:1', "
            "'opencl:gpu', 'opencl:cpu' or 'reference'"
        )


def _first(specs: tuple[str, ...]) -> tuple[Device | None, str]:
    problems: dict[str, None] = {}
    for spec in specs:
        for finding in _search(spec):
            if finding.device:
                return finding.device, ""
            problems[f"\n  {finding.spec}: {finding.problem}"] = None
    return None, "".join(problems)


def _choose(spec: str) -> Device:
    found, problems = _first((spec,) if spec else _PREFERENCE)
    if found:
        return found
    if spec:
        listed = _candidates(spec.partition(":")[0])
        if not problems and not isinstance(listed, str):
            problems = " the driver lists " + ", ".join(f"{c.spec} ({c.name})" for c in listed)
        raise DeviceError(f"there is no usable device {spec!r}:{problems}")
    starting_driver()  # raises after a fork, which is then the real reason for finding nothing
    warnings.warn(
        f"gk found no fast device, and will use its slow reference interpreter:{problems}",
        RuntimeWarning,
        stacklevel=_first_user_frame(),
    )
    return device("reference")


def _first_user_frame() -> int:
    """The `stacklevel` at which the caller's warning names the user's line."""
    package, level = f"{__name__.partition('.')[0]}.", 1
    frame = sys._getframe(level)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(package):
        frame, level = frame.f_back, level + 1
    return level


def device(spec: str | Device | None = None) -> Device:
    """The device that `spec` names. With none: `GK_DEVICE`, else the best there is."""
    if isinstance(spec, Device):
        return spec
    check_spec(spec)
    if spec is None:
        spec = os.environ.get("GK_DEVICE", "")
        try:
            check_spec(spec or None)
        except DeviceError as error:
            raise DeviceError(f"GK_DEVICE: {error}") from None
    if spec not in _chosen:
        with _lock:
            if spec not in _chosen:
                _chosen[spec] = _choose(spec)
    return _chosen[spec]


# A device is pickled as its spec, and found again by `device`.
copyreg.pickle(Device, lambda chosen: (device, (str(chosen),)))


def backend_for(spec: str | Device | None) -> Backend:
    """`spec`, else the device of the innermost stream or recording, else the default."""
    active = scope.current.get()
    if spec is None and active is not None and active.backend is not None:
        return active.backend
    return backend_of(device(spec))


def _after_fork() -> None:
    global _lock
    _lock = Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
