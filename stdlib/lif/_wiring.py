"""A network's synapses, laid out on the device for sending or for gathering."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from ...runtime.core.array import Array
from ...runtime.core.backend import Device
from ...runtime.creation import asarray
from ._checks import Ints
from ._model import PARAMETERS, RESET, Input, Model, Projection, span

_SYNAPSE = np.dtype([("other", np.int32), ("weight", np.int32)], align=True)
_PIECE = 2**16  # synapses to process at a time, so that NumPy's temporaries stay in the cache


def _in_order(keys: Ints) -> Ints | slice:
    """The index that sorts `keys`, which are not negative."""
    if (keys[1:] >= keys[:-1]).all():
        return slice(None)
    if keys.size > 2**32:
        return np.argsort(keys)
    # Packing each index under its key and sorting those is several times quicker than `argsort`.
    packed = keys.astype(np.int64) << 32
    packed |= np.arange(keys.size)
    packed.sort()
    packed &= 2**32 - 1
    return packed


class Wiring:
    """Everything that does not change as a network runs. Each table is made when first used."""

    def __init__(self, model: Model, device: Device) -> None:
        self.model, self.device = model, device
        self.neurons, self.sources = model.neurons, model.neurons + model.channels
        self.synapses = sum(p.pre.size for p in model.projections)
        self.fields = self._upload(np.stack([model.joined(name) for name in PARAMETERS]))
        flags = model.joined("flags")
        self.flags = int(flags[0]) if (flags == flags[0]).all() else -1
        # `swing` bounds how far a potential can move, apart from arrivals. If every neuron has
        # RESET, these fields bound both the stored potential and what one step adds to it.
        sizes = map(model.joined, ("threshold", "negative_threshold", "reset", "leak"))
        most = 2 * sum(np.abs(values, dtype=np.float64).max() for values in sizes)
        self.swing = float(most) if (flags & RESET).all() else np.inf
        self.decays = bool(model.joined("decay").any())
        self.refractory = bool(model.joined("refractory").any())

        self.fan_out = np.zeros(self.sources, np.int64)
        # For each input, the most that each neuron gets in a step if all its sources spike once.
        # The key None stands for all the neurons, as sources.
        self._reach: dict[Input | None, Ints] = {None: np.zeros(self.neurons)}
        for p in self._pieces():
            first = self._first_source(p)
            np.add.at(self.fan_out[first:], p.pre, 1)
            group = p.source if isinstance(p.source, Input) else None
            if group not in self._reach:
                self._reach[group] = np.zeros(self.neurons)
            reach = self._reach[group][span(p.target)]
            np.add.at(reach, p.post, np.abs(p.weight, dtype=np.float64))
        self.neuron_fan_out = self._upload(self.fan_out[: self.neurons])
        self.mean_fan_out = self.synapses / max(int(np.count_nonzero(self.fan_out)), 1)

    def most_arriving(self, peaks: dict[Input, int]) -> float:
        """The most that a neuron can receive in a step. `peaks` has each input's largest count."""
        parts = (r * (1 if g is None else peaks.get(g, 0)) for g, r in self._reach.items())
        return float(np.max(sum(parts)))

    @cached_property
    def by_source(self) -> tuple[Array, Array]:
        """Where each source's synapses start, and the synapses."""
        starts = np.concatenate([[0], np.cumsum(self.fan_out)])
        order = _in_order(self._joined(self._sources))
        return self._upload(starts), self._table(self._cells, order)

    @cached_property
    def by_target(self) -> tuple[Array, Array, Array]:
        """The synapses in rows that share a delay and a target.

        Returns each row's cell in the ring, where each row starts, and the synapses.
        """
        cells = self._joined(self._cells)
        order = _in_order(cells)
        cells = cells[order]
        starts = np.concatenate([[0], np.flatnonzero(cells[1:] != cells[:-1]) + 1, [cells.size]])
        rows = self._upload(cells[starts[:-1]]), self._upload(starts)
        return *rows, self._table(self._sources, order)

    def _first_source(self, p: Projection) -> int:
        return p.source._first + self.neurons * isinstance(p.source, Input)

    def _sources(self, p: Projection) -> Ints:
        return p.pre + self._first_source(p)

    def _cells(self, p: Projection) -> Ints:
        cells: Ints = p.delay * self.neurons + p.post + p.target._first
        return cells

    def _pieces(self) -> Iterator[Projection]:
        for p in self.model.projections:
            for first in range(0, p.pre.size, _PIECE):
                columns = (c[first : first + _PIECE] for c in (p.pre, p.post, p.weight, p.delay))
                yield Projection(p.source, p.target, *columns)

    def _joined(self, part: Callable[[Projection], Ints], out: Ints | None = None) -> Ints:
        out, first = np.empty(self.synapses, np.int32) if out is None else out, 0
        for p in self._pieces():
            out[first : first + p.pre.size] = part(p)
            first += p.pre.size
        return out

    def _table(self, other: Callable[[Projection], Ints], order: Ints | slice) -> Array:
        table = np.empty(self.synapses, _SYNAPSE)
        self._joined(other, table["other"])
        self._joined(lambda p: p.weight, table["weight"])
        # NumPy moves integers much faster than records.
        return self._upload(table.view(np.int64)[order].view(_SYNAPSE))

    def _upload(self, host: Ints) -> Array:
        return asarray(host, device=self.device)
