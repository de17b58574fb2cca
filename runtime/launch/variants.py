"""Choosing a variant of a site, compiling it, and launching it.

A site is one piece of device work in a plan. A variant is the site's source for all inputs that
pass its guard, such as "both arrays are contiguous". The host program first looks for a prepared
launch in `SiteState.memo`. On a miss it calls `SiteState.launch`, which takes the first variant
whose guard holds. If there is none, `SiteState.lower` looks in the disk cache, and then has
codegen lower a new one.

A variant that has alternatives is launched through a `Tuner`, which may put one in its place.
"""

from __future__ import annotations

import copy
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...codegen.choices import Choices
from ...codegen.plan import BufferSample, Sample, Site, Variant
from ...codegen.target import Target
from ...dsl import ir
from ...dsl.signature import Math
from ...dsl.types import Scalar
from ..cache.keys import Key
from ..cache.sites import StoredVariants
from ..core.backend import Backend
from ..core.faults import FailureTable
from ..core.locks import Lock
from ..core.queue import Queue, Runner
from . import tuning
from .launcher import CompilingBackend, Launcher, Launches, Memo, Prepare
from .pysource import Source


class Observer(Runner, ABC):
    """A runner that is only told of launches. Nothing is compiled for it."""

    lowers: bool  # False if it needs to know nothing of launches, so that no variant is made

    @abstractmethod
    def observe(self, lowered: Lowered, launches: Launches) -> None: ...


class Lowered:
    """One variant of a site, with its program and its launcher on each device.

    It was lowered after the `earlier` variants, with `choices`, or with the usual ones for None.
    """

    def __init__(
        self, state: SiteState, variant: Variant, earlier: list[Variant], choices: Choices | None
    ) -> None:
        self._state, self.variant, self.earlier, self.choices = state, variant, earlier, choices
        self._table = FailureTable(variant.failures)
        self._programs: dict[Backend, Any] = {}
        self._preparers: dict[Backend, Prepare] = {}
        self._lock = Lock()
        source = Source()
        inputs = source.inputs_of(state.site)
        # Whether the variant is right for these inputs of the site.
        self.holds: Callable[..., bool] = source.run(
            [f"def holds({inputs}): return {source.all_of(variant.guard)}"], "holds"
        )

    def with_note(self, note: str) -> Lowered:
        """A copy for which `explain` prints one more line. It shares the compiled programs."""
        other = copy.copy(self)
        other.variant = replace(self.variant, notes=(*self.variant.notes, note))
        vars(other).pop("for_runners", None)
        return other

    def _launcher(self) -> Launcher:
        return Launcher(self._state.site, self.variant, self._table, self._state.sizes)

    def program(self, backend: CompilingBackend) -> Any:
        with self._lock:
            if backend not in self._programs:
                self._programs[backend] = backend.build(self.variant.source, self._state.math)
            return self._programs[backend]

    def for_queues(self, backend: Backend) -> Prepare:
        assert isinstance(backend, CompilingBackend)
        with self._lock:
            if backend not in self._preparers:
                self._preparers[backend] = self._launcher().for_queues(
                    backend, self.program(backend), self.holds, self._state.launch
                )
            return self._preparers[backend]

    @cached_property
    def for_runners(self) -> Prepare:
        return self._launcher().for_runners(self._submit)

    def _submit(self, runner: Runner, launches: Launches) -> None:
        """Hands `runner` each entry point that has work, as a step of its own."""
        backend, launches = runner.backend, [launch for launch in launches if all(launch[1])]
        if isinstance(runner, Observer):
            runner.observe(self, launches)
            return
        assert isinstance(backend, CompilingBackend)
        # All are frozen first, so that a failure to freeze one leaves none started.
        for step in [backend.freeze(self.program(backend), *launch) for launch in launches]:
            runner.submit(step, self._state.kernel)


