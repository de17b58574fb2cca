"""A checked program, and all that has been compiled from it. Unpickled modules share one."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from ..codegen.plan import Plan
from ..codegen.target import Target
from ..dsl import ir
from ..dsl.signature import Argument, Math
from ..dsl.types import Scalar, Struct, Type, contained
from . import dtypes
from .backend import Backend, CompilingBackend
from .host import HostProgram, host_program
from .structs import defaults_from

if TYPE_CHECKING:
    from ..dsl.program import Program


class Specialisation:
    """A kernel for one set of argument types. `on_device` lists the scalars that arrive there."""

    def __init__(self, kernel: ir.Kernel, on_device: frozenset[int], math: Math) -> None:
        self.kernel, self.on_device, self._math = kernel, on_device, math
        self._supported: set[Target] = set()

    @cached_property
    def plan(self) -> Plan:
        from ..codegen.planner import plan

        return plan(self.kernel, self.on_device)

    @cached_property
    def host(self) -> HostProgram:
        return host_program(self.plan, self._math)

    def require(self, target: Target) -> None:
        if target not in self._supported:
            from ..codegen.features import require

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
        self._structs: dict[tuple[Struct, str], Struct] = {}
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

    def _structs_like(self, record: Struct, annotation: str) -> Iterator[Struct]:
        words = re.findall(r"\w+", annotation)
        structs = sorted(self.program.structs.items(), key=lambda item: item[0] not in words)
        parts = [t for t in contained(record) if isinstance(t, Scalar | Struct) and t != record]
        for name, info in structs:
            if info.type is not None:
                yield info.type
                continue
            choices = [self.struct_for(part, "") for part in dict.fromkeys(parts)]
            for type_args in itertools.product(choices, repeat=len(info.type_params)):
                try:
                    yield self.program.struct_type(name, type_args)
                except TypeError:
                    continue

    def struct_for(self, type: Type, annotation: str) -> Type:
        """The module's own struct that holds a record's values, if there is one."""
        if not isinstance(type, Struct):
            return type
        if (type, annotation) not in self._structs:
            matches = (
                s for s in self._structs_like(type, annotation) if dtypes.same_values(s, type)
            )
            self._structs[type, annotation] = next(matches, type)
        return self._structs[type, annotation]
