"""A network on its device. A run goes in stretches of steps, with one wait after each."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...runtime.core.array import Array
from ...runtime.core.backend import Device
from ...runtime.creation import asarray, copy, empty
from .._load import load
from .._progress import progress
from ..compact import flatnonzero
from . import _delivery
from ._checks import INT32, Ints
from ._model import MOST_ARRIVING, Input, Model, State, span
from ._result import RECORDS, Result, Unrecorded
from ._wiring import Wiring

_STRETCH_BYTES = 2**28  # of inputs and recordings on the device
_STRETCH_STEPS = 4096
_NEVER = INT32[1]
_LEVELS = ("potential", "pre_impact")


class _Key(NamedTuple):
    """The settings that can change between runs and that the kernels are compiled for."""

    record: frozenset[str]
    dtype: type  # of the inputs
    timed: bool
    bounded: bool


class _Buffers:
    """A stretch's inputs and recordings, and the steppers that are bound to them."""

    def __init__(self, engine: Engine, rows: int, key: _Key) -> None:
        wiring, trials = engine.wiring, engine.trials
        n, device = wiring.neurons, wiring.device
        self.rows, self.key = rows, key
        record = key.record
        self.planes = [name for name in _LEVELS if name in record]
        fires = bool(record & {"spikes", "events"})
        constants = {
            "_DECAYS": wiring.decays,
            "_TIMED": key.timed,
            "_BOUNDED": key.bounded,
            "_FLAGS": wiring.flags,
            "_KEEP_SPIKES": fires,
            "_KEEP_POTENTIAL": "potential" in record,
            "_KEEP_PRE_IMPACT": "pre_impact" in record,
            "_TEAM": _delivery.team_size(wiring),
        }
        self.kernels: Any = load("lif", constants=constants)
        self.inputs = empty((trials, rows, wiring.sources - n), key.dtype, device=device)
        kept = rows if record else 0
        self.spikes = empty((trials, kept, n), bool, device=device)
        self.levels = empty((trials, len(self.planes), kept, n), np.int32, device=device)
        self.steppers: dict[str, _delivery.Stepper] = {}