class SiteState:
    """A site's variants. `sizes` are its scalars that follow from arrays' shapes alone.

    `key` stands for the site in the disk cache.
    """

    def __init__(self, site: Site, key: Key, sizes: list[ir.Var], math: Math, kernel: str) -> None:
        self.site, self._key, self.sizes, self.math, self.kernel = site, key, sizes, math, kernel
        # By a queue and the buffers' layouts, the launch that was last prepared for them.
        self.memo = Memo()
        self._variants: dict[Target, list[Lowered]] = {}
        self._preparers: dict[Backend, list[Prepare]] = {}
        self._tuners: dict[tuple[Lowered, Backend], tuning.Tuner] = {}
        self._lock = Lock()

    def variant(self, target: Target, inputs: tuple[Any, ...]) -> Lowered:
        """The first variant whose guard holds for these inputs. It lowers a new one if it must."""
        with self._lock:
            known = self._variants.setdefault(target, [])
            if lowered := next((each for each in known if each.holds(*inputs)), None):
                return lowered
            known.append(self.lower(target, inputs, [each.variant for each in known]))
            return known[-1]

    def lower(
        self,
        target: Target,
        inputs: tuple[Any, ...],
        earlier: list[Variant],
        choices: Choices | None = None,
    ) -> Lowered:
        """A variant whose guard holds for these inputs: a stored one, or else a new one."""
        key = self._key.then(target, self.math, choices)
        stored = StoredVariants(self.site, key, [each.pinned for each in earlier])
        scalars = dict(zip(self.site.scalars, inputs[len(self.site.buffers) :], strict=True))
        for variant in stored.like(scalars, (choices or Choices.usual(target)).small_size):
            if (lowered := Lowered(self, variant, earlier, choices)).holds(*inputs):
                return lowered
        lowered = self._lower_anew(target, inputs, earlier, choices)
        stored.add(lowered.variant)
        return lowered

    def _lower_anew(
        self,
        target: Target,
        inputs: tuple[Any, ...],
        earlier: list[Variant],
        choices: Choices | None,
    ) -> Lowered:
        from ...codegen.lower import lower
        from .overflow import Limits, wrapping

        sample = replace(self._sample(inputs), pinned=tuple(each.pinned for each in earlier))
        limits = Limits(self.site, sample)
        limits.check(sample)
        variant = lower(self.site, target, self.math, sample, choices)
        guard = (*limits.guard, *variant.guard)
        lowered = Lowered(self, replace(variant, guard=guard), earlier, choices)
        if not lowered.holds(*inputs):
            lowered = Lowered(self, replace(variant, guard=wrapping(guard)), earlier, choices)
            if not lowered.holds(*inputs):  # lowering's own 64-bit arithmetic has wrapped
                raise self._overflow(inputs)
        return lowered

    def _tuner(self, usual: Lowered, backend: Backend) -> tuning.Tuner | None:
        if usual.variant.alternatives and isinstance(backend, CompilingBackend) and tuning.is_on():
            key = usual, backend
            return self._tuners.get(key) or self._tuners.setdefault(key, tuning.Tuner(self, *key))
        return None

    def _overflow(self, inputs: tuple[Any, ...]) -> ValueError:
        """The error for an overflow that `Limits` cannot foresee, as of a size in an iteration."""
        sample = self._sample(inputs)
        sizes = [f"{var.name} = {value}" for var, value in sample.scalars.items()]
        sizes += [f"{buffer.name} has shape {b.shape}" for buffer, b in sample.buffers.items()]
        return ValueError(
            f"{self.kernel}(): the size of a loop or an array overflows 64 bits: {', '.join(sizes)}"
        )

    def _sample(self, inputs: tuple[Any, ...]) -> Sample:
        count = len(self.site.buffers)
        buffers = {
            buffer: BufferSample(
                a.shape, a.layout.strides, a.layout.misalignment, a.address - a.block.address
            )
            for buffer, a in zip(self.site.buffers, inputs[:count], strict=True)
        }
        scalars = {
            var: value
            for var, value in zip(self.site.scalars, inputs[count:], strict=True)
            if isinstance(var.type, Scalar) and var.type.kind in ("bool", "int", "uint")
        }
        return Sample(buffers, scalars)

    def launch(self, runner: Runner, *inputs: Any) -> None:
        """Launches the site when `memo` has no entry, or its entry does not fit the scalars."""
        try:
            if isinstance(runner, Queue):
                self._prepare(runner, inputs)(runner, *inputs)
            elif not isinstance(runner, Observer) or runner.lowers:
                lowered = self.variant(runner.backend.target, inputs)
                if tuner := self._tuner(lowered, runner.backend):
                    lowered = tuner.best(inputs, compiled=not isinstance(runner, Observer))
                lowered.for_runners(runner, *inputs)(runner, *inputs)
        except struct.error:  # an argument that the host worked out does not fit its type
            raise self._overflow(inputs) from None

    def _prepare(self, runner: Queue, inputs: tuple[Any, ...]) -> Any:
        backend = runner.backend
        for prepare in self._preparers.get(backend, ()):
            if prepared := prepare(runner, *inputs):
                break
        else:
            usual = self.variant(backend.target, inputs)
            tuner = self._tuner(usual, backend)
            prepare = tuner.prepare if tuner else usual.for_queues(backend)
            prepared = prepare(runner, *inputs)
            self._preparers.setdefault(backend, []).append(prepare)
        self.memo.offer((runner, *[a.layout for a in inputs[: len(self.site.buffers)]]), prepared)
        return prepared
