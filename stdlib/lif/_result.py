"""What a run gives back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ._checks import Ints
from ._model import Population

RECORDS = ("spikes", "events", "potential", "pre_impact")


@dataclass(frozen=True, eq=False)
class Result:
    """NumPy arrays by population. In a batch, each has a leading axis for the trial."""

    counts: Mapping[Population, Ints]  # int64 [neurons]
    spikes: Mapping[Population, Ints]  # bool [steps, neurons]
    events: Mapping[Population, tuple[Ints, ...]]  # `numpy.nonzero` of the spikes
    potential: Mapping[Population, Ints]  # int32 [steps, neurons], after each step
    pre_impact: Mapping[Population, Ints]  # the same, as each step starts
    delivery: str  # the method that took the last step


class Unrecorded[T](Mapping[Population, T]):
    """An empty mapping that says why it is empty."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Population) -> T:
        raise KeyError(f"this run did not record {self._name!r}; name it in record=")

    def __iter__(self) -> Iterator[Population]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<not recorded>"
