"""Networks of integer leaky integrate-and-fire neurons, with the same spikes on every device."""

from ._model import DIFF, DO_NOT_SAVE, LEAK_REVERSE, RESET, SATURATE, Input, Population
from ._network import Network, load
from ._nir import from_nir
from ._result import Result

__all__ = [
    "DIFF",
    "DO_NOT_SAVE",
    "LEAK_REVERSE",
    "RESET",
    "SATURATE",
    "Input",
    "Network",
    "Population",
    "Result",
    "from_nir",
    "load",
]
