"""Building, running, saving and loading a network."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from ...runtime.core.backend import Device
from ...runtime.device import backend_for
from . import _file, _model
from ._checks import INT32, Ints, each, integer, integers, numbers
from ._delivery import METHODS
from ._engine import Engine
from ._model import LEAK_REVERSE, RESET, SATURATE, Input, Model, Population, State
from ._result import RECORDS, Result


class Network:
    """Inputs, populations and synapses, with their state in each of `batch` trials.

    `delivery` is how spikes reach their targets. It changes the speed and never a result.
    """

    def __init__(
        self,
        device: Device | str | None = None,
        *,
        batch: int | None = None,
        delivery: str = "auto",
    ) -> None:
        self._batch = None if batch is None else integer("batch", batch, 1)
        self.delivery = delivery
        self._device = backend_for(device).device
        self._model = Model()
        self._groups: dict[str, Input | Population] = {}
        # The engine holds the state, on the device. While there is no engine the state is in
        # `_held`, and if that is None too, the network is in its initial state.
        self._engine: Engine | None = None
        self._held: State | None = None

    @property
    def device(self) -> Device:
        return self._device

    @property
    def batch(self) -> int | None:
        return self._batch

    @property
    def delivery(self) -> str:
        return self._delivery

    @delivery.setter
    def delivery(self, method: str) -> None:
        if method not in ("auto", *METHODS):
            raise ValueError(f"delivery is {method!r}, but it must be 'auto' or one of {METHODS}")
        self._delivery = method

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(self._model.inputs)

    @property
    def populations(self) -> tuple[Population, ...]:
        return tuple(self._model.populations)

    @property
    def step(self) -> int:
        """How many steps have been taken since the start or the last `reset`."""
        holder = self._engine or self._held
        return holder.step if holder else 0

    def __getitem__(self, name: str) -> Any:
        """The input or population of this name."""
        if name not in self._groups:
            raise KeyError(f"the network has no {name!r}; it has {list(self._groups)}")
        return self._groups[name]

    def __repr__(self) -> str:
        model = self._model
        synapses = sum(p.pre.size for p in model.projections)
        return (
            f"<lif.Network of {model.channels} inputs, {model.neurons} neurons and "
            f"{synapses} synapses on {self._device}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_held": self._state()}

    def add_input(self, size: int, *, name: str | None = None) -> Input:
        """Adds `size` sources whose spike counts are given to `run`."""
        model, size = self._model, integer("size", size, 1, _model.MOST_CELLS)
        group = Input(self._name(name, "input", len(model.inputs)), size, model.channels)
        self._make_room(channels=size)
        model.inputs.append(group)
        self._groups[group.name] = group
        return group

    def add_population(
        self,
        size: int,
        *,
        potential: ArrayLike = 0,
        threshold: ArrayLike = 1,
        negative_threshold: ArrayLike = 30000,
        leak: ArrayLike = 0,
        reset: ArrayLike = 0,
        flags: ArrayLike = RESET | LEAK_REVERSE | SATURATE,
        activity: ArrayLike = 0,
        decay: ArrayLike = 0,
        refractory: ArrayLike = 0,
        name: str | None = None,
    ) -> Population:
        """Adds `size` neurons. Each field is one whole number, or one for each neuron."""
        given = locals()
        return self._add_population(size, {key: given[key] for key in _model.FIELDS}, name, 1.0)

    def _add_population(
        self, size: int, given: Mapping[str, Any], name: str | None, scale: float
    ) -> Population:
        model, size = self._model, integer("size", size, 1, _model.MOST_CELLS)
        name = self._name(name, "population", len(model.populations))
        fields = {k: each(k, given[k], size, span, "neuron") for k, span in _model.FIELDS.items()}
        group = Population(name, size, scale, model.neurons, fields)
        self._make_room(neurons=size)
        model.populations.append(group)
        self._groups[name] = group
        return group

    def connect(
        self,
        source: Input | Population,
        target: Population,
        *,
        pre: ArrayLike | None = None,
        post: ArrayLike | None = None,
        weight: Any,
        delay: Any = 1,
    ) -> None:
        """Adds the synapses listed by `pre` and `post`, or else the nonzero entries of a matrix.

        A matrix is dense or from scipy.sparse, and is indexed [pre, post]. `delay` is one number
        of steps, or is shaped as `weight` is.
        """
        self._require("source", source, Input, Population)
        self._require("target", target, Population)
        if pre is None and post is None:
            projection = _model.from_matrix(source, target, weight, delay)
        elif pre is None or post is None:
            raise ValueError("give both pre and post, or neither and a matrix of weights")
        else:
            projection = _model.from_lists(source, target, pre, post, weight, delay)
        longest = int(projection.delay.max(initial=self._model.longest_delay))
        self._make_room(delay=longest)
        self._model.projections.append(projection)
        self._model.longest_delay = longest

    def run(
        self,
        steps: int,
        inputs: Mapping[Input, ArrayLike] | None = None,
        record: Iterable[str] = ("spikes",),
    ) -> Result:
        """Takes `steps` more steps. An input that is left out is silent.

        `record` holds any of "spikes", "events", "potential" and "pre_impact". After any error,
        the network is as it was.
        """
        steps = integer("steps", steps, 0)
        names = (record,) if isinstance(record, str) else tuple(record)
        for name in names:
            if name not in RECORDS:
                raise ValueError(f"record holds {name!r}, but it may hold only {RECORDS}")
        if inputs is not None and not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must map inputs to counts, but it is {type(inputs).__name__}")
        counts = {group: self._counts(group, c, steps) for group, c in (inputs or {}).items()}
        if not self._model.populations:
            raise ValueError("the network has no neurons; call add_population first")
        if self._engine is None:
            self._engine = Engine(self._model, self._device, self._batch, self._state())
            self._held = None
        return self._engine.run(steps, counts, frozenset(names), self._delivery)

    def reset(self) -> None:
        """Goes back to the initial potentials and timers, with no spikes in flight."""
        self._held = None
        if self._engine:
            self._engine.put(_model.initial_state(self._model))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the network and its state to an .npz file, whole or not at all."""
        _file.write(path, self._model, self._batch, self._state())

    @staticmethod
    def load(
        path: str | os.PathLike[str], device: Device | str | None = None, *, delivery: str = "auto"
    ) -> Network:
        """The network that `save` wrote, ready to go on from where it was."""
        net = Network(device, delivery=delivery)
        _file.read(path, net)
        return net

    def _state(self) -> State:
        if self._engine:
            return self._engine.get()
        if self._held:
            return _model.grown(self._held, self._model)
        return _model.initial_state(self._model)

    def _name(self, name: str | None, kind: str, number: int) -> str:
        if name is None:
            while (name := f"{kind} {number}") in self._groups:
                number += 1
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, but it is {type(name).__name__}")
        if not name.isprintable():
            raise ValueError(f"name is {name!r}, but it must be printable")
        if name in self._groups:
            raise ValueError(f"the network already has something named {name!r}")
        return name

    def _require(self, role: str, group: Any, *kinds: type[Input | Population]) -> None:
        if not isinstance(group, kinds):
            wanted = " or ".join(f"a lif.{kind.__name__}" for kind in kinds)
            raise TypeError(f"{role} must be {wanted}, but it is {group!r}")
        if self._groups.get(group.name) is not group:
            raise ValueError(f"{role} is {group.name!r} of another network")

    def _make_room(self, *, neurons: int = 0, channels: int = 0, delay: int = 1) -> None:
        """Checks that the network can grow by this much, and moves its state to the host."""
        model, most = self._model, _model.MOST_CELLS
        neurons, delay = neurons + model.neurons, max(delay, model.longest_delay)
        if neurons * (delay + 1) > most:
            raise ValueError(
                f"{neurons} neurons and a delay of {delay} are too many: "
                f"neurons * (longest delay + 1) can be at most {most}"
            )
        if (self._batch or 1) * (neurons + channels + model.channels) > INT32[1]:
            raise ValueError(f"trials * (neurons + inputs) can be at most {INT32[1]}")
        if self._engine:
            self._held, self._engine = self._engine.get(), None

    def _counts(self, group: Input, counts: Any, steps: int) -> Ints:
        self._require("a key of inputs", group, Input)
        name = f"inputs[{group.name!r}]"
        array = numbers(name, counts)
        shape = (*([self._batch] if self._batch else []), steps, group.size)
        if array.shape != shape:
            axes = f"({'batch, ' if self._batch else ''}steps, size)"
            raise ValueError(f"{name} has shape {array.shape}, but it must be {axes} = {shape}")
        array = integers(name, array, 0, INT32[1])
        return array if self._batch else array[None]


load = Network.load
