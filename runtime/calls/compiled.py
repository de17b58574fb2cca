"""A checked program, and all that has been compiled from it. Unpickled modules share one."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import TYPE_CHECKING

from ...codegen.plan import Plan
from ...codegen.target import Target
from ...dsl import guests, ir
from ...dsl.signature import Argument, Math
from ..core.backend import Backend, CompilingBackend
from ..launch.host import HostProgram, host_program
from ..structs import defaults_from

if TYPE_CHECKING:
    from ...dsl.program import Program
    from .generics import StructTypes


class Specialisation:
    """A kernel for one set of argument types. `on_device` lists the scalars that arrive there."""

    def __init__(self, kernel: ir.Kernel, on_device: frozenset[int], math: Math) -> None:
        self.kernel, self.on_device, self._math = kernel, on_device, math
        self._supported: set[Target] = set()

    @cached_property
    def plan(self) -> Plan:
        from ...codegen.planning.planner import plan

        return plan(self.kernel, self.on_device)

    @cached_property
    def host(self) -> HostProgram:
        return host_program(self.plan, self._math)

    def require(self, target: Target) -> None:
        if target not in self._supported:
            from ...codegen.lowering.features import require

            require(self.kernel, target)
            self._supported.add(target)

    def program(self, backend: Backend, sanitize: bool) -> HostProgram:
        if isinstance(backend, CompilingBackend) and not sanitize:
            self.require(backend.target)
            return self.host
        from .interpreted import Interpreted

        return Interpreted(self.kernel, sanitize, lambda: self.host)


class Compiled:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.defaults = defaults_from(program.struct_defaults)
        self._specialisations: dict[object, Specialisation] = {}
        self._guests: dict[tuple[Compiled, int], str] = {}
        self._lock = threading.RLock()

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
                kernel = self.program.specialise(name, args, region_rank=region_rank)
                found = Specialisation(kernel, on_device, self.program.options.math)
                self._specialisations[key] = found
            return found

    @cached_property
    def structs(self) -> StructTypes:
        from .generics import StructTypes

        return StructTypes(self.program)

    def admit(self, guest: Compiled, place: int) -> str:
        """The prefix of the names of another module's defs, and of the keys of its uniforms.

        Modules that share `guest` differ in their uniforms, so each has its own `place` in a call.
        """
        with self._lock:
            if (guest, place) not in self._guests:
                prefix = f"{len(self._guests) + 1}:"
                guests.admit(self.program, guest.program, prefix)
                self._guests[guest, place] = prefix
            return self._guests[guest, place]
