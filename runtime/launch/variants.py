"""Choosing, compiling and starting a site's variants."""

from __future__ import annotations

import struct
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...codegen import plan
from ...codegen.plan import BufferSample, Sample, Site, Variant
from ...codegen.target import Target
from ...dsl import ir
from ...dsl.signature import Math
from ...dsl.types import Scalar
from ..core.backend import Backend, CompilingBackend
from ..core.faults import FailureTable
from ..core.queue import Queue, Runner
from .launcher import MOST_PREPARED, Launcher, Writer
from .pysource import tuple_of


class Lowered:
    """A variant, and the Python that tests its guard and works out its launches."""

    def __init__(self, site: Site, variant: Variant, math: Math) -> None:
        self.site, self.variant, self._math = site, variant, math
        self.table = FailureTable(variant.failures)
        self._programs: dict[Backend, Any] = {}
        self._preparers: dict[Backend, Callable[..., Any]] = {}
        self._lock = threading.RLock()

    @cached_property
    def _general(self) -> Callable[..., Any]:
        """Gives None if the guard fails, else a function from a runner to grids and arguments."""
        out = Writer(self.site, self.variant, self.table)
        lines = out.scratch("runner")
        launches = []
        for entry in self.variant.entries:
            arguments = []
            for argument in entry.arguments:
                if isinstance(argument, plan.Spilled):
                    data = out.spilled(argument)
                    arguments.append(f"runner.constant({out.bind(np.frombuffer)}({data}, 'u1'))")
                elif isinstance(argument, plan.Faults):
                    arguments.append("runner.fault_cell()")
                else:
                    slot = out.slot(argument)
                    arguments.append(
                        slot.text if slot.type is None else out.packed(slot.type, slot.text)
                    )
            launches.append(f"({out.exprs(entry.grid)}, {tuple_of(arguments)})")
        scratch = tuple_of(out.name(buffer) for buffer, _ in self.variant.scratch)
        lines = [
            f"def general({out.inputs}):",
            f"    if not {out.all_of(self.variant.guard)}: return None",
            "    def launches(runner):",
            *(f"        {line}" for line in lines),
            f"        return {tuple_of(launches)}, {scratch}",
            "    return launches",
        ]
        general: Callable[..., Any] = out.run(lines, "general")
        return general

    def holds(self, inputs: tuple[Any, ...]) -> bool:
        return self._general(*inputs) is not None

    def launches(self, runner: Runner, inputs: tuple[Any, ...]) -> tuple[list[Any], object]:
        """Each entry that has work, with its grid and arguments; and the scratch, to keep alive."""
        launches, scratch = self._general(*inputs)(runner)
        pairs = zip(self.variant.entries, launches, strict=True)
        return [(entry, *launch) for entry, launch in pairs if all(launch[0])], scratch

    def program(self, backend: CompilingBackend) -> Any:
        with self._lock:
            if backend not in self._programs:
                self._programs[backend] = backend.build(self.variant.source, self._math)
            return self._programs[backend]

    def preparer(
        self, backend: CompilingBackend, sizes: list[ir.Var], miss: Callable[..., None]
    ) -> Callable[..., Any]:
        with self._lock:
            if backend not in self._preparers:
                out = Launcher(self.site, self.variant, self.table, sizes)
                self._preparers[backend] = out.finish(backend, self.program(backend), miss)
            return self._preparers[backend]


class SiteState:
    """`memo` maps a queue and the buffers' layouts to the launch last prepared for them."""

    def __init__(self, site: Site, sizes: list[ir.Var], math: Math, kernel: str) -> None:
        self._sizes = sizes
        self.site, self.kernel, self._math = site, kernel, math
        self.memo: dict[tuple[Any, ...], Callable[..., None]] = {}
        self._variants: dict[Target, list[Lowered]] = {}
        self._preparers: dict[Backend, list[Callable[..., Any]]] = {}
        self._lock = threading.RLock()

    def variant(self, target: Target, inputs: tuple[Any, ...]) -> Lowered:
        from ...codegen.lower import lower
        from .overflow import Limits, wrapping

        with self._lock:
            known = self._variants.setdefault(target, [])
            for lowered in known:
                if lowered.holds(inputs):
                    return lowered
            sample = self._sample(inputs)
            limits = Limits(self.site, sample)
            limits.check(sample)
            variant = lower(self.site, target, self._math, sample)
            guard = (*limits.guard, *variant.guard)
            lowered = Lowered(self.site, replace(variant, guard=guard), self._math)
            if not lowered.holds(inputs):
                lowered = Lowered(self.site, replace(variant, guard=wrapping(guard)), self._math)
                if not lowered.holds(inputs):  # lowering's own 64-bit arithmetic has wrapped
                    raise self._overflow(inputs)
            known.append(lowered)
            return lowered

    def _overflow(self, inputs: tuple[Any, ...]) -> ValueError:
        """For the sizes that `Limits` cannot see, such as those that depend on an iteration."""
        sample = self._sample(inputs)
        sizes = [f"{var.name} = {value}" for var, value in sample.scalars.items()]
        sizes += [f"{buffer.name} has shape {b.shape}" for buffer, b in sample.buffers.items()]
        return ValueError(
            f"{self.kernel}(): the size of a loop or an array overflows 64 bits: {', '.join(sizes)}"
        )

    def _sample(self, inputs: tuple[Any, ...]) -> Sample:
        count = len(self.site.buffers)
        layouts = [array._layout for array in inputs[:count]]
        buffers = {
            buffer: BufferSample(layout.shape, layout.strides, layout.misalignment)
            for buffer, layout in zip(self.site.buffers, layouts, strict=True)
        }
        scalars = {
            var: value
            for var, value in zip(self.site.scalars, inputs[count:], strict=True)
            if isinstance(var.type, Scalar) and var.type.kind in ("bool", "int", "uint")
        }
        return Sample(buffers, scalars)

    def launch(self, runner: Runner, *inputs: Any) -> None:
        """The way in when the memo has nothing that fits."""
        try:
            if isinstance(runner, Queue):
                self._prepare(runner, inputs)(runner, *inputs)
            else:
                runner.launch(self, inputs)
        except struct.error:  # an argument that the host worked out does not fit its type
            raise self._overflow(inputs) from None

    def _prepare(self, runner: Queue, inputs: tuple[Any, ...]) -> Any:
        backend = runner.backend
        for prepare in self._preparers.get(backend, ()):
            if prepared := prepare(runner, *inputs):
                break
        else:
            assert isinstance(backend, CompilingBackend)
            prepare = self.variant(backend.target, inputs).preparer(
                backend, self._sizes, self.launch
            )
            self._preparers.setdefault(backend, []).append(prepare)
            prepared = prepare(runner, *inputs)
        if len(self.memo) >= MOST_PREPARED:
            self.memo.clear()
        self.memo[runner, *[a._layout for a in inputs[: len(self.site.buffers)]]] = prepared
        return prepared

    def submit(self, runner: Runner, inputs: tuple[Any, ...]) -> None:
        """Hands `runner` each launch as a step of its own."""
        backend = runner.backend
        assert isinstance(backend, CompilingBackend)
        lowered = self.variant(backend.target, inputs)
        launches, _scratch = lowered.launches(runner, inputs)
        if lowered.variant.prints:
            sys.stdout.flush()
        for entry, grid, arguments in launches:
            step = backend.freeze(lowered.program(backend), entry, grid, arguments)
            runner.submit(step, self.kernel)
        runner.expect(lowered.table, lowered.variant.prints)
