"""What a network is made of, on the host."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._checks import INT32, INT64, Ints, each, integers, numbers

DIFF, RESET, LEAK_REVERSE, SATURATE, DO_NOT_SAVE = 1, 2, 4, 8, 16

# In the order of `Neuron` in lif.gk.
PARAMETERS = {
    "threshold": INT32,
    "negative_threshold": (0, INT32[1]),
    "leak": INT32,
    "reset": INT32,
    "flags": (0, 31),
    "decay": (0, 65535),
    "refractory": (0, INT32[1]),
}
FIELDS = {**PARAMETERS, "potential": INT32, "activity": INT64}
DELAYS = (1, INT32[1])

# Limits the ring of arrivals, because the kernels add two indices into it in 32 bits.
MOST_CELLS = 2**30
# A 64-bit sum this large leaves room for the potential, the leak and the thresholds.
MOST_ARRIVING = 2**63 - 2**48


@dataclass(frozen=True, eq=False)
class Input:
    """Sources whose spike counts are given to `Network.run`."""

    name: str
    size: int
    _first: int = field(repr=False)  # among the network's inputs

    def __len__(self) -> int:
        return self.size


@dataclass(frozen=True, eq=False)
class Population:
    """Neurons of a network. `scale` is the potential that stands for 1 in a graph from NIR."""

    name: str
    size: int
    scale: float = field(repr=False)
    _first: int = field(repr=False)  # among the network's neurons
    _fields: dict[str, Ints] = field(repr=False)

    def __len__(self) -> int:
        return self.size


def span(group: Input | Population) -> slice:
    return slice(group._first, group._first + group.size)


@dataclass(frozen=True)
class Projection:
    source: Input | Population
    target: Population
    pre: Ints
    post: Ints
    weight: Ints
    delay: Ints


@dataclass
class Model:
    inputs: list[Input] = field(default_factory=list)
    populations: list[Population] = field(default_factory=list)
    projections: list[Projection] = field(default_factory=list)
    longest_delay: int = 1

    @property
    def neurons(self) -> int:
        return span(self.populations[-1]).stop if self.populations else 0

    @property
    def channels(self) -> int:
        return span(self.inputs[-1]).stop if self.inputs else 0

    def joined(self, name: str) -> Ints:
        """A field of all the neurons."""
        return np.concatenate([np.zeros(0, np.int32), *(p._fields[name] for p in self.populations)])


@dataclass(frozen=True)
class State:
    """Each array's first axis is the trial, or has length 1 where the trials agree."""

    step: int
    potential: Ints
    resting: Ints
    activity: Ints
    arriving: Ints  # [trial, k, neuron]: what is on its way to arrive in step `step + k`


def initial_state(model: Model) -> State:
    potential, activity = model.joined("potential")[None], model.joined("activity")[None]
    nothing = np.zeros((1, 0, model.neurons), np.int64)
    return State(0, potential, np.zeros_like(potential), activity.astype(np.int64), nothing)


def grown(state: State, model: Model) -> State:
    """Extends `state` with the initial state of the neurons that were added after it was taken."""
    known, new = state.potential.shape[1], initial_state(model)
    if known == model.neurons:
        return state

    def extend(old: Ints, start: Ints) -> Ints:
        added = np.broadcast_to(start[:, known:], (len(old), model.neurons - known))
        return np.concatenate([old, added], axis=1)

    return State(
        state.step,
        extend(state.potential, new.potential),
        extend(state.resting, new.resting),
        extend(state.activity, new.activity),
        np.pad(state.arriving, [(0, 0), (0, 0), (0, model.neurons - known)]),
    )


def from_lists(
    source: Input | Population, target: Population, pre: Any, post: Any, weight: Any, delay: Any
) -> Projection:
    pre, post = numbers("pre", pre), numbers("post", post)
    weight, delay = numbers("weight", weight), numbers("delay", delay)
    count = next((len(column) for column in (pre, post, weight, delay) if column.ndim), 1)
    return Projection(
        source,
        target,
        each("pre", pre, count, (0, source.size - 1), "synapse"),
        each("post", post, count, (0, target.size - 1), "synapse"),
        each("weight", weight, count, INT32, "synapse"),
        each("delay", delay, count, DELAYS, "synapse"),
    )


def _matrix(name: str, value: Any, shape: tuple[int, int]) -> Any:
    matrix = value if hasattr(value, "tocoo") else numbers(name, value)
    if matrix.shape != shape:
        raise ValueError(
            f"{name} has shape {matrix.shape}, but with no pre and post it must be a matrix of "
            f"shape {shape}"
        )
    return matrix


def from_matrix(
    source: Input | Population, target: Population, weight: Any, delay: Any
) -> Projection:
    shape = (source.size, target.size)
    weight = _matrix("weight", weight, shape)
    if hasattr(weight, "tocoo"):
        entries = weight.tocoo()
        stored = np.flatnonzero(entries.data)
        pre, post, values = entries.row[stored], entries.col[stored], entries.data[stored]
    else:
        pre, post = np.nonzero(weight)
        values = weight[pre, post]

    def checked(name: str, values: Any, bounds: tuple[int, int]) -> Ints:
        return integers(name, values, *bounds, lambda k: f"{name}[{pre[k]}, {post[k]}]")

    values = checked("weight", values, INT32)
    if hasattr(delay, "tocoo") or numbers("delay", delay).ndim:
        matrix = _matrix("delay", delay, shape)
        matrix = matrix.tocsr() if hasattr(matrix, "tocoo") else matrix
        delay = checked("delay", np.asarray(matrix[pre, post]).ravel(), DELAYS) if pre.size else 1
    return from_lists(source, target, pre, post, values, delay)
