"""What a module's kernels share: the checked program, what has been compiled, and the uniforms."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

from ...codegen.plan import Plan
from ...codegen.target import Target
from ...dsl import ir
from ...dsl.signature import Argument, Math, Options
from .. import values
from ..cache import sites
from ..cache.keys import Key
from ..cache.programs import CachedProgram
from ..core.backend import Backend, Device
from ..core.locks import Lock
from ..launch.host import HostProgram, host_program
from ..launch.launcher import CompilingBackend
from ..structs import defaults_from
from .generics import StructTypes
from .interpreted import Interpreted


class Specialisation:
    """A kernel for one set of argument types. `on_device` lists the scalars in device memory.

    `key` stands for `kernel` in the disk cache.
    """

    def __init__(self, kernel: ir.Kernel, key: Key, on_device: frozenset[int], math: Math) -> None:
        self.kernel, self._key, self.on_device, self._math = kernel, key, on_device, math
        self._supported: set[Target] = set()

    @cached_property
    def _planned(self) -> tuple[Plan, Key]:
        return sites.plan(self.kernel, self._key, self.on_device)

    @property
    def plan(self) -> Plan:
        return self._planned[0]

    @cached_property
    def host(self) -> HostProgram:
        return host_program(*self._planned, self._math)

    def require(self, target: Target) -> None:
        has_all = target.f64 and target.atomics64 and target.subnormals
        if not has_all and target not in self._supported:  # the import would slow a cached call
            from ...codegen.lowering.features import require

            require(self.kernel, target)
            self._supported.add(target)

    def program(self, backend: Backend, sanitize: bool) -> HostProgram:
        if isinstance(backend, CompilingBackend) and not sanitize:
            self.require(backend.target)
            return self.host
        return Interpreted(self.kernel, sanitize, lambda: self.host)


class Compiled:
    """A checked program and its specialisations. Modules unpickled from one source share one."""

    def __init__(self, program: CachedProgram) -> None:
        self.program = program
        self.defaults = defaults_from(program.struct_defaults)
        self._specialisations: dict[object, Specialisation] = {}
        self._guests: dict[tuple[Compiled, int], str] = {}
        self._lock = Lock()

    def specialise(
        self,
        name: str,
        args: tuple[Argument, ...],
        region_rank: int | None,
        on_device: frozenset[int],
    ) -> Specialisation:
        key = (name, args, region_rank, on_device)
        with self._lock:
            found = self._specialisations.get(key)
            if found is None:
                kernel, stored = self.program.specialise(name, args, region_rank)
                found = Specialisation(kernel, stored, on_device, self.program.options.math)
                self._specialisations[key] = found
            return found

    @cached_property
    def structs(self) -> StructTypes:
        return StructTypes(self.program)

    def admit(self, guest: Compiled, place: int) -> str:
        """Makes another module's defs callable here, and returns the prefix of their names.

        The keys of the guest's uniforms get the same prefix. Two modules can share `guest` and
        differ in their uniforms, so each has its own `place` in a call, and its own prefix.
        """
        with self._lock:
            if (guest, place) not in self._guests:
                prefix = f"{len(self._guests) + 1}:"
                self.program.admit(guest.program, prefix)
                self._guests[guest, place] = prefix
            return self._guests[guest, place]


class State:
    """One module's settings and uniforms. A uniform that is not a real scalar is a `bytearray`."""

    def __init__(
        self, compiled: Compiled, device: Device | str | None = None, sanitize: bool = False
    ) -> None:
        self.module: Any = None  # the `gk.Module`; the runtime's own kernels have none
        self.compiled, self.device, self.sanitize = compiled, device, sanitize
        self.uniforms: dict[str, Any] = {}
        for key, info in compiled.program.all_uniforms.items():
            value = values.from_constant(info.default)
            self.uniforms[key] = bytearray(value) if isinstance(value, bytes) else value


def builtin_state(path: Path) -> State:
    """For a file of gk's own kernels. They are never sanitized: the sanitizer copies with them."""
    return State(Compiled(CachedProgram.load(path, Options())))