class Engine:
    def __init__(self, model: Model, device: Device, batch: int | None, state: State) -> None:
        self.wiring = Wiring(model, device)
        self.batched, self.trials = batch is not None, batch or 1
        shape = (self.trials, model.neurons)
        self.potential = empty(shape, np.int32, device=device)
        self.resting = empty(shape, np.int32, device=device)
        self.activity = empty(shape, np.int64, device=device)
        self.counts = empty(shape, np.int32, device=device)
        self.overflow = empty(shape, np.int32, device=device)
        sectors = model.longest_delay + 1
        self.ring = empty((self.trials, sectors, model.neurons), np.int32, device=device)
        self.buffers: _Buffers | None = None
        self.traffic = 0.0  # synapses that lately carried a neuron's spike, per step and trial
        self.lifetime = 0  # steps taken in all; a reset does not clear it
        self.put(state)

    def put(self, state: State) -> None:
        self.step, self.sector = state.step, 0
        self.potential[...], self.resting[...] = state.potential, state.resting
        self.activity[...] = state.activity
        # An activity timer that is not negative never stops a spike, so it need not be counted.
        waits = state.resting.any() or (state.activity < 0).any()
        self.timed = self.wiring.refractory or bool(waits)
        self.highest = float(np.abs(state.potential, dtype=np.float64).max())
        self.carried = float(np.abs(state.arriving).max(initial=0))
        self.peaks: dict[Input, int] = {}
        self.ring[...] = 0
        if self.carried:
            self._widen(self.carried)
            self.ring[:, : state.arriving.shape[1]] = state.arriving.astype(self.ring.dtype)

    def get(self) -> State:
        arriving = np.roll(np.asarray(self.ring, np.int64), -self.sector, axis=1)[:, :-1]
        potential, resting, activity = map(np.asarray, self._state()[:3])
        return State(self.step, potential, resting, activity, arriving)

    def _state(self) -> tuple[Array, ...]:
        return self.potential, self.resting, self.activity, self.ring

    def _widen(self, most: float) -> None:
        if most > MOST_ARRIVING:
            raise OverflowError(
                f"with these weights and counts, what a neuron gets in a step could sum to "
                f"{most:.3g}, which does not fit in 64 bits"
            )
        if most > INT32[1] and self.ring.dtype != np.int64:
            wide = empty(self.ring.shape, np.int64, device=self.wiring.device)
            wide[...] = self.ring
            self.ring, self.buffers = wide, None

    def _prepare(self, steps: int, inputs: dict[Input, Ints], record: frozenset[str]) -> _Buffers:
        wiring, peaks = self.wiring, dict(self.peaks)
        for group, counts in inputs.items():
            peaks[group] = max(peaks.get(group, 0), int(counts.max(initial=0)))
        most = self.carried + wiring.most_arriving(peaks)
        self._widen(most)
        self.peaks = peaks

        dtype = np.uint8 if max(peaks.values(), default=0) < 256 else np.int32
        size = wiring.neurons * (1 + 4 * len(record.intersection(_LEVELS)))
        size += (wiring.sources - wiring.neurons) * np.dtype(dtype).itemsize
        rows = max(min(steps, _STRETCH_STEPS, _STRETCH_BYTES // (size * self.trials)), 1)
        bounded = self.highest + wiring.swing + most <= INT32[1]
        old, key = self.buffers, _Key(record, dtype, self.timed, bounded)
        if old is None or old.rows < rows or old.key != key:
            self.buffers = old = None  # frees the old ones first
            self.buffers = old = _Buffers(self, rows, key)
        return old

    def run(
        self, steps: int, inputs: dict[Input, Ints], record: frozenset[str], delivery: str
    ) -> Result:
        """`inputs` are [trials, steps, size]. A run that fails is undone."""
        buffers = self._prepare(steps, inputs, record)
        before = [asarray(array, copy=True) for array in self._state()]
        try:
            result = self._run(buffers, steps, inputs, record, delivery)
        except BaseException:
            for array, old in zip(self._state(), before, strict=True):
                copy(array, old)
            raise
        self.step, self.sector = self.step + steps, (self.sector + steps) % self.ring.shape[1]
        self.lifetime += steps
        return result

    def _run(
        self,
        buffers: _Buffers,
        steps: int,
        inputs: dict[Input, Ints],
        record: frozenset[str],
        delivery: str,
    ) -> Result:
        wiring, trials, n = self.wiring, self.trials, self.wiring.neurons
        kept = {
            name: np.empty((trials, steps, n), bool if name == "spikes" else np.int32)
            for name in record - {"events"}
        }
        events: list[Ints] = [np.zeros((3, 0), np.int64)]
        self.counts[...], self.overflow[...] = 0, _NEVER
        fed, crossed = self._input_traffic(inputs), 0

        def choose() -> str:
            if delivery != "auto":
                return delivery
            return _delivery.choose(wiring, trials, self.traffic + fed, self.lifetime + steps)

        method = choose()
        with progress(steps, buffers.rows, "step") as advance:
            for first in range(0, steps, buffers.rows):
                length, method = min(buffers.rows, steps - first), choose()
                rows = slice(first, first + length)
                for group in wiring.model.inputs:
                    part = inputs[group][:, rows] if group in inputs else np.zeros(())
                    part = part.astype(buffers.inputs.dtype, copy=False)
                    buffers.inputs[:, :length, span(group)] = part
                self._stepper(buffers, method)(length, (self.sector + first) % self.ring.shape[1])

                failed, total = map(
                    int, buffers.kernels._survey(self.overflow, self.counts, wiring.neuron_fan_out)
                )
                if failed != _NEVER:
                    raise self._overflow_error(first, failed)
                self.traffic, crossed = (total - crossed) / (length * trials), total
                if "spikes" in record:
                    copy(kept["spikes"][:, rows], buffers.spikes[:, :length])
                for plane, name in enumerate(buffers.planes):
                    copy(kept[name][:, rows], buffers.levels[:, plane, :length])
                if "events" in record:
                    places = np.asarray(flatnonzero(buffers.spikes[:, :length]))
                    trial, step, neuron = np.unravel_index(places, (trials, length, n))
                    events.append(np.stack([trial, step + first, neuron]))
                advance(length)
        kept["counts"] = np.asarray(self.counts, np.int64)
        return self._result(kept, np.hstack(events) if "events" in record else None, method)

    def _input_traffic(self, inputs: dict[Input, Ints]) -> float:
        """How many synapses carry an input's spike, per step and trial, estimated from a sample."""
        fan_out, total = self.wiring.fan_out[self.wiring.neurons :], 0.0
        for group, counts in inputs.items():
            sample = counts[:: len(counts) // 16 + 1, :: counts.shape[1] // 16 + 1]
            if sample.size:
                total += float(((sample != 0).mean(axis=(0, 1)) * fan_out[span(group)]).sum())
        return total

    def _stepper(self, buffers: _Buffers, method: str) -> _delivery.Stepper:
        if method not in buffers.steppers:
            arrays = (buffers.inputs, self.counts, self.wiring.fields, *self._state())
            arrays += (self.overflow, buffers.spikes, buffers.levels)
            stepper = _delivery.stepper(method, buffers.kernels, self.wiring, arrays)
            buffers.steppers[method] = stepper
        return buffers.steppers[method]

    def _overflow_error(self, first: int, row: int) -> OverflowError:
        trial, neuron = np.argwhere(np.asarray(self.overflow) == row)[0]
        group = next(p for p in self.wiring.model.populations if neuron < span(p).stop)
        where = f"step {first + row} of this run"
        where += f" (step {self.step + first + row} since the start)" if self.step else ""
        where += f", in trial {trial}" if self.batched else ""
        return OverflowError(
            f"the potential of neuron {neuron - group._first} of {group.name!r} does not fit in "
            f"32 bits in {where}; the network is as it was before the run"
        )

    def _result(self, kept: dict[str, Ints], events: Ints | None, method: str) -> Result:
        populations = self.wiring.model.populations
        parts: dict[str, Any] = {name: Unrecorded(name) for name in RECORDS}
        for name, array in kept.items():
            parts[name] = {
                p: (array if self.batched else array[0])[..., span(p)] for p in populations
            }
        if events is not None:
            parts["events"] = {}
            events = events[:, np.argsort(events[0], kind="stable")] if self.batched else events[1:]
            for p in populations:
                *when, neuron = events[:, (events[-1] >= p._first) & (events[-1] < span(p).stop)]
                parts["events"][p] = (*when, neuron - p._first)
        return Result(**parts, delivery=method)
